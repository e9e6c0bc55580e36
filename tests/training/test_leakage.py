"""Data leakage: images of evaluation splits are excluded from training."""

import json
import shutil

import pytest

from grounding_jax.data.index import RowIndex
from tests.conftest import read_jsonl, run_cli, run_cli_checked, to_config_flags, write_jsonl
from tests.training.runs import SMALL_RUN_OVERRIDES, build_train_command

SHORT_RUN_OVERRIDES = {"train.steps": 2, "train.validation_loss": False}


@pytest.fixture
def records(shapes):
    """Four train records. The only sentence of each has a word that identifies it."""
    records = [record for record in read_jsonl(shapes) if record["split"] == "train"][:4]
    for record, word in zip(records, ["alpha", "beta", "gamma", "delta"], strict=True):
        sentence = record["sentences"][0]
        text = f"the {word}"
        phrase = {"span": [0, len(text)], "boxes": sentence["phrases"][0]["boxes"]}
        record["sentences"] = [{"text": text, "phrases": [phrase]}]
        record["image"] = str(shapes.parent / record["image"])
    return records


@pytest.fixture
def prepare_dataset(tmp_path):
    def prepare_dataset(name, records, *options):
        path = write_jsonl(tmp_path / f"{name}.jsonl", records)
        run_cli_checked("prepare", path, "--config", "mlp", "--out", tmp_path / name, *options)
        return tmp_path / name

    return prepare_dataset


@pytest.fixture
def trained_texts(monkeypatch):
    """Collects the text of each row that a loader reads from a train split."""
    texts, read_rows = set(), RowIndex.read_rows

    def record_rows(index, row_indices, split, batcher):
        rows = read_rows(index, row_indices, split, batcher)
        texts.update(row.query.sentence.text for row in rows if split.name == "train")
        return rows

    monkeypatch.setattr(RowIndex, "read_rows", record_rows)
    return texts


def run_training(data, workdir, *options, **overrides):
    return run_cli(*build_train_command(data, workdir, **SHORT_RUN_OVERRIDES | overrides), *options)


def remove_fields(record, *names):
    return {name: value for name, value in record.items() if name not in names}


@pytest.mark.parametrize("case", ["id", "content", "mirrored", "transitive", "roboflow"])
def test_an_evaluation_image_of_another_dataset_is_excluded(
    records, prepare_dataset, trained_texts, tmp_path, case
):
    options, train_records = [], records[:3]
    copy = shutil.copy(records[0]["image"], tmp_path / "renamed.png")
    evaluation_record = records[0] | {"split": "test", "id": "renamed", "image": str(copy)}
    if case == "id":
        evaluation_record = remove_fields(records[0], "image") | {"split": "val"}
    elif case == "mirrored":
        options = ["--config.features.mirror=True"]
        train_records = [remove_fields(record, "id") for record in train_records]
    elif case == "transitive":
        train_records.append(remove_fields(records[0], "image"))
    elif case == "roboflow":
        train_records[0] = records[0] | {"id": "a_png.rf.0a1b.jpg"}
        evaluation_record = records[3] | {"split": "test", "id": "a_png.rf.2c3d.jpg"}
    first = prepare_dataset("first", train_records, *options)
    second = prepare_dataset("second", [evaluation_record])

    result = run_training(first, tmp_path / "run", "--data", second, "--weights", "1,0")

    assert trained_texts == {"the beta", "the gamma"}
    assert result.exit_code == 0 and "excluded 1 of 3 train images" in result.stderr
    assert "also in the training data" not in result.stderr


def test_an_overlap_between_splits_is_excluded_and_not_reported_by_evaluate(
    records, prepare_dataset, trained_texts, tmp_path
):
    data = prepare_dataset("data", [*records, records[1] | {"split": "testA"}])
    assert run_training(data, tmp_path / "run", inputs__min_word_count=1).exit_code == 0

    assert trained_texts == {"the alpha", "the gamma", "the delta"}
    inventory = json.loads((tmp_path / "run/inventory.json").read_text())
    assert "alpha" in inventory["words"] and "beta" not in inventory["words"]
    assert records[1]["id"] not in inventory["training_ids"]
    evaluate_command = "evaluate", "--model", tmp_path / "run", "--split", "testA", "--data"
    assert "training data" not in run_cli_checked(*evaluate_command, data).stderr
    renamed = prepare_dataset("renamed", [records[0] | {"split": "testA", "id": "renamed"}])
    assert (
        "1 testA images are also in the training data"
        in run_cli_checked(*evaluate_command, renamed).stderr
    )


def test_a_sweep_excludes_the_images_of_each_dataset_that_it_scores(
    records, prepare_dataset, trained_texts, tmp_path
):
    first = prepare_dataset("first", [*records[:2], records[2] | {"split": "test"}])
    second = prepare_dataset("second", [*records[2:], records[0] | {"split": "test"}])
    run_cli_checked(
        *("sweep", "--config", "mlp", "--seeds", 1, "--split", "test", "--weights", "3,1"),
        *("--data", first, "--data", second, "--workdir", tmp_path / "runs"),
        *to_config_flags(SMALL_RUN_OVERRIDES | SHORT_RUN_OVERRIDES),
    )
    assert trained_texts == {"the beta", "the delta"}


def test_training_is_rejected_if_every_image_is_excluded(records, prepare_dataset, tmp_path):
    data = prepare_dataset("data", [records[0], records[0] | {"split": "val"}])
    error = run_training(data, tmp_path / "run").error
    assert "no train image remains" in error and records[0]["id"] in error
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_started_without_exclusion_resumes_unchanged_and_sweep_rejects_it(
    records, prepare_dataset, trained_texts, tmp_path
):
    data = prepare_dataset("data", [*records, records[0] | {"split": "val"}])
    workdir = tmp_path / "runs/base/seed0"
    assert run_training(data, workdir).exit_code == 0
    inventory = json.loads((workdir / "inventory.json").read_text())
    inventory = remove_fields(inventory, "excludes_evaluation_images", "training_digests")
    inventory["training_ids"] = [record["id"] for record in records]
    (workdir / "inventory.json").write_text(json.dumps(inventory))

    sweep_command = (
        "sweep",
        "--config",
        "mlp",
        "--seeds",
        1,
        "--data",
        data,
        *to_config_flags(SMALL_RUN_OVERRIDES | SHORT_RUN_OVERRIDES),
    )
    result = run_cli(*sweep_command, "--workdir", tmp_path / "runs")
    assert result.exit_code == 1 and "was trained on images of an evaluation split" in result.stderr

    result = run_training(data, workdir, train__steps=3)
    assert (
        result.exit_code == 0 and "resumed at step 2" in result.stderr and len(trained_texts) == 4
    )
    assert "1 val images are also in the training data" in result.stderr
