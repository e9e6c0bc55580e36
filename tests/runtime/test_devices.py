"""Data parallelism: results are equal on any number of devices and hosts."""

import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath

from grounding_jax.data.store import Dataset
from grounding_jax.training import start
from grounding_jax.training.trainer import Trainer
from tests import tiny
from tests.conftest import (
    read_jsonl,
    run_cli,
    run_cli_checked,
    run_converter,
    to_config_flags,
    write_jsonl,
)
from tests.processes import WorkerProcess, load_latest_weights, start_two_hosts

pytestmark = pytest.mark.slow

# SGD, because Adam turns a rounding error in a gradient near zero into a full-size update.
COMMON_OVERRIDES = {
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.02,
    "optimizer.schedule": "constant",
    "model.absent_odds": 0,  # Its negatives are the images on the same device.
    "train.steps": 4,
    "train.batch_size": 48,
    "train.buckets": 1,
    "train.log_every": 1,
}
DETERMINISTIC_OVERRIDES = {
    "dign": {"model.dropout": 0, "model.input_dropout": 0, "model.interventions": "none"},
    "dga": {"model.word_dropout": 0, "model.visual_dropout": 0, "candidates": "given"},
    "dga_labels": {"model.word_dropout": 0},  # It compiles in a fraction of the others' time.
}
SINGLE_HOST_CASES = [("dign", "pmap"), ("dga_labels", "jit")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("devices")


@pytest.fixture(scope="module")
def dga_data(root, shapes, encoders):
    """A dataset with annotated mentions, with which `dga` does not sample its steps randomly.

    It has no val split, since validation costs one compilation per setup.
    """
    annotations_path, config_flags = (
        root / "composed.jsonl",
        to_config_flags(encoders, tiny.get_reranking_overrides(encoders), {"candidates": "given"}),
    )
    assert (
        run_converter(
            "compose", "--annotations", shapes, "--sets", 0, "--out", annotations_path
        ).exit_code
        == 0
    )
    write_jsonl(
        annotations_path,
        [line for line in read_jsonl(annotations_path) if line["split"] == "train"],
    )
    run_cli_checked(
        "prepare",
        annotations_path,
        "--config",
        "dga",
        *to_config_flags(tiny.get_model_overrides("dga")),
        *config_flags,
        "--out",
        root / "composed",
    )
    return root / "composed"


@pytest.fixture(scope="module")
def build_train_command(root, detector_data, labels_data, encoders):
    data = {"dign": detector_data, "dga": root / "composed", "dga_labels": labels_data}

    def build_train_command(model, name, **overrides):
        overrides = {field.replace("__", "."): value for field, value in overrides.items()}
        reranking_overrides = tiny.get_reranking_overrides(encoders) if model == "dga" else {}
        encoder_overrides = {} if model == "dga_labels" else encoders
        options = to_config_flags(
            encoder_overrides,
            reranking_overrides,
            tiny.get_model_overrides(model),
            COMMON_OVERRIDES,
            DETERMINISTIC_OVERRIDES[model],
            overrides,
        )
        return [
            "train",
            "--config",
            model,
            "--data",
            data[model],
            "--workdir",
            root / f"{model}-{name}",
            *options,
        ]

    return build_train_command


@pytest.fixture(scope="module")
def outputs(root, build_train_command, shapes, detector_data):
    """Trains, evaluates and predicts in each device setup, and returns each setup's output."""

    def build_inference_commands(name):
        model = "--model", root / "dign-one"
        return [
            ["evaluate", *model, "--data", detector_data, "--split", "train", "--json"],
            ["predict", shapes, *model, "--out", root / f"{name}.jsonl"],
        ]

    four_device_commands = [
        build_train_command(model, mode, parallel=mode) for model, mode in SINGLE_HOST_CASES
    ]
    for model, _ in SINGLE_HOST_CASES:
        run_cli_checked(*build_train_command(model, "one"))
    process = WorkerProcess(
        root / "four.log", four_device_commands + build_inference_commands("four"), device_count=4
    )
    output_by_setup = {
        "one": "".join(
            run_cli_checked(*command).stdout for command in build_inference_commands("one")
        )
    }
    run_cli_checked(*build_train_command("dga_labels", "accumulated", train__accumulate=3))
    output_by_setup["four"] = process.wait_for_success()
    # These two runs cover jit and pmap, and device-resident and streamed loading.
    streaming_command = build_train_command(
        "dga_labels", "hosts", parallel="pmap", train__resident_gigabytes=0
    )
    hosts = start_two_hosts(
        root,
        [
            build_train_command("dign", "hosts"),
            streaming_command,
            *build_inference_commands("hosts"),
        ],
        device_count=2,
    )
    return output_by_setup | {"hosts": "".join([host.wait_for_success() for host in hosts])}


@pytest.mark.parametrize(
    ("model", "setup"),
    [*SINGLE_HOST_CASES, ("dign", "hosts"), ("dga_labels", "hosts"), ("dga_labels", "accumulated")],
)
def test_losses_and_weights_match_one_device(root, outputs, model, setup):
    assert_matches_one_device(root, model, setup)


@pytest.mark.exhaustive
def test_the_shipped_dga_matches_with_accumulation_and_on_four_devices(
    root, build_train_command, dga_data
):
    run_cli_checked(*build_train_command("dga", "one"))
    run_cli_checked(*build_train_command("dga", "accumulated", train__accumulate=3))
    WorkerProcess(
        root / "dga.log", [build_train_command("dga", "jit", parallel="jit")], device_count=4
    ).wait_for_success()
    for setup in ("accumulated", "jit"):
        assert_matches_one_device(root, "dga", setup)


def assert_matches_one_device(root, model, setup):
    workdirs = [root / f"{model}-{name}" for name in ("one", setup)]
    expected, actual = (
        [
            (metrics["train/loss"], metrics["train/gradient_norm"])
            for metrics in read_jsonl(workdir / "metrics.jsonl")
            if "train/loss" in metrics
        ]
        for workdir in workdirs
    )
    assert len(expected) == 4
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
        *map(load_latest_weights, workdirs),
    )
    assert len(list((workdirs[1] / "tensorboard").iterdir())) == 1


@pytest.mark.parametrize("setup", ["four", "hosts"])
def test_evaluate_and_predict_count_each_example_once(root, outputs, setup):
    assert "on 4 cpu device(s)" in outputs[setup]
    [report] = [json.loads(line) for line in outputs[setup].splitlines() if line.startswith("{")]
    single_device_report = json.loads(outputs["one"])
    assert report == single_device_report | {
        "calibration_error": pytest.approx(single_device_report["calibration_error"], abs=1e-3)
    }
    expected, actual = (read_jsonl(root / f"{name}.jsonl") for name in ("one", setup))
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        is_box = "'box'" in jax.tree_util.keystr(path)  # Boxes are rounded to 0.01 pixels.
        assert actual_leaf == pytest.approx(expected_leaf, abs=0.021 if is_box else 1e-4)


def test_a_checkpoint_of_two_hosts_resumes_on_one_device(root, outputs, build_train_command):
    shutil.copytree(root / "dign-hosts", root / "dign-moved")
    assert (
        "resumed at step 4"
        in run_cli_checked(*build_train_command("dign", "moved", train__steps=5)).stderr
    )


def test_compilations_are_bounded_by_the_buckets(labels_data, tmp_path):
    config = tiny.make_config("dga_labels:static", train__batch_size=4, train__buckets=2)
    datasets = [Dataset(epath.Path(labels_data))]
    trainer = Trainer(start.resolve_spec(epath.Path(tmp_path), config, datasets), datasets)
    state, compilation_events = trainer.initialize_state(), []

    def record_compilation(event, *_, **__):
        compilation_events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    for _, batch in trainer.iter_inputs(0, 3 * trainer.plan.steps_per_epoch):
        state, _ = trainer.train_step(state, batch)
    jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert len(trainer.plan.shapes) == 2
    # The batch lookup and the train step, for the shape that `initialize_state` did not compile.
    assert len(compilation_events) == 2


def test_multi_host_flags_are_required_together(build_train_command):
    assert "give all of" in run_cli(*build_train_command("dga", "unused"), "--processes", 2).error
