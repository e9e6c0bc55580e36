"""Predictions of the pretrained models. These tests download encoders: `make test` skips them."""

import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder
from grounding_jax.ops.boxes import iou
from tests.conftest import ROOT

pytestmark = [pytest.mark.real_weights, pytest.mark.shipped]

# Model-labelled, by inspecting the images.
WOMAN, FLAG, ROCKET = (20, 15, 365, 512), (0, 0, 95, 512), (355, 0, 465, 290)
HELMET, SPOON, CUP = (278, 343, 505, 512), (325, 65, 425, 325), (170, 18, 410, 305)
FACE = 178, 70, 272, 178


@pytest.fixture(scope="module")
def grounder():
    return Grounder.from_pretrained()


@pytest.fixture(scope="module")
def scenes(grounder):
    names = "astronaut", "coffee", "coins"
    return {name: grounder.encode(ROOT / f"examples/{name}.jpg") for name in names}


def assert_boxes(actual, expected):
    assert len(actual) == len(expected), actual
    assert (
        iou(np.array([grounding.box for grounding in actual]), np.array(expected)) >= 0.5
    ).all(), actual


@pytest.mark.parametrize(
    ("image_name", "text", "expected_box"),
    [
        ("astronaut", "the helmet next to the woman", HELMET),
        ("astronaut", "the rocket on the right", ROCKET),
        ("astronaut", "where is the flag?", FLAG),
        ("coffee", "the spoon on the saucer", SPOON),
    ],
)
def test_dga_grounds_an_expression(grounder, scenes, image_name, text, expected_box):
    assert_boxes(grounder.ground(scenes[image_name], text), [expected_box])


def test_dga_joint_finds_a_part_and_an_anchored_object_and_rejects_a_wrong_colour():
    grounder = Grounder("dga_joint")
    scene = grounder.encode(ROOT / "examples/astronaut.jpg")
    assert_boxes(grounder.find(scene, "the woman's face"), [FACE])
    assert_boxes(grounder.find(scene, "the helmet next to the woman"), [HELMET])
    assert_boxes(grounder.find(scene, "a woman in an orange suit"), [WOMAN])
    assert grounder.find(scene, "a woman in a blue suit") == []


def test_dign_grounds_a_caption(grounder, scenes):
    caption = "A woman sits between a flag and a model rocket"
    actual = grounder.ground(scenes["astronaut"], caption, caption=True)
    assert [grounding.label for grounding in actual] == ["A woman", "a flag", "a model rocket"]
    assert_boxes(actual, [WOMAN, FLAG, ROCKET])


def test_exemplar_finds_the_coins_from_their_image_and_as_a_cutout(grounder, scenes):
    box = 275, 357, 355, 435
    cutout = Image.open(ROOT / "examples/coins.jpg").crop(box)
    for exemplar in (scenes["coins"], box), (cutout, (0, 0, *cutout.size)):
        assert 20 <= len(grounder.find(scenes["coins"], like=[exemplar])) <= 24
        assert grounder.find(scenes["coffee"], like=[exemplar]) == []


def test_find_returns_one_many_or_no_boxes(grounder, scenes):
    assert_boxes(grounder.find(scenes["coffee"], "cup"), [CUP])
    assert_boxes(grounder.ground(scenes["coffee"], "spoon"), [SPOON])
    assert 20 <= len(grounder.find(scenes["coins"], "coins")) <= 24
    assert grounder.find(scenes["coffee"], "zebra") == []


def test_threshold_rejects_absent_objects(grounder, scenes):
    scene = scenes["astronaut"]
    assert grounder.ground(scene, "woman", threshold=0.3)
    assert not grounder.ground(scene, "watermelon", threshold=0.3)
    actual = grounder.ground(scene, "a woman with a watermelon", caption=True, threshold=0.5)
    assert [grounding.label for grounding in actual] == ["a woman"]


def test_find_rejects_negatives_and_scores_positives_like_ground(grounder, scenes):
    scene = scenes["astronaut"]
    for true_text, false_text in [
        ("a person in an orange suit", "person in a green hat"),
        ("a woman in an orange suit", "a woman in a blue suit"),
        ("a woman in a space suit", "a person in a yellow vest"),
        ("the woman on the left", "the dog on the left"),
    ]:
        [detection], [top_grounding] = (
            grounder.find(scene, true_text),
            grounder.ground(scene, true_text),
        )
        assert_boxes([detection], [WOMAN])
        assert detection.score == pytest.approx(top_grounding.score, abs=1e-4)
        assert grounder.find(scene, false_text) == []


def test_find_is_invariant_to_plurals_and_query_prefixes(grounder, scenes):
    for text in ("woman", "women", "find the woman", "a photo of a woman"):
        assert_boxes(grounder.find(scenes["astronaut"], text), [WOMAN])


def test_caption_with_wrong_colour_scores_lower(grounder, scenes):
    def compute_score(colour):
        caption = f"A woman wears {colour} suit"
        return grounder.ground(scenes["astronaut"], caption, caption=True)[1].score

    assert compute_score("an orange") > 2 * max(compute_score("a blue"), compute_score("a green"))


def test_dign_predictions_match_on_a_scene_shared_with_dga(grounder, scenes):
    caption, image_path = "A spoon lies by a cup", ROOT / "examples/coffee.jpg"
    from_shared_scene = grounder.ground(scenes["coffee"], caption, caption=True)
    from_image = Grounder.from_pretrained("dign").ground(image_path, caption, caption=True)
    np.testing.assert_allclose(
        *(
            [[*grounding.box, grounding.score] for grounding in groundings]
            for groundings in (from_shared_scene, from_image)
        ),
        atol=0.02,
    )
