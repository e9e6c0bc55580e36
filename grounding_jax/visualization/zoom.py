"""Zoomed crops of small boxes with their context, for display on the HTML pages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from grounding_jax.io.images import Size, encode_preview_jpeg
from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import Box
from grounding_jax.visualization import pages
from grounding_jax.visualization.draw import Mark
from grounding_jax.visualization.panel import to_box_tuple

# A fraction of the image's longer side. On a card, a smaller box is under 25 pixels.
_MAX_RELATIVE_BOX_SIDE = 0.08
_CONTEXT_SCALE = 4  # The ratio of a window's side to its box's longer side.
_MAX_WINDOWS = 2  # Each adds about 10 kB to the page.
_CROP_SIZE = 256  # The side of a crop's JPEG, in pixels.


def select_windows(marks: Sequence[Mark], frame_size: Size) -> list[Box]:
    """Returns a square window around each small labelled box that no earlier window contains."""
    windows: list[Box] = []
    for box in (np.array(mark.box) for mark in marks if mark.label):
        centre, sides = np.split(box_ops.xyxy_to_cxcywh(box), 2)
        is_contained = any(
            (box[:2] >= window[:2]).all() and (box[2:] <= window[2:]).all() for window in windows
        )
        if 0 < sides.max() < _MAX_RELATIVE_BOX_SIDE * max(frame_size) and not is_contained:
            side = min(_CONTEXT_SCALE * sides.max(), *frame_size)
            corner = (centre - side / 2).clip(0, np.subtract(frame_size, side))
            windows.append(to_box_tuple(np.concatenate([corner, corner + side])))
    return windows[:_MAX_WINDOWS]


def render_window(
    image: Image.Image | None, frame_size: Size, marks: Sequence[Mark], window: Box
) -> dict[str, Any]:
    """Returns the crop and the marks that intersect `window`, in the page script's format."""
    corner, data_url = np.tile(window[:2], 2), None
    if image:
        pixel_box = np.tile(np.divide(image.size, frame_size), 2) * window
        crop = image.resize(
            (_CROP_SIZE, _CROP_SIZE), box=to_box_tuple(pixel_box.clip(0, image.size * 2))
        )
        data_url = pages.encode_data_url(encode_preview_jpeg(crop))
    visible_marks = [
        mark for mark in marks if box_ops.intersection(np.array(mark.box), np.array(window))
    ]
    return {
        "photo": data_url,
        "size": (window[2] - window[0], window[3] - window[1]),
        "marks": [mark._replace(box=to_box_tuple(mark.box - corner)) for mark in visible_marks],
    }
