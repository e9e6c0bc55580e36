"""Model weights as a flat dictionary, for jit and for safetensors files with a checksum."""

import itertools
import json
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.runtime.devices import jit_unoptimized

Weights = dict[str, Any]  # By dotted path, such as "fusion.layer.mlp_in.kernel".

FILE_NAME = "weights.safetensors"
_CHECKSUM_KEY = "crc32"


def _flatten_state(state: nnx.State) -> Weights:
    paths = (".".join(map(str, path)) for path, _ in nnx.to_flat_state(state))
    return dict(zip(paths, jax.tree.leaves(state), strict=True))


def split_weights[Module: nnx.Module](
    module: Module,
) -> tuple[Weights, Callable[[Weights], Module]]:
    """Returns the weights of `module`, and a function that rebuilds the module from weights."""
    graph, state = nnx.split(module)
    weights, structure = _flatten_state(state), jax.tree.structure(state)

    def bind_weights(new_weights: Weights) -> Module:
        return nnx.merge(
            graph, jax.tree.unflatten(structure, [new_weights[name] for name in weights])
        )

    return weights, bind_weights


class ModuleDef[Module: nnx.Module]:
    """A trainable module's structure, without its arrays.

    The RNG streams of layers such as `nnx.Dropout` are not weights: `bind` seeds them.
    """

    def __init__(
        self, build: Callable[[nnx.Rngs], Module], rename: Callable[[str], str] = str
    ) -> None:
        """`rename` maps a weight's path in the module to its name in `Weights`."""
        self._build, self._rename = build, rename
        module = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self._graph, self._rng_streams = nnx.graphdef(module), nnx.state(module, nnx.RngState)
        state = nnx.state(module, nnx.Not(nnx.RngState))
        self._structure = jax.tree.structure(state)
        self._abstract_weights = self._flatten_and_rename(state)
        self.trainable_names = list(self._flatten_and_rename(nnx.state(module, nnx.Param)))

    def init_weights(self, seed: int) -> Weights:
        """Returns the initial weights for training, as host arrays."""
        initialize = jit_unoptimized(lambda key: self.get_weights(self._build(nnx.Rngs(key))))
        return jax.device_get(initialize(jax.random.key(seed)))

    def create_zero_weights(self) -> Weights:
        """Returns zeros of each weight's shape and dtype, as a checkpoint restore template."""
        return {name: np.zeros(x.shape, x.dtype) for name, x in self._abstract_weights.items()}

    def bind(self, weights: Weights, key: PRNGKeyArray | None = None) -> Module:
        """Returns the module with `weights`: in train mode with a `key`, else in eval mode."""
        state = jax.tree.unflatten(
            self._structure, [weights[name] for name in self._abstract_weights]
        )
        module = nnx.merge(self._graph, self._seed_rng_streams(key), state)
        if key is None:
            module.eval()
        else:
            module.train()
        return module

    def get_weights(self, module: Module) -> Weights:
        return self._flatten_and_rename(nnx.state(module, nnx.Not(nnx.RngState)))

    def find_first_mismatch(self, weights: Weights) -> str | None:
        """Returns the first name that is missing, unexpected or has the wrong shape, or None."""
        actual, expected = (
            {(name, x.shape) for name, x in tree.items()}
            for tree in (weights, self._abstract_weights)
        )
        return min((name for name, _ in actual ^ expected), default=None)

    def _flatten_and_rename(self, state: nnx.State) -> Weights:
        return {self._rename(path): x for path, x in _flatten_state(state).items()}

    def _seed_rng_streams(self, key: PRNGKeyArray | None) -> nnx.State:
        def seed_leaf(index: int, template: jax.ShapeDtypeStruct) -> Array:
            if not jnp.issubdtype(template.dtype, jax.dtypes.prng_key):
                return jnp.zeros(template.shape, template.dtype)  # The stream's counter.
            stream_key = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
            return jax.random.split(stream_key, template.shape)

        leaves, structure = jax.tree.flatten(self._rng_streams)
        return jax.tree.unflatten(structure, itertools.starmap(seed_leaf, enumerate(leaves)))


def compute_checksum(tree: Any) -> int:
    """Returns the CRC-32 of all leaves. Neither weight storage format has a built-in checksum."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum


def save_weights(directory: files.AnyPath, weights: Weights) -> None:
    """Writes `weights` to `FILE_NAME` in `directory`, with a checksum in its metadata."""
    arrays = {name: np.asarray(x, order="C") for name, x in weights.items()}
    metadata = {_CHECKSUM_KEY: str(compute_checksum(arrays))}
    files.write_bytes(directory / FILE_NAME, safetensors.numpy.save(arrays, metadata))


def load_weights(directory: files.AnyPath) -> Weights:
    """Reads `FILE_NAME` in `directory`. Raises `GroundingError` if it is unreadable or corrupt."""
    with files.wrap_read_errors(path := directory / FILE_NAME):
        content = path.read_bytes()
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise GroundingError(f"{path}: cannot read the weights ({error})") from None
    # The first 8 bytes are the header's length. A file from another program has no checksum.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    if header.get("__metadata__", {}).get(_CHECKSUM_KEY) not in (
        None,
        str(compute_checksum(arrays)),
    ):
        raise GroundingError(f"{path}: is damaged, by its checksum; copy or export it again")
    return arrays
