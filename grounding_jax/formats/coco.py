"""COCO JSON reader and writer, compatible with COCO, CVAT, Label Studio and Roboflow."""

import collections
import itertools
import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from grounding_jax.errors import GroundingError
from grounding_jax.formats import detections, image_copies, image_directory, json_streams, splits
from grounding_jax.formats.categories import Category, make_categories
from grounding_jax.formats.image_index import ImageMatch
from grounding_jax.formats.image_names import ImageName
from grounding_jax.formats.labelled_dataset import LabelledDataset, LabelledImage, LabelledObject
from grounding_jax.io import files
from grounding_jax.io.images import has_exif_transpose, has_swapped_sides, read_image_size
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import masks

# Normalises 7, 7.0 and "7", which one file may use for the same id.
CocoId = Annotated[
    str, pydantic.BeforeValidator(lambda value: str(value).strip().removesuffix(".0"))
]

# `label` writes all images to these files, and each split to a sibling file.
_ALL_SPLITS_FILES = ("annotations.json", "polygons.json")

log = logging.getLogger(__name__)

MARKER = "annotations.json"  # The directory entry that identifies the format.

GeometryEncoder = Callable[[LabelledObject, LabelledImage], dict[str, Any]]


class CocoImage(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: CocoId
    file_name: str
    width: float | None = None
    height: float | None = None

    @property
    def size(self) -> tuple[float, float] | None:
        return (self.width, self.height) if self.width and self.height else None


class _Category(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: CocoId
    name: str


class _Annotation(pydantic.BaseModel, allow_inf_nan=False):
    image_id: CocoId
    category_id: CocoId
    bbox: list[float] | None = None
    segmentation: Any = None
    iscrowd: bool | None = None
    attributes: Any = None

    @pydantic.model_validator(mode="after")
    def _validate_box(self) -> "_Annotation":
        if not self.bbox and self.segmentation and isinstance(self.segmentation, list):
            corners = np.hstack(self.segmentation).astype(float).reshape(-1, 2)
            self.bbox = [*corners.min(0), *np.ptp(corners, axis=0)]
        if len(self.bbox or ()) != 4:
            raise ValueError("bbox must be x, y, width, height")
        return self

    @property
    def box(self) -> list[float]:
        assert self.bbox
        x, y, width, height = self.bbox
        degrees = self.attributes.get("rotation") if isinstance(self.attributes, dict) else None
        rotation = degrees if isinstance(degrees, int | float) else 0
        return detections.enclose_rotated_box([x, y, x + width, y + height], rotation)

    @property
    def is_crowd(self) -> bool:
        """Whether this is a crowd. CVAT sets `iscrowd` on every mask, but adds `attributes`."""
        return bool(self.iscrowd) and self.attributes is None


def load_coco_annotations(
    path: Path, directory: image_directory.ImageDirectory
) -> Iterator[detections.ImageAnnotations]:
    """Loads a COCO detection file, and matches its images to the files in `directory`.

    An annotation without a `bbox` gets the bounding box of its polygons, and a rotated CVAT box
    gets its axis-aligned enclosing box. A crowd annotation adds its class to `crowd_classes`, and
    no box. Label Studio's sizes and polygons are corrected for EXIF orientation.

    If `path` is annotations.json or polygons.json with a sibling val.json, splits come from
    train.json and val.json. Otherwise they come from the name of `path`, of its directory or of the
    image's directory, and default to train.

    Args:
        path: The JSON file, with `images`, `categories` and `annotations`.
        directory: The directory to search for each `file_name`.

    Yields:
        The annotations of each distinct `file_name`, with pixel xyxy boxes. Missing images are
            skipped with a warning. If all are missing and `directory` is the default one, all
            entries are yielded with `match` None.

    Raises:
        GroundingError: The file is malformed, an id is unknown or has conflicting entries, a class
            name is empty, an image match is ambiguous, or an explicit `directory` contains none of
            the images.
    """
    categories, images = _load_categories(path), load_images_by_id(path, CocoImage)
    objects: dict[str, list[tuple[str, list[float]]]] = collections.defaultdict(list)
    crowds: dict[str, list[str]] = collections.defaultdict(list)
    polygon_keys = set()  # (image id, object index) of each object with a segmentation.
    for index, annotation in enumerate(
        json_streams.iter_field_items(path, "annotations", _Annotation)
    ):
        for field, known_ids in [("image_id", images), ("category_id", categories)]:
            if (value := getattr(annotation, field)) not in known_ids:
                raise GroundingError(
                    f"{path}: annotations[{index}]: the file lists no {field} {value}"
                )
        name, image_id = categories[annotation.category_id], annotation.image_id
        name = detections.validate_class_name(name, f"{path}: category {annotation.category_id}")
        if annotation.is_crowd:
            crowds[image_id].append(name)
            continue
        if annotation.segmentation:
            polygon_keys.add((image_id, len(objects[image_id])))
        objects[image_id].append((name, annotation.box))
    if crowd_count := sum(map(len, crowds.values())):
        log.warning("skipped %d crowd annotations (iscrowd)", crowd_count)
    is_label_studio = json_streams.read_value(path, "info.contributor") == "Label Studio"
    splits_and_matches = match_images(
        path, (image.file_name for image in images.values()), directory
    )
    declared_splits = _read_split_files(path)
    distinct_images = _deduplicate_images(path, images.values(), objects, crowds)
    for image in (image for image in distinct_images if image.file_name in splits_and_matches):
        (split, match), location = splits_and_matches[image.file_name], f"{path}: image {image.id}"
        split = declared_splits.get((image.id, image.file_name), split)
        image_annotations = detections.ImageAnnotations(
            image.file_name, image.size, objects[image.id], split, location, match, crowds[image.id]
        )
        if is_label_studio and match:
            are_polygons = [
                (image.id, index) in polygon_keys for index in range(len(image_annotations.objects))
            ]
            image_annotations = _correct_exif_orientation(
                image_annotations, directory.get_image_path(match), are_polygons
            )
        yield image_annotations


def read_categories(path: Path) -> list[Category]:
    """Returns the categories in file order, renumbered from 1 if any id is not an integer."""
    names = {
        category_id: unicodedata.normalize("NFC", name.strip()) or category_id
        for category_id, name in _load_categories(path).items()
    }
    try:
        return [
            Category(name=name, coco_id=int(category_id)) for category_id, name in names.items()
        ]
    except ValueError:
        return make_categories(names.values())


def _read_split_files(path: Path) -> dict[tuple[str, str], str]:
    """Maps (image id, `file_name`) to a split, from train.json and val.json next to `path`."""
    split_paths = {split: path.with_name(f"{split}.json") for split in ("train", "val")}
    if path.name not in _ALL_SPLITS_FILES or not split_paths["val"].is_file():
        return {}
    return {
        (image.id, image.file_name): split
        for split, split_path in split_paths.items()
        if split_path.is_file()
        for image in json_streams.iter_field_items(split_path, "images", CocoImage)
    }


def _deduplicate_images(
    path: Path,
    images: Iterable[CocoImage],
    objects: Mapping[str, list[tuple[str, list[float]]]],
    crowds: Mapping[str, list[str]],
) -> Iterable[CocoImage]:
    """Returns one entry per `file_name`. Label Studio writes one per annotation of a task.

    Raises:
        GroundingError: Two entries of one image differ in their size, `objects` or `crowds`.
    """

    def get_content(image: CocoImage) -> object:
        return image.size, sorted(objects.get(image.id, [])), sorted(crowds.get(image.id, []))

    by_file_name: dict[str, CocoImage] = {}
    for image in images:
        first_image = by_file_name.setdefault(image.file_name, image)
        if first_image is not image and get_content(first_image) != get_content(image):
            raise GroundingError(
                f"{path}: the image ids {first_image.id} and {image.id} are both "
                f"{image.file_name}, with different annotations; keep one. In Label Studio, "
                f"delete all but one of the task's annotations, and export again"
            )
    return by_file_name.values()


def match_images(
    path: Path, file_names: Iterable[str], directory: image_directory.ImageDirectory
) -> dict[str, tuple[str, ImageMatch | None]]:
    """Maps each of the `file_names` in `path` to its split and match, omitting missing images."""
    split = splits.infer_file_split(path)
    names = {
        file_name: ImageName.from_url(file_name)._replace(split=split) for file_name in file_names
    }
    candidate_names = {file_name: [name] for file_name, name in names.items()}
    # COCO file names are unique across directories, and RefCOCO's val images are in train2014, so
    # such a name is also tried without its split.
    for file_name in filter(detections.COCO_FILE_NAME_PATTERN.search, names):
        candidate_names[file_name].append(names[file_name]._replace(split=""))
    matches = directory.match_images(candidate_names)
    return {
        file_name: (splits.infer_image_split(names[file_name]), matches[file_name])
        for file_name in matches
    }


def _load_categories(path: Path) -> dict[str, str]:
    first_entries: dict[str, tuple[int, str]] = {}
    for index, category in enumerate(json_streams.iter_field_items(path, "categories", _Category)):
        first_index, name = first_entries.setdefault(category.id, (index, category.name))
        if name != category.name:
            raise GroundingError(
                f"{path}: the id {category.id} is {name!r} in categories[{first_index}], "
                f"and {category.name!r} in categories[{index}]"
            )
    return {category_id: name for category_id, (_, name) in first_entries.items()}


def _correct_exif_orientation(
    image_annotations: detections.ImageAnnotations, path: Path, are_polygons: Sequence[bool]
) -> detections.ImageAnnotations:
    """Corrects the size and polygons of a Label Studio image that EXIF transposes.

    Label Studio displays the image upright, but exports its size before the transposition. Its
    rectangles are in the upright frame, and its polygons are scaled to the exported size.
    """
    if not (image_annotations.size and has_exif_transpose(path)):
        return image_annotations
    width, height, size = (
        round(image_annotations.size[0]),
        round(image_annotations.size[1]),
        read_image_size(path),
    )
    if size != (height, width) and not has_swapped_sides((width, height), size):
        return image_annotations
    scale = np.array([height / width, width / height] * 2)
    objects = [
        (name, (scale * box).tolist() if is_polygon else box)
        for (name, box), is_polygon in zip(image_annotations.objects, are_polygons, strict=True)
    ]
    return image_annotations._replace(size=(height, width), objects=objects)


def load_images_by_id(path: Path, schema: type[CocoImage]) -> dict[str, Any]:
    images: dict[str, CocoImage] = {}
    for image in json_streams.iter_field_items(path, "images", schema):
        if images.setdefault(image.id, image) is not image:
            raise GroundingError(f"{path}: two images have the id {image.id}")
    return images


def save_coco_annotations(dataset: LabelledDataset, output_directory: Path) -> None:
    """Writes `dataset` in COCO format, with a copy of each image.

    Files written under `output_directory`:
        images/: The images, at their relative paths in `dataset.image_directory`. An image with a
            non-portable extension is converted to .jpg.
        annotations.json: All images and objects. An object has a pixel xywh `bbox`, an `area`, a
            `score` and, if it has a mask, an RLE `segmentation`.
        train.json, val.json: The same for each of `dataset.splits`, with the same image ids.
            Written only if `dataset.val_fraction` is non-zero.
        polygons.json: All objects as polygons with no `bbox`, for Label Studio. Written only if an
            object has a mask.

    Args:
        dataset: The images, objects and categories. Category ids are their `coco_id`.
        output_directory: An existing directory to write to.
    """
    file_names = image_copies.assign_nested_names(dataset)
    dataset.write_images(
        lambda image: image_copies.copy_image(
            dataset, image, output_directory / "images" / file_names[image.name]
        )
    )
    _write_annotation_file(
        output_directory / "annotations.json", dataset, file_names, _encode_box_and_mask
    )
    for split in dataset.splits if dataset.val_fraction else ():
        _write_annotation_file(
            output_directory / f"{split}.json", dataset, file_names, _encode_box_and_mask, split
        )
    if dataset.has_masks:
        _write_annotation_file(
            output_directory / "polygons.json", dataset, file_names, _encode_polygon
        )


def _write_annotation_file(
    path: Path,
    dataset: LabelledDataset,
    file_names: dict[str, str],
    encode_geometry: GeometryEncoder,
    split: str | None = None,
) -> None:
    """Writes one COCO JSON file with the images of `split`, or all images if `split` is None.

    Image and annotation ids start at 1, because several tools treat 0 as missing.
    """

    def is_in_split(image: LabelledImage) -> bool:
        return split in (None, dataset.get_split(image))

    annotation_ids, category_ids = (
        itertools.count(1),
        [category.coco_id for category in dataset.categories],
    )
    sections = {
        "categories": (
            {"id": category.coco_id, "name": category.name, "supercategory": ""}
            for category in dataset.categories
        ),
        "images": (
            {"id": image_id, "file_name": file_names[image.name]}
            | {"width": image.size[0], "height": image.size[1]}
            for image_id, image in enumerate(dataset.images, 1)
            if is_in_split(image)
        ),
        "annotations": (
            {
                "id": next(annotation_ids),
                "image_id": image_id,
                "category_id": category_ids[labelled_object.class_id],
            }
            | encode_geometry(labelled_object, image)
            | {"iscrowd": 0, "score": labelled_object.score}
            for image_id, (image, objects) in enumerate(dataset.iter_labels(), 1)
            if is_in_split(image)
            for labelled_object in objects
        ),
    }
    with path.open("w") as file:
        file.write('{"info": {"description": "Model-labelled by grounding-jax"}, "licenses": []')
        for name, items in sections.items():
            file.write(f',\n"{name}": ')
            file.writelines(files.stream_json_list(items))
        file.write("}\n")


def _encode_box_and_mask(labelled_object: LabelledObject, _: LabelledImage) -> dict[str, Any]:
    box = box_ops.xyxy_to_xywh(labelled_object.box)
    area = (
        masks.compute_rle_area(labelled_object.mask)
        if labelled_object.mask
        else round(box[2] * box[3], 2)
    )
    return {"bbox": box, "area": area, "segmentation": labelled_object.mask or []}


def _encode_polygon(labelled_object: LabelledObject, image: LabelledImage) -> dict[str, Any]:
    """Encodes only a polygon: Label Studio cannot read RLE, and imports a box separately."""
    return {
        "segmentation": [
            (labelled_object.compute_polygon(image.size) * image.size).round(2).ravel().tolist()
        ]
    }
