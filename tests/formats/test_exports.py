"""Conversion of COCO, VOC and YOLO datasets in each labelling tool's export layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from grounding_jax.errors import GroundingError
from grounding_jax.formats import loading
from tests.conftest import read_jsonl, run_cli_checked, run_converter

CUP, SPOON = [10, 20, 50, 60], [60, 10, 100, 30]
YOLO_LINES = "0 0.15 0.4 0.2 0.4\n1 0.3 0.1 0.5 0.1 0.5 0.3 0.3 0.3\n"  # A box, and a polygon.


def write_export(root, contents, windows=False):
    for name, content in contents.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
            continue
        if content is None:
            Image.new("RGB", (200, 100)).save(path, "JPEG")
            continue
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        path.write_text(
            text + "\n" * windows,
            "utf-8-sig" if windows else "utf-8",
            newline="\r\n" if windows else "\n",
        )


def convert_export(root, *arguments):
    result = run_converter(*arguments, "--out", root / "out.jsonl")
    assert result.exit_code == 0, result.stderr
    return read_jsonl(root / "out.jsonl")


def try_convert_export(root, format_name, contents, *options, source="."):
    """Writes `contents` under `root` and converts it. Returns the result and records by image."""
    write_export(root, contents)
    result = run_converter(
        format_name, "--source", root / source, *options, "--out", root / "out.jsonl"
    )
    records = [] if result.exit_code else read_jsonl(root / "out.jsonl")
    return result, {record.get("image"): record for record in records}


def make_coco_with_images(*names):
    """Returns COCO annotations with one cup for each image in `names`."""
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    cups = [{"image_id": i, "category_id": 1, "bbox": [10, 20, 40, 40]} for i in range(len(names))]
    return {"categories": [{"id": 1, "name": "cup"}], "images": images, "annotations": cups}


def make_coco(name, ids=(1, 1, 2), size=(200, 100), number=float, **extra):
    image, *classes = ids
    boxes = [10, 20, 40, 40], [60, 10, 40, 20]
    return {
        "categories": [
            {"id": 99, "name": "things"},
            *({"id": i, "name": n} for i, n in zip(classes, ("cup", "tea_spoon"), strict=True)),
        ],
        "images": [{"id": image, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [
            {"image_id": image, "category_id": i, "bbox": list(map(number, box)), **extra}
            for i, box in zip(classes, boxes, strict=True)
        ],
    }


def make_voc(name, boxes):
    objects = "".join(
        f"<object><name>{label}</name><part><name>handle</name></part><bndbox><xmin>{a}</xmin>"
        f"<xmax>{c}</xmax><ymin>{b}</ymin><ymax>{d}</ymax></bndbox></object>\n"
        for label, (a, b, c, d) in zip(("cup", "tea_spoon"), boxes, strict=True)
    )
    size = "<size><width>200</width><height>100</height><depth></depth></size>"
    return f"<annotation>\n<filename>{name}</filename>{size}\n{objects}</annotation>"


WHOLE_PIXELS, DECIMALS = [[11, 21, 50, 60], [61, 11, 100, 30]], np.array([CUP, SPOON], float)
EXPORTS = {  # The format, its source, the split, and the files.
    "CVAT's COCO": (
        "coco",
        "annotations/instances_Validation.json",
        "val",
        {
            "annotations/instances_Validation.json": make_coco(
                "a.jpg", iscrowd=1, attributes={"rotation": 0.0}
            ),
            "images/Validation/a.jpg": None,
        },
    ),
    "Roboflow's COCO": (
        "coco",
        "valid/_annotations.coco.json",
        "val",
        {
            "valid/_annotations.coco.json": make_coco("a_jpg.rf.01.jpg", (0, 1, 2), number=str),
            "valid/a_jpg.rf.01.jpg": None,
        },
    ),
    "Label Studio's COCO": (
        "coco",
        "result.json",
        "train",
        {
            "result.json": make_coco(
                "..\\media\\upload\\4\\cb0618f6-my%20cup.jpg", ("0", 0, 1), (None, None)
            ),
            "images/My cup.JPG": None,
        },
    ),
    "CVAT's VOC": (
        "voc",
        "Annotations",
        "val",
        {
            "Annotations/a.xml": make_voc("a.jpg", DECIMALS),
            "ImageSets/Main/Validation.txt": "a",
            "JPEGImages/a.jpg": None,
        },
    ),
    "Roboflow's VOC": (
        "voc",
        ".",
        "test",
        {"test/a.XML": make_voc("old name.jpg", WHOLE_PIXELS), "test/a.jpg": None},
    ),
    "CVAT's YOLO": (
        "yolo",
        ".",
        "train",
        {
            "obj.names": "cup\ntea_spoon",
            "train.txt": "data/obj_train_data/a.jpg",
            "obj_train_data/a.txt": YOLO_LINES,
            "obj_train_data/a.jpg": None,
        },
    ),
    "Roboflow's YOLO": (
        "yolo",
        ".",
        "val",
        {
            "data.yaml": "val: ../valid/images\nnc: 2\nnames: ['cup', 'tea_spoon']",
            "README.roboflow.txt": "Hello",
            "valid/labels/a_jpg.rf.01.txt": YOLO_LINES,
            "valid/images/a_jpg.rf.01.jpg": None,
        },
    ),
    "Label Studio's YOLO": (
        "yolo",
        ".",
        "train",
        {
            "classes.txt": "cup\ntea_spoon",
            "labels/cb0618f6-a.txt": YOLO_LINES,
            "images/a.JPG": None,
            "logo.png": None,
        },
    ),
    "Ultralytics' YOLO": (
        "yolo",
        ".",
        "val",
        {
            "mine.yaml": "names:\n  1: tea_spoon\n  0: cup",
            "labels/val/a.txt": YOLO_LINES,
            "images/val/a.jpg": None,
            "images/train/a.jpg": None,
        },
    ),
}


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("tool", EXPORTS)
def test_every_export_gives_same_record(tmp_path, tool, windows):
    format_name, source, split, contents = EXPORTS[tool]
    write_export(tmp_path / "export", contents, windows)
    [record] = convert_export(tmp_path, format_name, "--source", tmp_path / "export" / source)
    assert record["regions"] == [{"box": CUP, "label": "cup"}, {"box": SPOON, "label": "tea_spoon"}]
    phrases = [(s["text"], p["boxes"]) for s in record["sentences"] for p in s["phrases"]]
    assert phrases == [("cup", [CUP]), ("tea spoon", [SPOON])]
    assert record["split"] == split and (tmp_path / record["image"]).is_file()
    run_cli_checked("check", tmp_path / "out.jsonl")


def test_crowd_and_zero_area_boxes_are_skipped_and_rotated_box_is_enclosed(tmp_path):
    fields = make_coco("a.jpg")
    cup, spoon = fields["annotations"]
    fields["annotations"] = [
        cup | {"iscrowd": 1},
        cup | {"bbox": [5, 5, 0, 9]},
        spoon | {"attributes": {"rotation": 90}},
    ]
    fields["images"].append({"id": 2, "file_name": "empty.jpg", "width": 9, "height": 9})
    write_export(tmp_path, {"a.json": fields})
    first, empty = convert_export(
        tmp_path, "coco", "--source", tmp_path / "a.json", "--split", "Test"
    )
    assert [region["box"] for region in first["regions"]] == [[70, 0, 90, 40]]
    assert (empty["regions"], empty["sentences"], empty["split"]) == ([], [], "test")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 .5 .5 .1 .1", "class 2 is not one of the 2"),
        ("0 100 50 20 20", "not pixels"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 .5 .5 .1", "3 numbers"),
        ("0 nan .5 .1 .1", "from 0 to 1"),
    ],
)
def test_invalid_yolo_line_is_reported(tmp_path, line, cause):
    write_export(tmp_path, {"classes.txt": "no\nyes", "a.txt": f"\n{line}", "a.jpg": None})
    error = run_converter("yolo", "--source", tmp_path, "--out", tmp_path / "out.jsonl").error
    assert "a.txt:2: " in error and cause in error


NAMES = {"classes.txt": "cup\ntea_spoon"}
POSE_LINES = "0 0.15 0.4 0.2 0.4 0.1 0.3 0.2 0.5\n1 0.4 0.2 0.2 0.2 0.3 0.1 0.4 0.2\n"


@pytest.mark.parametrize(
    ("label", "image_path", "split", "extra_files"),
    [
        ("labels/license_1.txt", "images/license_1.jpg", "train", {"LICENSE.txt": "MIT"}),
        ("labels/test.txt", "images/test.jpg", "train", {"test.txt": "images/b.jpg"}),
        ("labels/cb0618f6-my_cup_2.txt", "images/my cup (2).jpg", "train", {}),
        ("labels/my-cup_jpg.rf.9af0.txt", "images/my cup.jpg", "train", {}),
        ("helmet test/a.txt", "helmet test/a.jpg", "train", {}),
        ("labels/train/a.txt", "images/train/a.jpg", "train", {"val.txt": "images/val/a.jpg"}),
        ("labels/a.txt", "images/a.jpg", "val", {"val.txt": "images/a.jpg"}),
        ("labels/a.txt", "images/a.jpg", "train", {"images/old/a.jpg": None, "images/b.jpg": ""}),
    ],
)
def test_yolo_label_file_resolves_image_and_split(tmp_path, label, image_path, split, extra_files):
    write_export(tmp_path, NAMES | {label: YOLO_LINES, image_path: None} | extra_files)
    [record] = convert_export(tmp_path, "yolo", "--source", tmp_path)
    assert (record["image"], record["split"]) == (image_path, split)
    assert [region["box"] for region in record["regions"]] == [CUP, SPOON]


def test_pose_keypoints_are_not_parsed_as_polygon(tmp_path):
    settings = "names: [cup, tea_spoon]\nkpt_shape: [2, 2]"
    write_export(tmp_path, {"data.yaml": settings, "a.txt": POSE_LINES, "a.jpg": None})
    [record] = convert_export(tmp_path, "yolo", "--source", tmp_path)
    assert [region["box"] for region in record["regions"]] == [CUP, SPOON]


@pytest.mark.parametrize("name", ["/data/local-files/?d=a.png", "a_png.rf.9af0.jpg", "A.PNG", "a"])
def test_image_renamed_by_tool_is_matched(tmp_path, name):
    write_export(tmp_path, {"result.json": make_coco(name), "a.png": None})
    [record] = convert_export(tmp_path, "coco", "--source", tmp_path / "result.json")
    assert record["image"] == "a.png"


def test_same_file_name_in_other_directory_gets_no_boxes(tmp_path):
    fields = make_coco("day1/a.jpg")
    fields["images"].append({"id": 2, "file_name": "day2/a.jpg"})
    write_export(tmp_path, {"all.json": fields, "day2/a.jpg": None})
    [record] = convert_export(tmp_path, "coco", "--source", tmp_path / "all.json")
    assert record["image"] == "day2/a.jpg" and not record["regions"]


def test_voc_encloses_rotated_box_and_reports_unsupported_encoding(tmp_path):
    rotation_xml = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    write_export(
        tmp_path,
        {"a.xml": make_voc("a.jpg", DECIMALS).replace("</object>", f"{rotation_xml}</object>")},
    )
    [record] = convert_export(tmp_path, "voc", "--source", tmp_path)
    assert [region["box"] for region in record["regions"]] == [CUP, [70, 0, 90, 40]]
    write_export(tmp_path, {"a.xml": '<?xml version="1.0" encoding="GB2312"?><annotation/>'})
    assert (
        "a.xml: save it as UTF-8"
        in run_converter("voc", "--source", tmp_path, "--out", tmp_path / "b").stderr
    )


@pytest.mark.parametrize(
    ("kept_stem", "deleted_stem"),
    [("20240101-001", "20240102-001"), ("a_jpg.rf.01", "a_jpg.rf.02")],
)
def test_labels_of_deleted_image_are_not_reassigned(tmp_path, kept_stem, deleted_stem):
    fields = make_coco(f"{kept_stem}.jpg")
    fields["images"].append({"id": 2, "file_name": f"{deleted_stem}.jpg"})
    labels = {
        f"{kept_stem}.txt": YOLO_LINES,
        f"{deleted_stem}.txt": "0 .5 .5 .1 .1",
        "all.json": fields,
    }
    write_export(tmp_path, NAMES | labels | {f"{kept_stem}.jpg": None})
    for format_name, source in [("yolo", tmp_path), ("coco", tmp_path / "all.json")]:
        [record] = convert_export(tmp_path, format_name, "--source", source)
        assert [region["box"] for region in record["regions"]] == [CUP, SPOON]


def test_two_label_files_for_one_image_are_both_reported(tmp_path):
    write_export(
        tmp_path, NAMES | {"a_jpg.rf.01.txt": YOLO_LINES, "a_jpg.rf.02.txt": "", "a.jpg": None}
    )
    error = run_converter("yolo", "--source", tmp_path, "--out", tmp_path / "out.jsonl").error
    assert "a_jpg.rf.01.txt and " in error and "a_jpg.rf.02.txt match this image" in error


def test_voc_file_name_may_include_image_extension(tmp_path):
    write_export(tmp_path, {"a.jpg.xml": make_voc("a.jpg", WHOLE_PIXELS), "a.jpg": None})
    assert convert_export(tmp_path, "voc", "--source", tmp_path)[0]["image"] == "a.jpg"


@pytest.mark.parametrize("tool", EXPORTS)
def test_load_records_detects_format(tmp_path, monkeypatch, tool):
    _, source, split, contents = EXPORTS[tool]
    write_export(tmp_path, contents)
    monkeypatch.chdir(tmp_path)
    [record] = loading.load_records(Path(source))
    assert [list(region.box) for region in record.regions] == [CUP, SPOON]
    assert record.split == split and Path(record.image).is_relative_to(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [(NAMES | {"a.xml": ""}, "has both"), ({"a.json": ""}, "for COCO, give the JSON file")],
)
def test_directory_with_ambiguous_format_is_rejected(tmp_path, contents, message):
    write_export(tmp_path, contents)
    with pytest.raises(GroundingError, match=message):
        list(loading.load_records(tmp_path))
