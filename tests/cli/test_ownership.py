"""Commands replace only their own unedited files, even after SIGKILL."""

import json
import os
import shutil
import signal

import pytest

from grounding_jax.models.spec import ModelSpec
from tests.conftest import ROOT, read_jsonl, run_cli, run_cli_checked, run_converter, write_jsonl
from tests.few_shot.conftest import write_coco_dataset
from tests.processes import WorkerProcess
from tests.training import runs


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def kill_before_writing_weights():
    """In a worker: sends SIGKILL while a model directory is being written."""
    ModelSpec.save_portable = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_train_refuses_a_directory_with_foreign_state_files(labels_data, tmp_path):
    write_files(
        tmp_path, dict.fromkeys(["data.json", "config.json", "metrics.jsonl"], '{"a": 1}\n')
    )
    expected = runs.read_directory_contents(tmp_path)
    assert str(tmp_path) in run_cli(*runs.build_train_command(labels_data, tmp_path)).error
    assert runs.read_directory_contents(tmp_path) == expected


def test_train_refuses_foreign_metrics_and_keeps_an_edited_config(labels_data, tmp_path):
    run_cli_checked(*runs.build_train_command(labels_data, tmp_path, train__steps=2))
    config = json.loads((tmp_path / "config.json").read_text())
    config["train"]["steps"] = 4
    write_files(
        tmp_path, {"config.json": json.dumps(config), "metrics.jsonl": '{"step": 9, "a": 1}'}
    )
    expected, command = (
        runs.read_directory_contents(tmp_path),
        ("--data", labels_data, "--workdir", tmp_path),
    )
    assert "metrics.jsonl: already exists" in run_cli("train", *command).error
    assert runs.read_directory_contents(tmp_path) == expected
    (tmp_path / "metrics.jsonl").unlink()
    assert "resumed at step 2" in run_cli_checked("train", *command).stderr
    assert ModelSpec.load(tmp_path).config.train.steps == 4


def test_a_v4_run_without_a_checkpoint_restarts(labels_data, tmp_path):
    ignore = shutil.ignore_patterns("checkpoints")
    directory = shutil.copytree(ROOT / "tests/stored/v4/mlp_run", tmp_path / "run", ignore=ignore)
    run_cli_checked(*runs.build_train_command(labels_data, directory))
    assert read_jsonl(directory / "metrics.jsonl")[-1]["step"] == 6


@pytest.mark.parametrize("name", ["prepared.json", "features.json", "outlines/val-00000.jsonl"])
def test_a_dataset_without_an_ownership_manifest_resumes(labels_data, shapes, tmp_path, name):
    directory = shutil.copytree(labels_data, tmp_path / "data", ignore=shutil.ignore_patterns(".*"))
    (directory / name).unlink()
    run_cli_checked("prepare", shapes, "--config", "dga_labels", "--out", directory)
    assert (directory / name).read_bytes() == (labels_data / name).read_bytes()


def test_a_converter_replaces_its_output_until_it_is_edited(tmp_path):
    (output_path := tmp_path / "shapes.jsonl").touch()
    for count in (1, 2):
        assert run_converter("shapes", "--count", count, "--out", output_path).exit_code == 0
    expected = write_jsonl(output_path, read_jsonl(output_path)[1:]).read_text()
    assert str(output_path) in run_converter("shapes", "--count", 2, "--out", output_path).error
    assert output_path.read_text() == expected


@pytest.fixture(scope="module")
def image_directory(shapes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, record in enumerate(read_jsonl(shapes)[:2]):
        shutil.copy(shapes.parent / record["image"], directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def label_command(image_directory, dga_run):
    options = "--model", dga_run, "--class", "circle", "--threshold", "0", "--format", "coco"
    return ["label", image_directory, *options, "--out"]


@pytest.fixture(scope="module")
def killed_job(label_command, tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    kill_call = ["tests.inference.test_resuming:signal_after", 1, "SIGKILL"]
    process = WorkerProcess(root / "log", [kill_call, [*label_command, root / "out"]])
    assert process.wait() == -signal.SIGKILL, process.output
    return root / "out"


@pytest.mark.slow
@pytest.mark.parametrize("restores_journal", [False, True])
def test_a_stale_journal_does_not_replace_corrected_annotations(
    killed_job, label_command, image_directory, tmp_path, restores_journal
):
    output_directory = shutil.copytree(killed_job, tmp_path / "out")
    run_cli_checked(*label_command, tmp_path / "other")
    options = "--from", tmp_path / "other", "--format", "coco", "--out", output_directory
    run_cli_checked("label", image_directory, *options)
    if restores_journal:
        shutil.copytree(killed_job, output_directory, dirs_exist_ok=True)
    write_files(output_directory, {"annotations.json": "corrected"})
    assert str(output_directory) in run_cli(*label_command, output_directory).error
    assert (output_directory / "annotations.json").read_text() == "corrected"


@pytest.mark.slow
def test_a_resumed_label_keeps_foreign_files(killed_job, label_command, tmp_path):
    output_directory = shutil.copytree(killed_job, tmp_path / "out")
    expected = dict.fromkeys(["labels/a.txt", "images/mine.jpg", "train.json"], "mine")
    write_files(output_directory, expected)
    assert "resumed: 1 " in run_cli_checked(*label_command, output_directory).stderr
    assert {name: (output_directory / name).read_text() for name in expected} == expected
    assert (output_directory / "images/1.png").exists()


@pytest.mark.slow
def test_the_next_teach_deletes_the_temporary_directory_of_a_killed_one(dga_run, tmp_path):
    source, parent = write_coco_dataset(tmp_path / "export", range(2)), tmp_path / "models"
    command = ["teach", source, "--model", dga_run, "--out", parent / "taught"]
    process = WorkerProcess(
        tmp_path / "log", [[f"{__name__}:kill_before_writing_weights"], command]
    )
    assert process.wait() == -signal.SIGKILL, process.output
    assert any(path.is_dir() for path in parent.glob(".*.partial"))
    run_cli_checked(*command)
    assert [path.name for path in parent.iterdir()] == ["taught"]


@pytest.mark.slow
def test_label_fails_after_writing_if_an_image_is_unreadable(
    label_command, image_directory, tmp_path
):
    images = shutil.copytree(image_directory, tmp_path / "images")
    write_files(images, {"broken.jpg": "<html>"})
    result = run_cli("label", images, *label_command[2:], tmp_path / "out")
    assert "1 image(s) could not be read" in result.error and "errors.jsonl" in result.error
    assert len(json.loads((tmp_path / "out/annotations.json").read_text())["images"]) == 2


@pytest.mark.slow
def test_label_from_keeps_masks_and_segments_new_boxes(
    label_command, image_directory, tmp_path, segmenter, monkeypatch
):
    def relabel_dataset(source, target, output_format="coco"):
        options = "--from", tmp_path / source, "--format", output_format, "--out", tmp_path / target
        return run_cli_checked("label", image_directory, *options)

    def read_objects(name):
        return json.loads((tmp_path / name / "annotations.json").read_text())["annotations"]

    run_cli_checked(*label_command, tmp_path / "first", "--masks")
    assert (expected := read_objects("first")) and all(
        annotation["segmentation"] for annotation in expected
    )
    with monkeypatch.context() as patch:
        patch.setattr("grounding_jax.inference.segmentation.SEGMENTER", "not loaded")
        warnings = relabel_dataset("first", "voc", "voc").stderr
        relabel_dataset("voc", "second")
    assert read_objects("second") == expected and "masks are kept" in warnings

    # Earlier releases stored no masks in candidates.jsonl.
    lines = read_jsonl(path := tmp_path / "first/candidates.jsonl")
    write_jsonl(
        path, [{key: value for key, value in line.items() if "masks" not in key} for line in lines]
    )
    relabel_dataset("first", "third")
    assert read_objects("third") == expected
