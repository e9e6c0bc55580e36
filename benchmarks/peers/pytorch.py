"""The default `dga`'s encoders in PyTorch, behind a DataLoader: compiled and bfloat16 on a GPU."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.peers import detector, towers
from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders import loading

_MAX_WORKERS = 16  # As many as our decoding threads.


class _Batches(torch.utils.data.Dataset):
    """An item is one batch, so that its texts are tokenized in one call."""

    def __init__(
        self,
        config: FeatureConfig,
        queries: Sequence[tuple[Path, str]],
        crop_boxes: Sequence[np.ndarray],
        batch_size: int,
    ) -> None:
        self._config = config
        self._batches = list(itertools.batched(zip(queries, crop_boxes, strict=True), batch_size))
        self._tokenizers = {
            key: transformers.AutoTokenizer.from_pretrained(loading.resolve_directory(name))
            for key, name in [("detector_ids", config.detector), ("word_ids", config.text_encoder)]
        }

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        config, batch = self._config, self._batches[index]
        images = [Image.open(path).convert("RGB") for (path, _), _ in batch]
        texts, full_images = [text for (_, text), _ in batch], [(image, None) for image in images]
        crops = [
            (x, tuple(box)) for x, (_, boxes) in zip(images, batch, strict=True) for box in boxes
        ]
        arrays = {
            key: tokenizer(texts, **towers.TOKENIZER_OPTIONS)["input_ids"]
            for key, tokenizer in self._tokenizers.items()
        }
        arrays["detector"] = _resize_regions(full_images, config.image_size)
        for name, settings in towers.get_image_encoder_configs(config).items():
            regions = crops if settings.reads == "crops" else full_images
            arrays[name] = _resize_regions(regions, settings.image_size)
        return arrays


def _resize_regions(regions: Sequence[tuple[Image.Image, Any]], size: int) -> np.ndarray:
    resized = [image.resize((size, size), Image.Resampling.BICUBIC, box) for image, box in regions]
    return np.array(resized, np.uint8).reshape(-1, size, size, 3)


class Pipeline:
    """Runs the detector, the text encoder and each other image encoder. It has no graph network."""

    def __init__(
        self,
        config: FeatureConfig,
        queries: Sequence[tuple[Path, str]],
        crop_boxes: Sequence[np.ndarray],
        batch_size: int,
    ) -> None:
        """`crop_boxes` has, for each query, the pixel boxes that our model reranks."""
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        directory = loading.resolve_directory(config.detector)
        self._detector = self._prepare(detector.Detector(directory, config.image_size))
        self._towers = {"word_ids": self._prepare(towers.TextTower(config.text_encoder))} | {
            name: self._prepare(towers.ImageTower(settings.name))
            for name, settings in towers.get_image_encoder_configs(config).items()
        }
        self._loader = torch.utils.data.DataLoader(
            _Batches(config, queries, crop_boxes, batch_size),
            batch_size=None,
            num_workers=min(os.cpu_count() or 1, _MAX_WORKERS),
            pin_memory=self._device == "cuda",
            persistent_workers=True,
            multiprocessing_context="spawn",  # Forking a process with JAX's threads can deadlock.
        )

    @torch.inference_mode()
    def predict_boxes(self) -> np.ndarray:
        """Returns the detector's best cxcywh box for each query."""
        boxes = []
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
            for batch in self._loader:
                inputs = {name: x.to(self._device, non_blocking=True) for name, x in batch.items()}
                boxes.append(self._detector(inputs["detector"], inputs["detector_ids"]))
                for name, tower in self._towers.items():
                    if len(inputs[name]):
                        tower(inputs[name])
        return torch.cat(boxes).float().cpu().numpy()

    def _prepare(self, module: torch.nn.Module) -> Any:
        module = module.to(self._device).eval()
        return torch.compile(module) if self._device == "cuda" else module
