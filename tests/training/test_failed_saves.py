"""A checkpoint save that is interrupted, or that runs out of disk space."""

import errno
import os
import pkgutil
import resource
import shutil

import orbax.checkpoint as ocp
import pytest
from etils import epath

from grounding_jax.training.logs import history
from tests.conftest import run_cli_checked
from tests.processes import WorkerProcess
from tests.training.runs import build_train_command


@pytest.fixture
def bucket_commits(monkeypatch):
    """Makes Orbax mark completion with commit_success.txt on the local disk, as it does on GCS."""
    defaults = pkgutil.resolve_name(
        ocp.path.atomicity_defaults.get_default_temporary_path_class.__module__
    )
    path_class = ocp.path.atomicity.CommitFileTemporaryPath
    monkeypatch.setattr(defaults, "get_default_temporary_path_class", lambda *_, **__: path_class)


def test_a_checkpoint_without_its_commit_file_is_unfinished(labels_data, workdir, bucket_commits):
    (workdir / "checkpoints/6/commit_success.txt").unlink()
    assert history.get_latest_step(epath.Path(workdir)) == 4
    stderr = run_cli_checked(*build_train_command(labels_data, workdir)).stderr
    assert "step 6 was left unfinished" in stderr and "resumed at step 4" in stderr


def test_a_run_whose_only_save_was_interrupted_accepts_another_config(
    labels_data, workdir, bucket_commits
):
    for path in workdir.glob("checkpoints/[24]"):
        shutil.rmtree(path)
    (workdir / "checkpoints/6/commit_success.txt").unlink()
    assert (
        "resumed" not in run_cli_checked(*build_train_command(labels_data, workdir, seed=1)).stderr
    )


def limit_file_size(byte_count):
    """Runs in the child process. A write past the limit fails, as one to a full disk does."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))


@pytest.mark.slow
def test_a_full_disk_gives_one_error_and_the_run_resumes(
    labels_data, workdir, tmp_path, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("GROUNDING_JAX_CACHE", str(tmp_path / "cache"))  # Its writes fail too.
    train_command = build_train_command(labels_data, workdir, train__steps=8)
    commands = [[f"{__name__}:limit_file_size", 8_000], train_command]
    process = WorkerProcess(tmp_path / "log", commands)

    assert process.wait() == 1
    assert "Traceback" not in process.output and "Warning" not in process.output
    errors = [line for line in process.output.splitlines() if line.startswith("error: ")]
    cause = os.strerror(errno.EFBIG)
    assert errors == [f"error: {workdir}/checkpoints: cannot be written ({cause})"]
    assert "resumed at step 6" in run_cli_checked(*train_command).stderr
