"""A sweep plans in linear time, and reuses no score whose inputs have changed."""

import shutil

import pytest

from grounding_jax.training.logs import history
from grounding_jax.training.sweeps import grid
from tests.conftest import run_cli, run_cli_checked, to_config_flags
from tests.training.runs import SMALL_RUN_OVERRIDES, build_train_command, read_directory_contents


def test_planning_reads_the_settings_of_each_row_once(tmp_path, monkeypatch):
    configs, flatten_config = [], history.flatten_config

    def record_call(config):
        configs.append(config)
        return flatten_config(config)

    monkeypatch.setattr(history, "flatten_config", record_call)
    runs = grid.plan_runs(["mlp"], ["base"], {"train.steps": range(1, 21)}, 1, {}, tmp_path)
    assert len(configs) == len(runs) == 20


@pytest.mark.slow
def test_a_retrained_first_stage_is_detected(labels_data, workdir, tmp_path):
    sweep_command = "sweep", "--config", "mlp", "--seeds", 1, "--data", labels_data, "--json"
    sweep_command += (
        "--workdir",
        tmp_path / "second",
        *to_config_flags(SMALL_RUN_OVERRIDES, {"init_from": workdir}),
    )
    expected = run_cli(*sweep_command).json
    assert run_cli(*sweep_command).json == expected
    shutil.rmtree(workdir)
    assert run_cli(*sweep_command).json == expected  # A finished run does not need its first stage.

    run_cli_checked(*build_train_command(labels_data, workdir, seed=1))
    files_before = read_directory_contents(tmp_path / "second")
    result = run_cli(*sweep_command)
    assert (
        result.exit_code == 1
        and f"init_from = '{workdir}', whose content has changed" in result.stderr
    )
    assert read_directory_contents(tmp_path / "second") == files_before

    shutil.rmtree(tmp_path / "second")
    assert "base, seed 0" in run_cli_checked(*sweep_command).stderr


def test_changed_word_vectors_are_detected(labels_data, tmp_path):
    glove = tmp_path / "glove.txt"
    sweep_command = "sweep", "--config", "mlp", "--seeds", 1, "--data", labels_data
    sweep_command += (
        "--workdir",
        tmp_path / "runs",
        *to_config_flags(SMALL_RUN_OVERRIDES, {"inputs.glove": glove}),
    )
    glove.write_text(f"circle{' 0.1' * SMALL_RUN_OVERRIDES['model.width']}\n")
    run_cli_checked(*sweep_command)
    glove.write_text(f"circle{' 0.2' * SMALL_RUN_OVERRIDES['model.width']}\n")
    result = run_cli(*sweep_command)
    assert result.exit_code == 1 and f"inputs.glove = '{glove}', whose content" in result.stderr
