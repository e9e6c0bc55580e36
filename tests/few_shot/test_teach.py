"""`Grounder.teach`, queries with custom classes, and detection by image exemplars."""

import numpy as np
import pytest

from grounding_jax import Grounder, GroundingError
from grounding_jax.features.scene import Query
from grounding_jax.few_shot import model_selection, placeholder_classes, sampling
from grounding_jax.few_shot.custom_detector import CustomDetector
from grounding_jax.inference import phrases
from grounding_jax.models.custom_classes import CustomClass, CustomClasses
from grounding_jax.ops.boxes import iou
from tests.few_shot.conftest import CLASS_NAMES, make_labelled_image


def transpose_samples(samples):
    return [list(column) for column in zip(*samples, strict=True)]


def assert_detections_match(predictions, boxes, labels, min_iou=0.5):
    assert sorted(x.label for x in predictions) == sorted(labels)
    for box, label in zip(boxes, labels, strict=True):
        ious = [iou(np.array(x.box), np.array(box)) for x in predictions if x.label == label]
        assert max(ious) >= min_iou


def test_teach_fits_classes_and_boxes_and_leaves_the_base_model_unchanged(base, taught):
    image, boxes, labels = make_labelled_image(100)
    # Without box regression, no proposal reaches an IoU of 0.75 with a blue box.
    assert_detections_match(taught.find(image), boxes, labels, 0.75)
    assert list(taught.classes) == CLASS_NAMES and base.classes == {}
    for row in taught.held_out_scores["classes"].values():
        assert (row["goes_by"], row["examples"], row["objects"]) == ("look", 16, 16)
        assert row["ap50"] > 0.9 and row["ceiling"] == 1
    with pytest.raises(GroundingError, match="no custom classes"):
        base.find(image)


def test_other_texts_are_unaffected_and_base_model_scenes_are_reusable(base, taught):
    scene = base.encode(make_labelled_image(100)[0])
    assert taught.ground(scene, "the left circle") == base.ground(scene, "the left circle")
    assert taught.find(scene, "circle", threshold=0) == base.find(scene, "circle", threshold=0)
    assert len(taught.find(scene)) == 4


@pytest.mark.parametrize(
    "text", ["red_thing", "Red Things", "all the red things", "a photo of a red thing"]
)
def test_custom_class_matches_variants_of_its_name(taught, text):
    image, boxes, labels = make_labelled_image(100)
    red_boxes = [box for box, label in zip(boxes, labels, strict=True) if label == "red_thing"]
    assert_detections_match(taught.find(image, text), red_boxes, [text] * 2)


def test_classes_joined_by_and_form_a_list_and_thresholds_accept_name_variants(taught):
    scene = taught.encode(make_labelled_image(100)[0])
    assert len(taught.find(scene, "red things and red_thing")) == 2
    assert {x.label for x in taught.find(scene, threshold={"RED_THINGS": 1})} == {"Blue, tall"}


def test_expression_is_grounded_in_its_subject_class(taught):
    scene = taught.encode(make_labelled_image(100)[0])
    for name, other_name in (CLASS_NAMES, CLASS_NAMES[::-1]):
        predictions = taught.ground(scene, f"the {name} nearest to the {other_name}", top_k=3)
        assert {x.box for x in predictions[:2]} == {x.box for x in taught.find(scene, name)}
        assert predictions[2].score == 0


def test_class_names_select_custom_classes_despite_phrases_and_a_typo_is_rejected(taught):
    image, boxes, labels = make_labelled_image(100)
    assert_detections_match(
        taught.find(image, classes=dict.fromkeys(CLASS_NAMES, "a circle")), boxes, labels
    )
    with pytest.raises(
        GroundingError, match="no custom class 'red_thnig'; did you mean 'red_thing'"
    ):
        taught.find(image, classes=["red_thnig"])


def test_save_round_trips_and_refitting_one_class_preserves_the_others(taught, tmp_path):
    image, boxes, labels = make_labelled_image(100)
    taught.save(tmp_path / "model")
    loaded = Grounder(tmp_path / "model")
    assert loaded.find(image) == taught.find(image)
    with pytest.raises(GroundingError, match="already exists"):
        taught.save(tmp_path / "model")
    refitted = loaded.teach(
        *transpose_samples(map(make_labelled_image, range(10, 14))),
        classes=["RED_THING"],
        replace=True,
    )
    assert sorted(refitted.classes) == CLASS_NAMES
    assert_detections_match(refitted.find(image), boxes, labels)
    (tmp_path / "model/classes/classes.json").write_text('{"format_version": 4, "classes": []}')
    with pytest.raises(GroundingError, match=r"classes\.json: photos"):
        Grounder(tmp_path / "model")


def test_fit_tolerates_unlabelled_objects_and_row_subsampling(base, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS", 1500)  # There are about 5,000 rows.
    images, boxes, labels = transpose_samples(map(make_labelled_image, range(12)))
    for index in range(0, 12, 2):
        del boxes[index][index % 4], labels[index][index % 4]
    image, *expected = make_labelled_image(100)
    assert_detections_match(base.teach(images, boxes, labels).find(image), *expected)


def test_single_image_is_fitted_without_cross_validation(base, caplog):
    grounder = base.teach(*transpose_samples([make_labelled_image(0)]))
    assert grounder.classes == dict.fromkeys(CLASS_NAMES, model_selection.UNVALIDATED_THRESHOLD)
    assert "ap50" not in grounder.held_out_scores["classes"]["red_thing"]
    assert {x.label for x in grounder.find(make_labelled_image(100)[0])} == set(CLASS_NAMES)


def test_small_objects_are_fitted_and_detected_with_tiling(base, monkeypatch):
    monkeypatch.setattr("grounding_jax.few_shot.plan._SMALL_OBJECT_SIDE", 0.1)
    grounder = base.teach(
        *transpose_samples(make_labelled_image(seed, image_size=240) for seed in range(4))
    )
    image, *expected = make_labelled_image(100, image_size=240)
    # Without tiling, a proposal's IoU with an object is at most 0.25.
    assert_detections_match(grounder.find(image), *expected)


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [
        ([[[0, 0, 9, 9]]], [["a cup"]], r"photos\[0\]: has the only box of the class 'a cup'"),
        ([[[200, 0, 209, 9]]], [["cup"]], r"photos\[0\]: the box .* lies outside"),
        ([[[0, 0, 9, 9]]], [["cup", "cup"]], "1 boxes, but 2 labels"),
        ([[[0, 0, 9, 9]]], [[" "]], "box 0 needs a name"),
        ([[[0, 0, 9, 9]]], ["cup"], "a list with a name for each"),
        ([[]], [[]], "no labelled box"),
        ([], [], "1 images, but 0 lists"),
    ],
)
def test_invalid_labels_are_rejected(base, boxes, labels, message):
    with pytest.raises(GroundingError, match=message):
        base.teach([make_labelled_image(0)[0]], boxes, labels)


def test_expression_selects_among_custom_class_detections_and_preserves_its_text(taught):
    text, scene = "the left Red Thing", taught.encode(make_labelled_image(100)[0])
    rewritten = placeholder_classes.rewrite_query(
        Query(scene, phrases.parse_sentence(text, caption=False)),
        taught._engine.custom_detector,
        taught._engine.encoders,
    )
    assert rewritten.query.sentence.text == "the left zebra"
    red_boxes = [x.box for x in taught.find(scene, "red thing")]
    regions = rewritten.query.scene.regions.boxes * 120
    assert rewritten.query.scene.labels[:2] == ["zebra"] * 2
    np.testing.assert_allclose(regions[:2], red_boxes, atol=0.01)

    explanation = taught.explain(scene, text)
    assert (explanation.groundings[0].label, explanation.groundings[0].span) == (
        text,
        (0, len(text)),
    )
    assert [text[slice(*span)] for span in explanation.traces[0].words] == [
        "the",
        "left",
        "Red Thing",
    ]
    assert "zebra" not in explanation.html()
    with pytest.raises(GroundingError, match="cannot use the custom class 'red_thing'"):
        taught.batch(scene, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the platelet nearest to the white cell", ["platelet", "white cell"]),
        ("WBCs and dogs", ["WBCs", "dogs"]),
        ("a hot dog on a red plate", []),
    ],
)
def test_find_mentions_matches_a_class_by_name_or_phrase(text, expected):
    phrases_by_name = {"Platelets": "Platelets", "WBC": "a white cell", "dog": "dog", "red": "red"}
    classes = [
        CustomClass(name=name, phrase=phrase, threshold=0.5, has_head=True)
        for name, phrase in phrases_by_name.items()
    ]
    mentions = CustomDetector(CustomClasses(tuple(classes)), None).find_mentions(text)
    assert [text[slice(*mention.span)] for mention in mentions] == expected


def test_exemplar_matches_in_another_image_and_intersects_with_classes(base, taught):
    (exemplar_image, [red_box, *_], _), (image, boxes, labels) = (
        make_labelled_image(0),
        make_labelled_image(100),
    )
    predictions = base.find(image, like=[(exemplar_image, red_box)], threshold=0)
    expected = [box for box, label in zip(boxes, labels, strict=True) if label == "red_thing"]
    assert_detections_match(predictions[:2], expected, ["like the example"] * 2)
    combined = taught.find(
        image, like=[(base.encode(exemplar_image), red_box)], classes=CLASS_NAMES
    )
    assert {x.label for x in combined} == {"red_thing"}
    for exemplars, message in [
        ([(exemplar_image, [200, 0, 209, 9])], "example 1: .* outside"),
        (red_box, "pairs"),
    ]:
        with pytest.raises(GroundingError, match=message):
            base.find(image, like=exemplars)
