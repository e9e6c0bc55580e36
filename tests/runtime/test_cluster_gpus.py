"""Each GPU of a cluster's node is used by exactly one process. JAX's detection is mocked."""

import os
import socket
from pathlib import Path

import jax
import pytest

from grounding_jax.runtime import hosts

GPU_COUNT = 12  # Above 10, numeric order differs from the order of the names.
ALL_GPUS = list(range(GPU_COUNT))
VISIBLE_DEVICES_OPTION = "jax_cuda_visible_devices"


@pytest.fixture
def join_tasks(tmp_path, monkeypatch):
    """Returns a function that joins each task of one node, and lists the GPUs that each uses."""
    for index in ALL_GPUS:
        (tmp_path / f"nvidia{index}").touch()
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(hosts, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(hosts.multihost_utils, "sync_global_devices", lambda _: None)
    monkeypatch.setattr(socket, "gethostname", lambda: "node")

    def join_task(rank, accessible_gpus, environment, views):
        options = {VISIBLE_DEVICES_OPTION: environment.get("configured_gpus", "all")}

        def initialize(*_, **__):
            """Selects devices as JAX does under Slurm and Open MPI."""
            options[VISIBLE_DEVICES_OPTION] = environment.get("JAX_LOCAL_DEVICE_IDS", str(rank))

        def exchange_views(view):
            views[rank] = view
            return list(views)

        with monkeypatch.context() as patch:
            patch.setattr(jax.distributed, "initialize", initialize)
            patch.setattr(jax.config, "read", options.__getitem__)
            patch.setattr(jax.config, "update", options.__setitem__)
            patch.setattr(hosts.distributed.global_state, "process_id", rank)
            patch.setattr(hosts, "gather_from_hosts", exchange_views)
            patch.setattr(os, "environ", environment)
            names = {f"nvidia{index}" for index in accessible_gpus}
            patch.setattr(os, "access", lambda path, _: Path(path).name in names)
            with hosts.join_cluster(detect=True, coordinator=None, count=None, index=None):
                selected = options[VISIBLE_DEVICES_OPTION]
        visible_gpus = select_gpus(accessible_gpus, environment.get("CUDA_VISIBLE_DEVICES", "all"))
        return select_gpus(visible_gpus, selected)

    def join_tasks(tasks):
        views = [None] * len(tasks)
        for rank, task in enumerate(tasks):  # The first pass collects what each task sends.
            join_task(rank, *task, views)
        return [join_task(rank, *task, views) for rank, task in enumerate(tasks)]

    return join_tasks


def select_gpus(gpus, indices):
    if indices == "all":
        return gpus
    return [gpu for index, gpu in enumerate(gpus) if str(index) in indices.split(",")]


def make_task(accessible_gpus, visible_indices=None, **environment):
    if visible_indices is not None:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, visible_indices))
    return accessible_gpus, environment


LAYOUTS = {
    "one task per node": ([make_task(ALL_GPUS, ALL_GPUS)], [ALL_GPUS]),
    "one task per GPU": ([make_task(ALL_GPUS, ALL_GPUS)] * GPU_COUNT, [[i] for i in ALL_GPUS]),
    "two tasks, no binding": ([make_task(ALL_GPUS)] * 2, [ALL_GPUS[:6], ALL_GPUS[6:]]),
    "gpus-per-task=1": ([make_task(ALL_GPUS, [0]), make_task(ALL_GPUS, [1])], [[0], [1]]),
    "gpus-per-task=1, cgroups": ([make_task([0], [0]), make_task([1], [0])], [[0], [1]]),
    "gpus-per-task=2, cgroups": (
        [make_task([0, 1], [0, 1]), make_task([2, 3], [0, 1])],
        [[0, 1], [2, 3]],
    ),
    "one cgroup for the job": ([make_task([4, 5, 6, 7], range(4))] * 2, [[4, 5], [6, 7]]),
    "JAX_LOCAL_DEVICE_IDS": ([make_task(ALL_GPUS, JAX_LOCAL_DEVICE_IDS="2,3")], [[2, 3]]),
    "jax.config.update": ([make_task(ALL_GPUS, configured_gpus="5")], [[5]]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_allocated_gpu_is_used_once(join_tasks, layout):
    tasks, expected = LAYOUTS[layout]
    assert join_tasks(tasks) == expected
