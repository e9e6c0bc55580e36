"""Score calibration (Platt scaling) and threshold tuning, which `export` fits on the val split."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from grounding_jax.data.store import Dataset, Split
from grounding_jax.errors import GroundingError
from grounding_jax.evaluation.evaluator import (
    Evaluator,
    check_dataset_compatibility,
    check_feature_width,
    warn_of_training_overlap,
)
from grounding_jax.models.output import Calibration, compute_log_odds
from grounding_jax.models.storage import TrainedModel

_MIN_SAMPLE_COUNT = 10  # Applies to correct predictions, incorrect ones, and images with objects.
_CANDIDATE_THRESHOLDS = [step / 50 for step in range(1, 50)]
_NEWTON_STEPS = 25  # Newton's method converges in about ten steps.

log = logging.getLogger(__name__)


def calibrate_scores(trained_model: TrainedModel, datasets: Sequence[Dataset]) -> TrainedModel:
    """Calibrates the top box's score to the probability that the box is correct.

    A prediction for an absent phrase always counts as incorrect.

    Args:
        trained_model: The model. Any existing calibration is replaced.
        datasets: The prepared datasets whose val splits are used.

    Returns:
        The model, with the calibration in its metadata.

    Raises:
        GroundingError: If a dataset is incompatible, there are too few correct or incorrect
            predictions, or the fitted slope is not positive.
    """
    samples, absent_scores = list[tuple[float, bool]](), list[float]()
    evaluator = _create_val_evaluator(trained_model.replace_metadata(calibration=None), datasets)
    evaluator(
        trained_model.weights,
        lambda outcome: samples.append((outcome.score, outcome.is_correct)),
        absent_scores.append,
    )
    samples += [(score, False) for score in absent_scores]
    calibration = fit_platt_scaling(*map(np.array, zip(*samples, strict=True)))
    log.info("calibrated on %d phrases: slope %.2f, shift %.2f", len(samples), *calibration)
    return trained_model.replace_metadata(calibration=calibration)


def tune_threshold(trained_model: TrainedModel, datasets: Sequence[Dataset]) -> TrainedModel:
    """Selects the score threshold that maximises the F1 of `find`.

    Args:
        trained_model: The model.
        datasets: The prepared datasets whose val splits are used.

    Returns:
        The model, with the threshold in its metadata.

    Raises:
        GroundingError: If a dataset is incompatible, too few images have objects, or the F1 is zero
            at every threshold.
    """
    evaluator, outlines = (
        _create_val_evaluator(trained_model, datasets),
        Split(datasets, "val").iter_outlines(),
    )
    image_count = sum(
        any(phrase.boxes for sentence in outline.sentences for phrase in sentence.phrases)
        for outline in outlines
    )
    if image_count < _MIN_SAMPLE_COUNT:
        raise GroundingError(
            f"too few images to choose a threshold from: the val split has {image_count} with "
            f"objects, and needs {_MIN_SAMPLE_COUNT}; add some, or leave out --choose-threshold"
        )
    reports = evaluator.evaluate_sets(trained_model.weights, _CANDIDATE_THRESHOLDS)
    best_report = max(
        reports, key=lambda report: (report["f1"] or 0, -abs(report["threshold"] - 0.5))
    )
    if not best_report["f1"]:
        raise GroundingError("`find` predicts no correct box on the val split at any threshold")
    log.info(
        "chose the threshold %.2f, with an F1 of %.3f", best_report["threshold"], best_report["f1"]
    )
    return trained_model.replace_metadata(threshold=best_report["threshold"])


def _create_val_evaluator(trained_model: TrainedModel, datasets: Sequence[Dataset]) -> Evaluator:
    for dataset in datasets:
        check_dataset_compatibility(trained_model.spec.config, dataset)
        check_feature_width(trained_model.spec, dataset)
        warn_of_training_overlap(trained_model.spec, dataset, "val")
    return Evaluator(trained_model.spec, Split(datasets, "val"))


def fit_platt_scaling(
    scores: Float[np.ndarray, " phrases"], is_correct: Bool[np.ndarray, " phrases"]
) -> Calibration:
    """Fits a logistic regression to the scores' log odds (Platt scaling), by Newton's method."""
    correct_count, incorrect_count = int(is_correct.sum()), int((~is_correct).sum())
    if min(correct_count, incorrect_count) < _MIN_SAMPLE_COUNT:
        raise GroundingError(
            f"calibration needs {_MIN_SAMPLE_COUNT} correct and {_MIN_SAMPLE_COUNT} incorrect "
            f"predictions in the val split, which has {correct_count} and {incorrect_count}"
        )
    design_matrix, coefficients = np.c_[compute_log_odds(scores), np.ones(len(scores))], np.zeros(2)
    # The identity matrix is a weak prior, which keeps the fit finite if the data is separable.
    for _ in range(_NEWTON_STEPS):
        probabilities = (1 + np.tanh(design_matrix @ coefficients / 2)) / 2
        hessian = design_matrix.T * probabilities * (1 - probabilities) @ design_matrix + np.eye(2)
        coefficients += np.linalg.solve(
            hessian, design_matrix.T @ (is_correct - probabilities) - coefficients
        )
    if coefficients[0] <= 0:
        raise GroundingError("on the val split, higher scores are no more often correct")
    return Calibration(*coefficients.round(4).tolist())
