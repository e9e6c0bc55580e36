"""Fault tolerance: training processes are killed and then resumed."""

import json
import signal

import numpy as np
import pytest

from tests.conftest import read_jsonl, run_cli_checked, to_config_flags
from tests.processes import WorkerProcess, load_latest_weights, start_two_hosts
from tests.training.runs import SMALL_RUN_OVERRIDES, read_losses

pytestmark = pytest.mark.slow

LONG_RUN_OVERRIDES = {"train.steps": 240, "train.checkpoint_every": 40, "train.validate_every": 120}


@pytest.fixture
def build_command(labels_data, tmp_path):
    def build_command(name, subcommand="train"):
        path_options = "--data", labels_data, "--workdir", tmp_path / name
        return [
            subcommand,
            "--config",
            "mlp",
            *path_options,
            *to_config_flags(SMALL_RUN_OVERRIDES | LONG_RUN_OVERRIDES),
        ]

    return build_command


def list_checkpoint_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit())


def assert_same_run(workdir, other_workdir):
    np.testing.assert_equal(load_latest_weights(workdir), load_latest_weights(other_workdir))
    assert read_losses(workdir) == read_losses(other_workdir)


def test_a_run_resumed_after_sigterm_and_sigkill_has_identical_weights(build_command, tmp_path):
    workdir, log_path = tmp_path / "run", tmp_path / "log"
    stopped = WorkerProcess(log_path, [build_command("run")])
    stopped.send_signal_when(signal.SIGTERM, lambda: "step 3 of" in stopped.output)
    assert stopped.wait() == 143
    step = list_checkpoint_steps(workdir)[-1]
    assert f"stopped at step {step};" in stopped.output

    killed = WorkerProcess(log_path, [build_command("run")])
    killed.send_signal_when(
        signal.SIGKILL, lambda: any(workdir.glob("checkpoints/*tmp*"))
    )  # Mid-save.
    assert killed.wait() == -signal.SIGKILL
    assert f"resumed at step {step}\n" in killed.output

    step = list_checkpoint_steps(workdir)[-1]
    assert f"resumed at step {step}\n" in run_cli_checked(*build_command("run")).stderr
    run_cli_checked(*build_command("other"))
    assert_same_run(workdir, tmp_path / "other")


@pytest.mark.exhaustive
def test_when_one_host_is_killed_the_other_exits_and_both_resume(build_command, tmp_path):
    workdir = tmp_path / "run"
    first_host, second_host = start_two_hosts(tmp_path, [build_command("run")], device_count=1)
    second_host.send_signal_when(signal.SIGKILL, lambda: list_checkpoint_steps(workdir))
    assert second_host.wait() == -signal.SIGKILL
    assert first_host.wait() != 0

    step = list_checkpoint_steps(workdir)[-1]
    first_host, second_host = start_two_hosts(tmp_path, [build_command("run")], device_count=1)
    second_host.send_signal_when(signal.SIGTERM, lambda: f"step {step + 1} of" in first_host.output)
    assert (first_host.wait(), second_host.wait()) == (143, 143), first_host.output
    assert f"resumed at step {step}\n" in first_host.output
    assert f"stopped at step {list_checkpoint_steps(workdir)[-1]};" in first_host.output

    # The uninterrupted reference run comes from a sweep on both hosts.
    sweep_command = [*build_command("other", "sweep"), "--seeds", "1", "--json"]
    hosts = start_two_hosts(tmp_path, [build_command("run"), sweep_command], device_count=1)
    [table] = [
        line for host in hosts for line in host.wait_for_success().splitlines() if line[:2] == "[{"
    ]
    assert_same_run(workdir, tmp_path / "other/base/seed0")
    best_accuracy = max(
        line.get("val/accuracy", 0) for line in read_jsonl(workdir / "metrics.jsonl")
    )
    assert json.loads(table)[0]["accuracies"] == [best_accuracy]
