"""Trainable grounding models, as Flax NNX modules.

The names in `__all__` are the public API, and the submodules are private. docs/library.md shows how
to use a model and how to add one.
"""

from grounding_jax.models import mlp, zero_shot  # noqa: F401 (importing registers them)
from grounding_jax.models.base import Model
from grounding_jax.models.batch import Batch
from grounding_jax.models.dga.joint import model as _joint  # noqa: F401 (likewise)
from grounding_jax.models.dga.model import Dga
from grounding_jax.models.dign.matching import model as _matching  # noqa: F401 (likewise)
from grounding_jax.models.dign.model import Dign
from grounding_jax.models.legacy.dga_beliefs import model as _beliefs  # noqa: F401 (likewise)
from grounding_jax.models.losses import Logged
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register
from grounding_jax.models.storage import load

__all__ = ["Batch", "Dga", "Dign", "Logged", "Model", "Output", "load", "register"]
