"""The model registry, which maps `config.model.name` to a `Model` subclass."""

from collections.abc import Mapping
from typing import Any

from grounding_jax.config.registry import Registry
from grounding_jax.errors import prefix_errors
from grounding_jax.io import validation
from grounding_jax.models.base import Model

MODELS = Registry("model", Model)
register = MODELS.register


def resolve_model(fields: Mapping[str, Any]) -> tuple[type[Model], validation.StrictModel]:
    """Looks up the model class, and validates its options.

    Args:
        fields: `config.model`: the registered `name`, and the model's options.

    Returns:
        The class, and the options as an instance of its `Config`.

    Raises:
        GroundingError: If the name is not registered, or an option is invalid.
    """
    options = dict(fields)
    name = str(options.pop("name", ""))
    with prefix_errors("model.name"):
        model_class = MODELS.require_class(name, Model)
    return model_class, validation.parse_value(model_class.Config, options, f"model ({name})")
