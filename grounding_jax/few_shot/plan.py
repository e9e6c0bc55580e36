"""Plans few-shot training from the boxes alone: classes, tile levels and validation images."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from grounding_jax.errors import GroundingError
from grounding_jax.few_shot.labelled_images import GroundTruthImage
from grounding_jax.formats.categories import Category
from grounding_jax.io import validation
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import tiling
from grounding_jax.text import spans
from grounding_jax.text.class_names import make_queries

MAX_IMAGES, MAX_CLASSES = 100_000, 500
FOLD_COUNT = 4  # Each image is held out once, from a fit on the other three folds.
_MIN_BOXES_PER_CLASS = 2  # One box cannot separate class features from instance features.
# A fraction of the image's side. A smaller object is smaller than one detector patch, and each
# patch proposes one box.
_SMALL_OBJECT_SIDE = 0.04
# Validation images stay in memory, at over 1 MB per view (the full image or one tile).
_MAX_VALIDATION_VIEWS, _MIN_VALIDATION_IMAGES = 240, 2 * FOLD_COUNT


@dataclasses.dataclass(frozen=True)
class FitPlan:
    images: Sequence[GroundTruthImage]
    phrases: Mapping[str, str]  # Maps each class name to its natural-language phrase.
    tile_levels: int
    strata: Sequence[list[int]]  # The image indices, grouped by each image's rarest class.
    # The images used to select thresholds and compute metrics.
    validation_indices: frozenset[int]
    categories: Sequence[Category] = ()  # The export's class list, if it has one.

    @classmethod
    def from_images(
        cls,
        images: Sequence[GroundTruthImage],
        requested_classes: Mapping[str, str | None],
        categories: Sequence[Category] = (),
    ) -> Self:
        """Builds the plan for a labelled dataset.

        Args:
            images: The labelled images.
            requested_classes: Maps each class to fit to its phrase, or to None to derive the phrase
                from the name. If empty, all classes are fitted.
            categories: The export's class list, which determines the order of the classes.

        Returns:
            The plan, with the tile levels that its smallest class needs.

        Raises:
            GroundingError: There is no box, a class has fewer than two boxes, a phrase is invalid,
                or `MAX_IMAGES` or `MAX_CLASSES` is exceeded.
        """
        box_counts = collections.Counter(
            label for ground_truth in images for label in ground_truth.labels
        )
        category_indices = {
            spans.normalize_text(category.name): index for index, category in enumerate(categories)
        }
        phrases = _resolve_phrases(box_counts, requested_classes)
        phrases = dict(
            sorted(
                phrases.items(),
                key=lambda x: category_indices.get(spans.normalize_text(x[0]), math.inf),
            )
        )
        if len(images) > MAX_IMAGES or len(phrases) > MAX_CLASSES:
            raise GroundingError(
                f"{len(images):,} images of {len(phrases):,} classes exceed the limits of "
                f"{MAX_IMAGES:,} and {MAX_CLASSES:,}"
            )
        for name in phrases:
            if box_counts[name] < _MIN_BOXES_PER_CLASS:
                location = next(
                    ground_truth.location for ground_truth in images if name in ground_truth.labels
                )
                raise GroundingError(
                    f"{location}: has the only box of the class {name!r}; label another, or name "
                    f"the classes to teach and omit it. With one box, try `find --like`"
                )
        tile_levels = max(_compute_tile_levels(images, name) for name in phrases)
        groups = _group_by_rarest_class(images, {name: box_counts[name] for name in phrases})
        return cls(
            images,
            phrases,
            tile_levels,
            groups,
            _select_validation_indices(groups, tile_levels),
            categories,
        )

    @property
    def class_names(self) -> list[str]:
        return list(self.phrases)

    @property
    def image_digests(self) -> set[str]:
        return {ground_truth.image.digest for ground_truth in self.images}

    def find_overlapping_classes(self) -> dict[str, tuple[str, ...]]:
        """Maps each class to the other labels that have a box matching one of its boxes by IoU."""
        overlaps = collections.defaultdict[str, set[str]](set)
        for x in self.images:
            is_match = box_ops.iou(x.boxes[:, None], x.boxes) > box_ops.MATCH_IOU_THRESHOLD
            for first, second in np.argwhere(is_match).tolist():
                overlaps[x.labels[first]].add(x.labels[second])
        return {name: tuple(sorted(overlaps[name] - {name})) for name in self.phrases}

    def has_unique_phrase(self, name: str) -> bool:
        """Returns False if another class has the same phrase apart from symbols.

        The models ignore symbols, so they cannot distinguish such phrases.
        """
        words = spans.split_words(self.phrases[name])
        return sum(spans.split_words(phrase) == words for phrase in self.phrases.values()) == 1


def _resolve_phrases(
    box_counts: Mapping[str, int], requested_classes: Mapping[str, str | None]
) -> dict[str, str]:
    spellings, phrases = {spans.normalize_text(name): name for name in box_counts}, {}
    queries = make_queries(box_counts)
    for requested_name, phrase in (
        requested_classes or dict.fromkeys(sorted(box_counts, key=spans.normalize_text))
    ).items():
        if (name := spellings.get(spans.normalize_text(requested_name))) is None:
            raise GroundingError(
                f"no box has the class {requested_name!r}"
                f"{validation.format_suggestion(requested_name, box_counts)}"
            )
        phrases[name] = spans.validate_text(queries[name] if phrase is None else phrase).strip()
    if not phrases:
        raise GroundingError("there is no labelled box to learn from")
    return phrases


def _compute_tile_levels(images: Sequence[GroundTruthImage], name: str) -> int:
    median_side = np.median(
        np.sqrt(box_ops.area(np.concatenate([x.get_class_boxes(name) for x in images])))
    )
    return int(
        np.clip(math.ceil(math.log2(_SMALL_OBJECT_SIDE / median_side)), 0, tiling.MAX_LEVELS)
    )


def _group_by_rarest_class(
    images: Sequence[GroundTruthImage], box_counts: Mapping[str, int]
) -> list[list[int]]:
    """Groups image indices by their rarest class, each group shuffled by content hash."""
    groups = collections.defaultdict(list)
    for index in sorted(
        range(len(images)), key=lambda i: _compute_shuffle_key(images[i].image.digest)
    ):
        class_counts = [
            (box_counts[label], label) for label in images[index].labels if label in box_counts
        ]
        groups[min(class_counts, default=(math.inf, ""))].append(index)
    return [groups[key] for key in sorted(groups)]


def _compute_shuffle_key(digest: str) -> bytes:
    return hashlib.sha256(digest.encode()).digest()


def _select_validation_indices(groups: list[list[int]], tile_levels: int) -> frozenset[int]:
    """Selects up to `FOLD_COUNT` images per group first, then an equal fraction of each group."""
    views_per_image = sum(4**level for level in range(tile_levels + 1))
    max_image_count = max(_MAX_VALIDATION_VIEWS // views_per_image, _MIN_VALIDATION_IMAGES)
    priorities = {
        index: (min(rank, FOLD_COUNT), rank / len(group))
        for group in groups
        for rank, index in enumerate(group)
    }
    return frozenset(sorted(priorities, key=priorities.__getitem__)[:max_image_count])
