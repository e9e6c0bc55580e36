"""Import of external detectors' regions, features and scene graphs, and training on them."""

import base64
import json

import numpy as np
import pytest

from data_prep.candidates import normalise_image_key
from grounding_jax import Grounder, GroundingError
from tests import tiny
from tests.conftest import (
    read_jsonl,
    run_cli,
    run_cli_checked,
    run_converter,
    to_config_flags,
    write_jsonl,
)

BOXES = [[20, 20, 100, 120], [200, 50, 380, 190]]
SENTENCE = {"text": "a dog", "phrases": [{"span": [0, 5], "boxes": [BOXES[1]], "region": 1}]}
RECORD = {"id": "coco/42", "width": 400, "height": 200, "sentences": [SENTENCE]}
FEATURES = np.arange(12, dtype="<f4").reshape(2, 6)
FILE_FEATURE_OVERRIDES = {"features.visual": "file", "features.detector_queries": False}


@pytest.fixture
def annotations_path(tmp_path):
    regions = [
        {"box": box, "label": label} for box, label in zip(BOXES, ["cat", "dog"], strict=True)
    ]
    return write_jsonl(tmp_path / "a.jsonl", [RECORD | {"regions": regions, "image": "42.jpg"}])


def attach_candidates(converter, source, annotations_path, *options, output_path="sub/b.jsonl"):
    output_path = annotations_path.parent / output_path
    return run_converter(
        converter,
        "--source",
        source,
        "--annotations",
        annotations_path,
        "--out",
        output_path,
        *options,
    ), output_path


def make_row(image_id, boxes, features=FEATURES, size=(400, 200)):
    encoded = (base64.b64encode(np.asarray(x, "<f4")).decode() for x in (boxes, features))
    return "\t".join([*map(str, (image_id, *size, len(boxes))), *encoded])


def test_names_of_one_image_normalise_to_same_key():
    names = [42, "coco/42", "000000000042.JPG", r"C:\x\COCO_train2014_000000000042.jpg"]
    assert {normalise_image_key(name) for name in names} == {"42"}
    assert (
        len({normalise_image_key(name) for name in ("cat_1.jpg", "dog_1.jpg", "1", "0", "10")}) == 5
    )


def test_mattnet_detections_replace_regions(annotations_path, tmp_path):
    write_jsonl(
        annotations_path,
        [*read_jsonl(annotations_path), RECORD | {"id": 7, "regions": [{"box": BOXES[0]}] * 2}],
    )
    detections = [
        {"det_id": i, "image_id": image, "box": box, "category_name": name, "score": score}
        for i, (image, box, name, score) in enumerate(
            [
                (42, [1, 2, 30, 40], "cat", 0.7),
                (9, [0] * 4, "", 1),
                (42, [390, 0, 20, 9], "dog", 0.9),
            ]
        )
    ]
    (source := tmp_path / "dets.json").write_text(json.dumps(detections))
    result, output_path = attach_candidates("mattnet", source, annotations_path)
    first, second = read_jsonl(output_path)
    assert first["regions"] == [
        {"box": [390, 0, 400, 9], "label": "dog"},
        {"box": [1, 2, 31, 42], "label": "cat"},
    ]
    assert first["sentences"][0]["phrases"] == [{"span": [0, 5], "boxes": [BOXES[1]]}]
    assert first["image"] == str(tmp_path.resolve() / "42.jpg")
    assert second["regions"] == [] and "1 train records are not in" in result.stderr
    source.write_text(json.dumps(detections[1:2]))
    assert (
        "has none of the images" in attach_candidates("mattnet", source, annotations_path)[0].error
    )
    assert (
        "would overwrite"
        in attach_candidates("mattnet", source, annotations_path, output_path="a.jsonl")[0].error
    )


@pytest.mark.parametrize(
    ("names", "box", "message"),
    [
        ([("yard/1", "a/1.jpg"), ("park/1", "b/1.jpg")], [5, 5, 9, 9], "are both 1 in"),
        ([(1, "2.jpg")], [5, 5, 9, 9], "both its id and its image"),
        ([(1, None)], [0.1, 0.1, 0.5, 0.5], "normalised"),
        ([(1, None)], [500, 5, 9, 9], "outside its 400 x 200 frame"),
    ],
)
def test_ambiguous_or_invalid_detections_are_rejected(tmp_path, names, box, message):
    sentences = {"sentences": [{"text": "a dog"}]}
    records = [RECORD | sentences | {"id": name, "image": image} for name, image in names]
    (source := tmp_path / "d.json").write_text(
        json.dumps([{"image_id": i, "box": box} for i in (1, 2)])
    )
    assert (
        message
        in attach_candidates("mattnet", source, write_jsonl(tmp_path / "a.jsonl", records))[0].error
    )


def test_bottom_up_handles_wide_truncated_and_duplicate_rows(annotations_path, tmp_path):
    wide_features = np.random.default_rng(0).random(
        (2, 20_000), "f4"
    )  # Exceeds csv.field_size_limit.
    complete_row = make_row(
        42, [[0, 0, 50, 50], [100, 25, 190, 95]], wide_features, size=(200, 100)
    )
    rows = [
        make_row(1, BOXES),
        complete_row[:-7],
        complete_row[:30],
        "",
        complete_row,
        make_row(42, BOXES, wide_features),
    ]
    (source := tmp_path / "a.tsv").write_bytes("\r\n".join(rows).encode())
    result, output_path = attach_candidates("bottom_up", source, annotations_path)
    [record] = read_jsonl(output_path)
    assert [region["box"] for region in record["regions"]] == [[0, 0, 100, 100], BOXES[1]]
    np.testing.assert_array_equal(np.load(output_path.parent / record["features"]), wide_features)
    assert f"2 rows that are cut off or damaged, the first at {source}:2" in result.stderr
    assert "1 rows that repeat" in result.stderr


@pytest.fixture
def annotations_with_features(annotations_path, tmp_path):
    (source := tmp_path / "a.tsv").write_text(make_row(42, BOXES))
    return attach_candidates("bottom_up", source, annotations_path)[1]


def test_features_for_existing_boxes_preserve_targets(annotations_with_features, annotations_path):
    [before], [after] = read_jsonl(annotations_path), read_jsonl(annotations_with_features)
    assert (after["regions"], after["sentences"]) == (before["regions"], before["sentences"])


@pytest.fixture
def graph_directory(tmp_path):
    prediction = {  # The aspect ratio is 2:1, so this frame is 1000 x 500.
        "bbox": [[500, 125, 950, 475], [900, 0, 1000, 50], [50, 50, 250, 300]],
        "bbox_labels": [2, 1, 1],
        "bbox_scores": [0.9, 0.2, 0.8],
        "rel_pairs": [[1, 0], [0, 2], [2, 0]],
        "rel_labels": [1, 1, 1],
        "rel_scores": [0.9, 0.5, 0.1],
    }
    info = {
        "idx_to_files": ["x/1.jpg", "x/42.jpg"],
        "ind_to_classes": ["__background__", "cat", "dog"],
    }
    (tmp_path / "custom_prediction.json").write_text(json.dumps({"1": prediction}))
    (tmp_path / "custom_data_info.json").write_text(json.dumps(info))
    return tmp_path


def test_scene_graph_benchmark_gives_regions_and_relations(graph_directory, annotations_path):
    [record] = read_jsonl(
        attach_candidates(
            "scene_graph_benchmark", graph_directory, annotations_path, "--relations", 2
        )[1]
    )
    assert record["regions"][::2] == [
        {"box": BOXES[1], "label": "dog"},
        {"box": BOXES[0], "label": "cat"},
    ]
    assert record["relations"] == [[0, 2], [1, 0]]


def test_relations_are_remapped_to_regions_with_features(
    graph_directory, annotations_with_features
):
    [record] = read_jsonl(
        attach_candidates(
            "scene_graph_benchmark",
            graph_directory,
            annotations_with_features,
            output_path="c.jsonl",
        )[1]
    )
    assert record == read_jsonl(annotations_with_features)[0] | {
        "relations": [[1, 0], [0, 1]],
        "image": record["image"],
    }


@pytest.mark.slow
def test_paper_model_trains_and_predicts_on_features_from_files(
    annotations_with_features, image_file, tmp_path
):
    data, workdir, output_path = (tmp_path / name for name in ("data", "run", "out.jsonl"))
    config = (
        "--config",
        "dga_paper",
        *to_config_flags(
            FILE_FEATURE_OVERRIDES, tiny.get_model_overrides("dga"), {"train.steps": 1}
        ),
    )
    run_cli_checked("prepare", annotations_with_features, *config, "--out", data)
    run_cli_checked("train", *config, "--data", data, "--workdir", workdir)
    run_cli_checked(
        "predict", annotations_with_features, "--model", workdir, "--out", output_path, "--top-k", 2
    )
    grounder, image = Grounder(workdir), np.zeros((200, 400, 3), np.uint8)

    def compute_scores(features):
        scene = grounder.encode(image, boxes=BOXES, features=features)
        return [g.score for g in grounder.ground(scene, "a dog", top_k=2)]

    predicted = [g["score"] for g in read_jsonl(output_path)[0]["sentences"][0]["groundings"]]
    assert compute_scores(FEATURES) == pytest.approx(predicted) != compute_scores(-FEATURES)
    with pytest.raises(GroundingError, match="is 5; expected 6"):
        compute_scores(FEATURES[:, :5])
    assert (
        "needs regions and their features"
        in run_cli("ground", image_file, "a", "--model", workdir).error
    )


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (FEATURES * [[1], [np.nan]], "region 1 contain NaN"),
        (FEATURES + 1e6, "above 65,504"),
        (FEATURES[:1], "each of the 2 regions"),
        (np.array([[print]] * 2), "not a complete numeric .npy file"),
    ],
)
def test_invalid_features_are_reported(annotations_with_features, features, message):
    np.save(
        annotations_with_features.parent / read_jsonl(annotations_with_features)[0]["features"],
        features,
    )
    config = "--config", "dga_paper", *to_config_flags(FILE_FEATURE_OVERRIDES)
    error = run_cli(
        "prepare",
        annotations_with_features,
        *config,
        "--out",
        annotations_with_features.parent / "data",
    ).error
    assert "b.jsonl:1: " in error and ".npy" in error and message in error
