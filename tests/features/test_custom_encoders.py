"""User-defined encoders, named feature sets, and crop features for reranking."""

import functools
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

from grounding_jax import Grounder, GroundingError, encoders, load_config, models
from grounding_jax.config import loading as configs
from grounding_jax.data.store import Dataset, Split
from grounding_jax.encoders import registry
from grounding_jax.features import crops
from grounding_jax.features.encoder_set import EncoderSet
from tests import tiny
from tests.conftest import ROOT, read_jsonl, run_cli, run_cli_checked, to_config_flags
from tests.inference.test_end_to_end import assert_agrees_with_ground

pytestmark = pytest.mark.slow

MY_ENCODER, MY_DETECTOR = ROOT / "examples/my_encoder.py", ROOT / "examples/my_detector.py"
SHORT_RUN_OVERRIDES = {"train.steps": 2, "train.buckets": 1}
RED, BLUE = 2, 18  # Indices into the palette encoder's colours.


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry.ENCODERS, "classes", dict(registry.ENCODERS.classes))


@pytest.fixture
def flag_image():
    """An image whose left half is red and whose right half is blue."""
    image = Image.new("RGB", (200, 100), "red")
    image.paste("blue", (100, 0, 200, 100))
    return image


def prepare_and_train(directory, annotations, config, *overrides):
    options = "--config", config, *to_config_flags(SHORT_RUN_OVERRIDES, *overrides)
    run_cli_checked("prepare", annotations, *options, "--out", directory / "data")
    run_cli_checked("train", *options, "--data", directory / "data", "--workdir", directory / "run")
    return directory / "run"


@pytest.fixture(scope="module")
def reranking_run(shapes, encoders, tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    shutil.copytree(shapes.parent / "shapes_images", directory / "shapes_images")
    overrides = {"features.finalists": 2, "features.mirror": True, "optimizer.learning_rate": 1e-9}
    return prepare_and_train(
        directory, shutil.copy(shapes, directory), f"{MY_ENCODER}:crops", encoders, overrides
    )


def test_encoder_from_a_config_file_adds_a_region_feature_set(
    shapes, encoders, flag_image, tmp_path
):
    workdir = prepare_and_train(tmp_path, shapes, MY_ENCODER, encoders)
    grounder = Grounder(workdir)
    scene = grounder.encode(flag_image, boxes=[[0, 0, 50, 100], [50, 0, 150, 100]])
    regions = grounder.batch(scene, "red").regions
    np.testing.assert_allclose(
        regions.sets["colours"][0, :2][:, [RED, BLUE]], [[1, 0], [0.5, 0.5]], atol=0.04
    )
    assert regions.features.shape[-1] == tiny.OWLVIT["vision_config"]["hidden_size"]
    assert_agrees_with_ground(grounder, [flag_image], ["the red square"], caption=False)

    flag_image.save(path := tmp_path / "flag.png")
    del registry.ENCODERS.classes["palette", registry.ImageEncoder]
    assert (
        "no ImageEncoder 'palette' is registered"
        in run_cli("ground", path, "a", "--model", workdir).error
    )
    assert run_cli("ground", path, "a", "--model", workdir, "--config", MY_ENCODER, "--json").json


def test_train_rejects_data_without_a_required_feature_set(detector_data, encoders, tmp_path):
    directory_flags = "--data", detector_data, "--workdir", tmp_path / "run"
    error = run_cli(
        "train", "--config", MY_ENCODER, *directory_flags, *to_config_flags(encoders)
    ).error
    assert "features.encoders.colours = None" in error


def test_crops_are_encoded_only_for_reranked_regions_and_cached(
    reranking_run, flag_image, monkeypatch
):
    load_config(MY_ENCODER)
    grounder = Grounder(reranking_run)
    scene = grounder.encode(
        flag_image, boxes=[[0, 0, 50, 100], [110, 10, 190, 90], [50, 0, 150, 100]]
    )
    phrases = grounder.batch(scene, "red").phrases
    rerank_indices = phrases.finalists[0, 0].tolist()
    expected = np.array([[1, 0], [0, 1], [0.5, 0.5]])[rerank_indices]
    np.testing.assert_allclose(phrases.crops["colours"][0, 0][:, [RED, BLUE]], expected, atol=0.04)
    assert len(set(rerank_indices)) == len(scene.crops) == 2

    baseline = grounder.ground(scene, "red", top_k=3)
    scene.crops["colours", 3 - sum(rerank_indices)] = np.ones(27, np.float16)  # For another query.
    monkeypatch.setattr(
        crops, "build_canvases", lambda _: pytest.fail("the crops were encoded again")
    )
    assert grounder.ground(scene, "red", top_k=3) == baseline
    scene.crops["colours", rerank_indices[0]] = np.zeros(27, np.float16)
    assert grounder.ground(scene, "red", top_k=3) != baseline


@pytest.mark.parametrize("batch_size", [1, 4])
def test_crop_embeddings_are_independent_of_batching(batch_size, reranking_run, flag_image):
    load_config(MY_ENCODER)
    grounder, widths = Grounder(reranking_run), np.arange(100, 201, 25)
    scene = grounder.encode(flag_image, boxes=[[0, 0, width, 100] for width in widths])
    encoder_set = EncoderSet(scene.feature_config, batch_size=batch_size)
    crops._add_scene_crops(encoder_set, "colours", scene, [4, 0, 3, 1, 2])
    red_fractions = [scene.crops["colours", region][RED] for region in range(5)]
    np.testing.assert_allclose(red_fractions, 100 / widths, atol=0.04)


def test_reranking_runs_under_jit(reranking_run, image_file, flag_image):
    load_config(MY_ENCODER)
    texts = ["[a circle] by [a square]", "[red]"]
    assert_agrees_with_ground(
        Grounder(reranking_run), [Image.open(image_file), flag_image], texts, caption=True
    )


def test_prepare_stores_crop_embeddings_and_missing_ones_need_the_images(reranking_run, tmp_path):
    load_config(MY_ENCODER)
    directory, model = reranking_run.parent, models.load(reranking_run)
    original, mirrored = (
        Split([Dataset(epath.Path(directory / "data"))], "train")[i] for i in (0, 1)
    )
    common_keys = original.scene.crops.keys() & mirrored.scene.crops.keys()
    for key in common_keys:
        np.testing.assert_allclose(original.scene.crops[key], mirrored.scene.crops[key], atol=0.05)
    assert common_keys and original.text_features[0].phrases.finalists.shape == (1, 2)

    model.save(export_directory := tmp_path / "more")
    config = (export_directory / "config.json").read_text()
    (export_directory / "config.json").write_text(
        config.replace('"finalists": 2', '"finalists": 9')
    )
    evaluate = functools.partial(
        run_cli, "evaluate", "--data", directory / "data", "--split", "val", "--json"
    )
    assert evaluate("--model", export_directory).json["count"]
    (directory / "shapes_images").rename(directory / "moved")
    assert evaluate("--model", reranking_run).json["count"]
    assert "the image has moved or changed" in evaluate("--model", export_directory).error


def test_custom_detector_can_score_text_and_regions_jointly(shapes, image_file, tmp_path):
    overrides = tiny.get_model_overrides("dign") | {"candidates": "detected"}
    grounder = Grounder(prepare_and_train(tmp_path, shapes, MY_DETECTOR, overrides))
    texts = ["[a circle] by [a square]", "[a circle] by [a dog]"]
    assert_agrees_with_ground(grounder, [Image.open(image_file)] * 2, texts, caption=True)
    compute_alignment = jax.jit(lambda batch: batch.phrase_alignment)
    first_logits, second_logits = compute_alignment(
        grounder.batch(image_file, texts, caption=True)
    )[:, 0]
    assert np.abs(first_logits - second_logits).max() > 1e-3  # Each phrase affects the other.


def test_encoder_is_resolved_from_a_package_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_encoders.py").write_text(
        "from grounding_jax import encoders\nclass Theirs(encoders.TextEncoder): ...\n"
    )
    (dist_info_directory := tmp_path / "theirs-1.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (dist_info_directory / "entry_points.txt").write_text(
        "[grounding_jax.encoders]\nnew = their_encoders:Theirs\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "new"}')
    assert registry.resolve_encoder_class(str(tmp_path), encoders.TextEncoder).__name__ == "Theirs"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features.visual": "dino"}, "no set of region features is named 'dino'"),
        ({"inputs.text": "roberta"}, "no set of word features is named 'roberta'"),
        ({"features.encoders.detector.name": "x"}, "the name of a built-in set"),
    ],
)
def test_invalid_feature_set_names_are_rejected(overrides, message):
    with pytest.raises(GroundingError, match=message):
        configs.resolve_config("dga:verifier", overrides)


def test_built_in_models_accept_any_feature_sets(shapes, encoders, tmp_path):
    """DINOv2 encodes the regions, RoBERTa the words, and SigLIP the crops and the phrases."""
    root = encoders["features.detector"].removesuffix("owlvit")
    sets = {"dino": ("dinov2", "photo"), "words": ("roberta", "words")}
    sets |= {"look": ("siglip", "crops"), "said": ("siglip", "words")}
    overrides = {"features.visual": "dino", "inputs.text": "words", "inputs.labels": False}
    for name, (model_type, reads) in sets.items():
        fields = {"name": root + model_type, "reads": reads, "image_size": 32}
        overrides |= {f"features.encoders.{name}.{field}": value for field, value in fields.items()}
    grounder = Grounder(prepare_and_train(tmp_path, shapes, "mlp", encoders, overrides))
    image = Image.open(shapes.parent / read_jsonl(shapes)[0]["image"])
    batch = grounder.batch(image, "a red circle")
    assert batch.regions.features.shape[-1] == tiny.DINOV2["hidden_size"]
    assert batch.words.embeddings.shape[-1] == tiny.ROBERTA["hidden_size"]
    for vectors in (batch.phrases.crops["look"][0, 0], batch.phrases.sets["said"][0]):
        np.testing.assert_allclose(np.linalg.norm(np.float32(vectors), axis=-1), 1, atol=0.01)
    assert_agrees_with_ground(grounder, [image], ["a red circle"], caption=False)
