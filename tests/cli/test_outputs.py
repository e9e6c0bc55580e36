"""Output locks, protection of input files, and one-line errors for failed writes."""

import contextlib
import resource
import shutil

import pytest

from grounding_jax.io import outputs
from tests import tiny
from tests.conftest import (
    read_jsonl,
    run_cli,
    run_cli_checked,
    run_converter,
    to_config_flags,
    write_jsonl,
)
from tests.processes import load_latest_weights

FILE_OUTPUT_COMMANDS = [
    "predict a.jsonl --out OUT",
    "predict a.jsonl --out b.jsonl --coco OUT",
    "ground a.jpg cup --draw OUT",
    "ground a.jpg cup --explain OUT",
    "find a.jpg cup --draw OUT",
    "check a.jsonl --sheet OUT",
    "evaluate --model m --data d --split val --report OUT",
    "export --model m --out OUT",
    "train-parser a.jsonl --out OUT",
]
DIRECTORY_OUTPUT_COMMANDS = [
    "label . --class cup --format coco --out OUT",
    "prepare a.jsonl --config dga_labels --out OUT",
    "prepare a.jsonl --config dga_labels --out OUT --shard 1/2",
    "train --config dga_labels --data d --workdir OUT",
]


@pytest.mark.parametrize("command", FILE_OUTPUT_COMMANDS + DIRECTORY_OUTPUT_COMMANDS)
def test_a_command_fails_if_its_output_is_locked(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (outputs.lock_outputs if command in FILE_OUTPUT_COMMANDS else outputs.lock_directory)(
        "new/OUT"
    ):
        assert (
            "OUT: another command is writing it"
            in run_cli(*command.replace("OUT", "new/OUT").split()).error
        )
    assert not list(tmp_path.iterdir())


def test_prepare_shards_share_a_directory_lock_and_file_locks_are_exclusive(shapes, tmp_path):
    with outputs.lock_directory(tmp_path, (0, 2)):
        run_cli_checked(
            "prepare", shapes, "--config", "dga_labels", "--out", tmp_path, "--shard", "1/2"
        )
    with outputs.lock_outputs(output_path := tmp_path / "a.jsonl"):
        assert (
            "another command" in run_converter("shapes", "--count", 1, "--out", output_path).error
        )


def test_no_command_overwrites_its_input_file(tmp_path, image_file, dign_run):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.csv").write_text('image_id,caption,scene_graph\n1,a cup,"( cup )"\n')
    image_path = shutil.copy(image_file, tmp_path / "a.png")
    path = write_jsonl(tmp_path / "a.jsonl", [{"image": "a.png", "sentences": [{"text": "cup"}]}])
    (tmp_path / "link.jsonl").hardlink_to(path)
    expected_contents = {file_path: file_path.read_bytes() for file_path in tmp_path.glob("[!.]*")}
    for result in [
        run_converter("factual", "--source", tmp_path, "--out", tmp_path / "test.csv"),
        run_cli("predict", path, "--model", dign_run, "--out", image_path),
        run_cli("predict", path, "--model", dign_run, "--out", tmp_path / "link.jsonl"),
        run_cli("find", image_path, "cup", "--draw", image_path),
    ]:
        assert "would overwrite an input" in result.error
    assert {
        file_path: file_path.read_bytes() for file_path in tmp_path.glob("[!.]*")
    } == expected_contents


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Sets RLIMIT_FSIZE to `max_bytes`, so that a larger write fails as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_prepare_reports_the_path_of_a_failed_write_and_resumes(shapes, tmp_path):
    command = "prepare", shapes, "--config", "dga_labels", "--out", tmp_path
    with limit_file_size(5_000):
        error = run_cli(*command).error
    assert f"{tmp_path}/grounding-train" in error and "cannot be written" in error
    run_cli_checked(*command)


@pytest.mark.parametrize(
    ("max_bytes", "expected_name"), [(20, "data.json"), (4_000, "checkpoints")]
)
@pytest.mark.slow
def test_train_keeps_its_checkpoint_after_a_failed_write_and_resumes_with_truncated_metrics(
    labels_data, tmp_path, max_bytes, expected_name
):
    def build_command(steps):
        options = to_config_flags(
            tiny.get_model_overrides("dga"), {"train.steps": steps, "train.buckets": 1}
        )
        return (
            "train",
            "--config",
            "dga_labels",
            "--data",
            labels_data,
            "--workdir",
            tmp_path,
            *options,
        )

    run_cli_checked(*build_command(1))
    with limit_file_size(max_bytes):
        error = run_cli(*build_command(2)).error
    assert f"{tmp_path / expected_name}: cannot be written" in error and load_latest_weights(
        tmp_path
    )
    metrics_path = tmp_path / "metrics.jsonl"
    metrics_path.write_bytes(metrics_path.read_bytes()[:-9])
    assert "resumed at step 1" in run_cli_checked(*build_command(2)).stderr
    assert read_jsonl(metrics_path)[-1]["step"] == 2


@pytest.mark.slow
def test_an_unwritable_cache_logs_one_warning(shapes, encoders, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike a read-only directory, this also fails for root.
    monkeypatch.setenv("GROUNDING_JAX_CACHE", str(tmp_path / "file/cache"))
    stderr = run_cli_checked(
        "prepare",
        shapes,
        "--config",
        "dign",
        "--out",
        tmp_path / "data",
        *to_config_flags(encoders),
    ).stderr
    assert stderr.count("warning: the cache") == 1
