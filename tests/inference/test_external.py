"""External detectors: functions, OWLv2 in JAX, and transformers' models on tiny random weights."""

import json
import re
import shutil
import types

import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder, GroundingError
from grounding_jax.features.encoder_set import DETECTOR
from grounding_jax.features.scene import Scene
from grounding_jax.features.text import embed_strings, match_queries
from grounding_jax.few_shot import model_selection
from grounding_jax.inference.external.detector import ExternalDetector
from grounding_jax.inference.external.loading import load_detector
from tests import tiny
from tests.conftest import read_jsonl, run_cli, run_cli_checked, write_jsonl

CIRCLES, SQUARE = [(4.0, 4.0, 20.0, 20.0), (40.0, 8.0, 60.0, 30.0)], (10.0, 40.0, 30.0, 60.0)
OBJECTS = [(CIRCLES[0], 0.9, "circle"), (CIRCLES[1], 0.6, "circle"), (SQUARE, 0.8, "square")]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))


class DetectShapes:
    def __init__(self):
        self.calls = []

    def __call__(self, image, names):
        self.calls.append(names)
        rows = [(box, score, names.index(name)) for box, score, name in OBJECTS if name in names]
        return tuple(zip(*rows, strict=True)) or ([], [], [])


@pytest.fixture(scope="module")
def detect():
    return DetectShapes()


@pytest.fixture(scope="module")
def grounder(dga_run, detect):
    return Grounder(dga_run, detector=detect)


def detect_in_image(detector, names):
    return detector(Scene(IMAGE.size, None, None, True, [], image=IMAGE), names)


def test_a_class_name_gets_the_detectors_boxes_and_scores(grounder, detect):
    detect.calls.clear()
    scene = grounder.encode(IMAGE)
    actual = grounder.find(scene, classes=["Circles", "square", "dog"])
    expected = [(CIRCLES[0], 0.9, "Circles"), (SQUARE, 0.8, "square"), (CIRCLES[1], 0.6, "Circles")]
    assert [(x.box, x.score, x.label) for x in actual] == expected
    assert [x.box for x in grounder.find([IMAGE], "circle")[0]] == CIRCLES
    [circle], [dog] = grounder.ground(scene, ["the circle", "dog"])
    assert (circle.box, circle.score, dog.score) == (CIRCLES[0], pytest.approx(0.9), 0)
    assert detect.calls == [["circle", "square", "dog"], ["circle"]]  # Once for each scene.


def test_an_expression_is_answered_among_the_detections_of_its_nouns(grounder):
    groundings = grounder.find(IMAGE, "the red circle on the left", threshold=1e-9)
    assert {x.box for x in groundings} == {*CIRCLES}
    [[batched]] = grounder.ground([IMAGE], "the red circle on the left")
    assert (batched.box, batched.score) == (
        groundings[0].box,
        pytest.approx(groundings[0].score, abs=1e-3),
    )


def test_a_noun_with_no_detection_keeps_the_models_own_regions(grounder):
    groundings = grounder.find(IMAGE, "the dog left of the square", threshold=1e-9)
    assert {x.box for x in groundings} > {SQUARE}


def test_each_phrase_of_a_caption_gets_a_box_of_its_noun(dign_run):
    grounder = Grounder(dign_run, detector=DetectShapes())
    circle, square = grounder.ground(IMAGE, "[a circle] above [a square]", caption=True)
    assert circle.box in CIRCLES and square.box == SQUARE


def test_a_confident_detection_sets_the_logit_of_its_noun(grounder):
    engine, scene = grounder._engine, grounder.encode(IMAGE)
    [query] = grounder._build_queries(scene, "the red circle", False)
    rewritten_scene = engine._rewrite_query(query).query.scene
    queries = embed_strings(engine.encoders, DETECTOR, ["circle"])
    own, rewritten = (
        match_queries(engine.encoders, queries, x.regions.sets["detector.keys"])[0]
        for x in (scene, rewritten_scene)
    )
    np.testing.assert_allclose(rewritten[:2], 0, atol=0.02)
    assert np.abs(own).min() > 0.02


def test_ground_gives_a_plural_the_box_around_its_detections(grounder):
    scene = grounder.encode(IMAGE)
    [plural], [singular] = grounder.ground(scene, ["the circles", "the circle"])
    assert (plural.box, singular.box) == ((4, 4, 60, 30), CIRCLES[0])
    assert [x.box for x in grounder.find(scene, "circles")] == CIRCLES


def test_teach_compares_its_classes_with_the_detector(grounder, detect, monkeypatch):
    monkeypatch.setattr(model_selection, "should_evaluate_zero_shot", lambda *_: True)
    detect.calls.clear()
    images = [IMAGE.rotate(90 * index) for index in range(4)]
    taught = grounder.teach(images, [CIRCLES] * 4, [["circle"] * 2] * 4)
    assert list(taught.classes) == ["circle"] and ["circle"] in detect.calls


def test_an_empty_list_is_no_detection():
    [detections] = detect_in_image(ExternalDetector("mine", lambda *_: []), ["square"]).values()
    assert not len(detections.boxes)


def test_an_explanation_names_the_detector(grounder):
    for text in ("circle", "the circle on the left"):
        assert re.search("DetectShapes.* proposed", grounder.explain(IMAGE, text).html())


def test_consumers_that_cannot_call_the_detector_say_so(grounder, dga_run):
    for call in (grounder.as_jax, lambda: grounder.batch(IMAGE, "circle")):
        with pytest.raises(GroundingError, match="cannot use the detector DetectShapes"):
            call()
    with pytest.raises(GroundingError, match="needs pixels"):
        grounder.find(Grounder(dga_run).encode(IMAGE), "circle")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return the numeric arrays"),
        (([SQUARE], [0.5], ["square"]), "must return the numeric arrays"),
        (([SQUARE], [0.5, 0.5], [0]), r"returned shapes \(1, 4\), \(2,\) and \(1,\)"),
        (([[30, 30, 10, 10]], [0.5], [0]), "a box must be x1, y1, x2, y2"),
        (([[0.1, 0.1, 0.5, 0.5]], [0.5], [0]), "expected pixels"),
        (([SQUARE], [90], [0]), "returned 90.0; a score must lie between 0 and 1"),
        (([SQUARE], [0.5], [17]), "must point into the 2 names"),
        (types.SimpleNamespace(xyxy=[SQUARE], confidence=None, class_id=None), "numeric|shapes"),
    ],
)
def test_an_invalid_result_names_its_fault(result, message):
    with pytest.raises(GroundingError, match=f"the detector mine: .*({message})"):
        detect_in_image(ExternalDetector("mine", lambda *_: result), ["circle", "square"])


def test_supervision_detections_are_clipped_and_sorted():
    boxes = np.array([SQUARE, [32, 32, 99, 99], [70, 70, 80, 80]])
    result = types.SimpleNamespace(xyxy=boxes, confidence=np.array([0.5, 0.7, 1]), class_id=None)
    [detections] = detect_in_image(ExternalDetector("mine", lambda *_: result), ["square"]).values()
    np.testing.assert_allclose(detections.boxes * 64, [[32, 32, 64, 64], SQUARE])


def test_a_fixed_vocabulary_resolves_synonyms_and_superclasses():
    detector = ExternalDetector("mine", None, ["person", "sofa"])
    nouns = "couch", "woman", "fence"
    assert list(map(detector.resolve_name, nouns)) == ["sofa", "person", None]
    assert list(map(detector.resolve_class_name, nouns)) == ["sofa", None, None]


def test_owlv2_serves_the_commands(dga_run, encoders, image_file, tmp_path):
    directory = encoders["features.detector"].replace("owlvit", "owlv2")
    flags = "--model", dga_run, "--detector", directory
    [expected] = run_cli("ground", image_file, "circle", *flags, "--json").json
    [own] = run_cli("ground", image_file, "circle", "--model", dga_run, "--json").json
    assert expected["box"] != own["box"]

    record = {"image": str(image_file), "sentences": [{"text": "circle"}]}
    annotations = write_jsonl(tmp_path / "in.jsonl", [record])
    run_cli_checked("predict", annotations, *flags, "--out", tmp_path / "out.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["sentences"][0]["groundings"] == [expected]

    (tmp_path / "images").mkdir()
    shutil.copy(image_file, tmp_path / "images")
    label_flags = "--class", "circle", "--format", "coco", "--out", tmp_path / "labels"
    run_cli_checked("label", tmp_path / "images", *flags, *label_flags)
    labels = json.loads((tmp_path / "labels/annotations.json").read_text())["annotations"]
    assert labels[0]["bbox"][:2] == pytest.approx(expected["box"][:2], abs=0.02)


def test_a_missing_detector_is_one_error(dga_run, image_file):
    result = run_cli("find", image_file, "circle", "--model", dga_run, "--detector", "./missing")
    assert result.exit_code and "./missing: no such directory" in result.stderr


def save_detr(transformers, directory):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 6}
    labels = {0: "Circles", 1: "traffic_light"}
    config = transformers.DetrConfig(backbone_config=backbone, id2label=labels, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(directory)
    processor = transformers.DetrImageProcessorPil(size={"height": 32, "width": 32})
    processor.save_pretrained(directory)


def save_grounding_dino(transformers, directory):
    backbone = transformers.SwinConfig(
        embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]
    )
    text_config = {name: x for name, x in tiny.BERT.items() if name != "vocab_size"}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 6}
    config = transformers.GroundingDinoConfig(
        backbone_config=backbone, text_config=text_config, num_feature_levels=2, **sizes
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(directory)
    # The model finds the end of each name by BERT's ids of "[CLS]", "[SEP]" and ".".
    tokens = {100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 1012: ".", 1013: "circle", 1014: "light"}
    vocabulary = {tokens.get(index, f"[unused{index}]"): index for index in range(1015)}
    transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessorPil(size={"height": 32, "width": 32}),
        transformers.BertTokenizer(vocab=vocabulary),
    ).save_pretrained(directory)


@pytest.mark.slow
@pytest.mark.parametrize("save_model", [save_detr, save_grounding_dino])
def test_a_transformers_detector_gives_the_boxes_of_its_pipeline(save_model, tmp_path):
    pytest.importorskip("torch").manual_seed(0)
    transformers = pytest.importorskip("transformers")
    save_model(transformers, tmp_path)
    detector = load_detector(tmp_path, None)
    assert (detector.resolve_name("fence") is None) == (save_model is save_detr)
    detections = detect_in_image(detector, ["circle", "traffic light"])

    if save_model is save_detr:
        results = transformers.pipeline("object-detection", tmp_path)(IMAGE, threshold=0)
    else:
        pipeline = transformers.pipeline("zero-shot-object-detection", tmp_path)
        results = pipeline(IMAGE, candidate_labels=["circle.", "traffic light."], threshold=0)
    best = max(results, key=lambda result: result["score"])
    name = "circle" if best["label"].lower().startswith("circle") else "traffic light"
    np.testing.assert_allclose(
        detections[name].boxes[0] * 64, np.clip(list(best["box"].values()), 0, 64), atol=1e-3
    )
