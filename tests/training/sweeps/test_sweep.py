"""The `sweep` and `reproduce` commands, and the generated results page."""

import statistics

import pytest

from grounding_jax.config import loading as configs
from grounding_jax.models import registry, storage
from grounding_jax.training.sweeps import expected, grid, page
from tests.conftest import ROOT, run_cli, run_cli_checked, to_config_flags
from tests.training.runs import SMALL_RUN_OVERRIDES, read_metric_values

pytestmark = pytest.mark.slow

CONFIG_SOURCE = """
from grounding_jax import load_config

VARIANTS = {"steady": {"model.width": 32}}
VARIANTS["wild"] = VARIANTS["steady"] | {"optimizer.learning_rate": 1e30}

def get_config():
    return load_config("mlp")
"""
SHORT_RUN_FLAGS = to_config_flags(
    {name: value for name, value in SMALL_RUN_OVERRIDES.items() if name != "model.width"}
)
EXAMPLE_MODEL_PATH = ROOT / "examples/bag_of_words.py"


@pytest.fixture
def sweep_command(labels_data, tmp_path):
    (tmp_path / "mine.py").write_text(CONFIG_SOURCE)
    path_options = "--data", labels_data, "--workdir", tmp_path / "runs"
    return "sweep", "--config", tmp_path / "mine.py", "--seeds", 2, *path_options, *SHORT_RUN_FLAGS


def test_a_sweep_trains_each_run_once_and_continues_after_a_failure(
    sweep_command, labels_data, tmp_path, monkeypatch
):
    run_cli_checked(*sweep_command, "--variants", "wild,steady", "--index", 3)
    assert [path.name for path in tmp_path.glob("runs/*/*")] == ["seed1"]

    result = run_cli(*sweep_command, "--variants", "wild, steady", "--json")
    assert "2 of 4 runs failed" in result.error and "steady, seed 1" not in result.stderr
    diverging_row, stable_row = result._replace(exit_code=0).json
    assert (diverging_row["variant"], diverging_row["accuracies"], diverging_row["mean"]) == (
        "wild",
        [None, None],
        None,
    )
    evaluate_command = "evaluate", "--data", labels_data, "--split", "val", "--json", "--model"
    accuracies = [
        run_cli(*evaluate_command, tmp_path / f"runs/steady/seed{seed}").json["accuracy"]
        for seed in (0, 1)
    ]
    assert stable_row["accuracies"] == accuracies and stable_row["mean"] == statistics.mean(
        accuracies
    )

    result = run_cli_checked(*sweep_command, "--variants", "steady", "--markdown", "--by-category")
    header, _, row = result.stdout.splitlines()
    assert "seed" not in result.stderr and header.endswith("| two hops |")
    expected_cells = (
        f"{stable_row['parameters']:,} | "
        f"{100 * stable_row['mean']:.1f} ± {100 * stable_row['std']:.1f}"
    )
    assert row.startswith(f"| steady | {expected_cells} |")

    monkeypatch.setenv("COLUMNS", "20")
    narrow_output = run_cli_checked(*sweep_command, "--variants", "steady", "--by-category").stdout
    assert narrow_output.splitlines()[1].split() == row.replace("|", "").split()

    result = run_cli_checked(
        *sweep_command, "--variants", "steady", "--split", "test,val", "--json"
    )
    [two_split_row] = result.json
    assert (
        ", seed" not in result.stderr and two_split_row["splits"]["val"]["accuracies"] == accuracies
    )
    assert two_split_row["mean"] == two_split_row["splits"]["test"]["mean"] is not None
    result = run_cli_checked(
        *sweep_command, "--variants", "steady", "--split", "test,val", "--markdown"
    )
    assert result.stdout.startswith("| variant | parameters | test | val |")

    changed_result = run_cli(
        *sweep_command, "--variants", "steady", "--config.optimizer.learning_rate=0.1"
    )
    assert (
        "was trained with optimizer.learning_rate" in changed_result.stderr
        and changed_result.exit_code == 1
    )

    def run_reproduce(mean, image_count=16):
        (path := tmp_path / "mine.toml").write_text(
            f"[mine]\nconfig = '{sweep_command[2]}'\nsplits = ['val']\nseeds = 2\n"
            f"photos.train = {image_count}\nrows.steady.ours.val = [{mean}, 1.0]\n"
            "rows.wild.lacks = 'luck'"
        )
        return run_cli("reproduce", "mine", "--expected", path, *sweep_command[5:])

    within_tolerance, outside_tolerance = (
        run_reproduce(100 * stable_row["mean"] + offset) for offset in (4, 4.1)
    )
    assert (
        within_tolerance.exit_code == 0
        and within_tolerance.stdout.split()[-1] == "agrees"
        and ", seed" not in within_tolerance.stderr
    )
    assert (
        "too low" in outside_tolerance.stdout
        and "1 of 1 results are outside the tolerance" in outside_tolerance.error
    )
    assert "has 16 images in train" in run_reproduce(50, image_count=17).error


def test_init_from_is_formatted_with_each_runs_variant_and_seed(tmp_path):
    overrides = {"init_from": "first/{variant}/seed{seed}"}
    runs = grid.plan_runs(["dga_small"], ["base", "t2"], {}, 2, overrides, tmp_path)
    expected_paths = [
        f"first/{variant}/seed{seed}" for variant in ("base", "t2") for seed in (0, 1)
    ]
    assert [run.config.init_from for run in runs] == expected_paths


def test_a_sweep_compares_a_custom_model_with_dga_small_at_two_learning_rates(
    labels_data, tmp_path
):
    short_run_flags = to_config_flags(
        {"train.steps": 2, "train.buckets": 1, "train.validation_loss": False}
    )
    sweep_command = (
        "sweep",
        "--config",
        f"{EXAMPLE_MODEL_PATH},dga_small",
        "--grid",
        "optimizer.learning_rate=1e-3,1e-2",
    )
    sweep_command += "--seeds", 1, "--data", labels_data, "--workdir", tmp_path, *short_run_flags
    rows = iter(run_cli(*sweep_command, "--json").json)
    table_lines = iter(run_cli_checked(*sweep_command).stdout.splitlines()[1:])
    for name in ("bag_of_words", "dga_small"):
        for rate in ("1e-3", "1e-2"):
            row, workdir = (
                next(rows),
                tmp_path / name / f"base/optimizer.learning_rate={rate}/seed0",
            )
            trained = storage.load_trained_model(workdir)
            assert trained.spec.config.optimizer.learning_rate == float(rate)
            assert row["parameters"] == sum(weight.size for weight in trained.weights.values())
            assert row["accuracies"] == [max(read_metric_values(workdir, "val/accuracy"))]
            assert next(table_lines).split()[:3] == [name, rate, f"{row['parameters']:,}"]


def test_two_files_may_register_the_same_model_name(tmp_path):
    (copy := tmp_path / "edited.py").write_text(
        EXAMPLE_MODEL_PATH.read_text().replace("+ self.box", "- self.box")
    )
    first_run, second_run = grid.plan_runs(
        [str(EXAMPLE_MODEL_PATH), str(copy)], [], {}, 1, {}, tmp_path
    )
    assert first_run.config == second_run.config
    for run in (first_run, second_run):
        grid.register_row_model(run.row)
        assert registry.resolve_model(run.config.model)[0] is run.row.model_class
    assert first_run.row.model_class is not second_run.row.model_class


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--variants", "base,stedy"], "did you mean 'steady'"),
        (["--index", "6"], "from 0 to 5"),
        (["--split", "val,dev"], "no split 'dev'"),
        (["--config.model.widht=2"], "did you mean 'width'"),
        (["--config.model.width=8"], "'base' and 'steady' are the same config"),
        (["--variants=base", "--grid=optimizer.momentum=.5,0.5"], "are the same config"),
        (["--variants=base", "--grid=inputs.regions=4,8"], "inputs.regions would have no effect"),
        (["--grid=train.steps=1,2"], "both by --grid and by a flag"),
        (["--grid=seed=1,2"], "--seeds does that"),
    ],
)
def test_invalid_options_are_rejected_before_any_run(sweep_command, tmp_path, options, message):
    assert message in run_cli(*sweep_command, *options).error
    assert not (tmp_path / "runs").exists()


def test_results_md_is_generated_from_the_expected_results():
    markdown, tables = (ROOT / "docs/results.md").read_text(), expected.load_expected_tables()
    assert page.render_page(markdown) == markdown
    for name, table in tables.items():
        assert f"<!-- expected.toml: {name} -->" in markdown
        variants = {"base", *configs.variants_of(table.config)} - {"literal"}
        is_comparison = name.endswith("_detector")  # It repeats some rows on other features.
        assert set(table.rows) < variants if is_comparison else set(table.rows) == variants
