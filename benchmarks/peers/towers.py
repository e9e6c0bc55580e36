"""The default `dga`'s encoders other than the detector, as PyTorch modules."""

import torch
import transformers

from grounding_jax.config.schema import EncoderConfig, FeatureConfig
from grounding_jax.encoders import loading

SENTENCE_TOKENS = 16  # The length to which we pad a short text.
TOKENIZER_OPTIONS = {"padding": "max_length", "max_length": SENTENCE_TOKENS, "return_tensors": "np"}


class TextTower(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tower = transformers.AutoModel.from_pretrained(loading.resolve_directory(name))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.tower(input_ids=ids)[0]


class ImageTower(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tower = transformers.SiglipVisionModel.from_pretrained(loading.resolve_directory(name))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        scaled = (pixels / 127.5 - 1).permute(0, 3, 1, 2)
        return self.tower(pixel_values=scaled, interpolate_pos_encoding=True).pooler_output


def get_image_encoder_configs(config: FeatureConfig) -> dict[str, EncoderConfig]:
    """Returns the encoders of whole images and of crops, by name."""
    return config.get_encoder_configs("photo") | config.get_encoder_configs("crops")
