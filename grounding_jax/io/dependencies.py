"""Checks for ArrayRecord and TFDS, which pip installs only on some versions of Python."""

import importlib.util
import sys

from grounding_jax.errors import GroundingError

_DATASET_PACKAGES = {"array_record": "array-record", "tensorflow_datasets": "tensorflow-datasets"}
_MAX_DATASET_PYTHON = (3, 14)  # As in the environment markers of pyproject.toml.


def require_dataset_packages(purpose: str = "prepared data") -> None:
    """Raises a `GroundingError` that names `purpose`, unless ArrayRecord and TFDS are installed."""
    missing = [
        package
        for module, package in _DATASET_PACKAGES.items()
        if not importlib.util.find_spec(module)
    ]
    if not missing:
        return
    if sys.version_info[:2] > _MAX_DATASET_PYTHON:
        raise GroundingError(
            "{} needs Python {}.{}: ArrayRecord and TFDS have no build for Python {}.{}".format(
                purpose, *_MAX_DATASET_PYTHON, *sys.version_info[:2]
            )
        )
    raise GroundingError(f"{purpose} needs `pip install {' '.join(missing)}`")
