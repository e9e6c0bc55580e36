"""Extracts all of the detector's region proposals, with features, from an image and its tiles.

A scene may keep only the regions most likely to be queried, but a custom class can be any object.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders.base import Matcher, Proposals
from grounding_jax.errors import GroundingError
from grounding_jax.features import image, regions
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot import auxiliary
from grounding_jax.io.images import decode_image
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import tiling
from grounding_jax.runtime import prefetch
from grounding_jax.runtime.compilation import round_up_to_bucket

_MIN_PADDED_PROPOSALS = 1024  # Most images have fewer proposals, and so share one compilation.


class ImageProposals(NamedTuple):
    """One image's proposals, in host memory."""

    boxes: Float[np.ndarray, "proposals 4"]  # Normalised xyxy in the full image.
    # Any auxiliary encoder's mean over the box, the proposal's features, and the detector's mean.
    features: Float[np.ndarray, "proposals dim"]
    keys: Float[np.ndarray, "proposals key_width"]
    objectness: Float[np.ndarray, " proposals"]
    tile_level: Int[np.ndarray, " proposals"]  # 0 for the full image.

    def take(self, index: Any) -> "ImageProposals":
        return ImageProposals(*(x[index] for x in self))


def extract_proposals(
    encoders: EncoderSet,
    scene: Scene,
    tile_levels: int = 0,
    full_image: Image.Image | None = None,
    auxiliary_encoder: EncoderConfig | None = None,
) -> ImageProposals:
    """Returns the proposals of `scene`, and of its tiles at levels 1 to `tile_levels`.

    Tiles are cropped from `full_image`, or from the scene's preview if that is None. The features
    of `auxiliary_encoder` precede the detector's.
    """
    views = [_extract_view_proposals(encoders, scene, auxiliary_encoder)]
    for level in range(1, tile_levels + 1):
        full_image = full_image or decode_image(scene.get_preview_jpeg(), "the scene")
        views += _extract_tile_proposals(encoders, full_image, level, auxiliary_encoder)
    return ImageProposals(*map(np.concatenate, zip(*views, strict=True)))


def compute_match_logits(
    encoders: EncoderSet,
    image_proposals: ImageProposals,
    queries: Float[np.ndarray, "texts query_dim"],
) -> Float[np.ndarray, "proposals texts"]:
    """Returns the detector's match logit for each proposal and each of `queries`."""
    proposal_count = len(image_proposals.keys)
    keys = np.pad(
        image_proposals.keys,
        [(0, round_up_to_bucket(proposal_count, _MIN_PADDED_PROPOSALS) - proposal_count), (0, 0)],
    )
    apply_matcher = encoders.compile_function(
        _apply_matcher, None, get_matcher(encoders), shard_inputs=False
    )
    return np.asarray(apply_matcher((queries, keys, np.arange(len(keys)) < proposal_count))).T[
        :proposal_count
    ]


def get_matcher(encoders: EncoderSet) -> Matcher:
    settings = encoders.config.detector_settings
    return encoders.get_or_create(Matcher, functools.partial(encoders.detector.matcher, settings))


def _apply_matcher(
    matcher: Matcher, inputs: tuple[Array, Array, Array]
) -> Float[Array, "texts proposals"]:
    queries, keys, is_proposal = inputs
    is_text = jnp.ones(len(queries), bool)
    return matcher(queries.astype(jnp.float32), is_text, keys.astype(jnp.float32), is_proposal)


def _compute_proposal_features(
    modules: image.ImageModules, feature_map: regions.FeatureMap
) -> Proposals:
    assert modules.proposer is not None
    all_proposals, _ = modules.proposer.propose_all(feature_map)
    appearance_features = jnp.concatenate(
        [all_proposals.features, regions.pool_features(feature_map, all_proposals.boxes)], -1
    )
    return all_proposals._replace(
        features=appearance_features.astype(jnp.float16),
        keys=all_proposals.keys.astype(jnp.float16),
    )


def _extract_scene_proposals(encoders: EncoderSet, scene: Scene) -> ImageProposals:
    if scene.feature_map is None:
        raise GroundingError(
            "custom classes and examples need an image, but the scene has only boxes"
        )
    compute_features = encoders.compile_function(
        _compute_proposal_features,
        DETECTOR,
        image.get_head_modules(encoders, with_proposer=True),
        shard_inputs=False,
    )
    outputs = jax.device_get(compute_features(scene.feature_map))
    levels = np.zeros(len(outputs.boxes), int)
    image_proposals = ImageProposals(
        outputs.boxes, outputs.features, outputs.keys, outputs.objectness, levels
    )
    return image_proposals.take(outputs.mask & (box_ops.area(outputs.boxes) > 0))


def _extract_view_proposals(
    encoders: EncoderSet, scene: Scene, auxiliary_encoder: EncoderConfig | None
) -> ImageProposals:
    view = _extract_scene_proposals(encoders, scene)
    if auxiliary_encoder is None:
        return view
    features = auxiliary.pool_features(encoders, auxiliary_encoder, scene, view.boxes)
    return view._replace(features=np.concatenate([features, view.features], 1))


def _extract_tile_proposals(
    encoders: EncoderSet,
    full_image: Image.Image,
    level: int,
    auxiliary_encoder: EncoderConfig | None,
) -> Iterator[ImageProposals]:
    for tiles in prefetch.iter_chunks(
        tiling.generate_level_tiles(full_image.size, level), encoders.batch_size
    ):
        crops = [full_image.crop(tile) for tile in tiles]
        scenes = image.encode_scenes(
            encoders, [SceneSource(crop.size, crop, keeps_intermediates=True) for crop in crops]
        )
        for tile, scene in zip(tiles, scenes, strict=True):
            tile_proposals = _extract_view_proposals(encoders, scene, auxiliary_encoder)
            pixel_boxes = tile.to_image_coordinates(tile_proposals.boxes * (scene.size * 2))
            boxes = (pixel_boxes / (full_image.size * 2)).astype(np.float32)
            tile_proposals = tile_proposals._replace(
                boxes=boxes, tile_level=tile_proposals.tile_level + level
            )
            yield tile_proposals.take(~tile.touches_inner_edge(pixel_boxes, full_image.size))
