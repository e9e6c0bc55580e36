"""Mask encodings for datasets: COCO run-length encoding (RLE) and polygons."""

from typing import Any

import contourpy
import numpy as np
from jaxtyping import Bool, Float
from pycocotools import mask as coco_masks

_CONTOUR_RESOLUTION = 256  # Along the longer side. The segmenter's output is no finer.


def encode_rle(mask: Bool[np.ndarray, "height width"]) -> dict[str, Any]:
    """Returns `mask` in COCO's compressed run-length encoding, as JSON-serialisable values."""
    encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


def decode_rle(encoded: dict[str, Any]) -> Bool[np.ndarray, "height width"]:
    return coco_masks.decode(encoded) > 0  # type: ignore[arg-type]


def compute_rle_area(encoded: dict[str, Any]) -> int:
    return int(coco_masks.area(encoded))  # type: ignore[arg-type]


def mask_to_polygon(mask: Bool[np.ndarray, "height width"]) -> Float[np.ndarray, "vertices 2"]:
    """Returns one polygon with x, y normalised to [0, 1]. Zero-width edges join parts and holes."""
    stride = max(1, max(mask.shape) // _CONTOUR_RESOLUTION)
    grid = np.pad(mask[stride // 2 :: stride, stride // 2 :: stride], 1)
    contours: Any = contourpy.contour_generator(z=1.0 * grid, line_type="Separate").lines(0.5)
    if not contours:
        return np.zeros((0, 2))
    vertices = np.concatenate(
        [
            part
            for contour in contours
            for part in (_remove_collinear_points(contour), contours[0][:1])
        ]
    )
    return ((vertices[:-1] - 0.5) * stride / mask.shape[::-1]).clip(0, 1)


def _remove_collinear_points(
    contour: Float[np.ndarray, "points 2"],
) -> Float[np.ndarray, "vertices 2"]:
    """Removes the interior points of each straight segment of `contour`."""
    is_corner = np.abs(np.diff(contour, n=2, axis=0)).any(1)
    return contour[np.r_[True, is_corner, True]]
