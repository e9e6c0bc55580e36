"""Parsing of exported classes and boxes, and errors that give the file and line."""

import io
import json

import pytest
from PIL import ExifTags, Image

from tests.conftest import read_jsonl, run_cli_checked, run_converter
from tests.formats.test_exports import (
    CUP,
    NAMES,
    SPOON,
    WHOLE_PIXELS,
    YOLO_LINES,
    make_coco,
    make_coco_with_images,
    make_voc,
    try_convert_export,
)

SINGLE_IMAGE_EXPORT = {"images/a.jpg": None, "labels/a.txt": YOLO_LINES}


def get_boxes(record):
    return [region["box"] for region in record["regions"]]


def test_class_lists_are_per_directory(tmp_path):
    contents = {"train/classes.txt": "cup\nspoon", "val/labels/classes.txt": "spoon\ncup\n\n"}
    for split in ("train", "val"):
        contents |= {f"{split}/{name}": content for name, content in SINGLE_IMAGE_EXPORT.items()}
    _, records = try_convert_export(tmp_path, "yolo", contents)
    assert [record["regions"][0]["label"] for record in records.values()] == ["cup", "spoon"]


@pytest.mark.parametrize(
    ("class_lists", "locations"),
    [
        ({"classes.txt": "cup\n\nspoon"}, ["classes.txt:2: is blank"]),
        (
            {"data.yaml": "names: [cup, spoon]", "labels/classes.txt": "spoon\ncup"},
            ["data.yaml: names[0]", "classes.txt:1"],
        ),
        (
            {"old/classes.txt": "cup\nspoon", "new/obj.names": "cup\nfork"},
            ["classes.txt:2", "obj.names:2"],
        ),
        ({"data.yaml": "names:\n 0: cup\n 1: spoon\n 0: fork"}, ["data.yaml", "lines 2 and 4"]),
        ({"data.yaml": "names: [cup, '']"}, ["data.yaml: names[1]", "empty name"]),
    ],
)
def test_ambiguous_class_lists_are_rejected_with_locations(tmp_path, class_lists, locations):
    error = try_convert_export(tmp_path, "yolo", SINGLE_IMAGE_EXPORT | class_lists)[0].error
    assert all(location in error for location in locations), error


def test_class_list_may_extend_another(tmp_path):
    class_lists = {"classes.txt": "Cup", "labels/data.yaml": "names: [cup, spoon]"}
    [record] = try_convert_export(tmp_path, "yolo", SINGLE_IMAGE_EXPORT | class_lists)[1].values()
    assert [region["label"] for region in record["regions"]] == ["Cup", "spoon"]


def build_coco_json(*names):
    return json.dumps(
        make_coco_with_images("a.jpg") | {"categories": [{"id": 1, "name": n} for n in names]}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_coco_json("cup", "fork"), "'cup' in categories[0], and 'fork' in categories[1]"),
        (build_coco_json(" "), "a.json: category 1: the class has an empty name"),
        ('{"images": [],\n "categories": [}', "a.json:2: not JSON at column 17"),
        ('{"info": "NaN",\n "images": [NaN]}', "a.json:2: not JSON at column 13 (NaN is no"),
        (build_coco_json("cup").encode("utf-16"), "a.json:1: not UTF-8"),
        ('{"images": [],\n "info": "café"}'.encode("cp1252"), "a.json:2: not UTF-8"),
    ],
    ids=["duplicate id", "empty name", "syntax", "NaN", "UTF-16", "ANSI"],
)
def test_invalid_coco_file_is_rejected_with_location_and_cause(tmp_path, content, message):
    assert (
        message
        in try_convert_export(tmp_path, "coco", {"a.json": content}, source="a.json")[0].error
    )


TRACKED_LINE, TRACKED_BOX, TRIANGLE_BOX = (
    "0 .5 .5 .2 .2 .9 1",
    [80, 40, 120, 60],
    [40, 20, 180, 100],
)


@pytest.mark.parametrize(
    ("other_line", "box"),
    [("0 .5 .5 .2 .2 .8 2", TRACKED_BOX), ("0 .1 .1 .2 .1 .2 .2 .1 .2", TRIANGLE_BOX)],
)
def test_six_value_line_is_disambiguated_by_other_lines(tmp_path, other_line, box):
    contents = NAMES | {"a.txt": TRACKED_LINE, "b.txt": other_line, "a.jpg": None, "b.jpg": None}
    assert get_boxes(try_convert_export(tmp_path, "yolo", contents)[1]["a.jpg"]) == [box]


def test_ambiguous_six_value_line_is_rejected(tmp_path):
    error = try_convert_export(tmp_path, "yolo", NAMES | {"a.txt": TRACKED_LINE, "a.jpg": None})[
        0
    ].error
    assert "a.txt:1: could be a triangle, or a box with a score and a track id" in error


@pytest.mark.parametrize(
    ("orientation", "size"), [(6, (100, 200)), (8, (100, 200)), (3, (200, 100))]
)
def test_label_studio_boxes_follow_exif_orientation(tmp_path, orientation, size):
    exif, content = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (200, 100)).save(content, "JPEG", exif=exif)
    fields = make_coco("images/a.jpg") | {"info": {"contributor": "Label Studio"}}
    # A centred polygon, scaled to the image size before EXIF rotation.
    fields["annotations"][1] |= {"bbox": [50, 25, 100, 50], "segmentation": [[50, 25, 150, 75]]}
    contents = {"result.json": fields, "images/a.jpg": content.getvalue()}
    [record] = try_convert_export(tmp_path, "coco", contents, source="result.json")[1].values()
    assert (record["width"], record["height"]) == size
    assert get_boxes(record) == [
        CUP,
        [side * fraction for fraction in (0.25, 0.75) for side in size],
    ]
    run_cli_checked("check", tmp_path / "out.jsonl")


def test_label_studio_voc_coordinates_are_zero_based(tmp_path):
    owner = "<owner><name>Label Studio</name></owner><size>"
    contents = {"a.xml": make_voc("a.jpg", [CUP, SPOON]).replace("<size>", owner), "a.jpg": None}
    assert get_boxes(try_convert_export(tmp_path, "voc", contents)[1]["a.jpg"]) == [CUP, SPOON]


def compose_sentences(root):
    options = "--annotations", root / "out.jsonl", "--sets", 30, "--captions", 9
    assert run_converter("compose", *options, "--out", root / "composed.jsonl").exit_code == 0
    return {record["image"]: record["sentences"] for record in read_jsonl(root / "composed.jsonl")}


@pytest.mark.parametrize("split", ["train", "val"])
def test_compose_skips_category_with_crowd_annotation(tmp_path, split):
    names = "one.jpg", "crowd.jpg", "both.jpg", "none.jpg"
    fields = make_coco_with_images(*names)
    fields["categories"].append({"id": 2, "name": "person"})
    for image, is_crowd in [(0, 0), (1, 1), (2, 0), (2, 1)]:
        person = {"category_id": 2, "bbox": [100, 0, 90, 90], "iscrowd": is_crowd}
        fields["annotations"].append({"image_id": image, **person})
    fields["annotations"].pop(0)  # Makes cups no more frequent than people.
    fields["annotations"].pop(0)
    contents = dict.fromkeys(names) | {f"{split}.json": fields}
    try_convert_export(tmp_path, "coco", contents, source=f"{split}.json")
    run_cli_checked("check", tmp_path / "out.jsonl")
    sentences = compose_sentences(tmp_path)

    def count_absent_phrases(name):
        return sum(bool(sentence["phrases"][0].get("absent")) for sentence in sentences[name])

    assert (count_absent_phrases("none.jpg"), count_absent_phrases("crowd.jpg")) == (
        1,
        1,
    )  # People, and cups.
    phrase_boxes = [
        box for s in sentences["both.jpg"] for p in s["phrases"] for box in p.get("boxes", [])
    ]
    assert phrase_boxes and all(box == CUP for box in phrase_boxes)


@pytest.mark.parametrize("format_name", ["yolo", "voc"])
def test_image_without_label_file_is_counted_and_gives_no_negatives(tmp_path, format_name):
    labels = {"a.txt": YOLO_LINES, "a.xml": make_voc("a.jpg", WHOLE_PIXELS)}
    labels |= {"empty.txt": "", "empty.xml": "<annotation/>"}
    contents = NAMES | labels | dict.fromkeys(["a.jpg", "empty.jpg", "unseen.jpg"])
    result, _ = try_convert_export(tmp_path, format_name, contents)
    assert "skipped 1 images with no label file" in result.stderr and "unseen.jpg" in result.stderr
    sentences = compose_sentences(tmp_path)
    assert [*sentences] == ["a.jpg", "empty.jpg"]
    assert [sentence["phrases"][0]["absent"] for sentence in sentences["empty.jpg"]] == [True] * 2


def test_class_names_are_unicode_normalised(tmp_path):
    contents = SINGLE_IMAGE_EXPORT | {"classes.txt": "cafe\u0301\ncaf\u00e9"}
    [record] = try_convert_export(tmp_path, "yolo", contents)[1].values()
    assert [sentence["text"] for sentence in record["sentences"]] == ["caf\u00e9"]


def test_classes_whose_queries_would_collide_stay_distinct(tmp_path):
    names = ["helmet/head", "helmet/hand", "cup/mug"]
    export = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [{"image_id": 1, "category_id": i, "bbox": [i, 0, 9, 9]} for i in range(3)],
    }
    _, records = try_convert_export(tmp_path, "coco", {"a.json": export}, source="a.json")
    texts = [sentence["text"] for sentence in records[None]["sentences"]]
    assert texts == ["helmet/head", "helmet/hand", "cup"]
