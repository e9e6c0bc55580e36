"""Frozen pretrained image and text encoders, with one subpackage for each architecture.

The names in `__all__` are public, and docs/library.md shows how to add an encoder with them.
"""

from grounding_jax.encoders.base import (
    DetectionHead,
    Detector,
    ImageEncoder,
    Matcher,
    Proposals,
    TextEncoder,
)
from grounding_jax.encoders.bert import modeling as bert  # noqa: F401 (registers it)
from grounding_jax.encoders.dinov2 import modeling as dinov2  # noqa: F401 (registers it)
from grounding_jax.encoders.owl import modeling as owl  # noqa: F401 (registers it)
from grounding_jax.encoders.registry import register
from grounding_jax.encoders.resnet import modeling as resnet  # noqa: F401 (registers it)
from grounding_jax.encoders.sam import modeling as sam  # noqa: F401 (registers it)
from grounding_jax.encoders.siglip import modeling as siglip  # noqa: F401 (registers it)
from grounding_jax.encoders.tokens import TokenRow, Tokens

__all__ = [
    "DetectionHead",
    "Detector",
    "ImageEncoder",
    "Matcher",
    "Proposals",
    "TextEncoder",
    "TokenRow",
    "Tokens",
    "register",
]
