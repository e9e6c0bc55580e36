"""Class ids and splits from an export, through `teach`, `label` and `evaluate`."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from grounding_jax import Grounder, GroundingError
from tests.conftest import read_jsonl, run_cli, run_cli_checked, run_converter
from tests.few_shot.conftest import make_labelled_image, write_coco_dataset

# The red squares are cars and the blue ones buses. No truck has a box.
CATEGORIES = [(3, "car"), (8, "truck"), (6, "bus")]
CLASS_NAMES = [name for _, name in CATEGORIES]


def write_coco(directory, seeds, categories=CATEGORIES, box_ids=(6, 3)):
    """`box_ids` are the category ids of the blue and the red squares, or None for no boxes."""
    path = write_coco_dataset(directory, seeds)
    content = json.loads(path.read_text())
    content["categories"] = [{"id": category_id, "name": name} for category_id, name in categories]
    content["annotations"] = [
        annotation | {"category_id": box_ids[annotation["category_id"]]}
        for annotation in content["annotations"]
        if box_ids[annotation["category_id"]] is not None
    ]
    path.write_text(json.dumps(content))
    return path


def run_label(root, output_directory, format_name, *flags):
    run_cli_checked(
        "label", root / "images", "--format", format_name, "--out", output_directory, *flags
    )
    return output_directory


def read_categories(directory):
    content = json.loads((directory / "annotations.json").read_text())
    return [(category["id"], category["name"]) for category in content["categories"]]


def read_training_digests(model):
    return json.loads((model / "classes/classes.json").read_text())["photos"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, dga_run, grid):
    root = tmp_path_factory.mktemp("class_lists")
    export = write_coco(root / "export", range(6))
    run_cli_checked("teach", export, "--model", dga_run, "--out", root / "model")
    write_coco(root / "images", range(20, 26))
    run_label(root, root / "coco", "coco", "--model", root / "model", "--val", 0.34)
    for format_name in ("yolo", "voc"):
        run_label(root, root / format_name, format_name, "--from", root / "coco", "--val", 0.34)
    return root


def test_label_writes_the_ids_of_the_export_in_every_format(root):
    assert read_categories(root / "coco") == CATEGORIES
    content = json.loads((root / "coco/annotations.json").read_text())
    for annotation in content["annotations"]:
        _, _, width, height = annotation["bbox"]
        assert annotation["category_id"] == (6 if height > 1.2 * width else 3)
    assert yaml.safe_load((root / "yolo/data.yaml").read_text())["names"] == CLASS_NAMES
    lines = [x for path in root.glob("yolo/labels/*/*") for x in path.read_text().splitlines()]
    assert {line.split()[0] for line in lines} == {"0", "2"}
    assert (root / "voc/labelmap.txt").read_text() == "car:::\ntruck:::\nbus:::\n"


@pytest.mark.parametrize("source", ["yolo", "voc"])
def test_teach_reads_the_class_list_of_each_format(root, dga_run, tmp_path, source):
    export = shutil.copytree(root / source, tmp_path / "export")
    if source == "voc":
        header = "# label:color_rgb:parts:actions\n"
        (export / "labelmap.txt").write_text(f"{header}car:1,2,3::\ntruck:::\nbus:::\n")
    else:
        settings = yaml.safe_load((export / "data.yaml").read_text())
        settings["names"] = {2: "bus", 0: "car", 1: "truck"}
        (export / "data.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    run_cli_checked("teach", export, "--model", dga_run, "--out", tmp_path / "model")
    output_path = run_label(root, tmp_path / "out", "coco", "--model", tmp_path / "model")
    assert read_categories(output_path) == list(enumerate(CLASS_NAMES, 1))


def test_a_new_class_is_appended_and_class_flags_set_the_order(root, tmp_path):
    export = write_coco(tmp_path / "export", range(10, 14), [(3, "ambulance")], (None, 3))
    run_cli_checked("teach", export, "--model", root / "model", "--out", tmp_path / "model")
    output_path = run_label(root, tmp_path / "all", "coco", "--model", tmp_path / "model")
    assert read_categories(output_path) == [*CATEGORIES, (9, "ambulance")]
    flags = "--model", tmp_path / "model", "--class", "bus", "--class", "car"
    output_path = run_label(root, tmp_path / "selected", "coco", *flags)
    assert read_categories(output_path) == [(1, "bus"), (2, "car")]


@pytest.mark.parametrize(
    "source", ["coco", "coco/annotations.json", "coco/train.json", "yolo", "yolo/data.yaml", "voc"]
)
def test_teach_holds_out_the_val_images(root, dga_run, tmp_path, source):
    run_cli_checked("teach", root / source, "--model", dga_run, "--out", tmp_path / "model")
    assert len(read_training_digests(tmp_path / "model")) == 4


def test_convert_and_evaluate_read_the_val_split_of_annotations_json(root, tmp_path):
    val_images = json.loads((root / "coco/val.json").read_text())["images"]
    source, output_path = root / "coco/annotations.json", tmp_path / "converted.jsonl"
    assert run_converter("coco", "--source", source, "--out", output_path).exit_code == 0
    actual = {Path(x["image"]).name for x in read_jsonl(output_path) if x["split"] == "val"}
    assert actual == {image["file_name"] for image in val_images}
    report = run_cli_checked("evaluate", "--model", root / "model", "--data", source, "--json").json
    assert (report["split"], report["detection"]["objects"]) == ("val", 8)


def test_teach_holds_out_a_copy_of_a_val_image(root, dga_run, tmp_path):
    export = shutil.copytree(root / "yolo", tmp_path / "export")
    for subdirectory in ("images", "labels"):
        path = min((export / subdirectory / "val").iterdir())
        shutil.copy(path, export / subdirectory / "train" / f"copy{path.suffix}")
    run_cli_checked("teach", export, "--model", dga_run, "--out", tmp_path / "model")
    assert len(read_training_digests(tmp_path / "model")) == 4


def test_evaluate_excludes_the_training_images(root, tmp_path):
    export = write_coco(tmp_path / "export", [0, 1, 20])
    report = run_cli_checked("evaluate", "--model", root / "model", "--data", export, "--json").json
    assert report["detection"]["objects"] == 4


@pytest.mark.parametrize(
    ("categories", "box_ids", "precision"),
    [(CATEGORIES, (None, 3), 0.5), ([(3, "car")], (None, 3), 0.5), (CATEGORIES, (None, None), 0)],
)
def test_evaluate_counts_false_positives_of_a_class_without_ground_truth(
    root, tmp_path, categories, box_ids, precision
):
    export = write_coco(tmp_path / "export", [20, 21], categories, box_ids)
    command = "evaluate", "--model", root / "model", "--data", export
    report = run_cli_checked(*command, "--json").json["detection"]
    assert report["precision"] == precision
    assert [report["classes"]["bus"][key] for key in ("objects", "found", "right")] == [0, 4, 0]
    assert "bus" in run_cli_checked(*command, "--report", tmp_path / "report.html").stdout


def test_teach_requires_replace_to_drop_the_earlier_images_of_a_class(root, tmp_path):
    new_only = write_coco(tmp_path / "new", range(10, 14))
    flags = "--model", root / "model", "--out"
    error = run_cli("teach", new_only, *flags, tmp_path / "refused").error
    assert "'car', 'bus' from 6 images" in error and "--replace" in error
    assert not (tmp_path / "refused").exists()
    run_cli_checked("teach", write_coco(tmp_path / "all", range(7)), *flags, tmp_path / "extended")
    run_cli_checked("teach", new_only, "--replace", "--class", "car", *flags, tmp_path / "replaced")
    assert list(Grounder(tmp_path / "replaced").classes) == ["car", "bus"]
    flags = "--model", tmp_path / "replaced", "--out", tmp_path / "again"
    assert "learned 'bus' from" in run_cli("teach", new_only, *flags).error


def test_python_teach_requires_replace_to_drop_the_earlier_images_of_a_class(taught):
    image, boxes, labels = make_labelled_image(10)
    with pytest.raises(GroundingError, match="replace=True"):
        taught.teach([image], [boxes], [labels])
