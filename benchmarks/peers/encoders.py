"""The default `dga`'s other encoders in ONNX Runtime: on the words, the image and its crops."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from benchmarks.peers import exported, towers
from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders import loading


class Encoders:
    def __init__(self, config: FeatureConfig, scratch_directory: Path) -> None:
        def export_tower(name: str, tower: Any, example: np.ndarray) -> Any:
            path = scratch_directory / f"{name}.onnx"
            return exported.load_onnx(exported.export_onnx(tower, (example,), path))

        directory = loading.resolve_directory(config.text_encoder)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        ids = np.zeros((1, towers.SENTENCE_TOKENS), np.int64)
        self._encode_words = export_tower("words", towers.TextTower(config.text_encoder), ids)
        self._image_encoders = []
        for name, settings in towers.get_image_encoder_configs(config).items():
            pixels = np.zeros((1, settings.image_size, settings.image_size, 3), np.uint8)
            encode = export_tower(name, towers.ImageTower(settings.name), pixels)
            self._image_encoders.append((settings, encode))

    def encode_queries(
        self, queries: Sequence[tuple[Path, str]], boxes: Sequence[np.ndarray]
    ) -> None:
        """Encodes each query's text and image, and its `boxes`: the pixel boxes that we rerank."""
        for (path, text), crop_boxes in zip(queries, boxes, strict=True):
            self._encode_words(self._tokenizer([text], **towers.TOKENIZER_OPTIONS)["input_ids"])
            with Image.open(path) as image:  # It is decoded only if it is resized.
                for settings, encode in self._image_encoders:
                    size = settings.image_size, settings.image_size
                    for box in map(tuple, crop_boxes) if settings.reads == "crops" else [None]:
                        encode(np.array(image.resize(size, Image.Resampling.BICUBIC, box))[None])
