"""Splits declared by an export, and --val, which selects the same images in every format."""

import collections

import pytest

from tests.conftest import write_jsonl
from tests.formats.test_exports import (
    NAMES,
    WHOLE_PIXELS,
    YOLO_LINES,
    make_coco_with_images,
    make_voc,
    try_convert_export,
)

CLASSES_YAML = "names: [cup, tea_spoon]\n"


def build_yolo_export(*images):
    labels = {image.replace("images/", "labels/")[:-3] + "txt": YOLO_LINES for image in images}
    return dict.fromkeys(images) | labels


def get_splits(records):
    return {image: record["split"] for image, record in records.items()}


DAY_IMAGES = "images/day1/a.jpg", "images/day2/a.jpg"


@pytest.mark.parametrize(
    "split_files",
    [
        {"data.yaml": CLASSES_YAML + "train: images/day1\nval: images/day2\ntest:"},
        {"data.yaml": CLASSES_YAML + "train: [images/day1]\nvalidation:\n- ./images/day2/"},
        {"data.yaml": CLASSES_YAML + "path: /home/test/cups\ntrain: images/day1\nval: images/day2"},
        {"data.yaml": CLASSES_YAML + "train: ../images/day1\nval: C:\\cups\\Images\\Day2"},
        {"data.yaml": CLASSES_YAML + "path: images\ntrain: day1\nval: day2"},
        {
            "data.yaml": CLASSES_YAML + "train: autosplit_train.txt\nval: autosplit_val.txt",
            "autosplit_train.txt": "./images/day1/a.jpg\n",
            "autosplit_val.txt": "\n./images/day2/a.jpg\n\n",
        },
        {"data.yaml": CLASSES_YAML + "val: lists/b.txt", "lists/b.txt": "/cups/images/day2/a.jpg"},
        {"data.yaml": CLASSES_YAML + "Validation: b.txt", "b.txt": "data/images/day2/a.jpg"},
        NAMES | {"obj.data": "valid = data/test.txt", "test.txt": "data\\images\\day2\\a.jpg"},
        NAMES | {"autosplit_val.txt": "./images/day2/a.jpg"},
    ],
)
def test_yolo_settings_and_lists_declare_splits(tmp_path, split_files):
    result, records = try_convert_export(
        tmp_path, "yolo", build_yolo_export(*DAY_IMAGES) | split_files
    )
    assert [get_splits(records)[image] for image in DAY_IMAGES] == [
        "train",
        "val",
    ] and not result.stderr


def test_split_list_overrides_directory_name(tmp_path):
    names = "obj_train_data/a.jpg", "obj_train_data/b.jpg"
    split_lists = {"train.txt": f"data/{names[0]}", "valid.txt": f"data/{names[1]}"}
    _, records = try_convert_export(
        tmp_path, "yolo", NAMES | build_yolo_export(*names) | split_lists
    )
    assert [*get_splits(records).values()] == ["train", "val"]


@pytest.mark.parametrize("format_name", ["yolo", "voc"])
def test_overlapping_split_lists_are_reported_without_leakage(tmp_path, format_name):
    directory, extension = ("ImageSets/Main/", "") if format_name == "voc" else ("", ".jpg")
    contents = (
        NAMES
        | build_yolo_export("a.jpg", "b.jpg")
        | {f"{n}.xml": make_voc("", WHOLE_PIXELS) for n in "ab"}
    )
    contents |= {
        f"{directory}train.txt": f"a{extension}\nb{extension}",
        f"{directory}val.txt": f"b{extension}",
    }
    result, records = try_convert_export(tmp_path, format_name, contents)
    assert get_splits(records) == {"a.jpg": "train", "b.jpg": "val"}
    assert "train.txt and " in result.stderr and "val.txt share 1 images" in result.stderr


def test_directory_declared_as_both_splits_stays_train(tmp_path):
    contents = build_yolo_export(*DAY_IMAGES) | {
        "data.yaml": CLASSES_YAML + "train: images\nval: images"
    }
    result, records = try_convert_export(tmp_path, "yolo", contents)
    assert {*get_splits(records).values()} == {"train"} and "share 2 images" in result.stderr


def test_declared_split_missing_from_export_is_reported(tmp_path):
    settings = CLASSES_YAML + "train: images/day1\ntest: ../test/images"
    result, records = try_convert_export(
        tmp_path, "yolo", build_yolo_export(*DAY_IMAGES) | {"data.yaml": settings}
    )
    assert {*get_splits(records).values()} == {"train"}
    assert "`test: ../test/images` has none" in result.stderr
    assert "1 images are in no declared split" in result.stderr
    result, _ = try_convert_export(tmp_path, "yolo", {"data.yaml": CLASSES_YAML + "val: gone.txt"})
    assert "`val: gone.txt` is not in" in result.error


@pytest.mark.parametrize(
    ("source", "split", "is_ambiguous"),
    [
        ("crash_test_dummies.json", "train", True),
        ("test_tubes.json", "train", True),
        ("train_val.json", "train", True),
        ("valid/crash_test_dummies.json", "val", False),
        ("val/annotations/instances.json", "val", False),
        ("val_annotations.coco.json", "val", False),
        ("image_info_test-dev2017.json", "test", False),
        ("latest.json", "train", False),
    ],
)
def test_split_is_inferred_from_file_name_suffix(tmp_path, source, split, is_ambiguous):
    result, records = try_convert_export(
        tmp_path, "coco", {source: make_coco_with_images("a.jpg")}, source=source
    )
    if is_ambiguous:
        assert "--split train" in result.error
        _, records = try_convert_export(tmp_path, "coco", {}, "--split", split, source=source)
    assert get_splits(records) == {None: split}


def test_coco_split_is_inferred_from_image_directory(tmp_path):
    names = "train/a.jpg", "valid/a.jpg"
    contents = dict.fromkeys(names) | {"all.json": make_coco_with_images(*names)}
    _, records = try_convert_export(tmp_path, "coco", contents, source="all.json")
    assert [(r["id"], r["split"]) for r in records.values()] == [
        ("train/a.jpg", "train"),
        ("valid/a.jpg", "val"),
    ]


def test_odvg_split_is_inferred_from_file_name(tmp_path):
    line = {"filename": "a.jpg", "width": 9, "height": 9}
    write_jsonl(tmp_path / "cups_val.json", [line | {"grounding": {"caption": "a", "regions": []}}])
    assert get_splits(try_convert_export(tmp_path, "odvg", {}, source="cups_val.json")[1]) == {
        None: "val"
    }


def test_val_flag_keeps_roboflow_copies_in_one_split(tmp_path):
    names = [f"images/p{n}_jpg.rf.{n * 3 + copy:032x}.jpg" for n in range(20) for copy in range(3)]
    _, records = try_convert_export(
        tmp_path, "yolo", NAMES | build_yolo_export(*names), "--val", 0.2
    )
    val_stems = [
        image.split("_")[0] for image, split in get_splits(records).items() if split == "val"
    ]
    assert [*collections.Counter(val_stems).values()] == [3] * 4


def test_val_flag_selects_exact_fraction_and_same_ids_in_every_format(tmp_path):
    names = [f"p{number}.jpg" for number in range(30)]
    exports = [
        (
            "coco",
            "all.json",
            dict.fromkeys(names) | {"all.json": make_coco_with_images(*names[::-1], "no.jpg")},
        ),
        ("yolo", ".", NAMES | build_yolo_export(*(f"images/{name}" for name in names))),
        ("yolo", ".", NAMES | build_yolo_export(*(f"obj_train_data/{name}" for name in names))),
        (
            "voc",
            "Annotations",
            {f"JPEGImages/{name}": None for name in names}
            | {f"Annotations/{name[:-4]}.xml": make_voc(name, WHOLE_PIXELS) for name in names},
        ),
    ]
    splits_by_export = []
    for number, (format_name, source, contents) in enumerate(exports):
        _, records = try_convert_export(
            tmp_path / str(number), format_name, contents, "--val", 0.2, source=source
        )
        splits_by_export.append({record["id"]: record["split"] for record in records.values()})
    assert collections.Counter(splits_by_export[0].values()) == {"train": 24, "val": 6}
    assert splits_by_export == [splits_by_export[0]] * 4 and {*splits_by_export[0]} == {*names}


@pytest.mark.parametrize(
    ("image_count", "val_fraction", "val_count"), [(2, 0.01, 1), (2, 0.99, 1), (1, 0.5, 0)]
)
def test_val_flag_leaves_no_split_empty_or_warns(tmp_path, image_count, val_fraction, val_count):
    names = [f"{number}.jpg" for number in range(image_count)]
    result, records = try_convert_export(
        tmp_path, "yolo", NAMES | build_yolo_export(*names), "--val", val_fraction
    )
    assert [*get_splits(records).values()].count("val") == val_count
    assert ("--val moved nothing" in result.stderr) == (not val_count)
