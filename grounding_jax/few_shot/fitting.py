"""Few-shot training: extracts features, fits a linear probe per class, and cross-validates it."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy
from jaxtyping import Float

from grounding_jax.errors import prefix_errors
from grounding_jax.features import image, text
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot import (
    background,
    linear_probe,
    model_selection,
    pretrained,
    proposals,
    regression,
)
from grounding_jax.few_shot.detections import Detections, suppress_and_vote
from grounding_jax.few_shot.folds import Folds, Signature, compute_signature
from grounding_jax.few_shot.plan import FOLD_COUNT, FitPlan
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.few_shot.sampling import NO_IMAGE, ProposalSampler, ProposalSamples
from grounding_jax.io import console
from grounding_jax.models.custom_classes import CustomClass, CustomClasses, TrainingSet
from grounding_jax.ops import average_precision
from grounding_jax.ops.average_precision import ImageDetections
from grounding_jax.text.nouns import singularize
from grounding_jax.text.spans import normalize_text

DetectionsByClass = dict[str, list[ImageDetections]]  # Keyed by class name.
_LOW_AP50 = 0.4  # Below this AP50, correcting boxes takes about as long as drawing them.

log = logging.getLogger(__name__)


class ZeroShotDetector(Protocol):
    """The model that the custom classes are added to."""

    encoders: EncoderSet

    @property
    def threshold(self) -> float: ...

    @property
    def has_external_detector(self) -> bool: ...

    def detect_phrase(self, scenes: Sequence[Scene], phrase: str) -> list[Detections]: ...


class FitResult(NamedTuple):
    custom_classes: CustomClasses
    report: dict[str, Any]  # `build_detection_report` on the held-out images.


class _ValidationImage(NamedTuple):
    """The cached features of one validation image."""

    scene: Scene
    proposals: ImageProposals
    zero_shot_logits: Float[np.ndarray, "proposals classes"]


def fit_custom_classes(model: ZeroShotDetector, plan: FitPlan) -> FitResult:
    """Fits a linear probe for each class of `plan`, and selects its score threshold.

    A class uses zero-shot detection instead of its probe if `model_selection` prefers that on the
    held-out images.

    Args:
        model: Provides the encoders and the zero-shot baseline.
        plan: The labelled images, classes, tile levels and validation images.

    Returns:
        The custom classes with their probes and thresholds, and a report of the held-out metrics.

    Raises:
        GroundingError: An image cannot be loaded, or is a scene with no feature map.
    """
    prompts = [
        text.format_prompt(singularize(normalize_text(phrase))) for phrase in plan.phrases.values()
    ]
    queries = text.embed_strings(model.encoders, DETECTOR, prompts).astype(np.float32)
    samples, validation_images, signatures = _extract_features(model, plan, queries)
    folds = Folds.from_signatures(plan, signatures)
    if weights := pretrained.get_weights(model.encoders):
        negatives = background.build_background_samples(model.encoders, weights, samples, queries)
        samples = ProposalSamples.concatenate([samples, negatives])
    fits = dict(zip(plan.class_names, _fit_probes(folds, samples, queries), strict=True))
    del samples, signatures

    probe_detections = _evaluate_probes(folds, validation_images, fits)
    # Loading and compiling the full model takes longer than all other steps, so the detector's
    # logits first decide whether a zero-shot evaluation is needed.
    zero_shot_detections = {}
    for name, phrase in plan.phrases.items():
        if not plan.has_unique_phrase(name):
            continue
        if model_selection.should_evaluate_zero_shot(
            phrase,
            probe_detections.get(name),
            _evaluate_detector_logits(plan, validation_images, name),
        ):
            zero_shot_detections[name] = _evaluate_zero_shot(model, plan, validation_images, name)
            if model_selection.should_use_zero_shot(
                phrase, probe_detections.get(name), zero_shot_detections[name]
            ):
                del fits[name]
    # The removed probes no longer take part in the softmax over classes, so evaluate again.
    if len(fits) < len(plan.class_names):
        probe_detections = _evaluate_probes(folds, validation_images, fits)
    validation_detections = {
        name: detections for name, detections in zero_shot_detections.items() if name not in fits
    } | probe_detections

    def select_class_threshold(name: str) -> float:
        if name not in validation_detections:
            return model_selection.UNVALIDATED_THRESHOLD
        return model_selection.select_threshold(
            validation_detections[name], None if name in fits else model.threshold
        )

    overlapping_classes = plan.find_overlapping_classes()
    classes = tuple(
        CustomClass(
            name=name,
            phrase=phrase,
            threshold=select_class_threshold(name),
            has_head=name in fits,
            tile_levels=plan.tile_levels * (name in fits),
            overlapping_classes=overlapping_classes[name],
        )
        for name, phrase in plan.phrases.items()
    )
    training_set = TrainingSet(
        class_names=plan.class_names, image_digests=sorted(plan.image_digests)
    )
    final_heads = {name: fit.final_head for name, fit in fits.items()}
    return FitResult(
        CustomClasses(
            classes,
            final_heads,
            frozenset(plan.image_digests),
            plan.categories,
            [training_set],
            pretrained.get_auxiliary_encoder(model.encoders) if fits else None,
        ),
        _build_report(plan, classes, validation_detections),
    )


def _build_report(
    plan: FitPlan, classes: Sequence[CustomClass], validation_detections: DetectionsByClass
) -> dict[str, Any]:
    all_detections = (
        image_detections
        for detections in validation_detections.values()
        for image_detections in detections
    )
    report = average_precision.build_detection_report(
        all_detections, {custom_class.name: custom_class.threshold for custom_class in classes}
    )
    box_counts = collections.Counter(
        label for ground_truth in plan.images for label in ground_truth.labels
    )
    class_reports = {
        custom_class.name: report["classes"].get(custom_class.name, {})
        | {
            "threshold": custom_class.threshold,
            "examples": box_counts[custom_class.name],
            "goes_by": "look" if custom_class.has_head else "name",
        }
        for custom_class in classes
    }
    if unvalidated_names := [
        name for name in plan.class_names if name not in validation_detections
    ]:
        log.warning(
            "could not validate %.200s. Validation needs boxes in two different images",
            ", ".join(map(repr, unvalidated_names)),
        )
    if low_ap_names := [
        name
        for name, class_report in class_reports.items()
        if (class_report.get("ap50") or 0) < _LOW_AP50 and class_report.get("objects")
    ]:
        log.warning(
            "AP50 is low for %.200s. Label more of them, and check that none was missed",
            ", ".join(map(repr, low_ap_names)),
        )
    return report | {"classes": class_reports}


def _extract_features(
    model: ZeroShotDetector, plan: FitPlan, queries: Float[np.ndarray, "classes query_dim"]
) -> tuple[ProposalSamples, dict[int, _ValidationImage], list[Signature]]:
    encoders, keeps_image = model.encoders, model.has_external_detector
    sampler, auxiliary_encoder = ProposalSampler(plan), pretrained.get_auxiliary_encoder(encoders)
    min_side = encoders.config.max_image_size * 2**plan.tile_levels

    # A proposal's own features, which precede the detector's mean over its box.
    map_width = encoders.detector.image.width
    detector_columns = slice(-map_width - encoders.detector.head.width, -map_width)

    def extract_batch(
        indices: list[int],
    ) -> list[tuple[ProposalSamples, _ValidationImage, Signature]]:
        loaded_images = []
        for ground_truth in (plan.images[index] for index in indices):
            with prefix_errors(ground_truth.location):
                loaded_images.append(ground_truth.image.load(min_side=min_side))
        sources = [
            SceneSource(loaded.size, loaded, keeps_intermediates=True, keeps_image=keeps_image)
            for loaded in loaded_images
            if not isinstance(loaded, Scene)
        ]
        scenes, results = iter(image.encode_scenes(encoders, sources)), []
        for index, loaded in zip(indices, loaded_images, strict=True):
            scene, pixels = (loaded, None) if isinstance(loaded, Scene) else (next(scenes), loaded)
            image_proposals = proposals.extract_proposals(
                encoders, scene, plan.tile_levels, pixels, auxiliary_encoder
            )
            zero_shot_logits = proposals.compute_match_logits(encoders, image_proposals, queries)
            # An empty `preview` disables reranking, whose encoder is slow to load.
            scene = dataclasses.replace(scene, preview=b"", pixels=None, feature_map=None)
            image_proposals = image_proposals._replace(keys=image_proposals.keys[:, :0].copy())
            results.append(
                (
                    sampler(index, image_proposals, zero_shot_logits),
                    _ValidationImage(scene, image_proposals, zero_shot_logits),
                    compute_signature(image_proposals, detector_columns),
                )
            )
        return results

    image_samples, signatures, validation_images = [], [], dict[int, _ValidationImage]()
    with console.track_progress("encoding", len(plan.images)) as advance:
        for index, (samples, validation_image, signature) in enumerate(
            image.map_batches(encoders, extract_batch, range(len(plan.images)))
        ):
            image_samples.append(samples)
            signatures.append(signature)
            validation_images |= (
                {index: validation_image} if index in plan.validation_indices else {}
            )
            advance(1)
    return ProposalSamples.concatenate(image_samples), validation_images, signatures


def _fit_probes(
    folds: Folds, samples: ProposalSamples, queries: Float[np.ndarray, "classes query_dim"]
) -> Iterator[regression.ProbeFit]:
    basis = regression.PcaBasis.from_features(samples.features)
    projected_features = basis(samples.features)
    row_folds = np.where(
        samples.image_index == NO_IMAGE,
        np.arange(len(samples.label)) % FOLD_COUNT,
        folds.indices[samples.image_index],
    )
    with console.track_progress("fitting", len(queries)) as advance:
        for label, (name, query) in enumerate(zip(folds.plan.class_names, queries, strict=True)):
            yield regression.fit_linear_probe(
                samples,
                basis,
                projected_features,
                row_folds,
                label,
                query,
                cross_validate=folds.can_cross_validate(name),
            )
            advance(1)


def _evaluate_probes(
    folds: Folds,
    validation_images: dict[int, _ValidationImage],
    fits: dict[str, regression.ProbeFit],
) -> DetectionsByClass:
    """Returns out-of-fold detections: each image uses the probes fitted without its fold."""
    plan = folds.plan
    detections_by_class: DetectionsByClass = {
        name: [] for name in fits if folds.can_cross_validate(name)
    }
    columns, levels = list(map(plan.class_names.index, fits)), [plan.tile_levels] * len(fits)
    for index, (_, image_proposals, zero_shot_logits) in (
        validation_images.items() if detections_by_class else ()
    ):
        ground_truth, fold_heads = (
            plan.images[index],
            [x.fold_heads[folds.indices[index]] for x in fits.values()],
        )
        candidates = linear_probe.predict_candidates(
            fold_heads, levels, image_proposals, zero_shot_logits[:, columns]
        )
        for name, boxes, probabilities in zip(fits, *candidates, strict=True):
            if name in detections_by_class and name not in ground_truth.crowd_classes:
                detections, targets = (
                    suppress_and_vote(boxes, probabilities),
                    ground_truth.get_class_boxes(name),
                )
                detections_by_class[name].append(
                    ImageDetections(
                        name,
                        *detections,
                        targets,
                        average_precision.count_reachable_targets(boxes, targets),
                    )
                )
    return detections_by_class


def _evaluate_detector_logits(
    plan: FitPlan, validation_images: dict[int, _ValidationImage], name: str
) -> list[ImageDetections]:
    """Returns the top proposals by the detector's logit, with no absolute score threshold."""
    image_detections = []
    for index, (_, image_proposals, zero_shot_logits) in validation_images.items():
        logits = zero_shot_logits[:, plan.class_names.index(name)]
        boxes, _ = detections = suppress_and_vote(
            image_proposals.boxes, np.exp(logits - logits.max())
        )
        probabilities = scipy.special.expit(np.log(detections.scores) + logits.max())
        image_detections.append(
            ImageDetections(name, boxes, probabilities, plan.images[index].get_class_boxes(name))
        )
    return image_detections


def _evaluate_zero_shot(
    model: ZeroShotDetector,
    plan: FitPlan,
    validation_images: dict[int, _ValidationImage],
    name: str,
) -> list[ImageDetections]:
    indices = [index for index in validation_images if name not in plan.images[index].crowd_classes]
    scenes = [validation_images[index].scene for index in indices]
    image_detections = []
    for index, scene, detections in zip(
        indices, scenes, model.detect_phrase(scenes, plan.phrases[name]), strict=True
    ):
        targets = plan.images[index].get_class_boxes(name)
        reachable_count = average_precision.count_reachable_targets(
            np.asarray(scene.regions.boxes), targets
        )
        image_detections.append(ImageDetections(name, *detections, targets, reachable_count))
    return image_detections
