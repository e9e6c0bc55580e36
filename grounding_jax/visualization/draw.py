"""Draws labelled bounding boxes, masks and arrows on an image, with Pillow."""

import cmath
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image, ImageDraw, ImageFont

from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import Box

# The Okabe-Ito palette, which is colour-blind safe. Black text is legible on each colour.
COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#CC79A7", "#D55E00")
WHITE_INDEX = -1  # The colour index for marks that belong to no phrase.
_MASK_OPACITY = 115  # Out of 255, so that the object remains visible.
# Pillow's default font covers only ASCII.
_FONT_PATH = Path(__file__).parent / "font/DejaVuSansCondensed.ttf"
_MIN_SOLID_STRENGTH = 0.5  # A box of lower strength is dashed, as on the HTML pages.
_DASH_LENGTH, _DASH_PERIOD = 4, 7  # In multiples of the line width.
_OCCLUSION_THRESHOLD = 0.15  # A label occludes a box if it covers more than this fraction of it.
# The cost of each offset step between a label and its box. Fully occluding a box costs 1.
_LABEL_OFFSET_COST = 0.05
_MAX_LABEL_OFFSET = 4  # In offset steps, each of one label height.
IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}

MaskOverlay = tuple[Bool[np.ndarray, "height width"], int]  # A mask and its colour index.


class Mark(NamedTuple):
    box: Box
    label: str
    colour_index: int  # An index into `COLOURS`, or `WHITE_INDEX`.
    short_label: str = ""  # Replaces `label` where there is not enough space.
    strength: float = 1


class Arrow(NamedTuple):
    line: Box  # From x1, y1 to x2, y2.
    strength: float


def get_image_format(path: Path) -> str:
    """Returns the Pillow format for the suffix of `path`, and raises if it is unsupported."""
    if path.suffix.lower() not in IMAGE_FORMATS:
        raise GroundingError(f"{path}: an image's name must end in {', '.join(IMAGE_FORMATS)}")
    return IMAGE_FORMATS[path.suffix.lower()]


def save_image(image: Image.Image, path: Path) -> None:
    with files.write_atomically(path) as temporary_path:
        image.save(temporary_path, get_image_format(path), quality=92)


def draw_boxes(
    image: Image.Image,
    marks: Sequence[Mark],
    arrows: Sequence[Arrow] = (),
    *,
    frame_size: tuple[int, int] | None = None,
    spotlight: bool = False,
    masks: Iterable[MaskOverlay] = (),
) -> Image.Image:
    """Draws boxes with their labels, and any arrows and masks.

    Args:
        image: The image, which is not modified.
        marks: The boxes to draw.
        arrows: The arrows to draw.
        frame_size: The width and height of the coordinate frame of `marks` and `arrows`. Defaults
            to the size of `image`.
        spotlight: Whether to dim the image outside the boxes.
        masks: The masks to overlay, each with its colour index.

    Returns:
        An annotated copy of `image`.
    """
    scale = np.tile(np.divide(image.size, frame_size or image.size), 2)
    marks = [mark._replace(box=tuple(scale * mark.box)) for mark in marks]
    canvas = _dim_background(image, marks) if spotlight else image.copy()
    for mask, colour_index in masks:
        alpha = Image.fromarray(mask * np.uint8(_MASK_OPACITY)).resize(image.size)
        canvas.paste(get_colour(colour_index), mask=alpha)
    drawer, font_size = (
        ImageDraw.Draw(canvas),
        max(11, round((image.width * image.height) ** 0.5 / 30)),
    )
    for mark in marks:
        line_width = max(2, round(font_size / 5 * (0.4 + 0.6 * mark.strength)))
        # Pillow draws the outline inside the box, where it would cover a small object.
        outline_box = np.add(
            mark.box, np.multiply([-1, -1, 1, 1], line_width * _is_small(mark.box, font_size))
        )
        if mark.strength < _MIN_SOLID_STRENGTH:
            _draw_dashed_box(drawer, outline_box, get_colour(mark.colour_index), line_width)
        else:
            drawer.rectangle(
                outline_box.tolist(), outline=get_colour(mark.colour_index), width=line_width
            )
    for arrow in arrows:
        x1, y1, x2, y2 = scale * arrow.line
        _draw_arrow(
            drawer, complex(x1, y1), complex(x2, y2), font_size * (0.1 + 0.15 * arrow.strength)
        )
    _draw_labels(canvas, marks, font_size)
    return canvas


@functools.cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Loads the bundled font, which covers Latin, Greek and Cyrillic."""
    return ImageFont.truetype(_FONT_PATH, size)


def normalise_text(text: str) -> str:
    """Returns `text` on one line, in Unicode NFC, without invisible format characters."""
    characters = unicodedata.normalize("NFC", re.sub(r"\s+", " ", text))
    return "".join(character for character in characters if unicodedata.category(character) != "Cf")


def wrap_text(text: str, font_size: int, max_width: float) -> list[str]:
    """Wraps `text` to `max_width` pixels. A longer word is broken at any character."""
    lines = [""]
    for word in re.findall(r"\S+ ?", normalise_text(text)):
        for piece in [word] if load_font(font_size).getlength(word) <= max_width else word:
            if (
                lines[-1]
                and load_font(font_size).getlength(f"{lines[-1]}{piece}".rstrip()) > max_width
            ):
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


def get_colour(colour_index: int) -> str:
    return "white" if colour_index == WHITE_INDEX else COLOURS[colour_index % len(COLOURS)]


def _dim_background(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    brightness = Image.new("L", image.size, 130)
    for mark in sorted(marks, key=lambda mark: mark.strength):
        ImageDraw.Draw(brightness).rectangle(mark.box, round(130 + 125 * mark.strength))
    return Image.composite(image, Image.new("RGB", image.size), brightness)


def _draw_arrow(drawer: ImageDraw.ImageDraw, tail: complex, tip: complex, width: float) -> None:
    """Draws a white arrow with a black outline, which is visible on any background."""
    head_vector = cmath.rect(4 * width, cmath.phase(tail - tip))
    head_points = [tip + head_vector * cmath.rect(1, angle) for angle in (-0.5, 0.5)]
    for fill, extra_width in [("black", 3), ("white", 0)]:
        for end in (tail, *head_points):
            drawer.line((end.real, end.imag, tip.real, tip.imag), fill, round(width) + extra_width)


def _draw_dashed_box(
    drawer: ImageDraw.ImageDraw, box: Float[np.ndarray, "4"], fill: str, width: int
) -> None:
    x1, y1, x2, y2 = box.tolist()
    for x in np.arange(x1, x2, _DASH_PERIOD * width).tolist():
        for y in (y1, y2):
            drawer.line((x, y, min(x + _DASH_LENGTH * width, x2), y), fill, width)
    for y in np.arange(y1, y2, _DASH_PERIOD * width).tolist():
        for x in (x1, x2):
            drawer.line((x, y, x, min(y + _DASH_LENGTH * width, y2)), fill, width)


def _is_small(box: Box, font_size: int) -> bool:
    return min(box[2] - box[0], box[3] - box[1]) < 2 * font_size


def _draw_labels(image: Image.Image, marks: Sequence[Mark], font_size: int) -> None:
    """Draws each label next to its box, with a leader line if it is offset from the box."""
    boxes, occupied_boxes = np.reshape([mark.box for mark in marks], (-1, 4)), np.zeros((0, 4))
    placed_labels = []
    for mark in (mark for mark in marks if mark.label):
        label_image = _render_label(mark, font_size, image.size)
        label_box, is_offset = _find_label_position(
            label_image.size, mark.box, image.size, boxes, occupied_boxes
        )
        if is_offset:
            centre = (label_box[:2] + label_box[2:]) / 2
            line = [*centre.tolist(), *centre.clip(mark.box[:2], mark.box[2:]).tolist()]
            ImageDraw.Draw(image).line(line, get_colour(mark.colour_index), 2)
        placed_labels.append((label_image, (int(label_box[0]), int(label_box[1]))))
        occupied_boxes = np.concatenate([occupied_boxes, label_box[None]])
    for label_image, corner in placed_labels:
        image.paste(label_image, corner)


def _render_label(mark: Mark, font_size: int, image_size: tuple[int, int]) -> Image.Image:
    """Renders the label on its colour, wrapped and if necessary scaled to fit `image_size`."""
    margin = font_size // 4
    lines = "\n".join(wrap_text(mark.label, font_size, image_size[0] - 2 * margin))
    drawer = ImageDraw.Draw(Image.new("RGB", (1, 1)))
    left, top, right, bottom = map(
        round, drawer.multiline_textbbox((0, 0), lines, load_font(font_size))
    )
    label_size = right - left + 2 * margin, bottom - top + 2 * margin
    label_image = Image.new("RGB", label_size, get_colour(mark.colour_index))
    ImageDraw.Draw(label_image).multiline_text(
        (margin - left, margin - top), lines, "black", load_font(font_size)
    )
    label_image.thumbnail(image_size)
    return label_image


def _find_label_position(
    label_size: tuple[int, int],
    box: Box,
    image_size: tuple[int, int],
    boxes: Float[np.ndarray, "marks 4"],
    occupied_boxes: Float[np.ndarray, "labels 4"],
) -> tuple[Float[np.ndarray, "4"], bool]:
    """Returns the nearest label box that occludes no label or small box, and an offset flag."""
    (width, height), (x1, y1, x2, y2) = label_size, box
    corners, offsets = [], []
    for offset in range(_MAX_LABEL_OFFSET + 1):
        gap = offset * height
        rows = [y1 - height - gap, y2 + gap] if offset else [y1 - height, y1, y2, y2 - height]
        positions = [(x, y) for y in rows for x in (x1, x2 - width)]
        positions += [(x, y) for x in (x2 + gap, x1 - width - gap) for y in (y1, y2 - height)]
        corners += positions
        offsets += [offset] * len(positions)
    clipped_corners = np.clip(corners, 0, np.subtract(image_size, label_size)).round()
    candidate_boxes = np.concatenate([clipped_corners, clipped_corners + label_size], axis=1)
    box_occlusion = box_ops.intersection(candidate_boxes[:, None], boxes) / box_ops.area(
        boxes
    ).clip(1)
    label_overlap = box_ops.intersection(candidate_boxes[:, None], occupied_boxes).sum(1) / (
        width * height
    )
    # Any overlap with another label costs more than the largest offset.
    overlap_costs = label_overlap + (label_overlap > 0) * _LABEL_OFFSET_COST * (
        _MAX_LABEL_OFFSET + 1
    )
    best_index = (
        overlap_costs
        + (box_occlusion * (box_occlusion > _OCCLUSION_THRESHOLD)).sum(1)
        + _LABEL_OFFSET_COST * np.array(offsets)
    ).argmin()
    return candidate_boxes[best_index], offsets[best_index] > 0
