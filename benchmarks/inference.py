"""Inference latency, with the published detector and the shipped models."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
from PIL import Image

from benchmarks import timing
from grounding_jax import Grounder
from grounding_jax.config import loading as configs
from grounding_jax.encoders import loading

_ROOT = Path(__file__).parents[1]
_IMAGE = _ROOT / "examples/astronaut.jpg"
_PIPELINE_SCRIPT = """
import sys, transformers
detect = transformers.pipeline("zero-shot-object-detection", sys.argv[1])
print(detect(sys.argv[2], candidate_labels=[sys.argv[3]], top_k=1, threshold=0))
"""


def _compare_timings(seconds: float, peer_seconds: float) -> dict[str, Any]:
    return {"seconds": seconds, "peer_seconds": peer_seconds, "speedup": peer_seconds / seconds}


def encode() -> dict[str, Any]:
    """Times encoding a file into regions. The peer stops at patch boxes and class embeddings."""
    import torch
    import transformers

    features, device = (
        configs.resolve_config("dign").features,
        "cpu" if jax.default_backend() == "cpu" else "cuda",
    )
    directory, image_size = loading.resolve_directory(features.detector), features.image_size
    model = transformers.OwlViTForObjectDetection.from_pretrained(directory).to(device).eval()
    processor = transformers.OwlViTImageProcessor(size={"height": image_size, "width": image_size})

    @torch.inference_mode()
    def run_peer() -> Any:
        pixels = processor(Image.open(_IMAGE), return_tensors="pt").pixel_values.to(device)
        grid = model.image_embedder(pixels, interpolate_pos_encoding=True)[0]
        boxes = model.box_predictor(grid.flatten(1, 2), grid, interpolate_pos_encoding=True)
        return boxes.cpu(), model.class_predictor(grid.flatten(1, 2))[1].cpu()

    grounder = Grounder.from_pretrained()
    return _compare_timings(
        *timing.measure_medians(lambda: grounder.encode(_IMAGE), run_peer, rounds=15)
    )


def follow_up() -> dict[str, Any]:
    """Times a query on an encoded scene. The peer is our first query, which encodes the image.

    No text is repeated.
    """
    grounder, results = Grounder.from_pretrained(), {}
    scene, colours = (
        grounder.encode(_IMAGE),
        ["red", "blue", "green", "black", "white", "pink", "grey", "brown"],
    )
    nouns = ["hat", "suit", "flag", "helmet", "rocket", "badge", "collar", "sleeve"]
    for mode, template in [
        ("expression", "the {} on the left"),
        ("caption", "[A woman] holds [a {}]"),
    ]:
        texts = (
            template.format(f"{colour} {noun}")
            for colour, noun in zip(2 * colours, nouns + nouns[::-1], strict=True)
        )

        def run_query(image: Any, mode: str = mode, texts: Any = texts) -> None:
            grounder.ground(image, next(texts), caption=mode == "caption")

        results[mode] = _compare_timings(
            *timing.measure_medians(lambda: run_query(scene), lambda: run_query(_IMAGE), rounds=7)
        )
    slower = min(results.values(), key=lambda result: result["speedup"])
    return slower | {f"{mode}_seconds": result["seconds"] for mode, result in results.items()}


def cold_start() -> dict[str, Any]:
    """Times `ground` in a new process. The first round fills the caches, and is not counted."""
    detector, text = configs.resolve_config("dign").features.detector, "the helmet"
    directory = loading.resolve_directory(detector)
    huggingface_hub.hf_hub_download(detector, "preprocessor_config.json")  # Only the peer reads it.

    def make_runner(*arguments: object) -> Any:
        command = [sys.executable, *map(str, arguments)]
        return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    run_ours, run_peer = (
        make_runner(_ROOT / "launch.py", "ground", _IMAGE, text),
        make_runner("-c", _PIPELINE_SCRIPT, directory, _IMAGE, text),
    )
    return _compare_timings(*timing.measure_medians(run_ours, run_peer, rounds=3))
