"""Converts the labelled boxes that the COCO, VOC and YOLO readers load to annotation records."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from grounding_jax.errors import GroundingError
from grounding_jax.formats import image_directory
from grounding_jax.formats.annotations import Record
from grounding_jax.formats.image_index import ImageMatch
from grounding_jax.formats.image_names import strip_layout_directories
from grounding_jax.io import validation
from grounding_jax.text.class_names import make_queries, make_query

# The phrase type of a category that also has instances without a box. `compose` reads it.
CROWD = "crowd"
# Matches the image file names of COCO 2014 and COCO 2017.
COCO_FILE_NAME_PATTERN = re.compile(r"(?i)(?:COCO_[a-z]+\d{4}_|^|/)(\d{12})\.jpg$")

log = logging.getLogger(__name__)


class ImageAnnotations(NamedTuple):
    """The labelled boxes of one image, independent of the file format."""

    name: str
    size: tuple[float, float] | None  # Some tools omit it, or write zeros.
    objects: Sequence[tuple[str, Sequence[float]]]  # (class name, pixel xyxy box).
    split: str
    location: str
    match: ImageMatch | None = None
    crowd_classes: Sequence[str] = ()  # The classes with a crowd annotation.


def build_records(
    annotations: Iterable[ImageAnnotations], directory: image_directory.ImageDirectory | None = None
) -> Iterator[Record]:
    """Yields a record per image, with a region per object and a sentence per class.

    Each sentence targets the boxes of its class. Boxes with no area are skipped with a warning.
    """
    empty_box_locations: list[str] = []
    annotations = list(annotations)
    queries = make_queries(
        name for image in annotations for name in [*image.crowd_classes, *dict(image.objects)]
    )
    for image in annotations:
        regions, boxes_by_query = [], collections.defaultdict(list)
        names_by_query = {
            queries[name]: name.strip() for name in [*image.crowd_classes, *dict(image.objects)]
        }
        for name, coordinates in image.objects:
            x1, y1, x2, y2 = (round(value, 2) for value in coordinates)
            if x1 == x2 or y1 == y2:  # An accidental click in a labelling tool.
                empty_box_locations.append(image.location)
                continue
            box = [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]
            regions.append({"box": box, "label": name.strip()})
            boxes_by_query[queries[name]].append(box)
        fields: dict[str, Any] = {
            "split": image.split,
            **resolve_id_and_image(image.name, image.match, directory),
        }
        if image.size and min(image.size) > 0:
            fields |= {"width": image.size[0], "height": image.size[1]}
        phrases: dict[str, dict[str, Any]] = {
            query: {"boxes": boxes_by_query[query]} for query in boxes_by_query
        }
        for name in image.crowd_classes:
            phrases.setdefault(queries[name], {})["types"] = [CROWD]
        sentences = [
            {
                "text": query,
                "phrases": [
                    {"span": (0, len(query)), "bare_name": names_by_query[query], **phrase}
                ],
            }
            for query, phrase in phrases.items()
        ]
        yield validation.parse_value(
            Record, fields | {"sentences": sentences, "regions": regions}, image.location
        )
    warn_about_skipped({"boxes with no area": empty_box_locations})


def resolve_id_and_image(
    name: str,
    match: ImageMatch | None,
    directory: image_directory.ImageDirectory | None,
    source: str | None = None,
) -> dict[str, str | None]:
    """Returns a record's `id` and `image`. With no `directory`, `name` is left unresolved."""
    if directory is None:
        return {"id": derive_image_id(name, source), "image": name}
    if match is None:
        *directories, file_name = name.replace("\\", "/").split("/")
        return {
            "id": derive_image_id(
                "/".join([*strip_layout_directories(directories), file_name]), source
            ),
            "image": None,
        }
    derived_id = derive_image_id(name, source)
    image_id = (
        directory.get_image_id(match) if derived_id == name.replace("\\", "/") else derived_id
    )
    return {"id": image_id, "image": str(directory.get_image_path(match))}


def validate_class_name(name: str, location: str) -> str:
    if not make_query(name):
        raise GroundingError(f"{location}: the class has an empty name; give it one")
    return unicodedata.normalize("NFC", name.strip())


def warn_about_skipped(locations_by_description: dict[str, list[str]]) -> None:
    """Logs a warning with the count and first location of each type of skipped item."""
    for description, locations in locations_by_description.items():
        if locations:
            log.warning("skipped %d %s, the first at %s", len(locations), description, locations[0])


def derive_image_id(name: str, source: str | None = None) -> str:
    """Returns the id that the COCO or Flickr30K converter gives an image, or else `name`.

    Flickr30K's file stems are numbers of 5 to 10 digits, and COCO's are padded to 12. `source` is
    the name of a captions file. If it is None, no Flickr30K id is derived.
    """
    name = name.replace("\\", "/")
    if coco_match := COCO_FILE_NAME_PATTERN.search(name):
        return f"coco/{int(coco_match[1])}"
    flickr_match = re.search(r"(?i)(?:^|/)([1-9]\d{4,9})\.jpg$", name)
    # Visual Genome's file stems are also numbers, of up to 7 digits.
    if (
        flickr_match
        and source is not None
        and (len(flickr_match[1]) > 7 or "flickr" in f"{source} {name}".lower())
    ):
        return f"flickr30k/{flickr_match[1]}"
    return name


def enclose_rotated_box(box: Sequence[float], degrees: float) -> list[float]:
    """Returns the axis-aligned box that encloses the xyxy `box` rotated by `degrees`.

    CVAT stores a rotated rectangle as its unrotated box and an angle.
    """
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height, centre_x, centre_y = x2 - x1, y2 - y1, (x1 + x2) / 2, (y1 + y2) / 2
    half_width, half_height = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return [
        centre_x - half_width,
        centre_y - half_height,
        centre_x + half_width,
        centre_y + half_height,
    ]
