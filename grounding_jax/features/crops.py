"""Crop features for reranking: crops and encodes the regions that a model selects."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image

from grounding_jax.encoders.base import ImageEncoder
from grounding_jax.features import resizing
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.image import SceneBatch
from grounding_jax.features.resizing import Canvases
from grounding_jax.features.scene import Scene
from grounding_jax.runtime import cache
from grounding_jax.runtime.devices import count_shards, transfer_batch

_KERNEL = Image.Resampling.BICUBIC
_MIN_CROP_SIDE = 4 / resizing.MIN_CANVAS_SIDE  # An empty box is cropped with some context.
# On CPU each call copies the weights, so a batch of three crops takes only twice as long as one.
# CPU batches are not padded, so each batch size up to this one is compiled separately.
_MAX_CPU_BATCH_SIZE = 3

Indices = Int[np.ndarray, " crops"]
CropFeatures = dict[str, Float[np.ndarray, "crops dim"]]  # By feature set name.


class CropInputs(NamedTuple):
    """The inputs of `encode_crops`. Shard i crops only from the i-th part of `canvases`."""

    canvases: Canvases
    boxes: Float[np.ndarray | Array, "shards crops 4"]
    image_slots: Int[np.ndarray | Array, "shards crops"]  # Indices within the shard's images.


def encode_crops(encoder: ImageEncoder, inputs: CropInputs) -> Float[Array, "shards crops dim"]:
    """Resizes each box to the encoder's square input, and returns its embedding."""
    shard_count, size = len(inputs.boxes), encoder.size

    def cut_crop(canvases: Canvases, box: Any, image_slot: Any) -> UInt8[Array, "size size 3"]:
        canvas = Canvases(canvases.values[image_slot], canvases.sizes[image_slot], np.full(2, size))
        top_left = jnp.minimum(box[:2], 1 - _MIN_CROP_SIDE)
        box = jnp.concatenate([top_left, jnp.maximum(box[2:], top_left + _MIN_CROP_SIDE)])
        return resizing.crop_and_resize(canvas, box.clip(0, 1), size, _KERNEL)

    shards = jax.tree.map(lambda x: jnp.reshape(x, (shard_count, -1, *x.shape[1:])), inputs[0])
    pixels = jax.vmap(jax.vmap(cut_crop, (None, 0, 0)))(shards, inputs.boxes, inputs.image_slots)
    embeddings = encoder.pooled(jax.lax.collapse(pixels, 0, 2)).astype(jnp.float16)
    return embeddings.reshape(*inputs.image_slots.shape, -1)


def build_canvases(images: Sequence[Image.Image]) -> Canvases:
    """Returns canvases to crop `images` from. Their shape is the same for any image size."""
    fitted_images = list(map(resizing.fit_to_min_canvas, images))
    return resizing.pad_to_canvases(fitted_images, [image.size for image in images], _KERNEL)


def encode_batch_crops(
    encoders: EncoderSet, batch: SceneBatch, image_indices: Indices, region_indices: Indices
) -> CropFeatures:
    """Returns, for each i, the features of region `region_indices[i]` in `image_indices[i]`."""
    canvases = batch.canvases or transfer_batch(
        build_canvases([source.image for source in batch.sources])  # type: ignore[misc]
    )
    boxes = jax.device_get(batch.features.regions.boxes)[image_indices, region_indices]
    return {
        name: _encode_boxes(encoders, name, canvases, image_indices, boxes)
        for name in encoders.config.get_encoder_configs("crops")
    }


def encode_scene_crops(
    encoders: EncoderSet, scenes: Sequence[Scene], image_indices: Indices, region_indices: Indices
) -> CropFeatures:
    """Like `encode_batch_crops`, for scenes on the host, which cache the features in `crops`."""
    pairs, features = list(zip(image_indices.tolist(), region_indices.tolist(), strict=True)), {}
    for name in encoders.config.get_encoder_configs("crops"):
        missing_regions: dict[Scene, list[int]] = {}
        for image_index, region_index in pairs:
            if (name, region_index) not in scenes[image_index].crops:
                missing_regions.setdefault(scenes[image_index], []).append(region_index)
        for scene, scene_regions in missing_regions.items():
            _add_scene_crops(encoders, name, scene, scene_regions)
        features[name] = np.array([scenes[image].crops[name, region] for image, region in pairs])
    return features


def precompile_encoders(encoders: EncoderSet, scene: Scene) -> None:
    """Loads and compiles the crop encoders, which no model would call on a blank image."""
    for name in encoders.config.get_encoder_configs("crops"):
        canvases = transfer_batch(build_canvases([scene.get_pixels()]))
        for crop_count in range(1, _MAX_CPU_BATCH_SIZE + 1):
            boxes = np.zeros((crop_count, 4), np.float32)
            _encode_boxes(encoders, name, canvases, np.zeros(crop_count, int), boxes)


def _add_scene_crops(
    encoders: EncoderSet, name: str, scene: Scene, region_indices: list[int]
) -> None:
    image, boxes = resizing.fit_to_min_canvas(scene.get_pixels()), np.asarray(scene.regions.boxes)
    keys = {}
    if encoder_key := encoders.get_cache_key(name):
        image_key = image.size, hashlib.sha256(image.tobytes()).hexdigest()
        keys = {index: (encoder_key, image_key, boxes[index].tobytes()) for index in region_indices}
    vectors = {index: cache.read_entry("features", key) for index, key in keys.items()}
    if missing := [index for index in region_indices if vectors.get(index) is None]:
        canvases, image_indices = transfer_batch(build_canvases([image])), np.zeros_like(missing)
        new_vectors = _encode_boxes(encoders, name, canvases, image_indices, boxes[missing])
        vectors.update(zip(missing, new_vectors, strict=True))
        for index in missing if keys else ():
            cache.write_entry("features", keys[index], vectors[index])
    scene.crops.update({(name, index): vector for index, vector in vectors.items()})


def _encode_boxes(
    encoders: EncoderSet,
    name: str,
    canvases: Canvases,
    image_indices: Indices,
    boxes: Float[np.ndarray, "crops 4"],
) -> Float[np.ndarray, "crops dim"]:
    """Encodes each box on the device that has its image. `image_indices` must be sorted."""
    encode_batch = encoders.compile_function(encode_crops, name, encoders.get_image_encoder(name))
    shard_count = count_shards(len(canvases.values))
    shards, image_slots = np.divmod(image_indices, len(canvases.values) // shard_count)
    columns = np.arange(len(shards)) - np.searchsorted(shards, shards)
    column_count, batch_size = columns.max() + 1, _MAX_CPU_BATCH_SIZE
    if encoders.device_batch_size > 1:
        batch_size = max(encoders.config.finalists, len(canvases.values) // shard_count)
        column_count += -column_count % batch_size
    padded_boxes = np.zeros((shard_count, column_count, 4), np.float32)
    padded_slots = np.zeros((shard_count, column_count), np.int32)
    padded_boxes[shards, columns], padded_slots[shards, columns] = boxes, image_slots
    embeddings = [
        encode_batch(CropInputs(canvases, padded_boxes[:, chunk], padded_slots[:, chunk]))
        for chunk in np.array_split(np.arange(column_count), math.ceil(column_count / batch_size))
    ]
    return np.concatenate(jax.device_get(embeddings), axis=1)[shards, columns]
