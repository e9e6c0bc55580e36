"""Checksums of the training inputs that a config references only by path."""

import contextlib
from pathlib import Path

from grounding_jax.config.schema import Config
from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.models import storage
from grounding_jax.runtime import weights


def compute_checksums(config: Config) -> dict[str, str]:
    """Returns a checksum by config field, and omits an input that cannot be read.

    Training reports an unreadable input, and a finished run no longer needs it.
    """
    checksums: dict[str, str | None] = {}
    if config.init_from:
        with contextlib.suppress(GroundingError):
            checksums["init_from"] = str(
                weights.compute_checksum(storage.load_trained_model(config.init_from).weights)
            )
    if config.inputs.glove:
        checksums["inputs.glove"] = files.compute_digest(Path(config.inputs.glove))
    if config.inputs.parser not in ("", "shipped"):
        checksums["inputs.parser"] = files.compute_digest(
            Path(config.inputs.parser, weights.FILE_NAME)
        )
    return {field: checksum for field, checksum in checksums.items() if checksum}
