"""Candidate boxes for class queries, and their deduplication with class-aware NMS."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from grounding_jax.inference.class_queries import ClassQuery, list_labels
from grounding_jax.ops import class_nms
from grounding_jax.ops.class_nms import ClassRelations, SortedCandidates
from grounding_jax.results import Grounding
from grounding_jax.runtime.compilation import jit_stateless, round_up_to_bucket
from grounding_jax.text import class_lists

# Each new shape costs a compilation, so buckets start at what most requests need, and grow fast.
_MIN_CLASSES, _MIN_CANDIDATES, _BUCKET_GROWTH_FACTOR = 128, 128, 4


class Candidates(NamedTuple):
    """One image's scored pixel boxes, for any number of class queries."""

    query_indices: Int[np.ndarray, " candidates"]
    boxes: Float[np.ndarray, "candidates 4"]
    scores: Float[np.ndarray, " candidates"]

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[int, Any, float]]) -> "Candidates":
        """Builds the arrays from (query index, box, score) triples."""
        query_indices, boxes, scores = zip(*rows, strict=True) if rows else ((), (), ())
        return cls(np.array(query_indices, int), np.reshape(boxes, (-1, 4)), np.array(scores))

    @classmethod
    def concatenate(cls, parts: Iterable["Candidates"]) -> "Candidates":
        return cls(*map(np.concatenate, zip(*(list(parts) or [cls.from_rows([])]), strict=True)))

    def take(self, indices: Any) -> "Candidates":
        return Candidates(*(x[indices] for x in self))

    def to_rows(self) -> list[tuple[int, Any, float]]:
        return list(zip(*(x.tolist() for x in self), strict=True))


class CandidateSelector:
    """Applies the thresholds of `queries`, none of which may be None, and class-aware NMS."""

    def __init__(self, queries: Sequence[ClassQuery]) -> None:
        self.queries = queries
        self.thresholds = np.array([query.threshold for query in queries], float)
        self._has_probe = np.array([query.has_probe for query in queries], bool)
        self._relations = jax.device_put(_build_relations(queries))

    def select_objects(
        self, candidate_lists: Sequence[Candidates], *, detected: bool = True
    ) -> list[Candidates]:
        """Returns one box per object in each image, by descending score.

        `detected` is False for user-supplied boxes, which count as distinct objects.
        """
        above_threshold = [
            candidates.take(candidates.scores >= self.thresholds[candidates.query_indices])
            for candidates in candidate_lists
        ]
        return self.deduplicate(above_threshold, detected=detected)

    def deduplicate(
        self,
        candidate_lists: Sequence[Candidates],
        *,
        detected: bool = True,
        across_labels: bool = True,
    ) -> list[Candidates]:
        """Runs NMS for all images in one call, and returns the kept boxes by descending score.

        A linear probe's candidate that reaches its threshold outranks all text candidates, since
        text queries were not fitted against the other classes.
        """
        image_count = round_up_to_bucket(len(candidate_lists), 1, _BUCKET_GROWTH_FACTOR)
        max_count = max((len(candidates.scores) for candidates in candidate_lists), default=0)
        capacity = round_up_to_bucket(max_count, _MIN_CANDIDATES, _BUCKET_GROWTH_FACTOR)
        padded: Any = SortedCandidates(
            np.zeros((image_count, capacity, 4), np.float32),  # type: ignore[arg-type]
            np.zeros((image_count, capacity), np.int32),  # type: ignore[arg-type]
            np.full(image_count, detected),  # type: ignore[arg-type]
            np.full(image_count, across_labels),  # type: ignore[arg-type]
        )
        orders = []
        for index, (query_indices, boxes, scores) in enumerate(candidate_lists):
            has_priority = self._has_probe[query_indices] & (
                scores >= self.thresholds[query_indices]
            )
            orders.append(order := np.argsort(-(scores + has_priority), kind="stable"))
            padded.boxes[index, : len(order)] = boxes[order]
            padded.class_indices[index, : len(order)] = query_indices[order]
        kept_masks = jax.device_get(_compile_nms()((padded, self._relations)))
        results = []
        for candidates, order, is_kept in zip(candidate_lists, orders, kept_masks, strict=False):
            kept = order[is_kept[: len(order)]]
            results.append(
                candidates.take(kept[np.argsort(-candidates.scores[kept], kind="stable")])
            )
        return results

    def to_groundings(self, candidates: Candidates) -> list[Grounding]:
        return [
            Grounding(self.queries[index].label, self.queries[index].span, tuple(box), score)
            for index, box, score in candidates.to_rows()
        ]


def _build_relations(queries: Sequence[ClassQuery]) -> ClassRelations:
    """Custom classes share a category, unless their training boxes overlap.

    A linear probe's score is independent of its class name, so its name gives it no category.
    """
    size = round_up_to_bucket(len(queries), _MIN_CLASSES, _BUCKET_GROWTH_FACTOR)
    ids_by_label = {label: index for index, label in enumerate(list_labels(queries))}
    label_ids = np.zeros(size, np.int32)
    label_ids[: len(queries)] = [ids_by_label[query.label] for query in queries]
    semantics = [class_lists.parse_semantics(query.sentence.text) for query in queries]
    indices_by_category = collections.defaultdict[str, list[int]](list)
    for index, query in enumerate(queries):
        for category in () if query.has_probe else semantics[index].categories:
            indices_by_category[category].append(index)
    shares_category, is_more_specific = np.zeros((2, size, size), bool)
    for indices in indices_by_category.values():
        shares_category[np.ix_(indices, indices)] = True
        is_more_specific[np.ix_(indices, indices)] = [
            [semantics[j].is_more_specific(semantics[i]) for j in indices] for i in indices
        ]
    custom_classes = {i: x.custom_class for i, x in enumerate(queries) if x.custom_class}
    for (i, first), (j, second) in itertools.combinations(custom_classes.items(), 2):
        shares_category[[i, j], [j, i]] |= first.is_exclusive_with(second)
    return ClassRelations(label_ids, shares_category, is_more_specific)  # type: ignore[arg-type]


@functools.cache
def _compile_nms() -> Any:
    suppress_batch = jax.vmap(class_nms.suppress_across_classes, (0, None))
    return jit_stateless(lambda inputs: suppress_batch(*inputs), "class_nms")
