"""Conversion of grounding datasets in their published layouts."""

import pytest

from tests.conftest import read_jsonl, run_converter, write_jsonl
from tests.formats.test_exports import (
    CUP,
    SPOON,
    WHOLE_PIXELS,
    convert_export,
    make_coco,
    make_voc,
    write_export,
)


def test_mdetr_groups_captions_by_image(tmp_path):
    image = {
        "file_name": "1000092795.jpg",
        "width": "200",
        "height": "100",
        "dataset_name": "flickr",
    }
    images = [
        image | {"id": 0, "caption": "two red cups ."},
        image | {"id": 1, "caption": "a spoon"},
    ]
    grounded_boxes = [
        (0, [10, 20, 40, 40], [[0, 3], [4, 12]]),
        (0, [60, 10, 40, 20], [[0, 12]]),
        (1, [60, 10, 40, 20], [[2, 7]]),
    ]
    annotations = [
        {"image_id": i, "bbox": box, "tokens_positive": tokens} for i, box, tokens in grounded_boxes
    ]
    write_export(
        tmp_path, {"final_flickr_val.json": {"images": images, "annotations": annotations}}
    )
    [record] = convert_export(tmp_path, "mdetr", "--source", tmp_path / "final_flickr_val.json")
    assert (record["id"], record["split"]) == ("flickr30k/1000092795", "val")
    assert [s["phrases"] for s in record["sentences"]] == [
        [{"span": [0, 12], "boxes": [CUP, SPOON]}],
        [{"span": [2, 7], "boxes": [SPOON]}],
    ]


def test_odvg_detection_labels_come_from_label_map(tmp_path):
    line = {
        "filename": "a.jpg",
        "width": 200,
        "height": 100,
        "detection": {"instances": [{"bbox": CUP, "label": 0}]},
    }
    source = "odvg", "--source", write_jsonl(tmp_path / "a.jsonl", [line])
    assert "is in no --label-map" in run_converter(*source, "--out", tmp_path / "out.jsonl").error
    write_export(tmp_path, {"map.json": {"0": "cup"}})
    [record] = convert_export(tmp_path, *source, "--label-map", tmp_path / "map.json")
    assert record["regions"] == [{"box": CUP, "label": "cup"}]


def test_odvg_handles_no_break_spaces_unnamed_boxes_and_flickr_ids(tmp_path):
    regions = [
        {"bbox": CUP, "phrase": "red cup"},
        {"bbox": SPOON, "phrase": "", "tokens_positive": []},
    ]
    line = {
        "filename": "1000092795.jpg",
        "width": 200,
        "height": 100,
        "grounding": {"caption": "a red\xa0cup", "regions": regions},
    }
    [record] = convert_export(
        tmp_path, "odvg", "--source", write_jsonl(tmp_path / "a.jsonl", [line])
    )
    assert record["sentences"][0]["phrases"] == [{"span": [2, 9], "boxes": [CUP]}]
    assert record["id"] == "flickr30k/1000092795"


def test_flickr_phrase_markup_may_contain_no_break_space(tmp_path):
    contents = {
        "Sentences/7.txt": "[/EN#1/other\xa0a\xa0cup] .",
        "train.txt": "7",
        "val.txt": "",
        "test.txt": "",
    }
    write_export(
        tmp_path,
        contents | {"Annotations/7.xml": make_voc("", WHOLE_PIXELS).replace(">cup<", ">1<")},
    )
    [record] = convert_export(tmp_path, "flickr30k", "--source", tmp_path)
    assert record["sentences"][0]["phrases"] == [
        {"span": [0, 5], "boxes": [CUP], "types": ["other"]}
    ]


def test_refer_reads_multiple_targets_negatives_and_combined_splits(tmp_path):
    instances = make_coco("COCO_train2014_000000000001.jpg")
    for annotation_id, annotation in enumerate(instances["annotations"]):
        annotation["id"] = annotation_id
    refs = [
        {"ann_id": ids, "image_id": 1, "split": split, "sentences": [{"sent": "it"}]}
        for ids, split in [([0, 1], "val"), ([-1], "val"), ([1], "testAB")]
    ]
    write_export(tmp_path, {"instances.json": instances, "grefs(unc).json": refs})
    phrases_by_split = {
        r["split"]: [s["phrases"][0] for s in r["sentences"]]
        for r in convert_export(tmp_path, "refer", "--source", tmp_path)
    }
    assert phrases_by_split.pop("val") == [
        {"span": [0, 2], "boxes": [CUP, SPOON]},
        {"span": [0, 2], "absent": True},
    ]
    expected_phrases = [{"span": [0, 2], "boxes": [SPOON], "region": 1}]
    assert phrases_by_split == {
        "testAB": expected_phrases,
        "testA": expected_phrases,
        "testB": expected_phrases,
    }


def test_visual_genome_corrects_listed_size_from_image(tmp_path):
    scene_object = {"object_id": 1, "x": 150, "y": 10, "w": 40, "h": 40, "name": "cup"}
    write_export(tmp_path, {
        "image_data.json": [{"image_id": 3, "width": 100, "height": 200}], "3.jpg": None,
        "objects.json": [{"image_id": 3, "objects": [scene_object]}],
        "relationships.json": [{"image_id": 3, "relationships": []}],
    })  # fmt: skip
    [record] = convert_export(tmp_path, "visual_genome", "--source", tmp_path, "--images", tmp_path)
    assert (record["width"], record["regions"][0]["box"]) == (200, [150, 10, 190, 50])


@pytest.mark.parametrize(
    ("name", "split"),
    [("finetune_refcoco_testA", "testA"), ("refcoco+_testB", "testB"), ("lvis_minival", "val")],
)
def test_mdetr_infers_evaluation_split_and_counts_skipped_boxes(tmp_path, name, split):
    image = {"id": 0, "file_name": "a.jpg", "width": 200, "height": 100, "caption": "a cup"}
    zero_area_annotation = {"image_id": 0, "bbox": [5, 5, 0, 9], "tokens_positive": [[2, 5]]}
    write_export(
        tmp_path, {f"{name}.json": {"images": [image], "annotations": [zero_area_annotation]}}
    )
    stderr = run_converter(
        "mdetr", "--source", tmp_path / f"{name}.json", "--out", tmp_path / "out"
    ).stderr
    assert "skipped 1 boxes with no area" in stderr
    assert read_jsonl(tmp_path / "out")[0]["split"] == split
