"""Helpers that the encoder tests share."""

import functools

import numpy as np

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import (
    Detector,
    ImageEncoder,
    TextEncoder,
    registry,
)

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-3, rtol=0)


def load_encoder(name, model_type, size=96):
    base_classes = {
        "bert": TextEncoder,
        "roberta": TextEncoder,
        "owlvit": Detector,
        "owlv2": Detector,
    }
    encoder = registry.resolve_encoder_class(str(name), base_classes.get(model_type, ImageEncoder))
    return encoder.load(EncoderConfig(name=str(name), image_size=size))
