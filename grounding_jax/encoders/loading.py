"""Resolves an encoder's checkpoint, local or on the Hugging Face Hub, and loads its weights."""

import contextvars
import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import safetensors
from flax import nnx

from grounding_jax.encoders import weight_cache
from grounding_jax.encoders.base import ImageEncoder, TextEncoder
from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.io import files
from grounding_jax.runtime import hub
from grounding_jax.runtime.precision import cast_linear_layers_to_bfloat16

WEIGHTS_FILE_NAME = "model.safetensors"
CONFIG_FILE_PATTERNS = ["config.json", "*token*.json", "vocab.*", "merges.txt"]
_PYTORCH_TO_FLAX_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}
_loads_in_bfloat16 = contextvars.ContextVar("in_bfloat16", default=False)

RewriteRules = tuple[tuple[str, str], ...]  # Patterns and their replacements, applied in order.


@dataclasses.dataclass(frozen=True)
class WeightNameMap:
    """Maps dotted Flax weight paths to the tensor names in a published checkpoint."""

    rewrites: RewriteRules
    unused_pattern: str  # Matches the tensors to ignore. Any other unmapped tensor is an error.
    aliases: RewriteRules = ()  # Unifies names that vary among one architecture's checkpoints.

    def get_checkpoint_name(self, path: str) -> str:
        return _apply_rewrites(path, ((r"\.(kernel|scale|embedding)$", ".weight"), *self.rewrites))


def _apply_rewrites(name: str, rewrites: RewriteRules) -> str:
    for pattern, replacement in rewrites:
        name = re.sub(pattern, replacement, name)
    return name


@functools.cache
def resolve_directory(name: str) -> Path:
    """Returns the directory of a local or Hub model. A cached model needs no network request."""
    if Path(name).is_dir():
        return Path(name)
    return _fetch_snapshot(name, [WEIGHTS_FILE_NAME, *CONFIG_FILE_PATTERNS], _list_missing_files)


def fetch_file(name: str, file_name: str) -> Path:
    """Returns the path of a file that `resolve_directory` does not download.

    If `name` is a local directory, the file may not exist.
    """
    if Path(name).is_dir():
        return Path(name, file_name)

    def list_missing(directory: Path) -> list[str]:
        return [] if (directory / file_name).exists() else [file_name]

    return _fetch_snapshot(name, [file_name], list_missing) / file_name


def _fetch_snapshot(
    name: str, patterns: list[str], list_missing: Callable[[Path], list[str]]
) -> Path:
    if not hub.is_repo_name(name):
        raise GroundingError(f"the encoder {name}: no such directory")
    try:
        return hub.fetch_snapshot(name, patterns, list_missing)
    except ConnectionError as error:
        raise GroundingError(f"the encoder {name}: no such directory, and {error}") from None


def list_missing_tokenizer_files(directory: Path) -> list[str]:
    """Lists missing files, without which transformers silently builds an empty tokenizer."""
    if any((directory / name).exists() for name in ("tokenizer.json", "vocab.txt")):
        return []
    missing = [name for name in ("vocab.json", "merges.txt") if not (directory / name).exists()]
    return (
        missing
        if len(missing) < 2
        else ["its vocabulary (tokenizer.json, vocab.txt or vocab.json)"]
    )


def _list_missing_files(directory: Path) -> list[str]:
    if missing := [
        name for name in ("config.json", WEIGHTS_FILE_NAME) if not (directory / name).exists()
    ]:
        return missing
    config = files.read_json(directory / "config.json")
    return (
        list_missing_tokenizer_files(directory) if {"text_config", "vocab_size"} & {*config} else []
    )


def compute_weights_digest(name: str) -> str:
    """Returns the SHA-256 of the weights, which distinguishes checkpoints with the same `name`."""
    with (
        files.wrap_read_errors(path := resolve_directory(name) / WEIGHTS_FILE_NAME),
        path.open("rb") as file,
    ):
        return hashlib.file_digest(file, "sha256").hexdigest()


def stat_files(name: str) -> list[tuple[str, int, int]]:
    return stat_directory(resolve_directory(name))


def stat_directory(directory: Path) -> list[tuple[str, int, int]]:
    """Returns each file's path, size and mtime, to detect a change without reading the files."""
    paths = sorted(path.resolve() for path in directory.iterdir() if path.is_file())
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def load_in_bfloat16[Module: nnx.Module](load: Callable[[], Module]) -> Module:
    """Returns the encoder that `load` builds, with its image and text towers in bfloat16.

    Weights from `load_weights` are cached on disk in that precision, so they are cast only once.
    """
    token = _loads_in_bfloat16.set(True)
    try:
        return _cast_towers_to_bfloat16(load())
    finally:
        _loads_in_bfloat16.reset(token)


def _cast_towers_to_bfloat16[Module: nnx.Module](encoder: Module) -> Module:
    for _, module in nnx.iter_modules(encoder):
        if isinstance(module, ImageEncoder | TextEncoder):
            cast_linear_layers_to_bfloat16(
                module, activations=None if isinstance(module, ImageEncoder) else False
            )
    return encoder


def load_weights[Module: nnx.Module](
    name: str, build: Callable[[nnx.Rngs], Module], name_map: WeightNameMap
) -> Module:
    """Builds a module and loads its pretrained weights.

    Args:
        name: A local directory or a Hugging Face repo.
        build: Constructs the module. It runs under `nnx.eval_shape`.
        name_map: Maps the module's weight paths to the checkpoint's tensor names.

    Returns:
        The module with the checkpoint's weights.

    Raises:
        GroundingError: If the checkpoint is unreadable, or a tensor is missing, is unknown or has
            the wrong shape.
    """
    with prefix_errors(name):
        module = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    graph_def, state = nnx.split(
        _cast_towers_to_bfloat16(module) if _loads_in_bfloat16.get() else module
    )
    variables = {
        ".".join(map(str, path_parts)): variable
        for path_parts, variable in nnx.to_flat_state(state)
    }
    weight_specs = {
        weight_path: jax.ShapeDtypeStruct(variable.shape, variable.dtype)
        for weight_path, variable in variables.items()
    }
    path = resolve_directory(name) / WEIGHTS_FILE_NAME
    tensors = weight_cache.load_memory_mapped(
        path,
        list(map(name_map.get_checkpoint_name, weight_specs)),
        list(weight_specs.values()),
        lambda: _read_tensors(path, weight_specs, name_map),
    )
    for variable, tensor in zip(variables.values(), jax.device_put(tensors), strict=True):
        variable.set_value(tensor)
    return nnx.merge(graph_def, state)


def _read_tensors(
    path: Path, weight_specs: dict[str, jax.ShapeDtypeStruct], name_map: WeightNameMap
) -> list[np.ndarray]:
    """Returns the checkpoint's tensor for each of `weight_specs`, transposed to Flax's layout."""
    try:
        file = safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise GroundingError(f"{path}: cannot read the weights ({error})") from None
    stored_keys = {_apply_rewrites(key, name_map.aliases): key for key in file.keys()}  # noqa: SIM118 (not a dict)
    tensors = []
    for weight_path, spec in weight_specs.items():
        if (tensor_name := name_map.get_checkpoint_name(weight_path)) not in stored_keys:
            raise GroundingError(f"{path}: the tensor {tensor_name} is missing")
        tensor = file.get_tensor(stored_keys.pop(tensor_name)).astype(spec.dtype, copy=False)
        if weight_path.endswith(".kernel"):
            tensor = tensor.transpose(_PYTORCH_TO_FLAX_AXES[tensor.ndim])
        if tensor.shape != spec.shape:
            raise GroundingError(f"{path}: the shape of {tensor_name} does not match config.json")
        tensors.append(np.asarray(tensor, order="C"))
    if unknown_keys := [key for key in stored_keys if not re.search(name_map.unused_pattern, key)]:
        raise GroundingError(
            f"{path}: {len(unknown_keys)} unknown tensors, such as {unknown_keys[0]}"
        )
    return tensors
