"""Data parallelism: sharding and replication, under `jax.pmap` or `jax.jit` on a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DEVICE_AXIS = "devices"


# Under `with target_device_override(device)`, tracing takes the code path for `device`, which need
# not be present. JAX includes the value in its tracing cache key.
target_device_override = jax.make_user_context(None)


def get_target_device() -> jax.Device:
    """Returns the device that determines the kernels and the precision of a traced program."""
    return target_device_override.value or jax.local_devices()[0]


def is_cpu_target() -> bool:
    return get_target_device().platform == "cpu"


def jit_unoptimized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles without CPU code optimisation, which takes longer than it saves in one call."""
    options = {"xla_backend_optimization_level": 0} if is_cpu_target() else None
    return jax.jit(function, compiler_options=options)


class DeviceGroup:
    """Shards or replicates arrays over a set of devices, and compiles functions for all of them.

    A shard is one device's part of an argument. Shards are stacked along a leading axis.
    """

    def __init__(self, mode: str, devices: Sequence[jax.Device]) -> None:
        self._uses_pmap = mode == "pmap"
        self._devices = list(devices)
        self.count = len(devices)
        self.local_indices = [
            index
            for index, device in enumerate(devices)
            if device.process_index == jax.process_index()
        ]
        # pmap operates on this host's part of an array, whereas jit operates on the global array.
        mesh_devices = (
            [devices[index] for index in self.local_indices] if self._uses_pmap else devices
        )
        self._mesh = Mesh(np.array(mesh_devices), (DEVICE_AXIS,))

    def replicate[Tree](self, tree: Tree) -> Tree:
        sharding = NamedSharding(self._mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, lambda _: x), tree
        )

    def shard[Tree](self, local_shards: Tree) -> Tree:
        sharding = NamedSharding(self._mesh, PartitionSpec(DEVICE_AXIS))
        if sharding.is_fully_addressable:
            return jax.device_put(local_shards, sharding)
        return jax.make_array_from_process_local_data(sharding, local_shards)

    def compile_map(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compiles `function(replicated, shard) -> shard`."""
        return self._compile(function, is_update=False)

    def compile_update(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compiles `function(state, shard) -> replicated`, and donates the buffers of `state`."""
        return self._compile(function, is_update=True)

    def _compile(self, function: Callable[..., Any], *, is_update: bool) -> Callable[..., Any]:
        donate_argnums = (0,) if is_update else ()
        if self._uses_pmap:
            axes: Any = {"in_axes": (None, 0), "out_axes": None if is_update else 0}
            return jax.pmap(
                function, DEVICE_AXIS, devices=self._devices, donate_argnums=donate_argnums, **axes
            )

        def apply_to_shard(replicated: Any, shards: Any) -> Any:
            result = function(replicated, jax.tree.map(lambda x: x[0], shards))
            return result if is_update else jax.tree.map(lambda x: x[None], result)

        sharded_function = jax.shard_map(
            apply_to_shard,
            mesh=self._mesh,
            in_specs=(PartitionSpec(), PartitionSpec(DEVICE_AXIS)),
            out_specs=PartitionSpec() if is_update else PartitionSpec(DEVICE_AXIS),
            check_vma=False,  # Gradients are summed explicitly, as pmap requires.
        )
        return jax.jit(sharded_function, donate_argnums=donate_argnums)


def count_shards(batch_size: int) -> int:
    """Returns this host's device count if it divides `batch_size`, and otherwise 1."""
    return 1 if batch_size % jax.local_device_count() else jax.local_device_count()


def transfer_batch[Tree](batch: Tree) -> Tree:
    """Copies `batch` to this host's devices, with its first axis in `count_shards` shards."""
    if count_shards(len(jax.tree.leaves(batch)[0])) == 1:
        return jax.device_put(batch)
    return DeviceGroup("jit", jax.local_devices()).shard(batch)


def sum_over_devices[Tree](tree: Tree) -> Tree:
    """Applies `psum` inside a compiled function, except on one device, where it would copy."""
    return tree if jax.lax.axis_size(DEVICE_AXIS) == 1 else jax.lax.psum(tree, DEVICE_AXIS)


def copy_to_host[Tree](replicated: Tree) -> Tree:
    """Returns a NumPy copy, which stays valid if the device buffers are later donated."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)), replicated)
