"""Throughput of `predict` and `label` from JPEG files, beside ONNX Runtime or PyTorch."""

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import timing
from benchmarks.workloads import Workload
from grounding_jax import Grounder
from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders import loading
from grounding_jax.features import image as image_features
from grounding_jax.features.scene import Query
from grounding_jax.features.sources import SceneSource
from grounding_jax.inference import phrases
from grounding_jax.inference.engine import Engine
from grounding_jax.io.images import load_image, read_image_size
from grounding_jax.ops import boxes as box_ops

_CPU_IMAGE_COUNT = 16  # Small, since a CPU runs each of six implementations on them twice.
_ACCELERATOR_BATCH_COUNT = 64
_EQUIVALENT_PEER = "onnx_runtime_all_encoders"  # Also encodes the words and our crops.

Workloads = dict[str, Callable[[], Any]]


def batch_inference(
    batch_size: int | None = None, images: Path | None = None, image_count: int | None = None
) -> dict[str, Any]:
    """Times `predict` with the default `dga`, and the same encoders in another runtime."""
    is_cpu = jax.default_backend() == "cpu"
    load_engine = functools.partial(Engine, None, captions=False, batch_size=batch_size)
    engines = {"ours": load_engine(precision="float32" if is_cpu else "auto")}
    engines |= {"ours_bfloat16": load_engine(precision="bfloat16")} if is_cpu else {}
    config, batch_size = engines["ours"].config.features, engines["ours"].encoders.batch_size
    image_count = _round_up_image_count(image_count, batch_size)
    with tempfile.TemporaryDirectory() as name:
        workload = Workload.create(Path(name), image_count, images)
        sampled_boxes = _get_crop_boxes(engines["ours"], workload)
        crop_boxes = [*itertools.islice(itertools.cycle(sampled_boxes), image_count)]
        workloads: Workloads = {
            name: functools.partial(workload.run_predict, engine)
            for name, engine in engines.items()
        }
        create_peers = _create_cpu_peers if is_cpu else _create_gpu_peers
        workloads |= create_peers(config, workload, crop_boxes, batch_size)
        seconds = timing.measure_medians(*workloads.values(), rounds=1 if is_cpu else 3)
    rates = {name: image_count / x for name, x in zip(workloads, seconds, strict=True)}
    return {
        "batch_size": batch_size,
        "crops_per_photo": float(np.mean([len(boxes) for boxes in crop_boxes])),
        "photos_per_second": rates["ours"],
        **{name: rate for name, rate in rates.items() if name != "ours"},
        "speedup": rates["ours"] / rates[_EQUIVALENT_PEER if is_cpu else "pytorch_all_encoders"],
    }


def batch_labelling(
    batch_size: int | None = None, images: Path | None = None, image_count: int | None = None
) -> dict[str, Any]:
    """Times `label` with the default `dga` and COCO's 80 names."""
    engine = Engine(None, captions=False, batch_size=batch_size)
    image_count = _round_up_image_count(image_count, engine.encoders.batch_size)
    with tempfile.TemporaryDirectory() as name:
        workload = Workload.create(Path(name), image_count, images)
        [seconds] = timing.measure_medians(lambda: workload.run_label(engine), rounds=1)
        candidate_count = workload.count_candidates()
    return {
        "batch_size": engine.encoders.batch_size,
        "candidates_per_photo": candidate_count / image_count,
        "photos_per_second": image_count / seconds,
    }


def _round_up_image_count(image_count: int | None, batch_size: int) -> int:
    is_cpu = jax.default_backend() == "cpu"
    count = image_count or (_CPU_IMAGE_COUNT if is_cpu else _ACCELERATOR_BATCH_COUNT * batch_size)
    return count + -count % batch_size


def _get_crop_boxes(engine: Engine, workload: Workload) -> list[np.ndarray]:
    """Returns the normalised boxes that the model crops to rerank each of the first queries."""
    paths, texts = zip(
        *workload.queries[: max(_CPU_IMAGE_COUNT, engine.encoders.batch_size)], strict=True
    )
    sources = [SceneSource(image.size, image) for image in map(load_image, paths)]
    scenes = image_features.encode_scenes(engine.encoders, sources)
    sentences = [phrases.parse_sentence(text, caption=False) for text in texts]
    engine.scorers[-1].attach_crops(list(map(Query, scenes, sentences)))
    return [np.asarray(x.regions.boxes)[[region for _, region in x.crops]] for x in scenes]


def _scale_boxes(workload: Workload, crop_boxes: list[np.ndarray]) -> list[np.ndarray]:
    pairs = zip(workload.queries, crop_boxes, strict=True)
    return [boxes.clip(0, 1) * (read_image_size(path) * 2) for (path, _), boxes in pairs]


def _create_gpu_peers(
    config: FeatureConfig, workload: Workload, crop_boxes: list[np.ndarray], batch_size: int
) -> Workloads:
    from benchmarks.peers.pytorch import Pipeline

    pipeline = Pipeline(config, workload.queries, _scale_boxes(workload, crop_boxes), batch_size)
    return {"pytorch_all_encoders": pipeline.predict_boxes}


def _create_cpu_peers(
    config: FeatureConfig, workload: Workload, crop_boxes: list[np.ndarray], batch_size: int
) -> Workloads:
    """All peers but `_EQUIVALENT_PEER` run only the detector."""
    from benchmarks.peers import detector
    from benchmarks.peers.encoders import Encoders

    directory, queries = loading.resolve_directory(config.detector), workload.queries
    model = detector.Detector(directory, config.image_size)
    inputs = detector.InputPipeline(directory, config.image_size)
    peers = {"pytorch": detector.create_pytorch_detector(model)}
    peers |= detector.create_onnx_detectors(
        model, inputs.load_batch(queries[:batch_size]), workload.directory
    )
    _check_peers(peers, inputs, queries[:batch_size])
    workloads: Workloads = {
        name: functools.partial(inputs.run_detector, detect, queries, batch_size)
        for name, detect in peers.items()
    }
    encoders, pixel_boxes = Encoders(config, workload.directory), _scale_boxes(workload, crop_boxes)
    workloads[_EQUIVALENT_PEER] = lambda: (
        workloads["onnx_runtime"](),
        encoders.encode_queries(queries, pixel_boxes),
    )
    return workloads


def _check_peers(peers: dict[str, Any], inputs: Any, queries: list[tuple[Path, str]]) -> None:
    """Exits unless each full-precision peer matches our `zero-shot` on most of a batch."""
    predictions = Grounder("zero-shot").ground(*map(list, zip(*queries, strict=True)), top_k=5)
    scales = np.array([read_image_size(path) * 2 for path, _ in queries])
    for name, detect in peers.items():
        boxes = box_ops.cxcywh_to_xyxy(detect(*inputs.load_batch(queries))).clip(0, 1) * scales
        matches = [
            box_ops.iou(box, np.array([grounding.box for grounding in groundings])).max()
            >= box_ops.MATCH_IOU_THRESHOLD
            for box, groundings in zip(boxes, predictions, strict=True)
        ]
        if "int8" not in name and np.mean(matches) <= 0.5:
            raise SystemExit(f"the boxes of peer {name} do not match those of zero-shot")
