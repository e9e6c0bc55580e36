"""Fits a linear probe: logistic regression for the score, and ridge regression for the box.

The L2 strengths are selected by cross-validation. This uses NumPy, because JAX compilation would
take longer than the fit.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from grounding_jax.few_shot import linear_probe
from grounding_jax.few_shot.plan import FOLD_COUNT
from grounding_jax.few_shot.sampling import ProposalSamples
from grounding_jax.models.custom_classes import LinearProbeWeights
from grounding_jax.ops import boxes as box_ops

# Of 2,304 appearance features. The rest have little variance, and would triple the fitting time.
_PCA_COMPONENT_COUNT = 512
# Relative to a standardised geometry feature. Appearance features are about 100 times as numerous.
_APPEARANCE_SCALE = 1 / 8
# Candidate L2 strengths. Without cross-validation, `_DEFAULT_STRENGTH_INDEX` selects one of each.
_L2_STRENGTHS, _BOX_L2_STRENGTHS = (0.5, 3, 20, 150), (10, 40, 200, 2000)
_DEFAULT_STRENGTH_INDEX = 1
# The soft target rises from 0 to 1 between these IoUs, so that tight boxes rank first.
_NEGATIVE_IOU, _POSITIVE_IOU = 0.4, 0.8
# The weight of the refined box's IoU in that target. The proposed box's IoU has the remainder.
_REFINED_IOU_WEIGHT = 0.6
# Leaves the bias almost unregularised, but keeps the problem well posed.
_BIAS_L2_STRENGTH = 1e-3
_MAX_ITERATIONS = 60  # For L-BFGS. In whitened coordinates, more iterations change no metric.
_ROWS_PER_CHUNK = 4096  # Converting all rows to float32 at once would double the memory.
_EPSILON = 1e-6


class PcaBasis(NamedTuple):
    """Standardises features, and projects the appearance features onto their PCA components."""

    mean: Float[np.ndarray, " features"]
    projection: Float[np.ndarray, "features components"]

    @classmethod
    def from_features(cls, features: Float[np.ndarray, "rows features"]) -> "PcaBasis":
        mean = features.mean(0, dtype=np.float32)
        covariance = sum((x := chunk - mean).T @ x for chunk in _split_into_chunks(features)) / len(
            features
        )
        std = np.sqrt(np.diag(covariance))
        scale = np.where(std > _EPSILON, 1 / std.clip(_EPSILON), 0)
        appearance_dim = len(mean) - linear_probe.GEOMETRY_FEATURE_COUNT
        correlation = (covariance * scale * scale[:, None])[:appearance_dim, :appearance_dim]
        components = np.linalg.eigh(correlation).eigenvectors[:, -_PCA_COMPONENT_COUNT:]
        projection = scipy.linalg.block_diag(
            _APPEARANCE_SCALE * components, np.eye(linear_probe.GEOMETRY_FEATURE_COUNT)
        )
        return cls(mean, (scale[:, None] * projection).astype(np.float32))

    def __call__(
        self, features: Float[np.ndarray, "rows features"]
    ) -> Float[np.ndarray, "rows components+1"]:
        """Projects `features`, and appends a column of ones for the bias."""
        x = np.concatenate(
            [(chunk - self.mean) @ self.projection for chunk in _split_into_chunks(features)]
        )
        return np.pad(x, [(0, 0), (0, 1)], constant_values=1)

    def unproject_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Converts `weights` in this basis to the equivalent weights and bias on raw features."""
        raw_weights = (self.projection @ weights[:-1]).astype(np.float32)
        return raw_weights, np.asarray(weights[-1] - self.mean @ raw_weights, np.float32)


class ProbeFit(NamedTuple):
    final_head: LinearProbeWeights  # Fitted on all folds.
    fold_heads: list[LinearProbeWeights]


def fit_linear_probe(
    samples: ProposalSamples,
    basis: PcaBasis,
    x: Float[np.ndarray, "rows components+1"],
    fold: Int[np.ndarray, " rows"],
    label: int,
    query: Float[np.ndarray, " query_dim"],
    *,
    cross_validate: bool,
) -> ProbeFit:
    """Fits the classifier and the box regressor of one class.

    Args:
        samples: The sampled proposals of all images.
        basis: The PCA basis of `samples.features`.
        x: `basis(samples.features)`, which all classes share.
        fold: The cross-validation fold of each row.
        label: The class index.
        query: The text embedding of the class's phrase.
        cross_validate: Whether to select the L2 strengths on held-out folds, or use the defaults.

    Returns:
        The probe fitted on all folds and, for each fold, the probe fitted without it.
    """
    is_foreground = samples.label == label
    foreground = samples._replace(features=x).take(is_foreground)
    box_weights, refined_iou = _fit_box_regression(foreground, fold[is_foreground], cross_validate)
    iou = _REFINED_IOU_WEIGHT * refined_iou + (1 - _REFINED_IOU_WEIGHT) * box_ops.iou(
        foreground.boxes, foreground.target
    )
    targets = np.zeros(len(x), np.float32)
    targets[is_foreground] = ((iou - _NEGATIVE_IOU) / (_POSITIVE_IOU - _NEGATIVE_IOU)).clip(0, 1)
    weights = (samples.weight * ~samples.is_ignored[:, label]).astype(np.float32)
    fits = _fit_logistic_regression(
        x, samples.zero_shot_logits[:, label], targets, weights, fold, cross_validate
    )
    *fold_heads, final_head = (
        LinearProbeWeights(
            query,
            np.array(logit_weights[-1], np.float32),
            *basis.unproject_weights(logit_weights[:-1]),
            *basis.unproject_weights(offset_weights),
        )
        for logit_weights, offset_weights in zip(fits, box_weights, strict=True)
    )
    return ProbeFit(final_head, fold_heads)


def _compute_training_mask(fold: np.ndarray) -> Bool[np.ndarray, "rows fits"]:
    """Returns the training rows of each fit. Fit i excludes fold i, and the last uses all rows."""
    return fold[:, None] != np.arange(FOLD_COUNT + 1)


def _fit_box_regression(
    foreground: ProposalSamples, fold: Int[np.ndarray, " rows"], cross_validate: bool
) -> tuple[Float[np.ndarray, "fits components+1 4"], Float[np.ndarray, " rows"]]:
    """Fits box offsets by ridge regression. Returns the weights and each row's refined IoU.

    If `cross_validate` is True, that IoU comes from the fit that excludes the row's fold.
    """
    x, target_offsets = (
        foreground.features.astype(float),
        box_ops.compute_offsets(foreground.boxes, foreground.target),
    )
    weights = foreground.weight * box_ops.iou(foreground.boxes, foreground.target)
    l2_weights = np.r_[np.ones(x.shape[1] - 1), _BIAS_L2_STRENGTH]
    solutions = np.zeros((len(_BOX_L2_STRENGTHS), FOLD_COUNT + 1, x.shape[1], 4))
    for index, is_training in enumerate(_compute_training_mask(fold).T):
        weighted = (x * (weights * is_training)[:, None]).T
        gram, moments = weighted @ x, weighted @ target_offsets
        for solution, strength in zip(solutions, _BOX_L2_STRENGTHS, strict=True):
            solution[index] = np.linalg.solve(gram + np.diag(strength * l2_weights), moments)
    held_out_index = np.arange(len(x)), fold if cross_validate else FOLD_COUNT
    offsets = [(x @ solution).swapaxes(0, 1)[held_out_index] for solution in solutions]
    ious = np.array(
        [
            box_ops.iou(box_ops.apply_offsets(foreground.boxes, offset), foreground.target)
            for offset in offsets
        ]
    )
    best_index = (ious @ weights).argmax() if cross_validate else _DEFAULT_STRENGTH_INDEX
    return solutions[best_index], ious[best_index]


def _fit_logistic_regression(
    x: Float[np.ndarray, "rows components+1"],
    zero_shot_logits: Float[np.ndarray, " rows"],
    targets: Float[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"],
    fold: np.ndarray,
    cross_validate: bool,
) -> Float[np.ndarray, "fits components+2"]:
    """Fits a logistic regression as a residual on `zero_shot_logits`, whose weight is last.

    The fewer examples there are, the closer the result stays to the zero-shot logits.
    """
    mean_logit = zero_shot_logits.mean()
    zero_shot_logits = (zero_shot_logits - mean_logit)[:, None].astype(np.float32)
    x, targets = np.concatenate([x, zero_shot_logits], 1), targets[:, None]
    # Each (strength, fold) pair is a column of one problem, because a wide matmul is cheap.
    training_weights = np.tile(weights[:, None] * _compute_training_mask(fold), len(_L2_STRENGTHS))
    l2_weights = np.ones((x.shape[1], training_weights.shape[1])) * np.repeat(
        _L2_STRENGTHS, FOLD_COUNT + 1
    )
    l2_weights[-2] = _BIAS_L2_STRENGTH
    positive_fraction = (weights @ targets[:, 0] + _EPSILON) / weights.sum()
    initial_weights = np.zeros_like(l2_weights)
    initial_weights[-2] = scipy.special.logit(min(positive_fraction, 0.5))
    curvature = 0.5 * positive_fraction * (weights @ np.square(x))[:, None] + l2_weights
    scale = curvature**-0.5

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        w = initial_weights + scale * parameters.reshape(scale.shape)
        logits = x @ w.astype(np.float32) + zero_shot_logits
        loss = (training_weights * _compute_log_loss(logits, targets)).sum(dtype=float) + (
            l2_weights * w**2
        ).sum() / 2
        gradient = (
            x.T @ (training_weights * (scipy.special.expit(logits) - targets)) + l2_weights * w
        )
        return loss, (scale * gradient).ravel()

    options = {"maxiter": _MAX_ITERATIONS, "ftol": 0}
    result = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(l2_weights.size),
        jac=True,
        method="L-BFGS-B",
        options=options,
    )
    w = initial_weights + scale * result.x.reshape(scale.shape)
    losses = (weights[:, None] - training_weights) * _compute_log_loss(
        x @ w.astype(np.float32) + zero_shot_logits, targets
    )
    best_index = (
        losses.sum(0).reshape(-1, FOLD_COUNT + 1).sum(1).argmin()
        if cross_validate
        else _DEFAULT_STRENGTH_INDEX
    )
    fits = w.T.reshape(len(_L2_STRENGTHS), FOLD_COUNT + 1, -1)[best_index]
    fits[:, -1] += 1
    fits[:, -2] -= mean_logit * fits[:, -1]
    return fits


def _compute_log_loss(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.log1p(np.exp(-np.abs(logits))) + logits.clip(0) - targets * logits


def _split_into_chunks(features: np.ndarray) -> list[np.ndarray]:
    return np.split(features, range(_ROWS_PER_CHUNK, len(features), _ROWS_PER_CHUNK))
