import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.conftest import (
    read_jsonl,
    run_cli,
    run_cli_checked,
    run_converter,
    to_config_flags,
    write_jsonl,
)

XML = """<annotation><size><width>200</width><height>100</height></size>
<object><name>1</name><name>2</name>
  <bndbox><xmin>1</xmin><ymin>11</ymin><xmax>50</xmax><ymax>100</ymax></bndbox></object>
<object><name>2</name>
  <bndbox><xmin>61</xmin><ymin>1</ymin><xmax>70</xmax><ymax>9</ymax></bndbox></object>
<object><name>3</name><scene>1</scene><nobndbox>0</nobndbox></object></annotation>"""
CAPTIONS = (
    "[/EN#1/people A man] and [/EN#2/people/other a man] at [/EN#3/scene the beach] .\r\n\r\n"
    "It rains .\r\n"
)


@pytest.fixture
def flickr_directory(tmp_path):
    for directory in ("Sentences", "Annotations", "photos"):
        (tmp_path / directory).mkdir()
    for name, split in enumerate(["train", "val", "test"]):
        (tmp_path / f"{split}.txt").write_text(f"{name}\n")
        (tmp_path / f"Sentences/{name}.txt").write_bytes(CAPTIONS.encode("utf-8-sig"))
        (tmp_path / f"Annotations/{name}.xml").write_text(XML)
    Image.new("RGB", (20, 10)).save(tmp_path / "photos/1.JPG")
    return tmp_path


def test_flickr30k_converts_phrases_and_boxes(flickr_directory):
    result = run_converter(
        "flickr30k", "--source", flickr_directory, "--out", flickr_directory / "a.jsonl"
    )
    assert "val: 1 images, 2 sentences, 2 boxed phrases" in result.stdout
    phrases = [
        {"span": [0, 5], "boxes": [[0, 10, 50, 100]], "types": ["people"]},
        {
            "span": [10, 15],
            "boxes": [[0, 10, 50, 100], [60, 0, 70, 9]],
            "types": ["people", "other"],
        },
        {"span": [19, 28], "types": ["scene"]},
    ]
    assert read_jsonl(flickr_directory / "a.jsonl")[0] == {
        "id": "flickr30k/0",
        "split": "train",
        "width": 200,
        "height": 100,
        "sentences": [
            {"text": "A man and a man at the beach .", "phrases": phrases},
            {"text": "It rains .", "phrases": []},
        ],
    }


def test_flickr30k_converts_captions_to_expressions(flickr_directory):
    run_converter(
        "flickr30k",
        "--source",
        flickr_directory,
        "--as-expressions",
        "--out",
        flickr_directory / "a.jsonl",
    )
    expected_phrase = {"span": [0, 28], "boxes": [[0, 10, 50, 100]], "types": ["people"]}
    assert read_jsonl(flickr_directory / "a.jsonl")[0]["sentences"] == [
        {"text": "A man and a man at the beach", "phrases": [expected_phrase]}
    ]


@pytest.fixture
def clothing_dataset(flickr_directory):
    objects = "".join(
        f"<object><name>{chain}</name><bndbox><xmin>{x + 1}</xmin><ymin>1</ymin>"
        f"<xmax>{x + 40}</xmax><ymax>90</ymax></bndbox></object>"
        for chain, x in [(1, 0), (2, 20), (3, 100), (3, 150)]
    )
    for name in "012":
        (flickr_directory / f"Annotations/{name}.xml").write_text(
            f"{XML.split('<object>')[0]}{objects}</annotation>"
        )
        (flickr_directory / f"Sentences/{name}.txt").write_text(
            "[/EN#1/people A man] in [/EN#2/clothing his red hat] .\n"
            "[/EN#3/animals Two dogs] play ."
        )
    return flickr_directory


def test_expression_keeps_mention_boxes(clothing_dataset):
    output_path = clothing_dataset / "a.jsonl"
    run_converter(
        "flickr30k", "--source", clothing_dataset, "--as-expressions", "--out", output_path
    )
    sentence = read_jsonl(output_path)[0]["sentences"][0]
    mentions = sentence["phrases"][0]["mentions"]
    actual = [
        (sentence["text"][slice(*mention["span"])], mention["box"][0]) for mention in mentions
    ]
    assert actual == [("red hat", 20), ("man", 0)]


def test_flickr30k_converts_captions_to_queries(clothing_dataset):
    output_path = clothing_dataset / "a.jsonl"
    run_converter("flickr30k", "--source", clothing_dataset, "--as-questions", "--out", output_path)
    val = read_jsonl(output_path)[1]
    assert [region["label"] for region in val["regions"]] == ["person in red", "dog", "dog"]
    queries = {}
    [plural] = [
        sentence
        for sentence in val["sentences"]
        if sentence["phrases"][0]["types"] == ["written_plural"]
    ]
    assert len(plural["phrases"][0]["boxes"]) == 2
    for sentence in (sentence for sentence in val["sentences"] if sentence is not plural):
        [phrase] = sentence["phrases"]
        name = sentence["text"][slice(*phrase["mentions"][-1]["span"])]
        queries[phrase["types"][0], name] = sentence["text"], phrase["boxes"][0][0]
    assert (queries["noun", "hat"], queries["description", "red hat"]) == (
        ("hat", 20),
        ("red hat", 20),
    )
    assert queries["caption", "man"] == ("A man in his red hat", 0)
    assert " the hat" in queries["noun_in_request", "hat"][0] and len(queries) == 7


def test_records_without_image_are_skipped_and_counted(flickr_directory):
    output_path = flickr_directory / "a.jsonl"
    result = run_converter(
        "flickr30k",
        "--source",
        flickr_directory,
        "--images",
        flickr_directory / "photos",
        "--out",
        output_path,
    )
    assert "skipped 2 records" in result.stderr
    assert [record["image"] for record in read_jsonl(output_path)] == ["photos/1.JPG"]


def test_images_in_other_evaluation_split_are_held_out(flickr_directory):
    other_records = [{"id": f"flickr30k/{n}", "split": "test", "sentences": []} for n in (0, 1)]
    output_path, other_path = (
        flickr_directory / "a.jsonl",
        write_jsonl(flickr_directory / "other.jsonl", other_records),
    )
    result = run_converter(
        "flickr30k", "--source", flickr_directory, "--hold-out", other_path, "--out", output_path
    )
    assert "held out 1 training records" in result.stderr
    assert [record["split"] for record in read_jsonl(output_path)] == ["val", "test"]


def test_failed_conversion_preserves_existing_output(flickr_directory):
    output_path = flickr_directory / "a.jsonl"
    assert (
        run_converter("flickr30k", "--source", flickr_directory, "--out", output_path).exit_code
        == 0
    )
    expected = output_path.read_text()
    (flickr_directory / "Annotations/2.xml").write_text(XML[:90])
    assert (
        "2.xml: not XML"
        in run_converter("flickr30k", "--source", flickr_directory, "--out", output_path).error
    )
    assert (
        "Entities is needed"
        in run_converter(
            "flickr30k", "--source", flickr_directory / "photos", "--out", output_path
        ).error
    )
    assert output_path.read_text() == expected


@pytest.fixture
def refer_directory(tmp_path):
    instances = {
        "images": [{"id": 7, "file_name": "COCO_train2014_7.jpg", "width": 64, "height": 48}],
        "annotations": [
            {"id": 70, "image_id": 7, "category_id": 1, "bbox": [1, 2, 10, 20]},
            {"id": 71, "image_id": 7, "category_id": 1, "bbox": [5, 5, 0, 9]},
            {"id": 72, "image_id": 7, "category_id": 18, "bbox": [30, 4, 20, 30.5]},
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
    }
    ref = {"image_id": 7, "file_name": "COCO_train2014_7_1.jpg", "split": "testA"}
    refs = [
        ref | {"ann_id": 72, "sentences": [{"raw": "Right dog!", "sent": "right dog"}]},
        ref | {"ann_id": 70, "sentences": []},
        ref | {"ann_id": 70, "sentences": [{"sent": "man"}], "split": "test"},
    ]
    (tmp_path / "instances.json").write_text(json.dumps(instances))
    (tmp_path / "refs(umd).p").write_bytes(pickle.dumps(refs, protocol=0))
    return tmp_path


def test_refer_converts_regions_sentences_and_splits(refer_directory):
    assert (
        run_converter(
            "refer", "--source", refer_directory, "--out", refer_directory / "a.jsonl"
        ).exit_code
        == 0
    )
    first, second = read_jsonl(refer_directory / "a.jsonl")
    phrase = {"span": [0, 9], "boxes": [[30, 4, 50, 34.5]], "region": 1}
    assert (first["id"], first["split"], second["split"]) == ("coco/7", "testA", "test")
    assert first["sentences"] == [{"text": "right dog", "phrases": [phrase]}]
    assert [region["label"] for region in first["regions"]] == ["person", "dog"]


def test_refer_requires_split_by_for_multiple_schemes(refer_directory):
    (refer_directory / "refs(google).p").write_bytes((refer_directory / "refs(umd).p").read_bytes())
    command = "refer", "--source", refer_directory, "--out", refer_directory / "a.jsonl"
    assert "--split-by with one of google, umd" in run_converter(*command).error
    assert (
        "no split scheme 'unc', only google, umd"
        in run_converter(*command, "--split-by", "unc").error
    )
    assert run_converter(*command, "--split-by", "UMD").exit_code == 0


def test_pickle_cannot_execute_code(refer_directory):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(refer_directory / "made"),)

    (refer_directory / "refs(umd).p").write_bytes(pickle.dumps([MkdirOnUnpickle()]))
    assert (
        "only plain data"
        in run_converter(
            "refer", "--source", refer_directory, "--out", refer_directory / "a.jsonl"
        ).error
    )
    assert not (refer_directory / "made").exists()


@pytest.mark.parametrize("name", ["dga_paper", "dign_paper"])
@pytest.mark.slow
def test_referit_converts_and_trains_both_paper_models(tmp_path, encoders, name):

    contents = {
        "bbox": {"5_1": [0, 0, 39, 29], "5_2": [10, 10, 10, 19]},
        "imsize": {"5.jpg": [40, 30]},
        "query_train": {"5_1": ["sky", "ciel très bleu"], "5_2": ["pole", " "]},
        "query_trainval": {"5_1": ["sky"]},
    }
    for part, content in contents.items():
        (tmp_path / f"referit_{part}.json").write_text(json.dumps(content, ensure_ascii=False))
    Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 9).save(tmp_path / "5.jpg")
    output_path, data = tmp_path / "a.jsonl", tmp_path / "data"
    assert (
        "skipped 1 blank"
        in run_converter(
            "referit", "--source", tmp_path, "--images", tmp_path, "--out", output_path
        ).stderr
    )
    [record] = read_jsonl(output_path)
    assert [(s["text"], s["phrases"][0]["boxes"]) for s in record["sentences"]] == [
        ("sky", [[0, 0, 40, 30]]),
        ("ciel très bleu", [[0, 0, 40, 30]]),
        ("pole", [[10, 10, 11, 20]]),
    ]
    options = to_config_flags(encoders, tiny.get_model_overrides(name), {"train.steps": 2})
    if name == "dga_paper":
        options += to_config_flags({"inputs.text": "encoder"})
    run_cli_checked("prepare", output_path, "--config", name, "--out", data, *options)
    run_cli_checked(
        "train", "--config", name, "--data", data, "--workdir", tmp_path / "run", *options
    )
    report = run_cli(
        "evaluate", "--model", tmp_path / "run", "--data", data, "--split", "train", "--json"
    ).json
    assert (report["count"], report["checkpoint"]) == (3, "newest, step 2")


def resolve_expression(words, regions):
    """Returns the indices of the `regions` that match a `shapes` expression, by label and box."""

    def compute_doubled_centre(index):
        x1, y1, x2, y2 = regions[index]["box"]
        return x1 + x2, y1 + y2

    def has_relation(relation, a, b):
        (ax, ay), (bx, by) = compute_doubled_centre(a), compute_doubled_centre(b)
        return {
            "above": ax == bx and ay < by,
            "below": ax == bx and ay > by,
            "left": ay == by and ax < bx,
            "right": ay == by and ax > bx,
        }[relation]

    first, *rest = words
    name = [
        word
        for word in first
        if word not in ("that", "is", "of", "above", "below", "left", "right")
    ]
    matching_indices = [
        i for i, region in enumerate(regions) if set(name) <= set(region["label"].split())
    ]
    if not rest:
        return matching_indices
    relation = first[-2] if first[-1] == "of" else first[-1]
    return [
        a
        for a in matching_indices
        if any(has_relation(relation, a, b) for b in resolve_expression(rest, regions))
    ]


def test_shapes_expression_has_unique_target_and_requires_every_hop(shapes):
    seen = set()
    for record in read_jsonl(shapes):
        image = Image.open(shapes.parent / record["image"])
        for sentence in record["sentences"]:
            parts = [part.split() for part in sentence["text"].split("the ")[1:]]
            [phrase] = sentence["phrases"]
            seen.add((len(parts) - 1, *phrase["types"]))
            assert resolve_expression(parts, record["regions"]) == [phrase["region"]]
            assert all(
                len(resolve_expression(parts[:end], record["regions"])) > 1
                for end in range(1, len(parts))
            )
            if len(parts) == 3:
                count_word = sentence["text"].count
                direction = (
                    count_word("right") - count_word("left"),
                    count_word("below") - count_word("above"),
                )
                projections = [
                    np.dot(np.add(r["box"][:2], r["box"][2:]), direction) for r in record["regions"]
                ]
                candidates = resolve_expression(parts[:1], record["regions"])
                assert sum(projections[i] >= projections[phrase["region"]] for i in candidates) > 1
            x1, y1, x2, y2 = phrase["boxes"][0]
            assert image.getpixel(((x1 + x2) / 2, (y1 + y2) / 2)) != (255, 255, 255)
    assert seen == {(0, "no_hop"), (1, "one_hop"), (2, "two_hops")}
