"""The few-shot recipe at a tiny size, and `teach` and exemplars with the weights that it makes."""

import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder
from grounding_jax.config.schema import EncoderConfig
from grounding_jax.few_shot import background, pretrained, proposals
from grounding_jax.few_shot.labelled_images import GroundTruthImage, LazyImage
from grounding_jax.few_shot.pretrained import FewShotConfig, FewShotWeights
from recipes import few_shot as recipe
from tests.few_shot.conftest import CLASS_COLOURS, IMAGE_SIZE, make_labelled_image
from tests.few_shot.test_teach import assert_detections_match, transpose_samples

pytestmark = pytest.mark.slow

UNSEEN_COLOUR = (255, 0, 130)  # Further from grey than red is, in the direction of red.


def make_unrelated_image(seed):
    pixels = np.array(make_labelled_image(seed)[0])
    pixels[(pixels != pixels[0, 0]).any(-1)] = UNSEEN_COLOUR
    return Image.fromarray(pixels)


@pytest.fixture(scope="module")
def weights_directory(base, grid, tmp_path_factory):
    encoders, dataset = base._engine.encoders, []
    detector = encoders.config.detector
    auxiliary_encoder = EncoderConfig(name=detector.replace("owlvit", "siglip"), image_size=32)
    samples = [*map(make_labelled_image, range(20, 26))]
    for image, boxes, labels in samples + [(make_unrelated_image(x), [], []) for x in range(4)]:
        boxes = np.reshape(boxes, (-1, 4)) / IMAGE_SIZE
        view = proposals.extract_proposals(encoders, base.encode(image), 0, None, auxiliary_encoder)
        dataset.append((GroundTruthImage(LazyImage.from_image(image), boxes, labels, ""), view))
    overrides = {
        "CONFIG": FewShotConfig(detector=detector, auxiliary_encoder=auxiliary_encoder),
        "_COCO_EPISODE_COUNT": 200,
        "_CELL_EPISODE_COUNT": 10,
        "_STEP_COUNT": 300,
        "_BANK_ROWS_PER_IMAGE": 441,
        "_BANK_ROWS": 4410,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in overrides.items():
            patch.setattr(recipe, name, value)
        weights = recipe.fit_weights(encoders, dataset, dataset)
    weights.save(directory := tmp_path_factory.mktemp("few_shot"))
    loaded = FewShotWeights.load(directory)
    np.testing.assert_allclose(loaded.background.features, weights.background.features, atol=0.6)
    return directory


@pytest.fixture
def tiny_weights(weights_directory, monkeypatch):
    monkeypatch.setattr(pretrained, "DIRECTORY", weights_directory)
    monkeypatch.setattr(background, "_MAX_CLASS_SIMILARITY", 0.9)  # For embeddings of 3 colours.


def test_background_bank_rejects_unrelated_objects_but_not_the_class(base, taught, tiny_weights):
    assert taught.find(make_unrelated_image(100))  # Fitted with no bank.
    grounder = base.teach(*transpose_samples(map(make_labelled_image, range(8))))
    assert grounder.find(make_unrelated_image(100)) == []
    image, *expected = make_labelled_image(100)
    assert_detections_match(grounder.find(image), *expected)


def test_probes_with_and_without_auxiliary_features_share_a_model(taught, tiny_weights, tmp_path):
    samples = transpose_samples(map(make_labelled_image, range(8)))
    taught.teach(*samples, classes=["red_thing"]).save(tmp_path / "model")
    loaded = Grounder(tmp_path / "model")
    heads = loaded._engine.custom_detector.custom_classes.heads
    assert len(heads["red_thing"].weights) > len(heads["Blue, tall"].weights)
    image, *expected = make_labelled_image(100)
    assert_detections_match(loaded.find(image), *expected)


@pytest.mark.parametrize("is_cutout", [False, True])
def test_exemplar_from_another_image_or_a_cutout_finds_its_class(base, tiny_weights, is_cutout):
    source, [box, *_], _ = make_labelled_image(0)
    if is_cutout:
        source, box = Image.new("RGB", (22, 22), "grey"), [1, 1, 21, 21]
        source.paste(CLASS_COLOURS["red_thing"], box)
    image, boxes, labels = make_labelled_image(100)
    expected = [box for box, label in zip(boxes, labels, strict=True) if label == "red_thing"]
    predictions = base.find(image, like=[(source, box)], threshold=0)
    assert_detections_match(predictions[:2], expected, ["like the example"] * 2)
