"""Makes the pretrained few-shot weights: the exemplar similarity and the background bank.

python -m recipes.few_shot REFCOCO REFCOCO+ REFCOCOG --images TRAIN2014 --cells CELLS.json --out DIR

No val or test image of the three datasets is used. Every fourth COCO class is held out of the
similarity, so that `benchmarks.exemplars` can measure it on unseen classes.
"""

import argparse
import collections
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from data_prep import refer
from grounding_jax.config import loading as configs
from grounding_jax.config.schema import EncoderConfig
from grounding_jax.features import image as image_features
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot import exemplars, labelled_images, proposals, similarity
from grounding_jax.few_shot.exemplars import Exemplar, SearchImage
from grounding_jax.few_shot.labelled_images import GroundTruthImage, LazyImage
from grounding_jax.few_shot.pretrained import BackgroundBank, FewShotConfig, FewShotWeights
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.few_shot.similarity import SimilarityWeights
from grounding_jax.io import console
from grounding_jax.ops import boxes as box_ops
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.text.nouns import COCO_NOUNS

CONFIG = FewShotConfig(
    detector="google/owlvit-base-patch32",
    auxiliary_encoder=EncoderConfig(name="google/siglip2-base-patch16-224", image_size=224),
)
HELD_OUT_CLASSES = COCO_NOUNS[1::4]
MIN_EXEMPLAR_AREA = 0.01  # A fraction of the image's area.

_COCO_IMAGE_COUNT, _COCO_IMAGE_STRIDE, _CELL_IMAGE_COUNT = 700, 10, 33
_BANK_ROWS, _BANK_ROWS_PER_IMAGE, _BANK_AREA_WEIGHT = 1024, 2, 0.5
_MIN_OBJECT_AREA = 0.004  # A smaller object's features are mostly those of its surroundings.
_SHRINKAGE = 0.5  # Added to each eigenvalue of the covariance, as a fraction of their mean.
_COCO_EPISODE_COUNT, _CELL_EPISODE_COUNT = 7000, 600
# The other episodes search another image with the exemplar's class.
_SAME_IMAGE_FRACTION, _RANDOM_IMAGE_FRACTION, _CUTOUT_FRACTION = 0.15, 0.2, 0.25
# An episode keeps its most similar proposals, and this fraction of the others.
_HARD_ROW_COUNT, _EASY_ROW_FRACTION = 40, 0.08
_NEGATIVE_IOU, _POSITIVE_IOU = 0.4, 0.7
_HIDDEN_WIDTH, _STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 32, 4000, 1024, 0.01, 0.05

Dataset = Sequence[tuple[GroundTruthImage, ImageProposals]]


class _Rows(NamedTuple):
    inputs: Float[np.ndarray, "rows inputs"]
    ious: Float[np.ndarray, " rows"]
    weights: Float[np.ndarray, " rows"]


def load_coco_images(datasets: Sequence[Path], image_directory: Path) -> list[GroundTruthImage]:
    """Returns a sample of the images that no val or test split of `datasets` has."""
    records = [
        record
        for dataset, scheme in zip(datasets, ("unc", "unc", "umd"), strict=True)
        for record in refer.convert_dataset(dataset, scheme)
    ]
    held_out_ids = {record.id for record in records if record.split != "train"}
    by_id = {str(x.id): x for x in reversed(records) if x.id not in held_out_ids}
    sample = [by_id[x] for x in sorted(by_id, key=lambda x: (len(x), x))[::_COCO_IMAGE_STRIDE]]
    paths = [(record, image_directory / str(record.image)) for record in sample]
    return [
        labelled_images.convert_record(record, LazyImage.from_image(path), str(path))
        for record, path in [x for x in paths if x[1].exists()][:_COCO_IMAGE_COUNT]
    ]


def create_encoders() -> EncoderSet:
    """Returns the two image encoders, with their feature maps cached on disk."""
    overrides = {
        "features.detector": CONFIG.detector,
        "features.encoders": {"auxiliary": CONFIG.auxiliary_encoder.model_dump()},
        "features.patches": "auxiliary",
        "features.regions": 1,
        "inputs.regions": 1,
    }
    return EncoderSet(configs.resolve_config("zero_shot", overrides).features, cached=True)


def extract_dataset(encoders: EncoderSet, images: Sequence[GroundTruthImage]) -> Dataset:
    dataset = []
    with console.track_progress("encoding", len(images)) as advance:
        for ground_truth in images:
            pixels = ground_truth.image.load()
            source = SceneSource(pixels.size, pixels, keeps_intermediates=True)  # type: ignore[arg-type]
            [scene] = image_features.encode_scenes(encoders, [source])
            image_proposals = proposals.extract_proposals(
                encoders, scene, auxiliary_encoder=encoders.config.encoders["auxiliary"]
            )
            dataset.append((ground_truth, image_proposals))
            advance(1)
    return dataset


def sample_background(dataset: Dataset, rng: np.random.Generator) -> BackgroundBank:
    """Samples proposals by objectness and area, since a probe's false positives are objects."""
    samples = []
    for _, x in dataset:
        logits = x.objectness + _BANK_AREA_WEIGHT * np.log(box_ops.area(x.boxes))
        indices = np.argsort(-logits - rng.gumbel(size=len(logits)))[:_BANK_ROWS_PER_IMAGE]
        samples.append((x.features[indices], x.keys[indices], x.objectness[indices]))
    columns = list(map(np.concatenate, zip(*samples, strict=True)))
    indices = rng.permutation(len(columns[0]))[:_BANK_ROWS]
    return BackgroundBank(*(column[indices] for column in columns))


def fit_whitening(dataset: Dataset, dim: int) -> SimilarityWeights:
    """Fits within-class covariance normalisation. The MLP of the result is empty."""
    by_class = collections.defaultdict(list)
    for ground_truth, x in dataset:
        for box, label in zip(ground_truth.boxes, ground_truth.labels, strict=True):
            is_proposed = box_ops.iou(box, x.boxes).max() >= box_ops.MATCH_IOU_THRESHOLD
            if label in HELD_OUT_CLASSES or box_ops.area(box) < _MIN_OBJECT_AREA or not is_proposed:
                continue
            weights = exemplars.compute_proposal_weights(x, box)
            features = weights[weights > 0] @ x.features[weights > 0].astype(np.float32)
            by_class[label].append(features[: similarity.ENCODER_COUNT * dim].reshape(-1, dim))
    classes = [np.stack(rows, 1) for rows in by_class.values()]  # Each is encoders x objects x dim.
    class_weights = np.sqrt([x.shape[1] for x in classes])
    mean = np.average([x.mean(1) for x in classes], 0, class_weights)
    residuals = np.concatenate([(x - x.mean(1)[:, None]) / x.shape[1] ** 0.25 for x in classes], 1)
    variances, axes = np.linalg.eigh(residuals.mT @ residuals / class_weights.sum())
    whitening = axes / np.sqrt(variances + _SHRINKAGE * variances.mean(1)[:, None])[:, None]
    return SimilarityWeights(np.float32(mean), np.float32(whitening), *[np.zeros((0, 0))] * 3)


def sample_episodes(
    encoders: EncoderSet, weights: SimilarityWeights, dataset: Dataset, count: int
) -> Iterator[_Rows]:
    """Yields the rows of `count` episodes, each of which has one exemplar and one target image."""
    rng, row_rng = random.Random(0), np.random.default_rng(0)
    images = [SearchImage.from_proposals(x, truth.image.size, weights) for truth, x in dataset]
    objects = collections.defaultdict[str, list[tuple[int, np.ndarray]]](list)
    image_indices = collections.defaultdict[str, list[int]](list)
    for index, (ground_truth, x) in enumerate(dataset):
        for label in sorted(set(ground_truth.labels) - set(HELD_OUT_CLASSES)):
            image_indices[label].append(index)
            objects[label] += [
                (index, box)
                for box in ground_truth.get_class_boxes(label)
                if box_ops.area(box) >= MIN_EXEMPLAR_AREA
                and box_ops.iou(box, x.boxes).max() >= box_ops.MATCH_IOU_THRESHOLD
            ]
    labels = [label for label in objects if objects[label] and len(image_indices[label]) > 1]
    for label in rng.choices(labels, [len(image_indices[x]) ** 0.4 for x in labels], k=count):
        (source_index, box), draw = rng.choice(objects[label]), rng.random()
        index = rng.choice(image_indices[label])
        if draw < _SAME_IMAGE_FRACTION + _RANDOM_IMAGE_FRACTION:
            index = source_index if draw < _SAME_IMAGE_FRACTION else rng.randrange(len(images))
        exemplar, target = Exemplar.from_box(encoders, images[source_index], box), images[index]
        if rng.random() < _CUTOUT_FRACTION:
            exemplar = exemplar.mark_as_cutout(target.size)
        boxes, targets = target.proposals.boxes, dataset[index][0].get_class_boxes(label)
        logits = proposals.compute_match_logits(encoders, target.proposals, exemplar.query[None])
        inputs = similarity.build_pair_features(
            exemplar.appearance, target.appearance, boxes, logits[:, 0]
        )
        hardness = inputs[:, : similarity.ENCODER_COUNT].sum(1) + target.proposals.objectness / 4
        probabilities = np.full(len(boxes), _EASY_ROW_FRACTION)
        probabilities[np.argsort(-hardness)[:_HARD_ROW_COUNT]] = 1
        rows = inputs, box_ops.iou(boxes[:, None], targets).max(1, initial=0), 1 / probabilities
        is_sampled = row_rng.random(len(boxes)) < probabilities
        yield _Rows(*(column[is_sampled].astype(np.float32) for column in rows))


def fit_mlp(weights: SimilarityWeights, rows: _Rows, rng: np.random.Generator) -> SimilarityWeights:
    """Returns `weights` with an MLP that predicts a soft target from each row's IoU."""
    widths = rows.inputs.shape[1], _HIDDEN_WIDTH, _HIDDEN_WIDTH, 1
    kernels = {
        name: np.float32(
            rng.normal(0, widths[index] ** -0.5, (widths[index] + 1, widths[index + 1]))
        )
        for index, name in enumerate(("input_kernel", "hidden_kernel", "output_kernel"))
    }
    schedule = optax.cosine_decay_schedule(_LEARNING_RATE, _STEP_COUNT)
    optimizer = optax.adamw(schedule, weight_decay=_WEIGHT_DECAY)

    def compute_loss(kernels: optax.Params, batch: _Rows) -> Array:
        logits = weights._replace(**kernels).compute_logits(batch.inputs)
        targets = ((batch.ious - _NEGATIVE_IOU) / (_POSITIVE_IOU - _NEGATIVE_IOU)).clip(0, 1)
        return (batch.weights * optax.sigmoid_binary_cross_entropy(logits, targets)).mean()

    @jax.jit
    def update_kernels(
        kernels: optax.Params, state: optax.OptState, batch: _Rows
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(jax.grad(compute_loss)(kernels, batch), state, kernels)
        return optax.apply_updates(kernels, updates), state

    state = optimizer.init(kernels)
    for indices in rng.integers(len(rows.ious), size=(_STEP_COUNT, _BATCH_SIZE)):
        kernels, state = update_kernels(kernels, state, _Rows(*(x[indices] for x in rows)))
    return weights._replace(**jax.device_get(kernels))


def fit_weights(encoders: EncoderSet, coco: Dataset, cells: Dataset) -> FewShotWeights:
    """Fits the similarity to both datasets. The cells add dense objects that no noun describes."""
    rng = np.random.default_rng(0)
    weights = fit_whitening(coco, encoders.detector.head.width)
    episodes = [
        *sample_episodes(encoders, weights, coco, _COCO_EPISODE_COUNT),
        *sample_episodes(encoders, weights, cells, _CELL_EPISODE_COUNT),
    ]
    rows = _Rows(*map(np.concatenate, zip(*episodes, strict=True)))
    return FewShotWeights(CONFIG, fit_mlp(weights, rows, rng), sample_background(coco, rng))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs=3, help="RefCOCO, RefCOCO+ and RefCOCOg")
    parser.add_argument("--images", type=Path, required=True, help="COCO's train2014")
    parser.add_argument("--cells", type=Path, required=True, help="BCCD's train split, as COCO")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    enable_compilation_cache()
    encoders = create_encoders()
    cells = labelled_images.load_ground_truth(args.cells, args.cells.with_suffix(""))
    coco = extract_dataset(encoders, load_coco_images(args.datasets, args.images))
    fit_weights(encoders, coco, extract_dataset(encoders, cells[:_CELL_IMAGE_COUNT])).save(args.out)


if __name__ == "__main__":
    main()
