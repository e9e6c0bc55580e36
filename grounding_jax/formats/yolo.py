"""YOLO label reader and writer, compatible with Ultralytics, Roboflow, CVAT and Label Studio."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from jaxtyping import Float

from grounding_jax.errors import GroundingError
from grounding_jax.formats import (
    detections,
    image_copies,
    image_directory,
    label_files,
    split_names,
    splits,
    yolo_settings,
)
from grounding_jax.formats.categories import Category, make_categories
from grounding_jax.formats.labelled_dataset import LabelledDataset, LabelledImage, LabelledObject
from grounding_jax.io import files
from grounding_jax.io.images import read_image_size
from grounding_jax.ops import boxes as box_ops

# Matches lower-case stems.
_NON_LABEL_STEM_PATTERN = re.compile(r"(readme|license).*|classes|trainval|default")
# Matches the start of a label file.
_LABEL_LINE_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\d\S*([ \t]+[-+.\deE]+){4}")
_MAX_NORMALISED_COORDINATE = 1.5  # Normalised coordinates may slightly exceed [0, 1].
_TRIANGLE_VALUE_COUNT = 6  # A box with a score and a track id also has 6 values.

MARKER = "data.yaml"  # The directory entry that identifies the format.
DEFAULT_VAL_FRACTION = 0.2  # YOLO trainers require a val split, conventionally 20%.


class _LabelLine(NamedTuple):
    location: str
    name: str
    values: list[float]


def load_yolo_annotations(
    source: Path, directory: image_directory.ImageDirectory
) -> Iterator[detections.ImageAnnotations]:
    """Loads YOLO label files, and matches them to the images in `directory`.

    A line has a class id and normalised coordinates: a cxcywh box, optionally followed by a score
    and a track id or by keypoints, or a polygon, which gives its bounding box. Image sizes are read
    from the image files. Class names and splits come from `YoloSettings`. Undeclared splits come
    from directory names, and default to train.

    Args:
        source: The export root or its labels directory. Every label file under it is read.
        directory: The directory to search for the images.

    Yields:
        The annotations of each label file, with pixel xyxy boxes clipped to the image. Files whose
            image is missing are skipped with a warning. Then each background image, which is in a
            list file but has no label file, with no objects.

    Raises:
        GroundingError: There are no class names, label files or matching images, the settings are
            invalid, an image match is ambiguous, or a line is malformed, ambiguous, in pixels or
            has an unknown class id.
    """
    export_root, resolved_source = label_files.find_export_root(source), source.resolve()
    paths = _list_paths(source)
    settings = yolo_settings.YoloSettings(export_root, paths)
    is_label_by_path = {
        path: _is_label_file(path, export_root) for path in paths if path.suffix.lower() == ".txt"
    }
    declarations = settings.list_split_declarations(
        [path for path in is_label_by_path if not is_label_by_path[path]]
    )
    list_files = {declaration.list_file for declaration in declarations}
    candidate_names = {
        path: label_files.list_candidate_names(
            path.relative_to(export_root).with_suffix(""), "images"
        )
        for path, is_label in is_label_by_path.items()
        if is_label and path not in list_files and path.is_relative_to(resolved_source)
    }
    if not candidate_names:
        raise GroundingError(f"{source}: has no label files, which end in .txt")
    matches = {
        path: match
        for path, match in label_files.match_images(candidate_names, export_root, directory).items()
        if match
    }
    if not matches:
        raise GroundingError(f"{source}: YOLO's boxes need their images' sizes; give --images")
    primary_names = {path: names[0] for path, names in candidate_names.items()}
    assignment = splits.assign_splits(primary_names, declarations, export_root)
    # An image is not a background image if a label file with its stem failed to match.
    unpaired_stems = {name.stem for path, name in primary_names.items() if path not in matches}
    backgrounds = directory.match_remaining_images(
        (name for name in assignment.backgrounds if name.stem not in unpaired_stems),
        matches.values(),
    )
    directory.warn_about_unlabelled([*matches.values(), *backgrounds.values()])
    lines = {path: list(_parse_label_file(path, settings.get_classes(path))) for path in matches}
    line_formats = _collect_line_formats(
        line for file_lines in lines.values() for line in file_lines
    )
    for path, match in matches.items():
        size = read_image_size(directory.get_image_path(match))
        objects = [(line.name, _decode_box(line, line_formats, size)) for line in lines[path]]
        split = assignment.by_label_file[path]
        yield detections.ImageAnnotations(
            match.image.raw_path, size, objects, split, str(path), match
        )
    for name, match in backgrounds.items():
        path, split = directory.get_image_path(match), assignment.backgrounds[name]
        yield detections.ImageAnnotations(
            match.image.raw_path, read_image_size(path), [], split, str(path), match
        )


def read_categories(source: Path) -> list[Category]:
    """Returns the classes in the order of their ids."""
    settings = yolo_settings.YoloSettings(label_files.find_export_root(source), _list_paths(source))
    return make_categories(settings.list_class_names())


def _list_paths(source: Path) -> list[Path]:
    """Returns the files under `source`, and those directly in its export root."""
    export_root, resolved_source = label_files.find_export_root(source), source.resolve()
    return [
        path
        for path in files.walk_files(export_root)
        if path.parent == export_root or path.is_relative_to(resolved_source)
    ]


def _is_label_file(path: Path, export_root: Path) -> bool:
    """Returns whether `path` is a label file, as opposed to a list file or a README.

    An image may be named test.jpg, so a file with a reserved stem is classified by its content.
    """
    if not (
        _NON_LABEL_STEM_PATTERN.fullmatch(path.stem.lower()) or split_names.parse_split(path.stem)
    ):
        return True
    with files.wrap_read_errors(path):
        content = path.read_bytes()
    return (
        bool(_LABEL_LINE_PATTERN.match(content)) if content.strip() else path.parent != export_root
    )


def _parse_label_file(path: Path, classes: yolo_settings.ClassList) -> Iterator[_LabelLine]:
    for line_number, line in enumerate(files.read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        location = f"{path}:{line_number}"
        try:
            class_id, *values = map(float, line.split())
        except ValueError:
            raise GroundingError(
                f"{location}: must be numbers, with spaces between and decimal points"
            ) from None
        if class_id not in classes.names:
            raise GroundingError(
                f"{location}: the class {class_id:g} is not one of the {len(classes.names)} names"
            )
        name = detections.validate_class_name(*classes.names[int(class_id)])
        yield _LabelLine(location, name, values[:4] if classes.has_keypoints else values)


def _collect_line_formats(lines: Iterable[_LabelLine]) -> set[str]:
    """Returns which of the formats "polygon" and "tracked" occur unambiguously in `lines`."""
    return {
        line_format
        for line in lines
        if (line_format := _infer_line_format(line.values)) in ("polygon", "tracked")
    }


def _infer_line_format(values: Sequence[float]) -> str:
    """Returns "box", "polygon", "tracked" or "either" for the `values` after the class id.

    A track id is an integer, but 0 and 1 are also valid coordinates, at the image's edges.
    """
    if len(values) != _TRIANGLE_VALUE_COUNT:
        return "polygon" if len(values) > _TRIANGLE_VALUE_COUNT else "box"
    if not values[-1].is_integer():
        return "polygon"
    return "either" if values[-1] in (0, 1) else "tracked"


def _decode_box(line: _LabelLine, line_formats: set[str], size: tuple[int, int]) -> list[float]:
    """Returns the pixel xyxy box of a `line` with a cxcywh box or a polygon.

    A box may be followed by a score and a track id. `line_formats` resolves an ambiguous line.
    """
    values, line_format = line.values, _infer_line_format(line.values)
    if line_format == "either":
        if len(line_formats) != 1:
            raise GroundingError(
                f"{line.location}: could be a triangle, or a box with a score and a track id; "
                f"remove the last two numbers of a box, or repeat those of a triangle"
            )
        [line_format] = line_formats
    if len(values) < 4 or (line_format == "polygon" and len(values) % 2):
        raise GroundingError(
            f"{line.location}: the {len(values)} numbers after the class are not a box or polygon"
        )
    if line_format == "polygon":
        box = box_ops.compute_enclosing_box(np.tile(np.reshape(values, (-1, 2)), 2))
    else:
        box = box_ops.cxcywh_to_xyxy(np.array(values[:4]))
    if not np.abs(box).max() <= _MAX_NORMALISED_COORDINATE:
        raise GroundingError(
            f"{line.location}: YOLO's coordinates run from 0 to 1, and are not pixels"
        )
    return (box.clip(0, 1) * (size * 2)).tolist()


def save_yolo_annotations(dataset: LabelledDataset, output_directory: Path) -> None:
    """Writes `dataset` in the Ultralytics YOLO format, with a copy of each image.

    Files written under `output_directory`, for each of `dataset.splits`:
        images/<split>/: The images, named by `image_copies.assign_flat_names`.
        labels/<split>/<stem>.txt: One line per object: the 0-based class id, then a normalised
            cxcywh box, or a normalised polygon if the object has a mask. Empty for an image with no
            objects. Scores are not written.
        data.yaml: A single file with each split's image directory and the class `names`.

    Args:
        dataset: The images, objects and categories.
        output_directory: The directory to write to.

    Raises:
        FileExistsError: labels/<split>/ already exists.
    """
    file_names = image_copies.assign_flat_names(dataset)
    for split in dataset.splits:
        (output_directory / "labels" / split).mkdir(parents=True)

    def write_image(image: LabelledImage, objects: list[LabelledObject]) -> None:
        path = Path(dataset.get_split(image), file_names[image.name])
        image_copies.copy_image(dataset, image, output_directory / "images" / path)
        lines = [
            " ".join(
                [
                    str(labelled_object.class_id),
                    *(f"{x:.6f}" for x in _encode_coordinates(labelled_object, image.size)),
                ]
            )
            + "\n"
            for labelled_object in objects
        ]
        (output_directory / "labels" / path.with_suffix(".txt")).write_text("".join(lines))

    dataset.write_images(write_image, dataset.iter_object_lists())
    split_directories = {split: f"images/{split}" for split in dataset.splits}
    # `nc` is omitted, because CVAT would parse it as a split.
    fields = split_directories | {"names": dataset.classes}
    (output_directory / "data.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))


def _encode_coordinates(
    labelled_object: LabelledObject, size: tuple[int, int]
) -> Float[np.ndarray, " coordinates"]:
    if labelled_object.mask is None:
        return box_ops.xyxy_to_cxcywh(np.divide(labelled_object.box, size * 2))
    return labelled_object.compute_polygon(size).ravel()
