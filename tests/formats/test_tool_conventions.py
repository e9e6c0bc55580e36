"""Conventions of CVAT and Label Studio: background images, VOC's origin and repeated images."""

import re
import shutil

import numpy as np
import pytest

from tests.conftest import read_jsonl, run_cli_checked
from tests.formats.test_exports import (
    YOLO_LINES,
    convert_export,
    make_coco_with_images,
    try_convert_export,
    write_export,
)


def build_cvat_export(prefix="data/", subsets=("train", "val")):
    """Returns CVAT's Ultralytics layout, with one labeled and one empty image per subset."""
    lists = "".join(f"{subset}: {subset}.txt\n" for subset in subsets)
    contents = {"data.yaml": f"names:\n  0: cup\n  1: tea_spoon\npath: .\n{lists}"}
    for subset in subsets:
        images = [f"images/{subset}/{stem}.jpg" for stem in ("labeled", "empty")]
        contents |= dict.fromkeys(images) | {f"labels/{subset}/labeled.txt": YOLO_LINES}
        contents[f"{subset}.txt"] = "".join(f"{prefix}{image}\n" for image in images)
    return contents


def summarize_records(records):
    return {image: (record["split"], len(record["regions"])) for image, record in records.items()}


@pytest.mark.parametrize("prefix", ["data/", "./", "", "/home/user/dataset/"])
def test_listed_image_without_label_file_is_background(tmp_path, prefix):
    contents = build_cvat_export(prefix) | {"images/train/unlisted.jpg": None}
    result, records = try_convert_export(tmp_path, "yolo", contents)
    assert summarize_records(records) == {
        "images/train/labeled.jpg": ("train", 2),
        "images/train/empty.jpg": ("train", 0),
        "images/val/labeled.jpg": ("val", 2),
        "images/val/empty.jpg": ("val", 0),
    }
    assert len({record["id"] for record in records.values()}) == 4
    assert re.search(r"skipped 1 \w+ with no label file, such as \S+unlisted.jpg", result.stderr)


def test_background_image_is_found_in_separate_image_directory(tmp_path):
    contents = build_cvat_export(subsets=["train"])
    annotations = {f"export/{name}": text for name, text in contents.items() if text}
    images = {"frames/labeled.jpg": None, "frames/empty.jpg": None}
    options = "--images", tmp_path / "frames"
    _, records = try_convert_export(
        tmp_path, "yolo", annotations | images, *options, source="export"
    )
    assert summarize_records(records) == {
        "frames/labeled.jpg": ("train", 2),
        "frames/empty.jpg": ("train", 0),
    }


def test_subset_with_custom_name_has_background_images(tmp_path):
    result, records = try_convert_export(tmp_path, "yolo", build_cvat_export(subsets=["night"]))
    assert summarize_records(records)["images/night/empty.jpg"] == ("train", 0)
    assert "skipped" not in result.stderr


def test_unannotated_subset_has_no_background_images(tmp_path):
    contents = build_cvat_export(subsets=["train", "test"])
    del contents["labels/test/labeled.txt"]
    result, records = try_convert_export(tmp_path, "yolo", contents)
    assert set(records) == {"images/train/labeled.jpg", "images/train/empty.jpg"}
    assert "test.txt` has none of" in result.stderr


def test_image_with_misplaced_label_file_is_not_background(tmp_path):
    contents = build_cvat_export(subsets=["train"]) | {"labels/other/empty.txt": YOLO_LINES}
    _, records = try_convert_export(tmp_path, "yolo", contents)
    assert set(records) == {"images/train/labeled.jpg"}


def test_identical_entries_of_one_image_give_one_record(tmp_path):
    write_export(tmp_path, {"result.json": make_coco_with_images("a.jpg", "b.jpg", "a.jpg")})
    write_export(tmp_path, dict.fromkeys(["a.jpg", "b.jpg"]))
    records = convert_export(tmp_path, "coco", "--source", tmp_path / "result.json")
    assert [(record["id"], len(record["regions"])) for record in records] == [
        ("a.jpg", 1),
        ("b.jpg", 1),
    ]


@pytest.mark.parametrize("images", [{}, {"images/a.jpg": None}])
def test_conflicting_entries_of_one_image_are_an_error(tmp_path, images):
    fields = make_coco_with_images("images/a.jpg", "images/a.jpg") | {
        "info": {"contributor": "Label Studio"}
    }
    fields["annotations"][1]["bbox"] = [12, 20, 40, 40]
    result, _ = try_convert_export(
        tmp_path, "coco", {"result.json": fields} | images, source="result.json"
    )
    assert result.exit_code and "ids 0 and 1 are both images/a.jpg" in result.stderr


def test_voc_round_trip_through_cvat_preserves_boxes(tmp_path, shapes, dga_run):
    (image_directory := tmp_path / "images").mkdir()
    shutil.copy(shapes.parent / read_jsonl(shapes)[0]["image"], image_directory)
    flags = "--model", dga_run, "--threshold", 0, "--class", "square"
    run_cli_checked(
        "label", image_directory, *flags, "--format", "coco", "--out", tmp_path / "coco"
    )
    flags = "--from", tmp_path / "coco", "--format", "voc"
    run_cli_checked("label", image_directory, *flags, "--out", tmp_path / "voc")

    # CVAT parses each coordinate as a float, applies no offset, and drops <owner>.
    shutil.copytree(tmp_path / "voc", tmp_path / "cvat")
    for path in (tmp_path / "cvat/Annotations").iterdir():
        content = re.sub(r"(?s)<owner>.*</owner>", "", path.read_text())
        path.write_text(re.sub(r"(<[xy]m(?:in|ax)>\d+)", r"\1.0", content))

    def read_boxes(format_name, source):
        (output_directory := tmp_path / f"converted_{source.split('/')[0]}").mkdir()
        [record] = convert_export(output_directory, format_name, "--source", tmp_path / source)
        return [region["box"] for region in record["regions"]]

    expected = read_boxes("voc", "voc")
    assert expected and read_boxes("voc", "cvat") == expected
    np.testing.assert_allclose(expected, read_boxes("coco", "coco/annotations.json"), atol=0.51)


@pytest.mark.parametrize("declaration", ["val: images/holdout", "test: missing.txt"])
def test_unmatched_held_out_split_does_not_default_to_train(tmp_path, declaration):
    contents = {"data.yaml": f"names: [cup, tea_spoon]\ntrain: images/day\n{declaration}"}
    for subset in ("day", "night"):
        contents |= {f"images/{subset}/a.jpg": None, f"labels/{subset}/a.txt": YOLO_LINES}
    result, _ = try_convert_export(tmp_path, "yolo", contents)
    assert result.exit_code and f"{declaration}` matches no labeled image" in result.stderr
    assert "night/a" in result.stderr
