"""Subsamples foreground and background proposals, to bound the linear probe's training set."""

import collections
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from grounding_jax.few_shot import linear_probe
from grounding_jax.few_shot.plan import FitPlan
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.ops import boxes as box_ops

FOREGROUND_IOU = 0.3  # Above this IoU, a proposal is assigned to an object and regressed onto it.
BACKGROUND = -1
NO_IMAGE = -1  # The image index of a row of the background bank.
# The row budget for the foreground, and again for the background. Up to about 60 images keep all
# their proposals, and larger datasets use no more memory.
_MAX_ROWS = 20_000
# `_ROWS_PER_OBJECT` is the approximate number of foreground proposals per object.
_MIN_ROWS_PER_CLASS, _ROWS_PER_OBJECT = (400, 5)


class ProposalSamples(NamedTuple):
    features: Float[np.ndarray, "rows features"]
    # The detector's logits for the class phrases.
    zero_shot_logits: Float[np.ndarray, "rows classes"]
    boxes: Float[np.ndarray, "rows 4"]
    tile_level: Int[np.ndarray, " rows"]
    label: Int[np.ndarray, " rows"]  # The class of the assigned object, or `BACKGROUND`.
    target: Float[np.ndarray, "rows 4"]  # The box of the assigned object.
    weight: Float[np.ndarray, " rows"]  # The inverse of the sampling probability.
    # True if the proposal may be an unlabelled object of the class, such as one in a crowd.
    is_ignored: Bool[np.ndarray, "rows classes"]
    image_index: Int[np.ndarray, " rows"]

    def take(self, index: Any) -> "ProposalSamples":
        return ProposalSamples(*(x[index] for x in self))

    @classmethod
    def concatenate(cls, batches: list["ProposalSamples"]) -> "ProposalSamples":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


class ProposalSampler:
    def __init__(self, plan: FitPlan) -> None:
        self._plan, self._class_ids = (
            plan,
            {name: index for index, name in enumerate(plan.class_names)},
        )
        box_counts = collections.Counter(
            label for ground_truth in plan.images for label in ground_truth.labels
        )
        max_rows_per_class = max(_MAX_ROWS / len(self._class_ids), _MIN_ROWS_PER_CLASS)
        self._sampling_rates = [
            max_rows_per_class / (_ROWS_PER_OBJECT * box_counts[name]) for name in plan.class_names
        ]

    def __call__(
        self,
        index: int,
        image_proposals: ImageProposals,
        zero_shot_logits: Float[np.ndarray, "proposals classes"],
    ) -> ProposalSamples:
        """Returns the sampled proposals of the plan's image at `index`."""
        ground_truth, proposal_count = self._plan.images[index], len(image_proposals.boxes)
        is_custom_class = np.array(
            [label in self._class_ids for label in ground_truth.labels], bool
        )
        # Target 0 is the background, whose IoU with every proposal is set to `FOREGROUND_IOU`.
        targets = np.concatenate([np.zeros((1, 4)), ground_truth.boxes[is_custom_class]])
        labels = np.array(
            [BACKGROUND, *(self._class_ids[x] for x in ground_truth.labels if x in self._class_ids)]
        )
        ious = box_ops.iou(image_proposals.boxes[:, None], targets)
        ious[:, 0] = FOREGROUND_IOU
        target_indices = ious.argmax(1)

        background_rate = _MAX_ROWS / (len(self._plan.images) * max(proposal_count, 1))
        probabilities = np.array([*self._sampling_rates, background_rate]).clip(max=1)[
            labels[target_indices]
        ]
        is_sampled = (
            np.random.default_rng(list(ground_truth.image.digest.encode())).random(proposal_count)
            < probabilities
        )
        label = labels[target_indices[is_sampled]]
        is_crowd = np.array([name in ground_truth.crowd_classes for name in self._class_ids])
        return ProposalSamples(
            features=linear_probe.build_features(image_proposals.take(is_sampled)).astype(
                np.float16
            ),
            zero_shot_logits=zero_shot_logits[is_sampled],
            boxes=image_proposals.boxes[is_sampled],
            tile_level=image_proposals.tile_level[is_sampled],
            label=label,
            target=targets[target_indices[is_sampled]],
            weight=1 / probabilities[is_sampled],
            is_ignored=is_crowd & (label == BACKGROUND)[:, None],
            image_index=np.full(len(label), index),
        )
