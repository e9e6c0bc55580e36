"""Run history: the recorded config and code hashes match what was trained."""

import json

import pytest

from grounding_jax.training.logs import code_hashes
from tests.conftest import ROOT, run_cli, run_cli_checked, to_config_flags
from tests.training.runs import build_train_command, read_directory_contents, read_metric_values

MODEL_SOURCE = """
import functools
import jax
from grounding_jax import models

SCALE, UNUSED = 2.0, 1

@jax.jit
def squash(x, axis=-1):
    return jax.nn.softmax(x, axis=axis)

class Part(models.Model):
    def mix(self, x):
        return [y + 1 for y in x if y in {"a", "b"}]

class Mine(models.Model):
    reads: str = "words"

    def __call__(self, batch: models.Batch):
        return SCALE * squash(Part().mix(batch))[1:3][:, 2:][..., 0]

def get_config():
    return 1
"""


def hash_model_source(source):
    namespace = {"__name__": "mine"}
    exec(source, namespace)
    return code_hashes.hash_model_code(namespace["Mine"])


@pytest.mark.parametrize(
    ("old", "new", "expected_names"),
    [
        ("SCALE * squash", "SCALE / squash", ["Mine.__call__"]),
        ('"words"', '"phrases"', ["Mine.reads"]),
        ("2.0, 1", "3.0, 1", ["SCALE"]),
        ("axis=-1", "axis=0", ["squash"]),
        ("axis=axis", "where=axis", ["squash"]),
        ("y + 1", "y + 2", ["Part.mix"]),
        ("[1:3]", "[1:4]", ["Mine.__call__"]),
        ("[:, 2:]", "[:, 3:]", ["Mine.__call__"]),
        ("[..., 0]", "[..., 1]", ["Mine.__call__"]),
        ("class Mine", "# A comment.\nclass Mine", []),
        ("2.0, 1", "2.0, 5", []),
        ("return 1", "return 2", []),
        ("Batch):\n", 'Batch):\n        """Scores."""\n\n        # A remark.\n', []),
    ],
)
def test_an_edit_changes_only_the_hashes_of_definitions_that_the_model_uses(
    old, new, expected_names
):
    hashes_before, hashes_after = (
        hash_model_source(MODEL_SOURCE),
        hash_model_source(MODEL_SOURCE.replace(old, new)),
    )
    assert old in MODEL_SOURCE and hashes_before.keys() == hashes_after.keys()
    assert [
        name for name in hashes_before if hashes_before[name] != hashes_after[name]
    ] == expected_names


def test_each_command_reports_edited_model_code(labels_data, tmp_path):
    path, workdir = tmp_path / "mine.py", tmp_path / "runs/base/seed0"
    source = (ROOT / "examples/bag_of_words.py").read_text()
    short_run_flags = to_config_flags(
        {"train.steps": 2, "train.buckets": 1, "train.validation_loss": False}
    )
    options = "--config", path, "--data", labels_data
    sweep_command = (
        "sweep",
        *options,
        *short_run_flags,
        "--seeds",
        1,
        "--workdir",
        tmp_path / "runs",
    )
    evaluate_command = "evaluate", *options, "--split", "val", "--model", workdir
    path.write_text(source)
    table = run_cli_checked(*sweep_command).stdout
    path.write_text(f"{source}\nUNUSED = 1\n")
    assert (
        run_cli_checked(*sweep_command).stdout == table
        and "warning" not in run_cli_checked(*evaluate_command).stderr
    )

    path.write_text(source.replace("+ self.box", "- 2 * self.box"))
    expected_message = "was trained with other code for BagOfWords.__call__"
    assert (
        expected_message in (result := run_cli(*sweep_command)).stderr
        and "1 of 1 runs failed" in result.error
    )
    assert expected_message in run_cli_checked(*evaluate_command).stderr
    assert (
        expected_message
        in run_cli_checked(
            "export", *options[:2], "--model", workdir, "--out", tmp_path / "a"
        ).stderr
    )
    run_cli_checked(
        "train", *options, *short_run_flags, "--config.train.steps=3", "--workdir", workdir
    )
    changes = json.loads((workdir / "data.json").read_text())["changes"]
    assert [(change["step"], change["field"]) for change in changes][1:] == [
        (2, "code.BagOfWords.__call__")
    ]


def test_config_changes_are_recorded_only_if_training_continues(labels_data, workdir):
    files_before = read_directory_contents(workdir)
    stderr = run_cli_checked(
        *build_train_command(labels_data, workdir, optimizer__learning_rate=0.5)
    ).stderr
    assert "nothing was trained with the change to optimizer.learning_rate" in stderr
    assert read_directory_contents(workdir) == files_before

    run_cli_checked(
        *build_train_command(labels_data, workdir, optimizer__learning_rate=0.5, train__steps=7)
    )
    assert json.loads((workdir / "data.json").read_text())["changes"] == [
        {"step": 6, "field": "optimizer.learning_rate", "before": 3e-3, "after": 0.5},
        {"step": 6, "field": "train.steps", "before": 6, "after": 7},
    ]
    assert json.loads((workdir / "config.json").read_text())["optimizer"]["learning_rate"] == 0.5
    assert read_metric_values(workdir, "train/learning_rate")[-2:] == pytest.approx([3e-3, 0.5])

    # Without the history, a sweep would treat every step as trained with the latest config.
    (workdir.parent / "base").mkdir()
    workdir.rename(workdir.parent / "base/seed0")
    _, *options = build_train_command(
        labels_data, workdir.parent, optimizer__learning_rate=0.5, train__steps=7
    )
    assert "learning_rate = 0.003 up to step 6" in run_cli("sweep", *options, "--seeds", 1).stderr


@pytest.mark.parametrize(
    "overrides",
    [
        {"features.mirror": True},
        {"features.from_labels": True},
        {"features.regions": 50},
        {"inputs.regions": 5},
        {"train.epochs": 2},
    ],
    ids=str,
)
def test_a_setting_with_no_effect_is_rejected(labels_data, tmp_path, overrides):
    error = run_cli(
        *build_train_command(labels_data, tmp_path / "run"), *to_config_flags(overrides)
    ).error
    assert error.startswith(f"error: {min(overrides)}") and "would have no effect" in error
    assert not (tmp_path / "run").exists()
