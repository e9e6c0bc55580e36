"""Resizes and crops images on the device, matching Pillow, which is slower than decoding."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image

from grounding_jax.runtime.compilation import round_up_to_bucket

# A canvas is 640 or 1,280 pixels a side. 640 fits any image of COCO or Flickr30K.
MIN_CANVAS_SIDE, _MAX_CANVAS_SIDE = 640, 1280


class Canvases(NamedTuple):
    """Images at their original sizes, each in the top left corner of a square canvas."""

    values: UInt8[np.ndarray | Array, "images side side 3"]
    sizes: Int[np.ndarray, "images 2"]  # Width and height.
    target_sizes: Int[np.ndarray, "images 2"]


def pad_to_canvases(
    images: Sequence[Image.Image], target_sizes: Sequence[tuple[int, int]], kernel: Image.Resampling
) -> Canvases:
    """Pads `images` to one canvas size. Any above `_MAX_CANVAS_SIDE` is resized on the host."""
    bounded_images = [
        image if max(image.size) <= _MAX_CANVAS_SIDE else image.resize(target_size, kernel)
        for image, target_size in zip(images, target_sizes, strict=True)
    ]
    side = round_up_to_bucket(max(max(image.size) for image in bounded_images), MIN_CANVAS_SIDE)
    values = np.empty((len(images), side, side, 3), np.uint8)  # The padding has zero weight.
    for canvas, image in zip(values, bounded_images, strict=True):
        canvas[: image.height, : image.width] = np.asarray(image)
    sizes = [image.size for image in bounded_images]
    return Canvases(values, np.array(sizes, np.int32), np.array(target_sizes, np.int32))


def fit_to_min_canvas(image: Image.Image) -> Image.Image:
    """Returns `image`, stretched to a square of `MIN_CANVAS_SIDE` if either side is longer."""
    if max(image.size) <= MIN_CANVAS_SIDE:
        return image
    return image.resize((MIN_CANVAS_SIDE, MIN_CANVAS_SIDE), Image.Resampling.BICUBIC)


@functools.partial(jax.jit, static_argnums=(1, 2))
def resize_canvases(
    canvases: Canvases, size: int, kernel: Image.Resampling
) -> UInt8[Array, "images size size 3"]:
    """Returns each image at its target size, in the top left corner of a black square."""
    full_boxes = jnp.tile(jnp.array([0.0, 0.0, 1.0, 1.0]), (len(canvases.values), 1))
    return jax.vmap(crop_and_resize, (0, 0, None, None))(canvases, full_boxes, size, kernel)


def crop_and_resize(
    canvas: Canvases, box: Float[Array, "4"], size: int, kernel: Image.Resampling
) -> UInt8[Array, "size size 3"]:
    """Resizes the normalised xyxy `box` of one canvas's image to the canvas's target size."""
    pixels = jnp.asarray(canvas.values, jnp.float32)
    for axis, subscripts in enumerate(["nx,yxc->ync", "ny,yxc->nxc"]):
        weights = _compute_resampling_weights(
            box[axis::2] * canvas.sizes[axis],
            canvas.sizes[axis],
            canvas.target_sizes[axis],
            (size, len(canvas.values)),
            kernel,
        )
        pixels = jnp.einsum(subscripts, weights, pixels, precision="highest").round().clip(0, 255)
    return pixels.astype(jnp.uint8)


def _compute_resampling_weights(
    interval: Float[Array, "2"],
    source_size: Int[Array, ""],
    target_size: Int[Array, ""],
    shape: tuple[int, int],
    kernel: Image.Resampling,
) -> Float[Array, "size side"]:
    """Returns the matrix that resamples `interval`, in source pixels, to `target_size` pixels.

    The kernel is widened when downsampling (antialiasing), so that every pixel contributes.
    """
    scale = (interval[1] - interval[0]) / target_size
    target_index, source_index = jnp.arange(shape[0])[:, None], jnp.arange(shape[1])
    centres = interval[0] + (target_index + 0.5) * scale
    distance = jnp.abs(source_index + 0.5 - centres) / jnp.maximum(scale, 1)
    if kernel == Image.Resampling.BILINEAR:
        weights = jnp.maximum(1 - distance, 0)
    else:  # Keys's cubic, with a = -0.5.
        outer_weights = (((2.5 - 0.5 * distance) * distance - 4) * distance + 2) * (distance < 2)
        weights = jnp.where(
            distance < 1, (1.5 * distance - 2.5) * distance * distance + 1, outer_weights
        )
    weights *= (source_index < source_size) & (target_index < target_size)
    return weights / jnp.where(target_index < target_size, weights.sum(1, keepdims=True), 1)
