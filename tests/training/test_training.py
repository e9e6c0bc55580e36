"""The `train` and `export` commands: checkpoints, resuming and `init_from`."""

import json

import numpy as np
import pytest
from etils import epath

from grounding_jax.config import loading as configs
from grounding_jax.data.store import Dataset
from grounding_jax.evaluation.evaluator import Evaluator
from grounding_jax.models import storage
from grounding_jax.runtime import checkpoints
from grounding_jax.training import start
from grounding_jax.training.trainer import Trainer
from tests import tiny
from tests.conftest import read_jsonl, run_cli, run_cli_checked, to_config_flags, write_jsonl
from tests.processes import load_latest_weights
from tests.training.runs import (
    SMALL_RUN_OVERRIDES,
    build_train_command,
    read_directory_contents,
    read_losses,
)


def list_checkpoint_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def test_a_run_writes_its_config_metrics_and_tensorboard_events(finished):
    assert json.loads((finished / "config.json").read_text())["model"]["width"] == 32
    metrics = read_jsonl(finished / "metrics.jsonl")
    assert [line["step"] for line in metrics if "train/loss" in line] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in metrics if "val/accuracy" in line] == [2, 4, 6]
    assert b"val/accuracy" in next((finished / "tensorboard").iterdir()).read_bytes()


def test_training_reaches_an_accuracy_above_the_random_baseline(labels_data, tmp_path):
    widths = {"memory": 32, "word": 16, "lstm": 16, "box": 16, "attention": 5}
    options = to_config_flags(
        {f"model.{name}_width": width for name, width in widths.items()},
        {"optimizer.schedule": "constant", "optimizer.learning_rate": 0.01, "train.buckets": 1},
        {"train.steps": 150, "train.validate_every": 999, "train.validation_loss": False},
    )
    run_cli_checked(
        "train", "--config", "dga_labels", "--data", labels_data, "--workdir", tmp_path, *options
    )
    evaluate_command = "evaluate", "--model", tmp_path, "--data", labels_data, "--json", "--split"
    train_report, val_report = run_cli(*evaluate_command, "train,val").json
    assert train_report["accuracy"] > 0.6  # The random baseline is 0.1.
    assert (
        val_report == run_cli(*evaluate_command, "val").json
        and val_report["count"] < train_report["count"]
    )
    assert "no split 'dev'" in run_cli(*evaluate_command, "val,dev").error
    assert (
        "one split" in run_cli(*evaluate_command, "val,test", "--report", tmp_path / "a.html").error
    )


def test_a_muon_update_of_a_hidden_kernel_has_similar_singular_values(labels_data, tmp_path):
    muon_overrides = {"optimizer__name": "muon", "optimizer__weight_decay": 0}
    kernels = []
    for step_count in (1, 2):  # The second run resumes the first.
        run_cli_checked(
            *build_train_command(labels_data, tmp_path, train__steps=step_count, **muon_overrides)
        )
        kernels.append(load_latest_weights(tmp_path)["hidden.kernel"])
    singular_values = np.linalg.svd(kernels[1] - kernels[0], compute_uv=False)
    assert singular_values[len(singular_values) // 4] > singular_values[0] / 2 > 0


def test_an_unfinished_checkpoint_is_skipped(labels_data, workdir, finished):
    (workdir / "checkpoints/6").rename(workdir / "checkpoints/6.orbax-checkpoint-tmp")
    stderr = run_cli_checked(*build_train_command(labels_data, workdir)).stderr
    assert "step 6 was left unfinished" in stderr and "resumed at step 4" in stderr
    assert read_losses(workdir) == read_losses(finished)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__width": 9}, "model.width = 32, and this config has 9"),
        ({"train__batch_size": 8}, "train.batch_size = 64, and this config has 8"),
        ({"model__widht": 9}, "no field 'widht'"),
        ({"train__accumulate": 5}, "must be a multiple"),
        ({"train__profile": "7,8"}, "ends before that, at step 6"),
        ({"optimizer__rate_multipliers__word": 2}, "did you mean 'words'"),
        ({"optimizer__schedule": "one_cycle"}, "optimizer.schedule = 'constant'"),
    ],
)
def test_resuming_with_an_invalid_config_fails_and_modifies_no_file(
    labels_data, workdir, overrides, message
):
    files_before = read_directory_contents(workdir)
    assert message in run_cli(*build_train_command(labels_data, workdir, **overrides)).error
    assert read_directory_contents(workdir) == files_before


def test_other_data_and_an_unrelated_workdir_are_rejected(detector_data, workdir):
    assert "trained on other data" in run_cli(*build_train_command(detector_data, workdir)).error
    assert (
        "in use for something else"
        in run_cli(*build_train_command(detector_data, workdir.parent)).error
    )


def test_the_best_and_the_latest_checkpoints_are_retained(labels_data, tmp_path, monkeypatch):
    reports = ({"accuracy": accuracy, "count": 10} for accuracy in [0.2, 0.9, 0.3, 0.1, 0.4, 0.5])
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "__call__", lambda *_: next(reports))
        run_cli_checked(
            *build_train_command(labels_data, tmp_path, train__validate_every=1, train__steps=4)
        )
        assert (
            "resumed at step 4"
            in run_cli_checked(
                *build_train_command(labels_data, tmp_path, train__validate_every=1)
            ).stderr
        )
    assert list_checkpoint_steps(tmp_path) == [2, 5, 6]
    report = run_cli(
        "evaluate", "--model", tmp_path, "--data", labels_data, "--split", "val", "--json"
    ).json
    assert report["checkpoint"] == "best, step 2"


def test_a_diverging_run_stops_and_retains_its_last_finite_checkpoint(labels_data, workdir):
    steps_before = list_checkpoint_steps(workdir)
    diverging_overrides = {
        "train__steps": 40,
        "optimizer__learning_rate": 1e30,
        "train__checkpoint_every": 50,
    }
    assert (
        "not finite at step 8"
        in run_cli(*build_train_command(labels_data, workdir, **diverging_overrides)).error
    )
    assert list_checkpoint_steps(workdir) == steps_before
    assert storage.load_trained_model(workdir).spec.config.optimizer.learning_rate < 1
    # The history omits the config changes of the diverged steps, which were never saved.
    run_cli_checked(*build_train_command(labels_data, workdir, train__steps=7))
    changes = json.loads((workdir / "data.json").read_text())["changes"]
    assert changes == [{"step": 6, "field": "train.steps", "before": 6, "after": 7}]


def test_export_round_trips_and_rejects_an_existing_output_or_invalid_model(finished, tmp_path):
    run_cli_checked("export", "--model", finished, "--out", tmp_path / "model")
    exported, original = (
        storage.load_trained_model(tmp_path / "model"),
        storage.load_trained_model(finished),
    )
    assert exported.spec.config == original.spec.config
    assert exported.spec.metadata == original.spec.metadata
    np.testing.assert_equal(exported.weights, original.weights)
    assert (
        "already exists"
        in run_cli("export", "--model", finished, "--out", tmp_path / "model").error
    )

    (tmp_path / "model/weights.safetensors").write_bytes(b"cut")
    assert (
        "cannot read the weights"
        in run_cli("export", "--model", tmp_path / "model", "--out", tmp_path / "b").error
    )
    (tmp_path / "model/config.json").write_text('{"format_version": 99}')
    assert (
        "upgrade" in run_cli("export", "--model", tmp_path / "model", "--out", tmp_path / "b").error
    )


def test_init_from_keeps_the_weights_and_adds_new_words(finished, shapes, labels_data, tmp_path):
    record = read_jsonl(shapes)[0]
    record["sentences"][0]["text"] += " aardvark aardvark"
    run_cli_checked(
        "prepare",
        write_jsonl(tmp_path / "a.jsonl", [record]),
        "--config",
        "dga_labels",
        "--out",
        tmp_path / "data",
    )
    config, initial_model = (
        configs.resolve_config("mlp", SMALL_RUN_OVERRIDES | {"init_from": str(finished)}),
        storage.load_trained_model(finished),
    )
    spec = start.resolve_spec(
        epath.Path(tmp_path / "run"), config, [Dataset(epath.Path(tmp_path / "data"))]
    )
    weights = start.initialize_weights(spec)
    assert spec.metadata.words == [*initial_model.spec.metadata.words, "aardvark"]
    np.testing.assert_equal(
        weights | {"words.embedding": weights["words.embedding"][:-1]}, initial_model.weights
    )
    mismatched_command = build_train_command(
        labels_data, tmp_path / "run", init_from=finished, model__width=5
    )
    assert "model.width = 32 where this config has 5" in run_cli(*mismatched_command).error


def test_multiple_datasets_are_concatenated(labels_data, detector_data, tmp_path):
    datasets = [Dataset(epath.Path(directory)) for directory in (labels_data, detector_data)]
    row_counts = []
    for selected_datasets in (datasets[:1], datasets):
        spec = start.resolve_spec(
            epath.Path(tmp_path), tiny.make_config("dga_labels"), selected_datasets
        )
        plan = Trainer(spec, selected_datasets).plan
        row_counts.append(sum((plan[step].rows >= 0).sum() for step in range(plan.steps_per_epoch)))
    assert row_counts[1] == 2 * row_counts[0]


def test_the_checkpoint_directory_keeps_its_gcs_scheme(monkeypatch):
    monkeypatch.setattr(checkpoints.ocp, "CheckpointManager", lambda directory, options: directory)
    store = checkpoints.CheckpointStore(epath.Path("gs://bucket/run"), read_only=True)
    assert str(store._manager) == "gs://bucket/run/checkpoints"


def test_init_from_rejects_a_model_with_labels_if_the_config_disables_them(
    finished, labels_data, tmp_path
):
    command_without_labels = build_train_command(
        labels_data, tmp_path / "run", init_from=finished, inputs__labels=False
    )
    assert (
        "inputs.labels = True where this config has False" in run_cli(*command_without_labels).error
    )


def test_training_a_model_without_weights_is_rejected(detector_data, encoders, tmp_path):
    path_options = "--data", detector_data, "--workdir", tmp_path / "run"
    error = run_cli(
        "train", "--config", "zero_shot", *path_options, *to_config_flags(encoders)
    ).error
    assert "zero_shot has no weights to train" in error and not (tmp_path / "run").exists()


def test_a_run_resumes_with_its_stored_config(labels_data, workdir, tmp_path):
    config_before, path_options = (
        storage.load_trained_model(workdir).spec.config,
        ("--data", labels_data, "--workdir"),
    )
    assert (
        "resumed at step 6"
        in run_cli_checked("train", *path_options, workdir, "--config.train.steps=7").stderr
    )
    config_after = storage.load_trained_model(workdir).spec.config
    assert (
        list_checkpoint_steps(workdir)[-1] == 7
        and config_after.model_copy(update={"train": config_before.train}) == config_before
    )
    assert "needs --config" in run_cli("train", *path_options, tmp_path / "new").error


def test_optimizer_only_restricts_training_to_matching_weights(labels_data, tmp_path):
    assert (
        "they start with"
        in run_cli(*build_train_command(labels_data, tmp_path, optimizer__only="x")).error
    )
    run_cli_checked(
        *build_train_command(labels_data, tmp_path, optimizer__only="hid", train__steps=2)
    )
    trained = storage.load_trained_model(tmp_path)
    initial_weights = start.initialize_weights(trained.spec)
    updated_layers = {
        name.split(".")[0]
        for name, weight in trained.weights.items()
        if (weight != initial_weights[name]).any()
    }
    assert updated_layers == {"hidden"}
