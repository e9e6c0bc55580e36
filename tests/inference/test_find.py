"""`Grounder.find`: NMS, class lists, tiling, masks, set metrics and threshold calibration."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder, Grounding, GroundingError
from grounding_jax.cli import arguments
from grounding_jax.evaluation.sets import SetMetricAccumulator
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.class_queries import ClassQuery
from grounding_jax.inference.detection import ObjectDetector
from grounding_jax.inference.phrases import parse_sentence
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops import masks, tiling
from grounding_jax.text import class_lists
from tests.conftest import run_cli, run_cli_checked


@pytest.fixture(scope="module")
def grounder(dga_run):
    return Grounder(dga_run)


def patch_text_detection(monkeypatch, detect_boxes):
    """Replaces the model with `detect_boxes(source, text)`, which returns (box, score) pairs.

    `source` is None for a scene on the host.
    """

    def detect_with_text(_, plan, scenes, cutoffs):
        return [
            Candidates.from_rows(
                [
                    (index, box, score)
                    for index, query in enumerate(plan.selector.queries)
                    for box, score in detect_boxes(source, query.sentence.text)
                    if score >= cutoffs[index]
                ]
            )
            for source in getattr(scenes, "sources", [None])
        ]

    monkeypatch.setattr(ObjectDetector, "_detect_with_text", detect_with_text)


def test_find_returns_each_object_above_the_threshold_once(grounder, image_file):
    scene = grounder.encode(image_file)
    predictions = grounder.find(scene, " circles", threshold=0)
    boxes, scores = (
        np.array([prediction.box for prediction in predictions]),
        [prediction.score for prediction in predictions],
    )
    assert len(predictions) > 1 and scores == sorted(scores, reverse=True)
    assert (box_ops.iou(boxes[:, None], boxes) > 0.5).sum() == len(predictions)
    assert {(prediction.label, prediction.span, prediction.mask) for prediction in predictions} == {
        ("circles", (1, 8), None)
    }
    assert grounder.find(scene, " circles", threshold=scores[1]) == [
        prediction for prediction in predictions if prediction.score >= scores[1]
    ]
    assert grounder.find(scene, "circles", threshold=1) == []
    assert grounder.find([scene, image_file], " circles", threshold=0)[1][0].box == pytest.approx(
        predictions[0].box, abs=0.02
    )


def test_nms_applies_across_classes_and_class_ids_follow_input_order(
    grounder, image_file, monkeypatch
):
    pytest.importorskip("supervision")
    detections_by_text = {
        "cup": [((0, 0, 50, 50), 0.6), ((100, 0, 150, 50), 0.7), ((0, 100, 9, 109), 0.1)],
        "a silver spoon": [((2, 0, 50, 50), 0.9)],
    }
    patch_text_detection(monkeypatch, lambda _, text: detections_by_text.get(text, []))
    predictions = grounder.find(
        image_file, classes={"fork": "fork", "cup": "cup", "spoon": "a silver spoon"}
    )
    assert [(prediction.label, prediction.score) for prediction in predictions] == [
        ("spoon", 0.9),
        ("cup", 0.7),
    ]
    assert predictions.to_supervision().class_id.tolist() == [2, 1]
    assert grounder.find(image_file, ["fork", "cup"]).to_supervision().class_id.tolist() == [1, 1]
    assert [
        len(prediction)
        for prediction in grounder.find([image_file] * 2, ["fork", "cup"]).to_supervision()
    ] == [
        0,
        2,
    ]


def test_nms_across_classes_keeps_distinct_overlapping_objects(grounder, image_file, monkeypatch):
    cat, couch = (10, 10, 90, 90), (0, 0, 100, 100)
    detections_by_text = {
        "cat": [(cat, 0.9)],
        "dog": [((11, 10, 90, 90), 0.7)],
        "couch": [(couch, 0.55)],
    }
    patch_text_detection(monkeypatch, lambda _, text: detections_by_text[text])
    assert [
        prediction.label for prediction in grounder.find(image_file, classes=[*detections_by_text])
    ] == ["cat", "couch"]
    predictions = grounder.find(
        image_file, classes=[*detections_by_text], threshold={"cat": 0.95, None: 0.6}
    )
    assert [prediction.label for prediction in predictions] == ["dog"]


@pytest.mark.parametrize("order", [1, -1])
def test_more_specific_class_takes_precedence_above_its_threshold(
    grounder, image_file, monkeypatch, order
):
    boxes = [(x, 0, x + 40, 90) for x in (0, 50, 100)]
    detections_by_text = {
        "people": [(box, 0.95) for box in boxes],
        "a person in a vest": [((0, 0, 40, 60), 0.6), (boxes[1], 0.7), (boxes[2], 0.3)],
        "person in a red vest": [(boxes[1], 0.55)],
    }
    patch_text_detection(monkeypatch, lambda _, text: detections_by_text[text])
    predictions = grounder.find(image_file, classes=[*detections_by_text][::order])
    assert [(prediction.label, prediction.box[0]) for prediction in predictions] == [
        *zip(detections_by_text, (100, 0, 50), strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "other_name", "expected"),
    [
        ("a red car", "cars", True),
        ("person wearing a vest", "person", True),
        ("man holding cup", "men", True),
        ("a tall building", "building", True),
        ("a cat on a couch", "couch", False),
        ("car door", "car", False),
        ("hot dog", "dog", False),
        ("the dogs", "a dog", False),
    ],
)
def test_is_more_specific_compares_class_names(name, other_name, expected):
    assert (
        class_lists.parse_semantics(name).is_more_specific(class_lists.parse_semantics(other_name))
        == expected
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cat, remote, couch", "cat|remote|couch"),
        ("forklift,pallet", "forklift|pallet"),
        ("cat . remote .", "cat|remote"),
        ("a cat. a remote control.", "a cat|a remote control"),
        ("a man in a red vest . dog", "a man in a red vest|dog"),
        ("cats, dogs, and a building", "cats|dogs|a building"),
        ("orange, apple or pear; cup", "orange|apple|pear|cup"),
        ("cups and bottles", "cups|bottles"),
        ("all the forklifts and the wine glass", "all the forklifts|the wine glass"),
        ("a cat or a dog", "a cat|a dog"),
        *[
            (text, text)
            for text in (
                "a small, red, shiny ball",
                "man, far left",
                "woman, wearing a hat",
                "the dog, on the couch",
                "St. Bernard",
                "a 1.5 litre bottle.",
                "salt and pepper",
                "orange and white cats",
                "red cups and bottles",
                "a man in a hat and gloves",
                ".",
            )
        ],
    ],
)
def test_split_class_list_splits_only_lists(text, expected):
    assert (
        "|".join(text[start:end] for start, end in class_lists.split_class_list(text)) == expected
    )


def test_list_text_detects_the_objects_of_each_name(grounder, dga_run, image_file, monkeypatch):
    detections_by_text = {
        name: [((x, 0, x + 9, 9), 0.9)] for name, x in [("cat", 0), ("cup", 20), ("dog", 40)]
    }
    patch_text_detection(monkeypatch, lambda _, text: detections_by_text.get(text, []))
    predictions = grounder.find(image_file, "cat, cup")
    assert [(prediction.label, prediction.span) for prediction in predictions] == [
        ("cat", (0, 3)),
        ("cup", (5, 8)),
    ]
    assert [
        prediction.label for prediction in grounder.find(image_file, classes={"pet": "cat, dog"})
    ] == ["pet"] * 2
    options = "--model", dga_run, "--json", "--threshold", "cup=0.95"
    printed_predictions = run_cli("find", image_file, "cat . cup .", "dog", *options).json
    assert [prediction["label"] for prediction in printed_predictions] == ["cat", "dog"]


@pytest.mark.parametrize(
    "command_line",
    [
        "find a.jpg cup --threshold 0.2 --threshold 0.3",
        "find a.jpg cup --threshold cup=0.2 --threshold cup=0.3",
        "ground a.jpg cup --threshold 0.2 --threshold 0.3",
        "evaluate --model m --data a --data b --split val",
    ],
)
def test_repeated_flag_is_rejected(command_line, capsys):
    with pytest.raises(SystemExit):
        arguments.parse_arguments(command_line.split())
    assert "is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a text, classes or examples"),
        ({"text": "a", "classes": ["b"]}, "not both"),
        ({"classes": "cup"}, "list of names"),
        ({"classes": []}, "1 to 2,000"),
        ({"classes": [" "]}, "needs a name"),
        ({"text": "a", "threshold": 50}, "between 0 and 1"),
        ({"text": "a", "tile": True}, "not a scene"),
    ],
)
def test_invalid_find_arguments_are_reported(grounder, image_file, options, message):
    with pytest.raises(GroundingError, match=message):
        grounder.find(grounder.encode(image_file), **options)


@pytest.mark.parametrize("size", [(4000, 3000), (640, 480), (9000, 300), (1, 1)])
def test_every_small_object_is_contained_in_some_tile(size):
    tiles, rng = (
        list(tiling.generate_tiles(size, tiling.count_levels(size, 576))),
        np.random.default_rng(0),
    )
    side = min(min(size), max(size) // 40) or 1
    for x, y in rng.integers(0, np.subtract(size, side - 1), (200, 2)).tolist():
        tile_offsets = [(tile, (x - tile.left, y - tile.top)) for tile in tiles]
        contained_boxes = [
            (tile, (left, top, left + side, top + side))
            for tile, (left, top) in tile_offsets
            if min(left, top) >= 0 and x + side <= tile.right and y + side <= tile.bottom
        ]
        assert (x, y, x + side, y + side) in [
            tuple(image_box)
            for tile, box in contained_boxes
            if not tile.touches_inner_edge(
                image_box := tile.to_image_coordinates(np.array(box)), size
            )
        ]
    assert len(tiles) < 130


def test_tiling_detects_a_small_object_once_and_drops_truncated_boxes(grounder, monkeypatch):
    image = Image.new("RGB", (240, 180))
    image.paste("white", (112, 60, 124, 70))
    patch_text_detection(
        monkeypatch, lambda tile, _: [(box, 0.9)] if (box := tile and tile.image.getbbox()) else []
    )
    assert grounder.find(image, "speck") == []
    assert [prediction.box for prediction in grounder.find(image, "speck", tile=True)] == [
        (112, 60, 124, 70)
    ]


def test_a_name_with_many_small_boxes_is_tiled_by_default(grounder, monkeypatch):
    image, expected = Image.new("RGB", (240, 180)), [(112, 60, 124, 70)]
    image.paste("white", expected[0])

    def detect_boxes(source, text):
        if source and source.size != image.size:
            return [(box, 0.9)] if (box := source.image.getbbox()) else []
        count, side = (7 if text == "nut" else 8), (25 if text == "bolt" else 10)
        return [((30 * x, 0, 30 * x + side, side), 0.15) for x in range(count)]

    patch_text_detection(monkeypatch, detect_boxes)
    for source in image, grounder.encode(image):
        [actual] = grounder.find(source, classes=["nut", "specks", "bolt"], threshold=0.5)
        assert (
            actual.label == "specks" and box_ops.iou(np.array(actual.box), np.array(expected)) > 0
        )
    assert [x.box for x in grounder.find([image], "speck", threshold=0.5)[0]] == expected
    assert grounder.find(image, "speck", threshold=0.5, tile=False) == []
    assert grounder.find(image, "the leftmost speck", threshold=0.5) == []


def test_segmenter_encodes_an_image_once(dga_run, image_file, segmenter):
    grounder = Grounder(dga_run)
    scene = grounder.encode(Image.open(image_file).resize((90, 60)))
    mask_predictor, encode_calls = grounder._runner.object_detector.mask_predictor, []
    encode = mask_predictor._encode
    mask_predictor._encode = lambda *pixels: encode_calls.append(1) or encode(*pixels)
    circles, squares = grounder.find(scene, ["circles", "squares"], threshold=0, masks=True)
    assert len(circles) > 1 and len(encode_calls) == 1
    assert {(prediction.mask.shape, prediction.mask.dtype) for prediction in circles + squares} == {
        ((60, 90), np.dtype(bool))
    }


def test_polygon_area_matches_a_mask_with_parts_and_holes_and_rle_round_trips():
    mask = np.zeros((40, 60), bool)
    mask[5:25, 10:30], mask[10:15, 15:20], mask[30:, 50:] = True, False, True
    x, y = (masks.mask_to_polygon(mask) * (60, 40)).T
    assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 == pytest.approx(mask.sum(), abs=2)
    np.testing.assert_array_equal(masks.decode_rle(masks.encode_rle(mask)), mask)


def test_find_command_prints_grounding_fields_and_accepts_no_detections(
    dga_run, image_file, tmp_path
):
    command = "find", image_file, "circle", "square", "--model", dga_run
    predictions = run_cli(*command, "--threshold", 0, "--json", "--draw", tmp_path / "a.png").json
    assert {tuple(prediction) for prediction in predictions} == {
        tuple(field.name for field in dataclasses.fields(Grounding))
    }
    assert Image.open(tmp_path / "a.png").size == (256, 256)
    assert run_cli(*command, "--threshold", 1, "--json").json == []


def test_set_metrics_match_hand_computed_values():
    accumulator, (a, b, c) = (
        SetMetricAccumulator(["x"], [0.5, 0.8]),
        [[n, 0, n + 10, 10] for n in (0, 20, 40)],
    )
    accumulator.add_prediction(np.array([a, b]), np.array([0.9, 0.6]), [a, b], ["x"])
    # A duplicate box of one object is a false positive.
    accumulator.add_prediction(np.array([a, a]), np.array([0.9, 0.6]), [a], [])
    accumulator.add_prediction(np.array([c]), np.array([0.7]), [], [])
    accumulator.add_prediction(np.zeros((0, 4)), np.zeros(0), [c], [])
    fields = "exact", "absent_accuracy", "present_accuracy", "f1"
    low, high = accumulator.compute_metrics()
    assert [low[name] for name in fields] == pytest.approx([1 / 4, 0, 2 / 3, 6 / 9])
    assert [high[name] for name in fields] == pytest.approx([2 / 4, 1, 2 / 3, 4 / 6])
    assert [metrics["categories"]["x"]["exact"] for metrics in (low, high)] == [1, 0]


def test_calibrated_threshold_is_stored_and_used(dga_run, composed_data, tmp_path, monkeypatch):
    data, model = composed_data, tmp_path / "model"
    command = "export", "--model", dga_run, "--out", model, "--choose-threshold", data
    assert "too few images to choose" in run_cli(*command).error and not model.exists()
    monkeypatch.setattr("grounding_jax.evaluation.calibration._MIN_SAMPLE_COUNT", 2)
    stderr = run_cli_checked(*command).stderr
    report = run_cli("evaluate", "--model", model, "--data", data, "--split", "val", "--json").json[
        "sets"
    ]
    assert f"threshold {report['threshold']:.2f}, with an F1 of {report['f1']:.3f}" in stderr
    assert report["count"] and report["threshold"] != 0.5


def test_explicit_threshold_is_stored(dga_run, tmp_path):
    command = "export", "--model", dga_run, "--out", tmp_path / "model", "--threshold"
    assert "between 0 and 1" in run_cli(*command, 40).error
    run_cli_checked(*command, 0.4)
    assert json.loads((tmp_path / "model/inventory.json").read_text())["threshold"] == 0.4


@pytest.mark.parametrize(
    ("member_count", "label", "score", "is_kept"),
    [(3, "coin", 0.5, False), (2, "coin", 0.5, True), (3, "tray", 0.5, True), (3, "coin", 1, True)],
)
def test_box_enclosing_several_higher_scoring_boxes_of_its_class_is_suppressed(
    member_count, label, score, is_kept
):
    boxes = np.array(
        [[0, 0, 100, 30], *([20 * n, 0, 20 * n + 15, 15] for n in range(member_count))], float
    )
    names = [label, *["coin"] * member_count]
    queries = [ClassQuery(name, (0, 0), parse_sentence(name, caption=False), 0) for name in names]
    candidates = Candidates(np.arange(len(names)), boxes, np.array([score, *[0.9] * member_count]))
    kept_indices = CandidateSelector(queries).select_objects([candidates])[0].query_indices
    assert (0 in kept_indices, len(kept_indices)) == (is_kept, member_count + is_kept)
