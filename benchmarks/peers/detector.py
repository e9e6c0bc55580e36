"""OWL-ViT alone, in PyTorch and in ONNX Runtime: returns the best box for an image and a text."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from grounding_jax.runtime import prefetch

DetectFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Pixels and token ids to boxes.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Detector(torch.nn.Module):
    """OWL-ViT with position embeddings that are interpolated once, and not in each call."""

    def __init__(self, directory: Path, image_size: int) -> None:
        super().__init__()
        self.owl = transformers.OwlViTForObjectDetection.from_pretrained(directory).eval()
        self.grid_size = image_size // self.owl.config.vision_config.patch_size
        embeddings = self.owl.owlvit.vision_model.embeddings
        blank = torch.zeros(1, 1 + self.grid_size**2, embeddings.embed_dim)
        with torch.no_grad():
            self.register_buffer(
                "positions", embeddings.interpolate_pos_encoding(blank, image_size, image_size)
            )
        self.register_buffer("bias", self.owl.compute_box_bias(self.grid_size, self.grid_size))
        self.register_buffer("pixel_statistics", torch.tensor([_MEAN, _STD]))

    def forward(self, pixels: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        owl, tower = self.owl, self.owl.owlvit.vision_model
        x = ((pixels / 255 - self.pixel_statistics[0]) / self.pixel_statistics[1]).permute(
            0, 3, 1, 2
        )
        x = tower.embeddings.patch_embedding(x).flatten(2).transpose(1, 2)
        x = torch.cat([tower.embeddings.class_embedding.expand(len(x), 1, -1), x], 1)
        x = tower.post_layernorm(tower.encoder(tower.pre_layernorm(x + self.positions))[0])
        patches = owl.layer_norm(x[:, 1:] * x[:, :1])
        query = owl.owlvit.text_projection(owl.owlvit.text_model(ids)[1])[:, None]
        best_indices = owl.class_head(patches, query, None)[0].argmax(1)
        boxes = (owl.box_head(patches) + self.bias).sigmoid()
        return boxes.gather(1, best_indices[..., None].expand(-1, 1, 4))[:, 0]


def create_pytorch_detector(model: Detector) -> DetectFunction:
    @torch.inference_mode()
    def detect(*inputs: np.ndarray) -> np.ndarray:
        return model(*map(torch.from_numpy, inputs)).numpy()

    return detect


def create_onnx_detectors(
    model: Detector, example: tuple[Any, ...], scratch_directory: Path
) -> dict[str, DetectFunction]:
    """Returns a detector with float32 weights and one with int8 weights, both on the CPU."""
    from onnxruntime import quantization

    from benchmarks.peers import exported

    paths = {
        name: scratch_directory / f"{name}.onnx" for name in ("onnx_runtime", "onnx_runtime_int8")
    }
    exported.export_onnx(model, example, paths["onnx_runtime"])
    quantization.quantize_dynamic(*paths.values(), op_types_to_quantize=["MatMul"])
    return {name: exported.load_onnx(path) for name, path in paths.items()}


class InputPipeline:
    """Decodes and resizes in threads, as we do."""

    def __init__(self, directory: Path, image_size: int) -> None:
        self._tokenizer, self._image_size = (
            transformers.AutoTokenizer.from_pretrained(directory),
            image_size,
        )

    def load_batch(self, batch: Sequence[tuple[Path, str]]) -> tuple[np.ndarray, np.ndarray]:
        size, texts = (self._image_size, self._image_size), [text for _, text in batch]
        pixels = [
            Image.open(path).convert("RGB").resize(size, Image.Resampling.BICUBIC)
            for path, _ in batch
        ]
        ids = self._tokenizer(texts, padding="max_length", max_length=16, return_tensors="np")
        return np.stack(pixels), ids["input_ids"]

    def run_detector(
        self, detect: DetectFunction, queries: Sequence[tuple[Path, str]], batch_size: int
    ) -> Any:
        batches = prefetch.map_in_threads(
            self.load_batch, prefetch.iter_chunks(queries, batch_size)
        )
        return np.concatenate([detect(*batch) for batch in batches])
