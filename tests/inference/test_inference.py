"""`Grounder.ground`, the `ground` and `predict` commands, and model selection."""

import dataclasses
import logging

import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder, GroundingError
from grounding_jax.data.collation import Row
from grounding_jax.features.scene import Query
from grounding_jax.inference.engine import Engine
from grounding_jax.inference.phrases import parse_sentence
from grounding_jax.models import storage
from grounding_jax.text.spans import is_probably_english
from grounding_jax.visualization import draw
from tests.conftest import read_jsonl, run_cli, run_cli_checked, write_jsonl


@pytest.fixture(scope="module")
def grounder(dign_run):
    return Grounder.from_pretrained(dign_run)


@pytest.fixture(scope="module")
def scene(grounder, image_file):
    return grounder.encode(image_file)


@pytest.fixture
def captured_logs(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("grounding_jax"), "propagate", True)
    return caplog


def test_scene_path_image_and_array_give_the_same_prediction(grounder, scene, image_file):
    [expected] = grounder.ground(scene, " the red circle ")
    assert (expected.label, expected.span, scene.size) == ("the red circle", (1, 15), (256, 256))
    for image in (str(image_file), Image.open(image_file), np.array(Image.open(image_file))):
        assert grounder.ground(image, " the red circle ") == [expected]


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("[a man] and [a man]", [(1, 6), (13, 18)]),
        ("a man and a man", [(0, 5), (10, 15)]),
        ("[Café ☕] near [ pottedplant ]", [(1, 7), (16, 27)]),
        ("?!", [(0, 2)]),
    ],
)
def test_labels_are_spans_of_the_input_text(grounder, scene, text, spans):
    predictions = grounder.ground(scene, text, caption=True)
    assert [(grounding.span, grounding.label) for grounding in predictions] == [
        (span, text[slice(*span)]) for span in spans
    ]


def test_top_k_and_threshold_filter_predictions(grounder, scene):
    predictions = grounder.ground(scene, "[a man] [a dog]", caption=True, top_k=3)
    scores = [grounding.score for grounding in predictions]
    assert [grounding.label for grounding in predictions] == ["a man"] * 3 + ["a dog"] * 3
    assert (
        scores[:3] == sorted(scores[:3], reverse=True)
        and len({grounding.box for grounding in predictions[:3]}) == 3
    )
    filtered = grounder.ground(scene, "[a man] [a dog]", caption=True, top_k=3, threshold=scores[1])
    assert (
        filtered
        == [grounding for grounding in predictions if grounding.score >= scores[1]]
        != predictions
    )


@pytest.mark.slow
def test_long_or_non_english_text_logs_a_warning(grounder, scene, captured_logs):
    for text, message in [("dog " * 40, "only the first 14 tokens"), ("左边的狗", "read English")]:
        [prediction] = grounder.ground(scene, text)
        assert 0 < prediction.score <= 1 and message in captured_logs.text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" \n", {}, "the text is empty"),
        ("x" * 2001, {}, "limit of 2,000"),
        ("[a man holds [a dog]", {"caption": True}, "in pairs"),
        ("[] dog", {"caption": True}, "is empty"),
        ("[a]" * 129, {"caption": True}, "limit of 128"),
        ("dog", {"top_k": 0}, "top_k"),
        ("dog", {"top_k": 2.0}, "top_k"),
        ([["dog"]], {}, "one string, not list"),
        ("dog", {"threshold": 50}, "between 0 and 1"),
    ],
)
def test_invalid_queries_are_rejected(grounder, scene, text, options, message):
    with pytest.raises(GroundingError, match=message):
        grounder.ground(scene, text, **options)


@pytest.mark.parametrize(
    ("text", "is_english"),
    [
        ("un homme avec le chien", False),
        ("der Hund", False),
        ("man in the LA cap", True),
        ("dog", True),
    ],
)
def test_non_english_text_in_latin_script_is_detected(text, is_english):
    assert is_probably_english(text) == is_english


def test_scene_with_many_regions_is_batched_one_row_at_a_time(grounder, scene):
    [scorer] = grounder._engine.scorers
    large_scene = dataclasses.replace(scene, is_detected=False, labels=[""] * 600)
    rows = [Row(Query(large_scene, None), slice(0, 1), slice(0, 1))] * 3
    batches = [
        (row_indices.size, scorer.shapes.compute_batch_shape(batch_rows, row_indices).regions)
        for batch_rows, row_indices in scorer.shapes.assign_rows(rows)
    ]
    assert batches == [(1, 1024)] * 3


def test_scene_with_a_different_feature_config_is_rejected(grounder, scene):
    mismatched_scene = dataclasses.replace(
        scene, feature_config=scene.feature_config.model_copy(update={"image_size": 96})
    )
    with pytest.raises(GroundingError, match="image_size = 96, and the model needs 64"):
        grounder.ground(mismatched_scene, "dog")


def test_ground_command_prints_and_draws_predictions(dign_run, grounder, image_file, tmp_path):
    command = "ground", image_file, "[red] [bold]dog", "--model", dign_run
    assert "[red] [bold]dog" in run_cli_checked(*command).stdout
    [prediction] = run_cli(*command, "--json", "--draw", tmp_path / "out.png").json
    assert prediction["box"] == list(grounder.ground(image_file, "[red] [bold]dog")[0].box)
    assert Image.open(tmp_path / "out.png").tobytes() != Image.open(image_file).tobytes()


def test_ground_command_reports_each_invalid_argument(dign_run, image_file, tmp_path):
    model_flags = "--model", dign_run
    assert (
        "gone.jpg: no such image"
        in run_cli("ground", tmp_path / "gone.jpg", "dog", *model_flags).error
    )
    assert "not an image" in run_cli("ground", dign_run / "config.json", "dog", *model_flags).error
    assert "the text is empty" in run_cli("ground", image_file, "", *model_flags).error
    assert (
        "gone: no such directory"
        in run_cli("ground", image_file, "dog", "--model", tmp_path / "gone").error
    )
    assert "is not a run" in run_cli("ground", image_file, "dog", "--model", tmp_path).error
    assert (
        "must end in .png"
        in run_cli("ground", image_file, "dog", *model_flags, "--draw", "out.txt").error
    )
    assert (
        "would overwrite an input"
        in run_cli("ground", image_file, "dog", *model_flags, "--draw", image_file).error
    )


def test_predict_matches_ground_and_continues_after_invalid_lines(
    dign_run, grounder, image_file, tmp_path
):
    texts = ["dog", "[a man] left of [the red circle] above [a dog]", "the blue square"]
    valid_record = {
        "id": 5,
        "image": str(image_file),
        "sentences": [{"text": text} for text in texts],
    }
    annotated_sentence = {
        "text": "dog",
        "phrases": [{"span": [0, 3], "boxes": [[9, 9, 1, 1]], "region": 7}],
    }
    scaled_record = valid_record | {
        "width": 512,
        "height": 1024,
        "sentences": [annotated_sentence, {"text": "x", "phrases": []}],
    }
    record_with_regions = valid_record | {"regions": [{"box": [10, 10, 90, 90]}]}
    records = [
        valid_record,
        valid_record | {"image": "gone.jpg"},
        {"id": "b"},
        scaled_record,
        record_with_regions,
        record_with_regions | {"regions": []},
    ]
    path, output_path = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out.jsonl"
    result = run_cli("predict", path, "--model", dign_run, "--caption", "--out", output_path)
    assert "2 line(s) failed" in result.error

    first, missing, malformed, scaled, with_regions, without_regions = read_jsonl(output_path)
    for text, sentence in zip(texts, first["sentences"], strict=True):
        for unbatched, batched in zip(
            grounder.ground(image_file, text, caption=True), sentence["groundings"], strict=True
        ):
            assert batched["label"] == unbatched.label
            np.testing.assert_allclose(
                [*batched["box"], batched["score"]], [*unbatched.box, unbatched.score], atol=0.02
            )
    assert "a.jsonl:2: " in missing["error"] and "gone.jpg" in missing["error"]
    assert malformed.keys() == {"id", "error"}
    boxes = [line["sentences"][0]["groundings"][0]["box"] for line in (first, scaled, with_regions)]
    np.testing.assert_allclose(boxes[1], np.multiply(boxes[0], [2, 4, 2, 4]), atol=0.1)
    np.testing.assert_allclose(boxes[2], [10, 10, 90, 90], atol=0.01)
    assert (
        scaled["sentences"][1]["groundings"] == without_regions["sentences"][0]["groundings"] == []
    )
    assert "would overwrite an input" in run_cli("predict", path, "--out", path).error


def test_shipped_models_load_and_share_a_feature_config():
    models = [storage.load_trained_model(name) for name in storage.list_shipped_models()]
    assert storage.list_shipped_models() == ["dga", "dga_joint", "dign"]
    assert [model.spec.module.find_first_mismatch(model.weights) for model in models] == [None] * 3
    dga, _, dign = (model.spec.config.features for model in models)
    model_specific_fields = {"word_prompts", "word_pairs", "encoders", "finalists", "regions"}
    assert dga.regions >= dign.regions  # Scenes are encoded for dga, best regions first.
    assert dga.model_dump(exclude=model_specific_fields) == dign.model_dump(
        exclude=model_specific_fields
    )
    assert all(sum(x.nbytes for x in model.weights.values()) < 15e6 for model in models)


def test_default_engine_routes_expressions_to_dga_and_captions_to_dign():
    engine = Engine(None)
    queries = [
        ("left dog", False),
        ("[a man] holds [a dog]", True),
        ("[a dog].", True),
        ("[a dog] runs", True),
    ]
    scorers = [
        engine.select_scorer(parse_sentence(text, caption=caption)) for text, caption in queries
    ]
    assert [engine.model_names[scorer] for scorer in scorers] == ["dga", "dign", "dga", "dign"]


@pytest.mark.parametrize("box", [(0, 0, 30, 30), (170, 70, 200, 100)])
def test_long_label_in_a_corner_is_drawn_inside_the_image(box):
    image = draw.draw_boxes(
        Image.new("RGB", (200, 100), "white"), [draw.Mark(box, "Wide " * 14, 0)]
    )
    rows, columns = np.nonzero(np.array(image).max(-1) < 100)
    assert rows.min() > 0 and rows.max() < 99 and columns.min() > 0 and columns.max() < 199
    single_word_image = draw.draw_boxes(
        Image.new("RGB", (200, 100), "white"), [draw.Mark(box, "Wide", 0)]
    )
    assert len(rows) == pytest.approx(
        14 * (np.array(single_word_image).max(-1) < 100).sum(), rel=0.25
    )
