"""Encodes the crops that a reranking model requests, as inputs of its second pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from grounding_jax.data.padding import PADDING
from grounding_jax.features import crops
from grounding_jax.inference.scoring import RankedRegions, ScoringInputs
from grounding_jax.inference.shapes import ShardIndices
from grounding_jax.models.spec import ModelSpec
from grounding_jax.ops.nms import NO_BOX

CropEncoder = Callable[[crops.Indices, crops.Indices], crops.CropFeatures]


class ScoringCall(NamedTuple):
    inputs: ScoringInputs
    # Each row's image index for the `CropEncoder`, or `PADDING` if it is not to be reranked.
    image_indices: ShardIndices


def create_empty_fields(spec: ModelSpec, shape: tuple[int, int, int]) -> dict[str, Any]:
    """Returns the first pass's `finalists` and `crops`, for (shards, sentences, phrases)."""
    config, widths = spec.config.features, spec.metadata.widths
    if not (names := config.get_encoder_configs("crops")):
        return {}
    finalists = np.full((*shape, config.finalists), NO_BOX, np.int32)
    zeros = {x: np.zeros((*finalists.shape, widths.width(x)), np.float16) for x in names}
    return {"finalists": finalists, "crops": zeros}


def encode_requested_crops(
    calls: Sequence[ScoringCall], results: Sequence[RankedRegions], encode_crops: CropEncoder
) -> list[dict[str, Any]]:
    """Returns each call's `finalists`, and its `crops` unless all of those are `NO_BOX`.

    A region is cropped once, however many rows request it.
    """
    requests, stride = [], max(result.scores.shape[-1] for result in results)
    requested_indices = jax.device_get([result.rerank_indices for result in results])
    for call, indices in zip(calls, requested_indices, strict=True):
        image_indices = call.image_indices[..., None, None]
        finalists = np.full(call.inputs.rerank_fields["finalists"].shape, NO_BOX, np.int32)
        finalists[..., : indices.shape[-1]] = np.where(image_indices == PADDING, NO_BOX, indices)
        requests.append((finalists, (image_indices * stride + finalists)[finalists != NO_BOX]))
    keys = np.unique(np.concatenate([call_keys for _, call_keys in requests]))
    features = encode_crops(*np.divmod(keys, stride)) if len(keys) else {}
    rerank_fields: list[dict[str, Any]] = [{"finalists": x} for x, _ in requests]
    for fields, (finalists, call_keys) in zip(rerank_fields, requests, strict=True):
        for name, vectors in features.items() if len(call_keys) else ():
            slots = np.zeros((*finalists.shape, vectors.shape[-1]), np.float16)
            slots[finalists != NO_BOX] = vectors[np.searchsorted(keys, call_keys)]
            fields.setdefault("crops", {})[name] = slots
    return rerank_fields
