"""Converter for the refer layout of RefCOCO, RefCOCO+, RefCOCOg, RefCLEF and gRefCOCO.

The layout is refs(<scheme>).p or grefs(<scheme>).json, and instances.json. An image's annotated
objects become its regions, so that both of DGA's protocols can be prepared.
"""

import collections
import logging
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import pydantic

from grounding_jax.errors import GroundingError
from grounding_jax.formats import json_streams
from grounding_jax.formats.annotations import Record
from grounding_jax.io import files, validation
from grounding_jax.text import spans

Id = int | str

log = logging.getLogger("grounding_jax.data_prep")


class _Sentence(pydantic.BaseModel):
    sent: str = ""
    raw: str = ""


class _Ref(pydantic.BaseModel):
    ann_id: Id | list[Id]
    image_id: Id
    split: str
    sentences: list[_Sentence]

    @property
    def targets(self) -> list[Id]:
        """The target annotation ids. gRefCOCO allows several, or none, which it stores as -1."""
        annotation_ids = self.ann_id if isinstance(self.ann_id, list) else [self.ann_id]
        return [annotation_id for annotation_id in annotation_ids if annotation_id != -1]

    @property
    def splits(self) -> list[str]:
        """RefCLEF's testAB is in both testA and testB."""
        letters = re.fullmatch("test([ABC]{2,})", self.split)
        return (
            [self.split, *(f"test{letter}" for letter in letters[1])] if letters else [self.split]
        )


class _Image(pydantic.BaseModel):
    id: Id
    file_name: str
    width: int
    height: int


class _Object(pydantic.BaseModel):
    id: Id
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False

    @property
    def box(self) -> list[float]:
        x, y, width, height = self.bbox
        return [round(side, 2) for side in (x, y, x + width, y + height)]


class _Category(pydantic.BaseModel):
    id: Id
    name: str


class _Instances(pydantic.BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]


class _RestrictedUnpickler(pickle.Unpickler):
    """Unpickles only lists, dicts, strings and numbers. It loads no class, so no code can run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"it asks for {module}.{name}, where only plain data is allowed"
        )


def convert_dataset(source: Path, scheme: str | None) -> Iterator[Record]:
    """Converts one dataset in the refer layout.

    Args:
        source: The dataset's directory, such as refcoco/.
        scheme: The split scheme, such as "unc". May be None if `source` has only one.

    Yields:
        One record per image and split.

    Raises:
        GroundingError: A file is missing or invalid, `scheme` selects no refs file, or a ref's
            image or object is not in instances.json.
    """
    refs_path, instances_path = _find_refs_file(source, scheme), source / "instances.json"
    refs = _read_refs(refs_path)
    instances = validation.parse_value(
        _Instances, files.read_json(instances_path), str(instances_path)
    )
    images = {image.id: image for image in instances.images}
    labels = {category.id: category.name for category in instances.categories}
    objects_by_image = collections.defaultdict(list)
    for obj in instances.annotations:
        objects_by_image[obj.image_id].append(obj)
    # Under RefCOCOg's google scheme, one image has refs in two splits. It gets a record in each.
    ref_groups = collections.defaultdict(list)
    for ref in refs:
        for split in ref.splits:
            ref_groups[ref.image_id, split].append(ref)

    skipped_count = 0
    for (image_id, split), image_refs in ref_groups.items():
        location = f"{refs_path}: image {image_id}"
        object_ids = {obj.id for obj in objects_by_image[image_id]}
        if image_id not in images or not all(
            object_ids.issuperset(ref.targets) for ref in image_refs
        ):
            raise GroundingError(
                f"{location}: the image or one of its objects is not in {instances_path}"
            )
        image = images[image_id]
        visible_objects = [obj for obj in objects_by_image[image_id] if _is_visible(obj, image)]
        sentences = [
            sentence for ref in image_refs for sentence in _build_sentences(ref, visible_objects)
        ]
        skipped_count += sum(len(ref.sentences) for ref in image_refs) - len(sentences)
        fields = {
            "id": f"{'coco' if 'coco' in image.file_name.lower() else 'saiapr'}/{image_id}",
            "image": image.file_name,
            "split": re.sub(r"\W", "_", split),
            "width": image.width,
            "height": image.height,
            "sentences": sentences,
            "regions": [
                {"box": obj.box, "label": labels.get(obj.category_id, ""), "crowd": obj.iscrowd}
                for obj in visible_objects
            ],
        }
        yield validation.parse_value(Record, fields, location)
    if skipped_count:
        log.warning("skipped %d expressions that are blank, or whose box is empty", skipped_count)


def _is_visible(obj: _Object, image: _Image) -> bool:
    x1, y1, x2, y2 = obj.box
    return max(x1, 0) < min(x2, image.width) and max(y1, 0) < min(y2, image.height)


def _build_sentences(ref: _Ref, visible_objects: list[_Object]) -> Iterator[dict[str, Any]]:
    region_indices = [index for index, obj in enumerate(visible_objects) if obj.id in ref.targets]
    target: dict[str, Any] = {"boxes": [visible_objects[index].box for index in region_indices]}
    if not ref.targets:
        target = {"absent": True}
    elif len(region_indices) == 1:
        target["region"] = region_indices[0]
    for sentence in ref.sentences if region_indices or not ref.targets else ():
        if text := sentence.sent.strip() or sentence.raw.strip():
            yield {"text": text, "phrases": [{"span": (0, len(text)), **target}]}


def _find_refs_file(source: Path, scheme: str | None) -> Path:
    matches = (
        re.fullmatch(r"g?refs\((.+)\)\.(p|json)", path.name, re.IGNORECASE)
        for path in source.iterdir()
    )
    path_by_scheme = {
        spans.normalize_text(match[1]): source / match[0] for match in matches if match
    }
    scheme_names = ", ".join(sorted(path_by_scheme))
    if not path_by_scheme:
        raise GroundingError(
            f"{source}: has no refs(<scheme>).p; "
            "--source is one dataset's directory, such as refcoco/"
        )
    if scheme is None and len(path_by_scheme) > 1:
        raise GroundingError(
            f"{source}: has several split schemes; give --split-by with one of {scheme_names}"
        )
    if scheme is not None and spans.normalize_text(scheme) not in path_by_scheme:
        raise GroundingError(f"{source}: has no split scheme {scheme!r}, only {scheme_names}")
    return path_by_scheme[spans.normalize_text(scheme or scheme_names)]


def _read_refs(path: Path) -> list[_Ref]:
    if path.suffix.lower() == ".json":
        return list(json_streams.iter_array_items(path, _Ref))
    with files.wrap_read_errors(path), path.open("rb") as file:
        try:
            refs = _RestrictedUnpickler(file, encoding="utf-8", errors="replace").load()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise GroundingError(f"{path}: cannot read the pickle: {error}") from None
    return validation.parse_value(pydantic.RootModel[list[_Ref]], refs, str(path)).root
