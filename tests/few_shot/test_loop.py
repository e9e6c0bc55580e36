"""The commands of the labelling loop: `teach`, `label`, `label --from` and `evaluate`."""

import csv
import json
import shutil

import numpy as np
import pytest

from grounding_jax.features import image
from tests.conftest import run_cli, run_cli_checked
from tests.few_shot.conftest import (
    CLASS_NAMES,
    IMAGE_SIZE,
    SQUARE_SIZE,
    make_labelled_image,
    write_coco_dataset,
)
from tests.inference.test_find import patch_text_detection


@pytest.fixture(scope="module")
def root(tmp_path_factory, dga_run, grid):
    root = tmp_path_factory.mktemp("loop")
    export = write_coco_dataset(root / "corrected", range(8))
    result = run_cli_checked("teach", export, "--model", dga_run, "--out", root / "model")
    assert (
        "ceiling" in result.stdout
        and "red_thing" in result.stdout
        and "taught 2 classes" in result.stderr
    )
    write_coco_dataset(root / "photos", range(20, 25), "val.json")
    (root / "photos/20.png").rename(root / "photos/=20.png")
    text = (root / "photos/val.json").read_text()
    (root / "photos/val.json").write_text(text.replace('"20.png', '"=20.png'))
    label_command = "label", root / "photos", "--model", root / "model"
    run_cli_checked(*label_command, "--format", "coco", "--out", root / "first")
    return root


def read_counts(output_directory):
    with (output_directory / "counts.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_label_uses_custom_classes_and_counts_and_ranks_each_image(root):
    rows = read_counts(root / "first")
    assert [[row[name] for name in ("objects", *CLASS_NAMES)] for row in rows] == [
        ["4", "2", "2"]
    ] * 5
    assert (uncertainties := [float(row["doubt"]) for row in rows]) == sorted(
        uncertainties, reverse=True
    )
    assert "'=20.png" in [row["photo"] for row in rows]


def test_relabelling_with_other_thresholds_skips_encoding_and_matches_a_new_job(
    root, tmp_path, monkeypatch
):
    flags = "--format", "coco", "--threshold", "red_thing=0.05", "--threshold", 0.999
    run_cli_checked(
        "label", root / "photos", "--model", root / "model", *flags, "--out", tmp_path / "new"
    )
    monkeypatch.delattr(image, "encode_scene_batch")
    relabel_command = "label", root / "photos", "--from", root / "first"
    stderr = run_cli_checked(*relabel_command, *flags, "--out", tmp_path / "again").stderr
    assert "found no object of 'Blue, tall'" in stderr
    for name in ("annotations.json", "counts.csv"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "new" / name).read_bytes()

    run_cli_checked(*relabel_command, "--format", "voc", "--most", 2, "--out", tmp_path / "few")
    assert read_counts(tmp_path / "few") == read_counts(root / "first")[:2]
    assert len(list(tmp_path.glob("few/JPEGImages/*"))) == 2
    nothing = run_cli_checked(
        *relabel_command, "--format", "voc", "--threshold", 1, "--out", tmp_path / "none"
    )
    assert "found almost nothing" in nothing.stderr and "`teach`" in nothing.stderr


def test_label_from_rejects_requests_that_stored_results_cannot_satisfy(root, tmp_path):
    image_directory = shutil.copytree(root / "photos", tmp_path / "photos")
    relabel_command = (
        "label",
        image_directory,
        "--format",
        "coco",
        "--out",
        tmp_path / "out",
        "--from",
    )
    assert "not a finished --out" in run_cli(*relabel_command, image_directory).error
    assert (
        "--masks needs to run the model"
        in run_cli(*relabel_command, root / "first", "--masks").error
    )
    assert (
        "scores of at least 0.03"
        in run_cli(*relabel_command, root / "first", "--threshold", 0.01).error
    )
    assert (
        "none of the classes"
        in run_cli(*relabel_command, root / "first", "--threshold", "cat=0.5").error
    )
    make_labelled_image(98)[0].save(image_directory / "new.png")
    stderr = run_cli_checked(
        *relabel_command[:-2], tmp_path / "fewer", "--from", root / "first"
    ).stderr
    assert "skipped 1 images" in stderr and "new.png" in stderr
    make_labelled_image(99)[0].save(image_directory / "21.png")
    assert "21.png: has changed" in run_cli(*relabel_command, root / "first").error
    assert not (tmp_path / "out/annotations.json").exists()


def test_evaluate_reports_per_class_metrics_and_export_preserves_custom_classes(root, tmp_path):
    run_cli_checked("export", "--model", root / "model", "--out", tmp_path / "copy")
    content = json.loads((root / "photos/val.json").read_text())
    del content["annotations"][0]
    (tmp_path / "val.json").write_text(json.dumps(content))
    data_flags = "--data", tmp_path / "val.json", "--images", root / "photos"
    command = "evaluate", "--model", tmp_path / "copy", *data_flags
    report = run_cli(*command, "--json", "--report", tmp_path / "page.html").json
    red, blue = (report["detection"]["classes"][name] for name in ("red_thing", "Blue, tall"))
    assert (red["precision"], red["recall"], blue["f1"], blue["ap50"]) == (0.9, 1, 1, 1)
    page = (tmp_path / "page.html").read_text()
    assert "=20.png</bdi>" in page and page.count('"kind": "wrong box"') == 1
    subset = run_cli(*command, "--class", "RED_THING", "--json").json["detection"]["classes"]
    assert subset == {"red_thing": red}
    assert "did you mean 'red_thing'" in run_cli(*command, "--class", "red_thnig").error
    assert "no split 'test'" in run_cli(*command, "--split", "test").error
    training_result = run_cli_checked(
        "evaluate", "--model", root / "model", "--data", root / "corrected/boxes.json"
    )
    assert (
        "8 images were used to fit the custom classes" in training_result.stderr
        and "AP50" in training_result.stdout
    )


@pytest.mark.parametrize(
    ("modify_annotations", "message"),
    [
        (lambda annotations: annotations.clear(), "has no labelled box"),
        (
            lambda annotations: annotations.__delitem__(slice(3, None)),
            "0.png: has the only box of the class",
        ),
        (
            lambda annotations: annotations[0].update(bbox=[500, 0, 9, 9]),
            "0.png: the box [500, 0, 509, 9] lies",
        ),
    ],
)
def test_invalid_export_is_rejected_before_encoding(tmp_path, modify_annotations, message):
    content = json.loads((export := write_coco_dataset(tmp_path / "export", range(2))).read_text())
    modify_annotations(content["annotations"])
    export.write_text(json.dumps(content))
    assert message in run_cli("teach", export, "--out", tmp_path / "model").error
    assert not (tmp_path / "model").exists()


def test_unknown_classes_and_an_existing_output_directory_are_rejected(root, dga_run, tmp_path):
    teach_command = "teach", root / "corrected/boxes.json", "--out"
    assert "already exists" in run_cli(*teach_command, root / "model").error
    assert (
        "did you mean 'red_thing'"
        in run_cli(*teach_command, tmp_path / "a", "--class", "red thing").error
    )
    label_command = "label", root / "photos", "--format", "coco", "--out", tmp_path / "out"
    assert "name the classes with --class" in run_cli(*label_command, "--model", dga_run).error


def test_find_accepts_exemplars_and_custom_classes(root, dga_run):
    image_path, (_, [red_box, *_], _) = root / "photos/21.png", make_labelled_image(21)
    exemplar = f"{image_path}:{','.join(map(str, red_box))}"
    result = run_cli(
        "find", image_path, "--like", exemplar, "--model", dga_run, "--threshold", 0, "--json"
    )
    assert result.json[0]["label"] == "like the example"
    assert len(run_cli("find", image_path, "--model", root / "model", "--json").json) == 4
    with pytest.raises(SystemExit):
        run_cli("find", image_path, "--like", f"{image_path}:1,2,3")


def test_export_path_may_be_a_directory_or_data_yaml_but_not_a_zip(root, tmp_path):
    run_cli_checked(
        "label",
        root / "photos",
        "--from",
        root / "first",
        "--format",
        "yolo",
        "--out",
        tmp_path / "yolo",
    )
    for source in (root / "first", tmp_path / "yolo/data.yaml"):
        result = run_cli_checked("evaluate", "--model", root / "model", "--data", source, "--json")
        assert result.json["detection"]["f1"] == 1 and "warning" not in result.stderr
    archive = shutil.make_archive(tmp_path / "export", "zip", root / "first")
    assert "unzip it" in run_cli("teach", archive, "--out", tmp_path / "model").error


def test_evaluate_detects_on_tiles_with_the_phrase_of_a_class(root, dga_run, monkeypatch):
    def detect_red_squares(source, text):
        """Finds the red pixels' bounding box, and only in a tile."""
        rows, columns = np.nonzero((np.asarray(source.image) == (220, 30, 30)).all(-1))
        if text != "a square" or source.size[0] == IMAGE_SIZE or len(rows) != SQUARE_SIZE**2:
            return []
        return [((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), 1.0)]

    patch_text_detection(monkeypatch, detect_red_squares)
    command = "evaluate", "--model", dga_run, "--data", root / "photos/val.json", "--json"
    command += "--class", "red_thing=a square"
    assert run_cli(*command).json["detection"]["recall"] == 0
    assert run_cli(*command, "--tile").json["detection"]["recall"] > 0.5
