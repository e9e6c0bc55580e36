"""Config loading (`loading.py`), schema validation, format migrations and the class registry."""

from grounding_jax.config.loading import variants_of

__all__ = ["variants_of"]  # Config files import it from here.
