"""Visual grounding in JAX: predicts the bounding boxes that a text refers to in an image.

The public API consists of the names in the `__all__` of this module, `models` and `encoders`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from grounding_jax.version import __version__ as __version__

if TYPE_CHECKING:
    from grounding_jax import encoders, models
    from grounding_jax.api.grounder import Grounder
    from grounding_jax.api.pipeline import pipeline
    from grounding_jax.config.loading import load_config
    from grounding_jax.errors import GroundingError
    from grounding_jax.features.scene import Scene
    from grounding_jax.results import Check, Grounding, LogitTerm, Motif, Step, Trace
    from grounding_jax.training.api import train
    from grounding_jax.visualization.explanation import Explanation

__all__ = [
    "Check",
    "Explanation",
    "Grounder",
    "Grounding",
    "GroundingError",
    "LogitTerm",
    "Motif",
    "Scene",
    "Step",
    "Trace",
    "encoders",
    "load_config",
    "models",
    "pipeline",
    "train",
]

# Imported on first use, so that `import grounding_jax` does not import JAX.
_LAZY_EXPORT_MODULES = {
    "Explanation": "visualization.explanation",
    "Grounder": "api.grounder",
    "GroundingError": "errors",
    "Scene": "features.scene",
    "load_config": "config.loading",
    "pipeline": "api.pipeline",
    "train": "training.api",
    **dict.fromkeys(["Check", "Grounding", "LogitTerm", "Motif", "Step", "Trace"], "results"),
}


def __getattr__(name: str) -> Any:
    if name in ("encoders", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
