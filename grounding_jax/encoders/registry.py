"""The encoder registry, which resolves a name in a config to an encoder class."""

from grounding_jax.config.registry import Registry
from grounding_jax.encoders import loading
from grounding_jax.encoders.base import Detector, Encoder, ImageEncoder, Segmenter, TextEncoder
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.io import files

ENCODERS = Registry("encoder", Detector, ImageEncoder, TextEncoder, Segmenter)
register = ENCODERS.register


def _resolve_registered_name(name: str, base_class: type[Encoder]) -> str:
    """Returns `name` if it is registered, and else the `model_type` of that directory or repo."""
    if ENCODERS.get_class(name, base_class):
        return name
    try:
        directory = loading.resolve_directory(name)
    except GroundingError:
        if "/" not in name:  # Few repos lack an owner, so `name` probably refers to a class.
            ENCODERS.require_class(name, base_class)
        raise
    return str(files.read_json(directory / "config.json").get("model_type"))


def resolve_encoder_class[Role: Encoder](name: str, base_class: type[Role]) -> type[Role]:
    registered_name = _resolve_registered_name(name, base_class)
    with prefix_errors(name):
        return ENCODERS.require_class(registered_name, base_class)
