"""Evaluation loop: checks that a dataset is compatible with a model, and computes its metrics."""

import collections
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from grounding_jax.config.schema import Config
from grounding_jax.data.identity import ImageKey, read_image_keys
from grounding_jax.data.store import Dataset, Split
from grounding_jax.errors import GroundingError
from grounding_jax.evaluation.passes import SplitPredictor, create_scorer
from grounding_jax.evaluation.scoring import RECALL_KS, MetricAccumulator, PhraseOutcome
from grounding_jax.evaluation.sets import SetMetricAccumulator
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.few_shot.custom_detector import CustomDetector
from grounding_jax.few_shot.detections import MIN_SCORE
from grounding_jax.formats.annotations import MAX_REGIONS
from grounding_jax.inference.scorer import Scorer
from grounding_jax.models.spec import ModelSpec
from grounding_jax.models.storage import TrainedModel
from grounding_jax.ops import average_precision
from grounding_jax.ops.average_precision import ImageDetections
from grounding_jax.runtime import hosts
from grounding_jax.runtime.weights import Weights

OutcomeCallback = Callable[[PhraseOutcome], None]

log = logging.getLogger(__name__)


def evaluate_splits(
    trained_model: TrainedModel,
    dataset: Dataset,
    split_names: Sequence[str],
    on_outcome: OutcomeCallback | None = None,
    *,
    sets: bool = False,
    threshold: float | None = None,
) -> list[dict[str, Any]]:
    """Evaluates a model on splits of a prepared dataset.

    Args:
        trained_model: The model, with its weights.
        dataset: The prepared dataset.
        split_names: The splits to evaluate.
        on_outcome: Called with the outcome of each phrase.
        sets: Whether to compute the set metrics of `find` too. They are also computed if
            `threshold` is given, or if the split has set targets.
        threshold: The score threshold for the set metrics. Defaults to the model's.

    Returns:
        One metrics dictionary for each split.

    Raises:
        GroundingError: If the dataset's features are incompatible with the model, or a split
            mentions a custom class or has no phrase to score.
    """
    check_dataset_compatibility(trained_model.spec.config, dataset)
    check_feature_width(trained_model.spec, dataset)
    splits = [Split([dataset], name) for name in split_names]
    _reject_custom_classes(trained_model, splits, dataset)
    scorer, reports = create_scorer(trained_model.spec), []
    evaluators = [Evaluator(trained_model.spec, split, scorer) for split in splits]
    for split, evaluator in zip(splits, evaluators, strict=True):
        if split.name != "train":
            warn_of_training_overlap(trained_model.spec, dataset, split.name)
        report = evaluator(trained_model.weights, on_outcome) if evaluator.has_boxes else {}
        if sets or threshold is not None or evaluator.has_set_targets:
            set_threshold = trained_model.spec.threshold if threshold is None else threshold
            [report["sets"]] = evaluator.evaluate_sets(
                trained_model.weights, [set_threshold], on_outcome
            )
            if detection_report := report["sets"].pop("detection", None):
                report["detection"] = detection_report
        reports.append(report | {"split": split.name, "checkpoint": trained_model.checkpoint})
    return reports


def _reject_custom_classes(
    trained_model: TrainedModel, splits: Sequence[Split], dataset: Dataset
) -> None:
    """Raises if a sentence mentions a custom class.

    Prepared data stores only the top proposals of an image, and a custom class needs all of them.
    """
    detector = CustomDetector(
        trained_model.custom_classes, EncoderSet(trained_model.spec.config.features)
    )
    outlines = (
        outline
        for split in splits
        for outline in split.iter_outlines()
        if trained_model.custom_classes.classes
    )
    for sentence in (sentence for outline in outlines for sentence in outline.sentences):
        for mention in detector.find_mentions(sentence.text):
            raise GroundingError(
                f"{dataset.directory}: names the custom class {mention.custom_class.name!r}, which "
                "prepared data cannot score; give --data the export or the annotation file itself"
            )


def check_dataset_compatibility(config: Config, dataset: Dataset) -> None:
    """Raises if the image features are incompatible with `config`, and logs lesser mismatches."""
    manifest = dataset.manifest
    is_detected = manifest.candidates == "detected"
    config.features.check_image_features_compatible(
        manifest.features, str(dataset.directory), detected=is_detected
    )
    if not config.features.can_reuse_text_features(manifest.features):
        log.info(
            "%s lacks this model's text features, so they are computed during loading",
            dataset.directory,
        )
    if is_detected and manifest.features.regions < min(
        config.features.regions, config.inputs.regions
    ):
        log.warning(
            "%s has only %d regions per image, and the model expects %d",
            *(dataset.directory, manifest.features.regions, config.inputs.regions),
        )
    if (
        config.candidates == "detected"
        and not is_detected
        and not _are_all_regions_detected(dataset)
    ):
        log.warning("%s has given regions, and the config has detected ones", dataset.directory)


def check_feature_width(spec: ModelSpec, dataset: Dataset) -> None:
    """Raises if the feature widths differ, which feature files allow even with equal configs."""
    expected_width = spec.metadata.widths.visual
    actual_width = dataset.manifest.widths.get(f"regions.{spec.config.features.visual}", 0)
    if expected_width and expected_width != actual_width:
        raise GroundingError(
            f"{dataset.directory}: the feature width is {actual_width}; "
            f"the model expects {expected_width}"
        )


def _are_all_regions_detected(dataset: Dataset) -> bool:
    return all(
        outline.detected for split in dataset.splits for outline in dataset.iter_outlines(split)
    )


def warn_of_training_overlap(spec: ModelSpec, dataset: Dataset, split_name: str) -> None:
    """Reports the images of a split that the model, or its `init_from`, was trained on."""
    training_keys = {ImageKey("id", value) for value in spec.metadata.training_ids}
    training_keys |= {ImageKey("digest", value) for value in spec.metadata.training_digests}
    records = read_image_keys(dataset).get(split_name, [])
    if shared_keys := {keys[0] for keys in records if not training_keys.isdisjoint(keys)}:
        log.warning(
            "%s: %d %s images are also in the training data, which inflates the scores",
            *(dataset.directory, len(shared_keys), split_name),
        )


class Evaluator:
    """Computes the metrics of one split, for any weights of the model that `spec` describes."""

    def __init__(self, spec: ModelSpec, split: Split, scorer: Scorer | None = None) -> None:
        self._predictor = SplitPredictor(spec, split, scorer)
        self._phrases = phrases = self._predictor.phrases
        self.has_boxes = any(phrase.boxes for phrase in phrases)
        has_multi_box_targets = spec.config.inputs.sets and any(
            len(phrase.boxes) > 1 for phrase in phrases
        )
        # True if most phrases are class names, as in a labelling tool's export.
        self.has_class_names = 2 * sum(bool(phrase.bare_name) for phrase in phrases) > len(phrases)
        self.has_set_targets = has_multi_box_targets or any(phrase.absent for phrase in phrases)

    def __call__(
        self,
        weights: Weights,
        on_outcome: OutcomeCallback | None = None,
        on_absent_score: Callable[[float], None] | None = None,
    ) -> dict[str, Any]:
        """Evaluates `ground`, which always predicts a box.

        Args:
            weights: The weights to evaluate.
            on_outcome: Called with the outcome of each phrase that has a target box.
            on_absent_score: Called with the top score of each absent phrase, which does not count
                towards the metrics.

        Returns:
            The metrics, aggregated over all hosts.

        Raises:
            GroundingError: If no phrase of the split has a target box.
        """
        if not self.has_boxes:
            raise GroundingError("the split has only absent phrases, and none with a box")
        accumulator = MetricAccumulator(
            {name for phrase in self._phrases if phrase.boxes for name in phrase.types}
        )
        for prediction in self._predictor(weights, max(RECALL_KS), sets=False):
            outline, text, phrase, ranked_indices, scores, boxes, is_reachable, has_distractors = (
                prediction
            )
            if not phrase.boxes:
                if on_absent_score:
                    on_absent_score(float(scores.max()))
                continue
            is_correct = accumulator.add_prediction(
                phrase, ranked_indices, scores, boxes, is_reachable, has_distractors
            )
            if on_outcome:
                box, score = (
                    (boxes[ranked_indices[0]], scores[ranked_indices[0]])
                    if len(ranked_indices)
                    else (None, 0)
                )
                on_outcome(
                    PhraseOutcome(
                        outline, text, phrase, box, float(score), is_reachable, is_correct
                    )
                )
        accumulator.counts, accumulator.calibration_residuals = map(
            hosts.sum_over_hosts, (accumulator.counts, accumulator.calibration_residuals)
        )
        return accumulator.compute_metrics()

    def evaluate_sets(
        self,
        weights: Weights,
        thresholds: Sequence[float],
        on_outcome: OutcomeCallback | None = None,
    ) -> list[dict[str, Any]]:
        """Evaluates `find` at each score threshold.

        Args:
            weights: The weights to evaluate.
            thresholds: The score thresholds.
            on_outcome: Called with the outcome of each absent phrase, at the lowest threshold.

        Returns:
            One metrics dictionary for each threshold. That of the lowest threshold also has the key
                `detection`, if some phrases are bare class names.
        """
        image_detections = []
        accumulator = SetMetricAccumulator(
            {name for phrase in self._phrases for name in phrase.types}, thresholds
        )
        for prediction in self._predictor(weights, MAX_REGIONS, sets=True):
            boxes, scores = (
                prediction.boxes[prediction.ranked_indices],
                prediction.scores[prediction.ranked_indices],
            )
            is_kept = scores >= min(thresholds)
            accumulator.add_prediction(
                boxes[is_kept], scores[is_kept], prediction.phrase.boxes, prediction.phrase.types
            )
            if prediction.phrase.bare_name:
                detections = (values[scores >= MIN_SCORE].tolist() for values in (boxes, scores))
                image_detections.append(
                    [prediction.phrase.bare_name, *detections, prediction.phrase.boxes]
                )
            if on_outcome and not prediction.phrase.boxes:
                box, score = (boxes[0], float(scores[0])) if len(boxes) else (None, 0.0)
                is_correct = not is_kept.any()
                on_outcome(
                    PhraseOutcome(
                        prediction.outline,
                        prediction.text,
                        prediction.phrase,
                        box,
                        score,
                        True,
                        is_correct,
                    )
                )
        accumulator.counts = hosts.sum_over_hosts(accumulator.counts)
        reports, min_threshold = accumulator.compute_metrics(), min(thresholds)
        if image_detections := sorted(
            entry
            for host_entries in hosts.gather_from_hosts(image_detections)
            for entry in host_entries
        ):
            reports[list(thresholds).index(min_threshold)]["detection"] = (
                average_precision.build_detection_report(
                    itertools.starmap(ImageDetections.from_lists, image_detections),
                    collections.defaultdict(lambda: min_threshold),
                )
            )
        return reports
