"""The pure functions from features to ranked boxes, which the commands and `as_jax` compose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from grounding_jax.data.collation import FieldGroups, build_image_groups
from grounding_jax.data.vocabulary import Vocabulary
from grounding_jax.features.image import ImageFeatures
from grounding_jax.models import losses
from grounding_jax.models.batch import Batch
from grounding_jax.models.output import postprocess_output, rank_regions
from grounding_jax.models.spec import ModelSpec
from grounding_jax.ops.nms import NO_BOX
from grounding_jax.runtime.precision import use_matmul_precision
from grounding_jax.runtime.weights import Weights
from grounding_jax.text.nouns import NOUNS

TEXT_GROUP_NAMES = ("words", "phrases", "targets")


class RankedRegions(NamedTuple):
    scores: Float[Array, "*sentences phrases regions"]
    boxes: Float[Array, "*sentences phrases regions 4"]
    ranking: Int[Array, "*sentences phrases regions"]  # Region indices, padded with `NO_BOX`.
    reachable: Bool[Array, "*sentences phrases"]  # At least one region matches the target.
    rerank_indices: Int[Array, "*sentences phrases rerank_slots"] | None  # The regions to crop.
    attention: dict[str, Array]

    def get_ranked_indices(self, phrase_index: int) -> Int[Array, " ranked"]:
        """Returns a phrase's region indices by rank, for one sentence's predictions."""
        return self.ranking[phrase_index][self.ranking[phrase_index] != NO_BOX]


class TopBoxes(NamedTuple):
    """Each phrase's boxes in rank order."""

    boxes: Float[Array, "*sentences phrases ranks 4"]
    scores: Float[Array, "*sentences phrases ranks"]
    mask: Bool[Array, "*sentences phrases ranks"]


class ClassBoxes(NamedTuple):
    """Each image's boxes for all classes, ordered by class and then by rank."""

    class_indices: Int[Array, "*images candidates"]
    boxes: Float[Array, "*images candidates 4"]
    scores: Float[Array, "*images candidates"]
    counts: Int[Array, "*images"]  # Before truncation to `candidates`. Later entries are padding.


class ScoringInputs(NamedTuple):
    """A batch in which rows share texts as well as images, so that neither is repeated."""

    groups: FieldGroups  # The image groups by image slot, and the text groups by text slot.
    image_slots: Int[np.ndarray, "*shards sentences"]
    text_slots: Int[np.ndarray, "*shards sentences"]
    rerank_fields: dict[str, Any]  # Each row's `finalists` and `crops`, if the model reranks.

    def build_batch(self) -> Batch:
        groups = self.groups | {
            name: self.groups[name].take(self.text_slots) for name in TEXT_GROUP_NAMES
        }
        groups["phrases"] = groups["phrases"].replace(**self.rerank_fields)
        return Batch(self.image_slots, **groups)  # type: ignore[arg-type]


def build_detected_groups(spec: ModelSpec, features: ImageFeatures) -> FieldGroups:
    """Returns the padded groups that the model reads, from one image's `encode_image` output."""
    label_ids_by_noun = jnp.array(Vocabulary(spec.metadata.labels).get_ids(NOUNS))
    regions = features.regions.replace(
        labels=label_ids_by_noun[features.regions.labels], is_detected=features.regions.mask
    )
    regions = regions.map(lambda _, x: pad_or_truncate(x, spec.config.inputs.regions))
    groups = build_image_groups(spec.config, regions, features.patches)
    return jax.tree.map(lambda x: pad_or_truncate(x, max(len(x), 1)), groups)


def score_batch(
    spec: ModelSpec,
    weights: Weights,
    batch: Batch,
    top_k: int | Int[Array, ""],
    min_score: Float[Array, ""] | None = None,
    *,
    sets: bool = False,
    traced: bool = False,
) -> RankedRegions:
    """Scores and ranks `batch`. `sets` uses `model.find`, and `traced` keeps the attention.

    The ranking may omit regions whose score is below `min_score`, which shortens NMS.
    """
    model, batch = spec.module.bind(weights), batch.replace(matcher=spec.matcher)
    is_calibrated = model.uses_ground_scores or not sets
    with use_matmul_precision(spec.config.precision):
        output = model.find(batch) if sets else model(batch)
        output = postprocess_output(
            output, batch, spec.metadata.calibration if is_calibrated else None
        )
    rerank_indices, rerank_count = output.finalists, spec.config.features.finalists
    if batch.phrases.finalists is not None and rerank_indices is None:
        rerank_indices = rank_regions(output, batch, rerank_count)[..., :rerank_count]
    if min_score is not None:
        logits, is_required = jnp.nan_to_num(output.logits), output.scores >= min_score
        min_logits = logits.min(-1, where=is_required, initial=jnp.inf, keepdims=True)
        top_k = jnp.minimum(top_k, (logits >= min_logits).sum(-1).max())
    ranking, attention = rank_regions(output, batch, top_k), output.attention if traced else {}
    return RankedRegions(
        output.scores,
        output.boxes,
        ranking,
        losses.has_positive_region(batch),
        rerank_indices,
        attention,
    )


def take_top_boxes(ranked: RankedRegions, count: int | None = None) -> TopBoxes:
    """Returns the first `count` boxes of each phrase's ranking, or all of them."""
    indices = ranked.ranking[..., :count]
    return TopBoxes(
        jnp.take_along_axis(ranked.boxes, indices[..., None], axis=-2),
        jnp.take_along_axis(ranked.scores, indices, axis=-1),
        indices != NO_BOX,
    )


def select_class_boxes(
    blocks: Sequence[RankedRegions], min_scores: Float[Array, "blocks classes"], capacity: int
) -> ClassBoxes:
    """Returns up to `capacity` ranked boxes per image that reach their class's minimum score.

    Args:
        blocks: One shard's predictions for each block of classes. A block has a row for each image
            and class, in that order, and each row has one phrase.
        min_scores: The minimum score of each class.
        capacity: The static size of the `candidates` axis.
    """

    def join_blocks(*arrays: Array) -> Shaped[Array, "images classes regions ..."]:
        shape = -1, min_scores.shape[1], *arrays[0].shape[2:]
        return jnp.concatenate([x[:, 0].reshape(shape) for x in arrays], axis=1)

    def select_image_boxes(top: TopBoxes) -> ClassBoxes:
        is_selected = top.mask & (top.scores >= min_scores.reshape(-1, 1))
        indices = jnp.nonzero(is_selected, size=capacity)
        return ClassBoxes(indices[0], top.boxes[indices], top.scores[indices], is_selected.sum())

    return jax.vmap(select_image_boxes)(take_top_boxes(jax.tree.map(join_blocks, *blocks)))


def pad_or_truncate(array: Shaped[Array, "length *rest"], size: int) -> Shaped[Array, "size *rest"]:
    """Truncates or zero-pads the first axis of `array` to `size`."""
    return jnp.pad(array[:size], [(0, max(0, size - len(array)))] + [(0, 0)] * (array.ndim - 1))
