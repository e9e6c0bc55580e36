"""Writes the output of `predict` in the COCO detection results format, for pycocotools."""

import collections
import logging
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from grounding_jax.formats import annotations
from grounding_jax.io import files, validation
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text import spans
from grounding_jax.text.class_names import make_queries

_COCO_ID_PATTERN = re.compile(
    r"(coco/)?(?P<id>[0-9]{1,18})|(.*[/\\])?(COCO_\w+_)?(?P<file>[0-9]{12})\.\w+", re.IGNORECASE
)
_WRITTEN_COUNT_KEY = "written"

log = logging.getLogger(__name__)


class _Category(pydantic.BaseModel):
    id: int
    name: str


class _Image(pydantic.BaseModel):
    id: int | str
    file_name: str = ""


class _Instances(pydantic.BaseModel):
    categories: list[_Category]
    images: list[_Image] = []


class CocoIds:
    """The category and image ids of a COCO instances file."""

    def __init__(self, path: Path) -> None:
        instances = validation.parse_value(_Instances, files.read_json(path), str(path))
        # In a converted export, the sentence text is the query for the class name.
        queries = make_queries(x.name for x in instances.categories)
        self.categories = {
            spans.normalize_text(queries[x.name]): x.id for x in instances.categories
        }
        self.categories |= {spans.normalize_text(x.name): x.id for x in instances.categories}
        self._image_ids = {image.id for image in instances.images}
        self._images_by_file_name = collections.defaultdict(list)
        self._parent_directories: set[tuple[str, ...]] = set()
        for image in instances.images:
            parts = _split_path(image.file_name)
            self._parent_directories.add(tuple(parts[-2:-1]))
            self._images_by_file_name[parts[-1]].append((parts, image.id))

    def get_image_id(self, result: dict[str, Any]) -> int | str | None:
        """Returns the image id of `result`, or None if it is unknown or ambiguous.

        Matches by file name, and breaks ties by the parent directories.
        """
        parts, parsed_id = _split_path(str(result.get("image", ""))), _parse_image_id(result)
        candidates = self._images_by_file_name.get(parts[-1], []) if parts[-1] else []
        # If the instances file has this parent directory, the image must be in it.
        if (parent := parts[-2:-1]) and tuple(parent) in self._parent_directories:
            candidates = [entry for entry in candidates if entry[0][-2:-1] == parent]
        if not candidates:
            return parsed_id if not self._image_ids or parsed_id in self._image_ids else None

        def compute_similarity(other_parts: list[str]) -> tuple[int, int]:
            return sum(map(operator.eq, parts[::-1], other_parts[::-1])), -len(other_parts)

        max_similarity = max(compute_similarity(entry_parts) for entry_parts, _ in candidates)
        best_ids = {
            image_id
            for entry_parts, image_id in candidates
            if compute_similarity(entry_parts) == max_similarity
        }
        return best_ids.pop() if len(best_ids) == 1 else None


def get_categories_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.stem}.categories.json")


def save_coco_results(results_path: Path, output_path: Path, ids: CocoIds | None) -> None:
    """Converts the output of `predict` to a COCO results file.

    Boxes with no image id or no category id are skipped with a warning.

    Args:
        results_path: The JSON Lines file that `predict` wrote.
        output_path: The JSON file to write.
        ids: The category and image ids. If None, the labels are numbered in alphabetical order, and
            written to `get_categories_path(output_path)`.
    """
    categories = (
        ids.categories
        if ids
        else _assign_category_ids(results_path, get_categories_path(output_path))
    )
    counts: collections.Counter[str] = collections.Counter()
    with (
        files.write_atomically(output_path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.writelines(
            files.stream_json_list(_iter_detections(results_path, ids, categories, counts))
        )
    if not counts.pop(_WRITTEN_COUNT_KEY, 0):
        log.warning("%s: has no detections, and pycocotools cannot load an empty list", output_path)
    for reason, count in counts.items():
        log.warning("%s: skipped %d boxes %s", output_path, count, reason)


def _assign_category_ids(results_path: Path, categories_path: Path) -> dict[str, int]:
    names = {
        spans.normalize_text(grounding["label"])
        for _, groundings in _iter_groundings(results_path)
        for grounding in groundings
    }
    categories = {name: category_id for category_id, name in enumerate(sorted(names), 1)}
    entries = [{"id": category_id, "name": name} for name, category_id in categories.items()]
    files.write_json(categories_path, {"categories": entries})
    log.info("listed the %d categories in %s", len(entries), categories_path)
    return categories


def _iter_groundings(results_path: Path) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Yields each result with the groundings of all its sentences."""
    for result in (line.parse_json() for line in annotations.iter_lines(results_path)):
        yield (
            result,
            [
                grounding
                for sentence in result.get("sentences", ())
                for grounding in sentence["groundings"]
            ],
        )


def _iter_detections(
    results_path: Path,
    ids: CocoIds | None,
    categories: dict[str, int],
    counts: collections.Counter[str],
) -> Iterator[dict[str, Any]]:
    for result, groundings in _iter_groundings(results_path):
        image_id = ids.get_image_id(result) if ids else _parse_image_id(result)
        for grounding in groundings:
            category_id = categories.get(spans.normalize_text(grounding["label"]))
            if image_id is None and _parse_image_id(result) is None:
                counts["whose record has no id and no image"] += 1
            elif image_id is None:
                counts["whose image is not in --categories, or is ambiguous"] += 1
            elif category_id is None:
                counts["whose phrase is no category's name"] += 1
            else:
                counts[_WRITTEN_COUNT_KEY] += 1
                box = box_ops.xyxy_to_xywh(grounding["box"])
                fields = {"bbox": box, "score": grounding["score"], "phrase": grounding["label"]}
                yield {"image_id": image_id, "category_id": category_id, **fields}


def _split_path(name: str) -> list[str]:
    return re.split(r"[/\\]", spans.normalize_text(name))


def _parse_image_id(result: dict[str, Any]) -> int | str | None:
    """Returns 42 for "coco/42", "42" and "x/000000000042.jpg", and any other name unchanged."""
    name = result.get("id", result.get("image"))
    match = _COCO_ID_PATTERN.fullmatch(str(name))
    return int(match["id"] or match["file"]) if match else name
