"""Runs CLI commands in subprocesses, each with a given number of CPU devices."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from etils import epath

from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime.checkpoints import CheckpointStore

TIMEOUT_SECONDS = 300


class WorkerProcess:
    def __init__(self, log_path, commands, device_count=1):
        self._log_path = log_path
        environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        }
        with log_path.open("w") as file:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "tests.worker", json.dumps(commands, default=str)],
                stdout=file,
                stderr=file,
                cwd=Path(__file__).parents[1],
                env=environment
                | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)},
            )

    @property
    def output(self):
        return self._log_path.read_text()

    def wait(self):
        try:
            return self.popen.wait(TIMEOUT_SECONDS)
        finally:
            self.popen.kill()

    def wait_for_success(self):
        assert self.wait() == 0, self.output
        return self.output

    def send_signal_when(self, signal_number, predicate):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not predicate() and self.popen.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        assert self.popen.poll() is None, self.output
        self.popen.send_signal(signal_number)


def start_two_hosts(log_directory, commands, device_count, setup_command=None):
    """Starts two workers that run `commands` as one cluster.

    `commands[0]` initialises the cluster, and later commands reuse it. `setup_command` runs first.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    hosts = []
    for index in ("0", "1"):
        cluster_flags = ["--coordinator", address, "--processes", "2", "--process-index", index]
        host_commands = [
            *filter(None, [setup_command]),
            [*commands[0], *cluster_flags],
            *commands[1:],
        ]
        hosts.append(WorkerProcess(log_directory / f"{index}.log", host_commands, device_count))
    return hosts


def load_latest_weights(run_directory):
    template = {"weights": ModelSpec.load(run_directory).module.create_zero_weights()}
    with CheckpointStore(epath.Path(run_directory), read_only=True) as checkpoints:
        return checkpoints.restore(checkpoints.latest_step, template)["weights"]
