"""Multi-host jobs: distributed initialisation, barriers, all-gather and coordinated shutdown.

Hosts communicate through the coordinator's key-value store. A collective or JAX's barrier would
time out after some minutes, and could not be interrupted by a stop request.
"""

import atexit
import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import distributed  # JAX has no public accessor for the coordinator's store.
from jax.experimental import multihost_utils
from jaxtyping import Shaped

from grounding_jax.errors import GroundingError, StopRequested

_HEARTBEAT_TIMEOUT_SECONDS = 60  # The time after which an unresponsive host counts as failed.
_POLL_INTERVAL_SECONDS = 0.1  # Adds negligible latency, and does not overload the coordinator.
_LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
_STOP_KEY = "grounding_jax/stop"
_VISIBLE_GPUS_OPTION = "jax_cuda_visible_devices"
_DEVICE_DIRECTORY = Path("/dev")  # NVIDIA's driver creates a device file here for each GPU.

# All hosts reach barriers in the same order, so a sequence number identifies a barrier.
_barrier_counter = itertools.count()
_stop_requested = threading.Event()


@contextlib.contextmanager
def join_cluster(
    detect: bool, coordinator: str | None, count: int | None, index: int | None
) -> Iterator[None]:
    """Joins a multi-host job. A host that fails in the block exits at once, so peers detect it.

    Args:
        detect: Whether to use JAX's cluster detection for the arguments that are None.
        coordinator: The coordinator's address, as `host:port`.
        count: The number of processes.
        index: The index of this process.

    Raises:
        GroundingError: The arguments are incomplete or out of range, or initialisation fails.
    """
    _initialize_distributed(detect, coordinator, count, index)
    try:
        yield
    except StopRequested:  # Every host raises this, so all of them exit together.
        raise
    except BaseException:
        if jax.distributed.is_initialized():  # JAX's exit handler waits 5 minutes for peers.
            atexit.register(os._exit, 1)
        raise


@contextlib.contextmanager
def propagate_sigterm() -> Iterator[None]:
    """Makes every host raise `StopRequested` after any host receives SIGTERM.

    Each host raises at its next barrier or `raise_if_stop_requested` call. JAX intercepts SIGTERM
    in a multi-host job. A single process keeps the default action, and terminates.
    """
    if not jax.distributed.is_initialized():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: _stop_requested.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def raise_if_stop_requested() -> None:
    if not jax.distributed.is_initialized():
        return
    if _stop_requested.is_set():
        _get_coordinator_client().key_value_set(f"{_STOP_KEY}/told", "", allow_overwrite=True)
    if _get_coordinator_client().key_value_dir_get(_STOP_KEY):
        raise StopRequested


def is_first_host() -> bool:
    return jax.process_index() == 0


def wait_for_hosts() -> None:
    """Blocks until all hosts reach this barrier. There is no timeout while they are alive."""
    gather_from_hosts(None)


def sum_over_hosts(counts: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    return np.sum(gather_from_hosts(counts.tolist()), axis=0, dtype=counts.dtype)


def gather_from_hosts(value: Any) -> list[Any]:
    """Returns every host's `value`, in process order, without initialising a JAX backend."""
    if not jax.distributed.is_initialized():
        return [value]
    state, barrier_key = distributed.global_state, f"grounding_jax/meeting/{next(_barrier_counter)}"
    _get_coordinator_client().key_value_set(f"{barrier_key}/{state.process_id}", json.dumps(value))
    while (
        len(posted_values := dict(_get_coordinator_client().key_value_dir_get(barrier_key)))
        < state.num_processes
    ):
        raise_if_stop_requested()
        time.sleep(_POLL_INTERVAL_SECONDS)
    return [
        json.loads(posted_values[f"{barrier_key}/{host}"]) for host in range(state.num_processes)
    ]


def _get_coordinator_client() -> Any:
    return distributed.global_state.client


def _initialize_distributed(
    detect: bool, coordinator: str | None, process_count: int | None, process_index: int | None
) -> None:
    """Starts the distributed runtime, unless the job has one process and `detect` is False."""
    cluster_arguments = [coordinator, process_count, process_index]
    if not detect and cluster_arguments == [None] * 3:
        return
    if not detect and None in cluster_arguments:
        raise GroundingError("give all of --coordinator, --processes and --process-index")
    if (
        process_count is not None
        and process_index is not None
        and not 0 <= process_index < process_count
    ):
        raise GroundingError(
            f"--process-index must be from 0 to {process_count - 1}, not {process_index}"
        )
    if not detect and process_count == 1:
        return
    configured_gpus = jax.config.read(_VISIBLE_GPUS_OPTION)
    is_local = coordinator is not None and coordinator.startswith(_LOOPBACK_PREFIXES)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator if is_local else None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise GroundingError(f"cannot join the other hosts: {error}") from None
    assigned_gpus = _assign_gpus(distributed.global_state.process_id)  # Every host must call this.
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        # JAX's cluster detection selects the one GPU whose index is the local rank. That is right
        # only with one process for each GPU, each of which sees all of the machine's GPUs.
        is_configured = configured_gpus != "all"
        jax.config.update(_VISIBLE_GPUS_OPTION, configured_gpus if is_configured else assigned_gpus)
    # CPU hosts connect at their first collective, and wait only 30 seconds for each other. They
    # are synchronised here, whereas later one may be delayed by data loading or compilation.
    multihost_utils.sync_global_devices("all have joined")
    if jax.process_index():  # Only the first host logs progress.
        logging.getLogger("grounding_jax").setLevel(logging.ERROR)


def _assign_gpus(process_index: int) -> str:
    """Returns this process's `jax_cuda_visible_devices`.

    Processes of one machine that see the same GPUs divide them evenly.
    """
    gpus = _list_visible_gpus()
    views = gather_from_hosts([socket.gethostname(), sorted(gpus)])
    peers = [index for index, view in enumerate(views) if view == views[process_index]]
    if not 1 < len(peers) <= len(gpus):
        return "all"
    assigned = np.array_split(np.argsort(gpus), len(peers))[peers.index(process_index)]
    return ",".join(map(str, sorted(assigned)))


def _list_visible_gpus() -> list[str]:
    """Returns a machine-wide name for each GPU that CUDA enumerates in this process.

    Under a device cgroup, CUDA numbers only the accessible GPUs, from 0. So equal values of
    CUDA_VISIBLE_DEVICES can mean different GPUs.
    """
    accessible = sorted(
        path.name.removeprefix("nvidia").zfill(4)  # Zero padding makes them sort by number.
        for path in _DEVICE_DIRECTORY.glob("nvidia[0-9]*")
        if os.access(path, os.R_OK | os.W_OK)
    )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return accessible
    name_by_index = {str(index): name for index, name in enumerate(accessible)}
    return [name_by_index.get(entry, entry) for entry in visible.replace(",", " ").split()]
