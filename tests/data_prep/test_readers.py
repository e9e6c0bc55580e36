"""Readers of external datasets (TFDS RefCOCO, ODVG, Visual Genome, GQA), on minimal files."""

import json

import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from tests.conftest import read_jsonl, run_cli_checked, run_converter, write_jsonl


def convert_dataset(converter, source, *options):
    output_path = (source if source.is_dir() else source.parent) / "out.jsonl"
    result = run_converter(converter, "--source", source, "--out", output_path, *options)
    assert result.exit_code == 0, result.stderr
    return read_jsonl(output_path), result.stderr


def get_conversion_error(converter, source):
    return run_converter(converter, "--source", source, "--out", source.parent / "no.jsonl").error


def get_phrase_boxes(sentence):
    return [(sentence["text"][slice(*p["span"])], p["boxes"]) for p in sentence["phrases"]]


@pytest.fixture
def ref_coco_example(tmp_path, monkeypatch):
    """Returns an example serialised by TFDS with the features that its builder declares."""
    from tensorflow_datasets.datasets.ref_coco.ref_coco_dataset_builder import Builder

    # Its serialiser would import TensorFlow, only for the name of a type.
    monkeypatch.setattr(tfds.features.TensorInfo, "dtype", property(lambda info: info.np_dtype))

    class BuilderStub:
        dataset_info_from_configs = staticmethod(lambda features, **_: features)

    def build_object(label, *yxyx):
        return {
            "id": label,
            "area": 1,
            "bbox": tfds.features.BBox(*map(float, yxyx)),
            "label": label,
        }

    def build_refexps(*texts):
        return [{"refexp_id": 1, "raw": text} for text in texts]

    Image.new("RGB", (200, 100)).save(image_path := tmp_path / "photo.jpg")
    coco_annotations = [
        build_object(1, 0.5, 0.5, 0.5, 0.9),
        build_object(18, 0.1, 0.2, 0.5, 0.6),
        build_object(90, 0, 0, 1, 0.5),
    ]
    objects = [
        coco_annotations[2]
        | {
            "gt_box_index": 2,
            "mask": image_path,
            "refexp": build_refexps("Brush", " a café brush "),
        },
        coco_annotations[1]
        | {"gt_box_index": 1, "mask": image_path, "refexp": build_refexps("left dog")},
    ]
    example = {"image": image_path, "image/id": 42}
    return Builder._info(BuilderStub).serialize_example(
        example | {"objects": objects, "coco_annotations": coco_annotations}
    )


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_ref_coco_reads_shards_and_rejects_incomplete_ones(tmp_path, ref_coco_example, file_format):
    path = tmp_path / f"ref_coco-validation.{file_format}-00000-of-00001"
    writer = (
        RecordWriter(str(path)) if file_format == "tfrecord" else ArrayRecordWriter(str(path), "")
    )
    for _ in range(2):
        writer.write(ref_coco_example)
    writer.close()
    [record, duplicate], _ = convert_dataset("ref_coco", tmp_path)
    dog, brush = [40, 10, 120, 50], [0, 0, 100, 100]
    assert record == duplicate and (record["id"], record["split"]) == ("coco/42", "val")
    assert record["regions"] == [
        {"box": dog, "label": "dog"},
        {"box": brush, "label": "toothbrush"},
    ]
    assert [(*get_phrase_boxes(s)[0], s["phrases"][0]["region"]) for s in record["sentences"]] == [
        ("Brush", [brush], 1),
        ("a café brush", [brush], 1),
        ("left dog", [dog], 0),
    ]
    assert Image.open(tmp_path / record["image"]).size == (200, 100)

    path.write_bytes(path.read_bytes()[:200])
    assert f"{path}: is cut off" in get_conversion_error("ref_coco", tmp_path)
    path.rename(str(path)[:-1] + "2")
    assert "1 of the 2 shards of validation" in get_conversion_error("ref_coco", tmp_path)


BOX_A, BOX_B = [0, 0, 10, 10], [20, 20, 40, 40]


def build_odvg_line(caption, *regions, filename="a/1.jpg"):
    grounding = {"caption": caption, "regions": regions}
    return {"filename": filename, "height": 50, "width": 60, "grounding": grounding}


def test_odvg_converts_phrases_and_spans(tmp_path):
    lines = [
        build_odvg_line(
            "a man and a man wave his hats",
            {
                "bbox": BOX_B,
                "phrase": ["a man", "his"],
                "tokens_positive": [[21, 24], [10, 11], [12, 15]],
            },
            {"bbox": [BOX_A, BOX_B], "phrase": "hats", "tokens_positive": [[25, 29]]},
        ),
        build_odvg_line("A woman, a Man.", {"bbox": BOX_A, "phrase": "man"}),
        build_odvg_line("rain", filename="b/1.jpg"),
    ]
    for directory in "ab":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "1.jpg").touch()
    path = write_jsonl(tmp_path / "vg.json", lines)
    [first, second], _ = convert_dataset("odvg", path, "--images", tmp_path, "--split", "val")
    assert [get_phrase_boxes(sentence) for sentence in first["sentences"]] == [
        [("a man", [BOX_B]), ("his", [BOX_B]), ("hats", [BOX_A, BOX_B])],
        [("Man", [BOX_A])],
    ]
    assert first["sentences"][0]["phrases"][0]["span"] == [10, 15]
    assert (second["image"], second["split"], second["sentences"][0]["phrases"]) == (
        "b/1.jpg",
        "val",
        [],
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            build_odvg_line("a man and a man", {"bbox": BOX_A, "phrase": "man"}),
            "not in the caption exactly once",
        ),
        (build_odvg_line("a", {"bbox": [9, 9, 5, 5], "phrase": "a"}), "xywh"),
        ({"filename": "1.jpg", "detection": {}}, "width: Field required"),
    ],
)
def test_invalid_odvg_line_is_reported(tmp_path, line, message):
    error = get_conversion_error(
        "odvg", write_jsonl(tmp_path / "vg.json", [build_odvg_line("rain"), line])
    )
    assert "vg.json:2: " in error and message in error


def test_odvg_box_with_zero_area_is_skipped(tmp_path):
    line = build_odvg_line("hats", {"bbox": [[5, 5, 5, 9], BOX_A], "phrase": "hats"})
    [record], stderr = convert_dataset("odvg", write_jsonl(tmp_path / "vg.json", [line]))
    assert get_phrase_boxes(record["sentences"][0]) == [("hats", [BOX_A])]
    assert "skipped 1 boxes with no area" in stderr and "vg.json:1" in stderr


def test_coco_image_in_odvg_can_be_held_out(tmp_path):
    other_path = write_jsonl(
        tmp_path / "other.jsonl", [{"id": "coco/42", "split": "val", "sentences": []}]
    )
    lines = [
        build_odvg_line("rain", filename=f"COCO_train2014_0000000000{n}.jpg") for n in (42, 43)
    ]
    records, _ = convert_dataset(
        "odvg", write_jsonl(tmp_path / "vg.json", lines), "--hold-out", other_path
    )
    assert [record["id"] for record in records] == ["coco/43"]


def build_object(x, **fields):
    return {"x": x, "y": 0, "w": 10, "h": 10, **fields}


@pytest.fixture
def genome_directory(tmp_path):
    man, hat = build_object(0, object_id=1, name="Man"), build_object(45, object_id=7, name="hat")
    objects = [
        build_object(0, object_id=1, names=["Man"]),
        build_object(45, object_id=2, names=["hat"], merged_object_ids=[7]),
    ]
    triples = [(man, "WEARS", hat), (man, "near", build_object(20, object_id=9, name="dog"))]
    relationships = [{"subject": s, "predicate": p, "object": o} for s, p, o in triples]
    for name, item in [
        ("image_data", {"width": 50, "height": 40, "coco_id": None}),
        ("objects", {"objects": [*objects, build_object(70, object_id=3, names=["outside"])]}),
        ("relationships", {"relationships": relationships}),
    ]:
        (tmp_path / f"{name}.json").write_text(json.dumps([item | {"image_id": 5}]), "utf-8-sig")
    return tmp_path


def test_visual_genome_converts_objects_and_relations(genome_directory):
    [record], warnings = convert_dataset("visual_genome", genome_directory)
    assert [region["label"] for region in record["regions"]] == ["man", "hat", "dog"]
    assert record["relations"] == [[0, 1], [0, 2]] and "left out 1 objects" in warnings
    assert [s["text"] for s in record["sentences"]] == ["man wears hat", "man near dog"]
    assert get_phrase_boxes(record["sentences"][0]) == [
        ("man", [BOX_A]),
        ("hat", [[45, 0, 50, 10]]),
    ]
    run_cli_checked(
        "prepare",
        genome_directory / "out.jsonl",
        "--config",
        "dga_labels",
        "--out",
        genome_directory / "data",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"image_id": 6, "objects": []}]', "differ at image 6"),
        (b"[]", "differ at image 5"),
        (b'[{"image_id": 5, "objects": [{"x": 1}]}]', "item 0: objects[0].y: Field required"),
        (b'[{"image_id": 5, "obj', "objects.json:1: not JSON at column 18"),
        (b"", "objects.json:1: not JSON"),
        (b"{}", "must hold one JSON list"),
        ("[]".encode("utf-16"), "objects.json:1: not UTF-8"),
    ],
)
def test_invalid_visual_genome_file_is_reported(genome_directory, content, message):
    (genome_directory / "objects.json").write_bytes(content)
    assert message in get_conversion_error("visual_genome", genome_directory)


def test_gqa_converts_scene_graphs_and_skips_ambiguous_sentences(tmp_path):
    def build_relations(*pairs):
        return [{"name": name, "object": key} for name, key in pairs]

    objects = {
        "a": build_object(
            0,
            name="cat",
            relations=build_relations(("to the left of", "b"), ("on", "b"), ("by", "z")),
        ),
        "b": build_object(10, name="mat", relations=build_relations(("near", "c"), ("near", "d"))),
        **{key: build_object(20, name="cup", attributes=["red"], relations=[]) for key in "cd"},
    }
    graphs = {"77": {"width": 50, "height": 40, "objects": objects}}
    (tmp_path / "val_sceneGraphs.json").write_text(json.dumps(graphs))
    [record], warnings = convert_dataset("gqa", tmp_path)
    assert (record["id"], record["split"]) == ("visual_genome/77", "val")
    assert [s["text"] for s in record["sentences"]] == ["cat on mat", "cat to the left of mat"]
    assert record["relations"] == [[0, 1], [1, 2], [1, 3]] and "2 sentences that fit" in warnings


def test_out_of_bounds_odvg_span_is_clipped(tmp_path):
    source = write_jsonl(
        tmp_path / "a.json", [build_odvg_line("a", {"bbox": BOX_A, "tokens_positive": [[0, 5]]})]
    )
    assert run_converter("odvg", "--source", source, "--out", tmp_path / "out.jsonl").exit_code == 0
    assert read_jsonl(tmp_path / "out.jsonl")[0]["sentences"][0]["phrases"][0]["span"] == [0, 1]
