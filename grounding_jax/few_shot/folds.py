"""Cross-validation folds in which the copies and near-duplicates of an image stay together."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.cluster.hierarchy import DisjointSet

from grounding_jax.few_shot.plan import FOLD_COUNT, FitPlan
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.few_shot.similarity import normalize_vectors

_SIGNATURE_ROWS, _SIGNATURE_DIM = 64, 128  # 16 KB for each image.
# With OWL-ViT, different fields of one blood smear have a similarity of up to 0.72, and most frames
# of one object on a turntable have over 0.75. A whole-image embedding does not separate the two.
_MIN_DUPLICATE_SIMILARITY = 0.75
_NEIGHBOUR_COUNT, _IMAGES_PER_CHUNK = 8, 256
# No group may hold more than this fraction of a class's images, so that the class can be validated.
_MAX_GROUP_FRACTION = 0.75

Signature = Float[np.ndarray, "rows dim"]

log = logging.getLogger(__name__)


def compute_signature(image_proposals: ImageProposals, feature_slice: slice) -> Signature:
    """Returns unit embeddings of the image's top proposals, from the columns `feature_slice`."""
    full_view = image_proposals.take(image_proposals.tile_level == 0)
    features = full_view.features[:, feature_slice].astype(np.float32)
    if not len(features):
        return np.zeros((1, _SIGNATURE_DIM), np.float16)
    top_indices = np.argsort(-full_view.objectness, kind="stable")[:_SIGNATURE_ROWS]
    centered = features[top_indices] - features.mean(0)
    return normalize_vectors(centered @ _build_projection(features.shape[1])).astype(np.float16)


@dataclasses.dataclass(frozen=True)
class Folds:
    plan: FitPlan
    indices: Int[np.ndarray, " images"]  # The fold of each image.

    @classmethod
    def from_signatures(cls, plan: FitPlan, signatures: Sequence[Signature]) -> Self:
        """Assigns each group of near-duplicates to the fold with the fewest images of its class."""
        groups = _group_duplicates(plan, signatures)
        indices, image_counts = np.full(len(plan.images), -1), np.zeros(FOLD_COUNT, int)
        for stratum in plan.strata:
            for index in stratum:
                if indices[index] < 0:
                    assigned = indices[stratum]
                    class_counts = np.bincount(assigned[assigned >= 0], minlength=FOLD_COUNT)
                    fold = np.lexsort((image_counts, class_counts))[0]
                    indices[list(groups.subset(index))] = fold
                    image_counts[fold] += groups.subset_size(index)
        return cls(plan, indices)

    def can_cross_validate(self, name: str) -> bool:
        """Returns whether class `name` occurs in two or more folds and in a validation image."""
        image_indices = [index for index, x in enumerate(self.plan.images) if name in x.labels]
        is_validated = not self.plan.validation_indices.isdisjoint(image_indices)
        return is_validated and len(set(self.indices[image_indices])) > 1


def _group_duplicates(plan: FitPlan, signatures: Sequence[Signature]) -> DisjointSet:
    """Merges all copies, and then near-duplicates by single linkage, most similar first."""
    groups, first_indices = DisjointSet(range(len(plan.images))), dict[str, int]()
    for index, ground_truth in enumerate(plan.images):
        for key in filter(None, (ground_truth.image.digest, ground_truth.image.duplicate_group)):
            groups.merge(index, first_indices.setdefault(key, index))
    class_counts = collections.defaultdict[int, collections.Counter[str]](collections.Counter)
    for index, ground_truth in enumerate(plan.images):
        class_counts[groups[index]].update(plan.phrases.keys() & set(ground_truth.labels))
    totals, split_names = sum(class_counts.values(), collections.Counter[str]()), set[str]()
    for _, first, second in sorted(_find_near_duplicates(signatures), reverse=True):
        if groups.connected(first, second):
            continue
        first_counts, second_counts = class_counts[groups[first]], class_counts[groups[second]]
        counts = first_counts + second_counts
        if names := [
            name
            for name in first_counts & second_counts
            if counts[name] > _MAX_GROUP_FRACTION * totals[name]
        ]:
            split_names.update(names)
        else:
            groups.merge(first, second)
            class_counts[groups[first]] = counts
    if split_names:
        log.warning(
            "most images of %.200s are near-duplicates, so the scores are for that scene only. "
            "Label other scenes too",
            ", ".join(map(repr, sorted(split_names))),
        )
    return groups


def _find_near_duplicates(signatures: Sequence[Signature]) -> Iterator[tuple[float, int, int]]:
    """Yields a similarity and two image indices: the mean cosine of each proposal's best match.

    It ignores the proposals' positions, so that it holds when the camera or the objects move. Only
    each image's nearest neighbours by mean embedding are compared.
    """
    means = normalize_vectors(np.array([x.mean(0, dtype=np.float32) for x in signatures]))
    for start in range(0, len(means), _IMAGES_PER_CHUNK):
        distances = -means[start : start + _IMAGES_PER_CHUNK] @ means.T
        neighbours = np.argpartition(distances, min(_NEIGHBOUR_COUNT, len(means) - 1))
        for first, row in enumerate(neighbours[:, : _NEIGHBOUR_COUNT + 1].tolist(), start):
            for second in row:
                cosines = np.matmul(signatures[first], signatures[second].T, dtype=np.float32)
                similarity = float(cosines.max(0).mean() + cosines.max(1).mean()) / 2
                if first != second and similarity >= _MIN_DUPLICATE_SIMILARITY:
                    yield similarity, first, second


@functools.cache
def _build_projection(dim: int) -> Float[np.ndarray, "dim signature_dim"]:
    return np.random.default_rng(0).normal(size=(dim, _SIGNATURE_DIM)).astype(np.float32)
