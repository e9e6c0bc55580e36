"""Resumption of killed or stopped batch jobs in another process."""

import functools
import os
import re
import shutil
import signal
import time

import jax
import numpy as np
import pytest

from grounding_jax.evaluation import passes
from grounding_jax.inference import journal, predict
from grounding_jax.inference.labelling import labeller
from grounding_jax.visualization import contact_sheet
from tests.conftest import read_jsonl, run_cli_checked, write_jsonl
from tests.processes import WorkerProcess, start_two_hosts

pytestmark = pytest.mark.slow

MODULE_NAME = "tests.inference.test_resuming"
IMAGE_COUNT = 6


def signal_after(count, signal_name):
    """Worker setup: sets chunk sizes to 1, and signals the last host after `count` chunks."""
    labeller._IMAGES_PER_CHUNK = predict._LINES_PER_CHUNK = passes._IMAGES_PER_CHUNK = 1
    results = []

    def wrap_with_signal(function):
        def call_and_signal(*arguments):
            results.append(result := function(*arguments))
            if len(results) == count and jax.process_index() == jax.process_count() - 1:
                os.kill(os.getpid(), signal.Signals[signal_name])
            return result

        return call_and_signal

    journal.ResumableJob._append_results = wrap_with_signal(journal.ResumableJob._append_results)
    passes.SplitPredictor._predict_records = wrap_with_signal(
        passes.SplitPredictor._predict_records
    )


@pytest.fixture(scope="module")
def model_directory(dga_run, tmp_path_factory):
    """An exported model: unlike a run's, its weights load in a nondeterministic order."""
    run_cli_checked(
        "export",
        "--model",
        dga_run,
        "--out",
        output_path := tmp_path_factory.mktemp("export") / "m",
    )
    return output_path


@pytest.fixture
def image_directory(shapes, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for index, record in enumerate(read_jsonl(shapes)[:IMAGE_COUNT]):
        shutil.copy(shapes.parent / record["image"], directory / f"{index}.png")
    lines = [
        {"image": f"photos/{index}.png", "sentences": [{"text": "circle"}]}
        for index in range(IMAGE_COUNT)
    ]
    write_jsonl(tmp_path / "lines.jsonl", lines)
    return directory


@pytest.fixture
def build_job(image_directory, model_directory):
    """Returns a function that builds a command and the path of its results file."""

    def build_command(command_name, output_path):
        options = (
            "--model",
            model_directory,
            "--out",
            (output_path := image_directory.parent / output_path),
        )
        if command_name == "predict":
            return ["predict", image_directory.parent / "lines.jsonl", *options], output_path
        label_flags = "--class", "circle", "--threshold", "0", "--format", "coco"
        return ["label", image_directory, *label_flags, *options], output_path / "annotations.json"

    return build_command


def assert_matches_uninterrupted_job(build_job, command_name, results_path):
    command, expected_path = build_job(command_name, "undisturbed")
    run_cli_checked(*command)
    actual, expected = (
        re.split(r"(\d+\.\d+)", path.read_text()) for path in (results_path, expected_path)
    )
    assert actual[::2] == expected[::2]
    # Rounding errors depend on batch composition, and boxes are rounded to 0.01 pixels.
    np.testing.assert_allclose(np.float64(actual[1::2]), np.float64(expected[1::2]), 1e-3, 0.011)
    assert not [*results_path.parent.glob(".*.journal")]


@pytest.mark.parametrize("command_name", ["label", "predict"])
def test_killed_job_resumes_and_reprocesses_only_the_changed_image(
    build_job, image_directory, monkeypatch, command_name
):
    command, results_path = build_job(command_name, "out")
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    killed_worker = WorkerProcess(
        image_directory.parent / "log", [[f"{MODULE_NAME}:signal_after", 4, "SIGKILL"], command]
    )
    assert killed_worker.wait() == -signal.SIGKILL and not results_path.exists(), (
        killed_worker.output
    )
    shutil.copy(image_directory / "5.png", image_directory / "1.png")
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    assert (
        "resumed: 3 are"
        in WorkerProcess(image_directory.parent / "log", [command]).wait_for_success()
    )
    assert_matches_uninterrupted_job(build_job, command_name, results_path)


def test_sigterm_to_one_host_stops_both_and_a_single_host_resumes(build_job, image_directory):
    command, results_path = build_job(command_name := "predict", "out")
    setup_command = [f"{MODULE_NAME}:signal_after", 1, "SIGTERM"]
    hosts = start_two_hosts(
        image_directory.parent, [command], device_count=1, setup_command=setup_command
    )
    assert [host.wait() for host in hosts] == [143, 143], hosts[0].output
    assert "stopped; run the same command" in hosts[0].output and not results_path.exists()
    assert "resumed: " in run_cli_checked(*command).stderr
    assert_matches_uninterrupted_job(build_job, command_name, results_path)


def test_sigterm_stops_an_evaluation_on_both_hosts(model_directory, composed_data, tmp_path):
    command = ["evaluate", "--model", model_directory, "--data", composed_data, "--split", "val"]
    hosts = start_two_hosts(
        tmp_path,
        [command],
        device_count=1,
        setup_command=[f"{MODULE_NAME}:signal_after", 1, "SIGTERM"],
    )
    assert [host.wait() for host in hosts] == [143, 143], hosts[0].output


def delay_writing_past_shutdown_timeout():
    """Worker setup: sets JAX's shutdown timeout to 1 s, and delays the first host's write 3 s."""
    initialize, render_contact_sheet = (
        jax.distributed.initialize,
        contact_sheet.render_contact_sheet,
    )
    jax.distributed.initialize = functools.partial(initialize, shutdown_timeout_seconds=1)
    contact_sheet.render_contact_sheet = lambda cells: time.sleep(3) or render_contact_sheet(cells)


def test_other_hosts_wait_for_the_first_host_to_write(build_job, image_directory):
    command, results_path = build_job("label", "out")
    for host in start_two_hosts(
        image_directory.parent,
        [command],
        1,
        setup_command=[f"{MODULE_NAME}:delay_writing_past_shutdown_timeout"],
    ):
        host.wait_for_success()
    assert_matches_uninterrupted_job(build_job, "label", results_path)


def test_failed_items_are_retried_and_a_truncated_journal_line_loses_one_item(tmp_path):
    def run_job(items, failing_items=()):
        processed_items = []

        def process_batches(remaining_items):
            for item in remaining_items:
                processed_items.append(item)
                yield [{"error" if item in failing_items else "answer": item}]

        job = journal.ResumableJob(tmp_path / "out", "settings", lambda: items, str)
        return job.process_items("working", process_batches), processed_items, [*job.iter_results()]

    assert run_job("abcd", failing_items="b")[:2] == (1, [*"abcd"])
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    assert run_job("eabdca") == (0, [*"ebda"], [{"answer": item} for item in "eabdca"])
    assert run_job("eabdca")[1] == []
