"""Dataset mixtures: weighted sampling and per-dataset validation."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from etils import epath

from grounding_jax.data import mixture
from grounding_jax.data.padding import PADDING
from grounding_jax.data.store import Shard
from grounding_jax.evaluation.evaluator import Evaluator
from grounding_jax.models import storage
from tests.conftest import run_cli, run_cli_checked
from tests.data.test_batches import make_plan, make_random_rows
from tests.training.runs import build_train_command, read_metric_values

ROWS, FIRST_IMAGE_COUNT = make_random_rows(900), 100  # The first dataset has 1/9 of the images.


def make_mock_dataset(directory, record_count=0):
    manifest = SimpleNamespace(shards=[Shard("train", 0, 1, record_count, "")])
    return SimpleNamespace(directory=epath.Path(directory), manifest=manifest)


def make_mixture_plan(weights, **overrides):
    datasets = (
        make_mock_dataset("a", FIRST_IMAGE_COUNT),
        make_mock_dataset("b", 900 - FIRST_IMAGE_COUNT),
    )
    return make_plan(
        ROWS, mixture=mixture.Mixture(datasets, weights, ROWS), max_buckets=3, **overrides
    )


@pytest.mark.parametrize("weights", [(3, 1), (1, 15)])
def test_datasets_are_sampled_by_weight_and_every_row_is_sampled(weights):
    plan, sample_counts = make_mixture_plan(weights, shard_count=2), np.zeros(len(ROWS.record), int)
    for step in range(5 * plan.steps_per_epoch):
        shape, rows = plan[step]
        for shard in (shard[shard != PADDING] for shard in rows):
            np.add.at(sample_counts, shard, 1)
            assert len(set(ROWS.record[shard])) <= shape.images
            assert (ROWS.sizes[shard] <= shape[1:4]).all()
    is_first = ROWS.record < FIRST_IMAGE_COUNT
    assert sample_counts[is_first].sum() / sample_counts.sum() == pytest.approx(
        weights[0] / sum(weights), abs=0.01
    )
    assert (
        sample_counts.sum() / 5 == pytest.approx(len(sample_counts), rel=0.01)
        and sample_counts.min() >= 1
    )


def test_a_mixture_batch_depends_only_on_seed_and_step():
    one_shard, four_shards, other_seed = (
        make_mixture_plan((3, 1)),
        make_mixture_plan((3, 1), shard_count=4),
        make_mixture_plan((3, 1), seed=1),
    )
    steps = [3, 700, 4, 250]
    expected = [one_shard[step].rows.ravel().tolist() for step in steps]
    assert [four_shards[step].rows.ravel().tolist() for step in steps[::-1]] == expected[::-1]
    assert other_seed[3].rows.ravel().tolist() != expected[0]
    assert (
        len(set(ROWS.record[expected[0]] < FIRST_IMAGE_COUNT)) == 2
    )  # The batch contains both datasets.


def test_dataset_names_are_the_shortest_distinct_path_suffixes():
    assert mixture.get_dataset_names([make_mock_dataset("x/a"), make_mock_dataset("gs://x/b")]) == [
        "a",
        "b",
    ]
    assert mixture.get_dataset_names(
        [make_mock_dataset("x/a/data"), make_mock_dataset("x/b/data")]
    ) == [
        "a/data",
        "b/data",
    ]


def test_each_dataset_is_validated_separately(labels_data, few_data, finished, tmp_path):
    run_cli_checked(
        *build_train_command(labels_data, tmp_path, train__steps=2),
        "--data",
        few_data,
        "--weights",
        "1,0",
    )
    assert (
        read_metric_values(tmp_path, "train/loss") == read_metric_values(finished, "train/loss")[:2]
    )
    assert (
        read_metric_values(tmp_path, "val/labels/loss")
        == read_metric_values(finished, "val/loss")[:1]
    )
    evaluate_command = "evaluate", "--model", tmp_path, "--split", "val", "--json", "--data"
    reports = {data.name: run_cli(*evaluate_command, data).json for data in (labels_data, few_data)}
    counts = [report["count"] for report in reports.values()]
    for name, report in reports.items():
        assert read_metric_values(tmp_path, f"val/{name}/accuracy") == [report["accuracy"]]
    for metric in ("accuracy", "loss"):
        dataset_values = [
            read_metric_values(tmp_path, f"val/{name}/{metric}")[0] for name in reports
        ]
        assert read_metric_values(tmp_path, f"val/{metric}") == [
            pytest.approx(np.average(dataset_values, weights=counts))
        ]
    assert json.loads((tmp_path / "config.json").read_text())["train"]["weights"] == [1, 0]


def test_best_on_selects_the_dataset_that_ranks_checkpoints(
    labels_data, few_data, tmp_path, monkeypatch
):
    """Averaged over both datasets, the first checkpoint has the higher accuracy."""
    reports = ({"accuracy": accuracy, "count": 10} for accuracy in [0.9, 0.2, 0.1, 0.3])
    monkeypatch.setattr(Evaluator, "__call__", lambda *_: next(reports))
    overrides = {"train__best_on": "few", "train__steps": 4, "train__validation_loss": False}
    run_cli_checked(
        *build_train_command(labels_data, tmp_path, **overrides),
        "--data",
        few_data,
        "--weights",
        "1,0",
    )
    assert storage.load_trained_model(tmp_path).checkpoint == "best, step 4"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--weights=1,2,3", "3 weights for 2 datasets"),
        ("--weights=1,x", "train.weights[1]"),
        ("--config.train.best_on=fewer", "did you mean 'few'"),
    ],
)
def test_invalid_mixture_options_are_rejected(labels_data, few_data, tmp_path, flag, message):
    assert (
        message
        in run_cli(
            *build_train_command(labels_data, tmp_path / "run"), "--data", few_data, flag
        ).error
    )
    assert not (tmp_path / "run").exists()
