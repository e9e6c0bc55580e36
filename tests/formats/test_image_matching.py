"""Matching of annotated file names to images by longest path suffix, in every format."""

import unicodedata

import pytest

from tests.conftest import write_jsonl
from tests.formats.test_exports import (
    NAMES,
    WHOLE_PIXELS,
    YOLO_LINES,
    make_coco_with_images,
    make_voc,
    try_convert_export,
    write_export,
)


def build_image_entries(*names):
    return dict.fromkeys(names)


@pytest.mark.parametrize("source", ["val.json", "annotations/instances_val2017.json"])
@pytest.mark.parametrize("directory_template", ["{}", "images/{}", "{}2017"])
def test_val_annotations_match_val_images(tmp_path, source, directory_template):
    train, val = directory_template.format("train"), directory_template.format("val")
    contents = build_image_entries(f"{train}/001.jpg", f"{train}/002.jpg", f"{val}/001.jpg")
    contents[source] = make_coco_with_images("001.jpg", "002.jpg")
    result, records = try_convert_export(tmp_path, "coco", contents, source=source)
    assert [*records] == [f"{val}/001.jpg"] and "skipped 1 records" in result.stderr


def test_coco_image_is_matched_in_directory_of_other_split(tmp_path):
    name = "COCO_train2014_000000000042.jpg"
    contents = build_image_entries(f"train2014/{name}", "val2014/b.jpg") | {
        "val.json": make_coco_with_images(name)
    }
    _, records = try_convert_export(tmp_path, "coco", contents, source="val.json")
    assert records[f"train2014/{name}"]["id"] == "coco/42"


@pytest.mark.parametrize(
    ("missing_image", "other_image"),
    [
        ("cam1/0001.jpg", "cam2/0001.jpg"),
        ("cam1/0001.jpg", "masks/0001.png"),
        ("0001.jpg", "masks/0001.png"),
        ("0001.jpg", "0001.png"),
        ("images/0001.jpg", "masks/0001.jpg"),
        ("day1/cam1/0001.jpg", "day2/cam1/0001.jpg"),
        ("00000001-a.jpg", "a.jpg"),
        ("1.5.jpg", "1_5.jpg"),
    ],
)
def test_missing_image_is_skipped_despite_similar_name(tmp_path, missing_image, other_image):
    contents = build_image_entries("images/b.jpg", other_image) | {
        "all.json": make_coco_with_images(missing_image, "b.jpg")
    }
    result, records = try_convert_export(tmp_path, "coco", contents, source="all.json")
    assert [*records] == ["images/b.jpg"]
    assert "skipped 1 records" in result.stderr and missing_image in result.stderr


@pytest.mark.parametrize("other_image", ["masks/0001.png", "images/old/0001.jpg"])
@pytest.mark.parametrize("format_name", ["yolo", "voc"])
def test_label_file_does_not_match_image_in_other_directory(tmp_path, format_name, other_image):
    labels = {
        "yolo": NAMES | {f"labels/{n}.txt": YOLO_LINES for n in ("0001", "b")},
        "voc": {f"Annotations/{n}.xml": make_voc("", WHOLE_PIXELS) for n in ("0001", "b")},
    }
    result, records = try_convert_export(
        tmp_path,
        format_name,
        labels[format_name] | build_image_entries("images/b.jpg", other_image),
    )
    assert [*records] == [
        "images/b.jpg"
    ] and f"{other_image} has another directory" in result.stderr


def test_odvg_uses_same_image_matching(tmp_path):
    line = {"width": 200, "height": 100, "grounding": {"caption": "rain", "regions": []}}
    write_jsonl(tmp_path / "a.json", [line | {"filename": n} for n in ("cam1/1.jpg", "2.jpg")])
    contents = build_image_entries("cam2/1.jpg", "cam2/2.jpg")
    result, records = try_convert_export(
        tmp_path, "odvg", contents, "--images", tmp_path, source="a.json"
    )
    assert [*records] == ["cam2/2.jpg"] and "skipped 1 records" in result.stderr


def test_mask_directory_with_same_file_names_is_ignored(tmp_path):
    contents = build_image_entries("images/2.png", "masks/1.png", "masks/2.png")
    contents["all.json"] = make_coco_with_images("1.png", "2.png")
    assert [*try_convert_export(tmp_path, "coco", contents, source="all.json")[1]] == [
        "images/2.png"
    ]


def test_image_directory_does_not_match_other_camera(tmp_path):
    contents = build_image_entries("cam2/1.jpg", "cam2/2.jpg")
    contents["all.json"] = make_coco_with_images("cam1/1.jpg", "cam2/2.jpg")
    _, records = try_convert_export(
        tmp_path, "coco", contents, "--images", tmp_path / "cam2", source="all.json"
    )
    assert [*records] == ["cam2/2.jpg"]


def test_ambiguous_match_error_names_both_images(tmp_path):
    contents = build_image_entries("day1/a.jpg", "old/day2/a.jpg") | {
        "all.json": make_coco_with_images("a.jpg")
    }
    error = try_convert_export(tmp_path, "coco", contents, source="all.json")[0].error
    assert "a.jpg could be day1/a.jpg or old/day2/a.jpg" in error


@pytest.mark.parametrize(
    ("name", "image_path"),
    [
        ("C:\\Users\\me\\shots\\day1\\a.jpg", "day1/a.jpg"),
        ("../images/a.jpg", "day1/a.jpg"),
        ("s3://bucket/day1/a.jpg?signature=1", "day1/a.jpg"),
        ("/data/local-files/?d=shots%2Fday1%2Fa.jpg", "day1/a.jpg"),
        ("images/0cc175b9__cb0618f6-my_cup.jpg", "day1/my cup.jpg"),
        ("a.jpg", "day1/cb0618f6-a.jpg"),
    ],
)
def test_foreign_path_or_url_matches_image(tmp_path, name, image_path):
    contents = build_image_entries(f"mine/{image_path}") | {"all.json": make_coco_with_images(name)}
    _, records = try_convert_export(
        tmp_path, "coco", contents, "--images", tmp_path / "mine", source="all.json"
    )
    assert [*records] == [f"mine/{image_path}"]


@pytest.mark.parametrize("filename_template", ["{}", ""])
def test_name_with_two_extensions_is_distinct_image(tmp_path, filename_template):
    contents = {"ImageSets/Main/val.txt": "b.jpg"}
    for stem in ("b", "b.jpg"):
        contents[f"Annotations/{stem}.xml"] = make_voc(
            filename_template.format(f"{stem}.jpg"), WHOLE_PIXELS
        )
        contents[f"JPEGImages/{stem}.jpg"] = None
    _, records = try_convert_export(tmp_path, "voc", contents)
    assert {image: (record["id"], record["split"]) for image, record in records.items()} == {
        "JPEGImages/b.jpg": ("b.jpg", "train"),
        "JPEGImages/b.jpg.jpg": ("b.jpg.jpg", "val"),
    }


NFD_STEM = unicodedata.normalize("NFD", "café")


@pytest.mark.parametrize("format_name", ["coco", "voc", "yolo"])
@pytest.mark.parametrize(
    ("annotated_stem", "stored_stem"),
    [("caf%C3%A9", "café"), (NFD_STEM, "café"), ("café", NFD_STEM), ("CAFÉ", "caf%C3%A9")],
)
def test_matching_normalises_unicode_and_percent_encoding(
    tmp_path, format_name, annotated_stem, stored_stem
):
    source, contents = {
        "coco": ("all.json", {"all.json": make_coco_with_images(f"{annotated_stem}.jpg")}),
        "voc": (
            ".",
            {f"Annotations/{annotated_stem}.xml": make_voc(f"{annotated_stem}.jpg", WHOLE_PIXELS)},
        ),
        "yolo": (".", NAMES | {f"labels/{annotated_stem}.txt": YOLO_LINES}),
    }[format_name]
    contents |= build_image_entries(f"images/{stored_stem}.jpg", "images/cafe.jpg")
    _, records = try_convert_export(tmp_path, format_name, contents, source=source)
    assert [*records] == [f"images/{stored_stem}.jpg"] and records.popitem()[1]["regions"]


@pytest.mark.parametrize("format_name", ["yolo", "voc"])
@pytest.mark.parametrize("label_directory", ["{}", "labels/{}"])
def test_same_file_name_in_several_directories_keeps_labels_separate(
    tmp_path, format_name, label_directory
):
    write_export(tmp_path, {"classes.txt": "v0\nv1\nv2"})
    contents, image_directory = {}, label_directory.replace("labels", "images")
    for class_index, video in enumerate(["v0", "v1", "v2"]):
        contents[f"{image_directory.format(video)}/frame.jpg"] = None
        stem = f"{label_directory.format(video)}/frame"
        contents[f"{stem}.txt"] = f"{class_index} .5 .5 .2 .2"
        contents[f"{stem}.xml"] = make_voc("frame.jpg", WHOLE_PIXELS).replace("cup", video)
    _, records = try_convert_export(tmp_path, format_name, contents)
    assert {image: record["regions"][0]["label"] for image, record in records.items()} == {
        f"{image_directory.format(video)}/frame.jpg": video for video in ("v0", "v1", "v2")
    }


def test_nonstandard_image_directory_requires_images_flag(tmp_path):
    contents = NAMES | {"labels/a.txt": YOLO_LINES, "shots/a.jpg": None}
    result, _ = try_convert_export(tmp_path, "yolo", contents)
    assert "shots/a.jpg has another directory" in result.stderr and "--images" in result.error
    assert [*try_convert_export(tmp_path, "yolo", {}, "--images", tmp_path / "shots")[1]] == [
        "shots/a.jpg"
    ]


def test_non_utf8_file_name_is_reported(tmp_path):
    contents = NAMES | {"caf\udce9.txt": YOLO_LINES, "caf\udce9.jpg": None}
    assert (
        "caf\\udce9.jpg': the name is not UTF-8"
        in try_convert_export(tmp_path, "yolo", contents)[0].error
    )
