"""`Grounder.as_jax`: one pure function from pixels and tokens to boxes."""

import functools
import re

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

from grounding_jax import Grounder, GroundingError
from grounding_jax.data.store import Dataset, Split
from grounding_jax.inference import engine
from tests import tiny
from tests.conftest import ROOT, read_jsonl, run_cli_checked, to_config_flags, write_jsonl
from tests.processes import WorkerProcess

pytestmark = pytest.mark.slow

EXPRESSIONS = ["a circle", "the red square left of the blue circle", "dog", "man of the right"]
CAPTIONS = ["[a circle] by [a square]", "[a dog]", "a man above a dog", "[red] [green] [blue] man"]


@pytest.fixture(scope="module")
def images(shapes):
    """No two have the same proportions."""
    originals = [Image.open(shapes.parent / line["image"]) for line in read_jsonl(shapes)[:4]]
    return [image.crop((0, 0, 256 - 40 * i, 100 + 50 * i)) for i, image in enumerate(originals)]


@pytest.fixture(scope="module")
def default_grounder(dign_run, thorough_dga):
    """A Grounder whose two default models are tiny."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_DEFAULT_CAPTION_MODEL", dign_run)
        patch.setattr(engine, "_DEFAULT_EXPRESSION_MODEL", thorough_dga)
        return Grounder.from_pretrained()


def assert_agrees_with_ground(grounder, images, texts, caption, transform=jax.jit):
    function, weights = grounder.as_jax()
    inputs = grounder.inputs(images, texts, caption=caption)
    actual = jax.device_get(transform(function)(weights, inputs))
    for index, expected in enumerate(grounder.ground(images, texts, caption=caption)):
        boxes, scores, mask, spans = (x[index] for x in actual)
        assert mask.tolist() == [slot < len(expected) for slot in range(len(mask))]
        assert spans[mask].tolist() == [list(g.span) for g in expected]
        pixels = boxes[mask] * np.tile(images[index].size, 2)
        np.testing.assert_allclose(pixels, [g.box for g in expected], atol=0.5)
        np.testing.assert_allclose(scores[mask], [g.score for g in expected], atol=2e-3)
        assert not boxes[~mask].any() and not scores[~mask].any()


def test_it_agrees_with_ground_on_expressions(default_grounder, images):
    assert_agrees_with_ground(default_grounder, images, EXPRESSIONS, caption=False)


def test_dga_alone_answers_each_phrase_of_a_caption(dga_run, images):
    assert_agrees_with_ground(Grounder(dga_run), images, CAPTIONS, caption=True)


@pytest.mark.exhaustive
def test_it_holds_any_encoders_that_a_config_names(shapes, encoders, images, tmp_path):
    """OWLv2 proposes, a ResNet describes, a BERT reads, and the labels are the detector's."""
    directory = encoders["features.detector"].removesuffix("owlvit")
    changes = {
        "candidates": "detected",
        "features.detector": f"{directory}owlv2",
        "features.text_encoder": f"{directory}bert",
        "features.visual": "resnet",
        "inputs.labels": True,
        "inputs.min_word_count": 1,
        "train.steps": 1,
        "train.buckets": 1,
    }
    config = (
        "--config",
        "dign_paper",
        *to_config_flags(encoders, tiny.get_model_overrides("dign_paper"), changes),
    )
    run_cli_checked("prepare", shapes, *config, "--out", tmp_path / "data")
    run_cli_checked("train", *config, "--data", tmp_path / "data", "--workdir", tmp_path / "run")
    assert_agrees_with_ground(Grounder(tmp_path / "run"), images, CAPTIONS, caption=True)


def test_a_model_that_reads_patches_trains_and_agrees_with_ground(
    shapes, encoders, images, tmp_path
):
    changes = {
        "features.encoders.siglip.name": encoders["features.detector"].replace("owlvit", "siglip"),
        "features.encoders.siglip.image_size": 32,
        "features.mirror": True,
        "model.steps": 1,
        "model.text_layers": 0,
        "optimizer.name": "sgd",
        "train.batch_size": 8,
        "train.steps": 1,
    }
    flags = to_config_flags(encoders, tiny.get_model_overrides("dga_joint"), changes)
    records = [x | {"split": "train"} for x in read_jsonl(shapes)[:4]]
    annotations = write_jsonl(shapes.with_name("patches.jsonl"), records)
    options, data = ("--config", "dga_joint", *flags), tmp_path / "data"
    run_cli_checked("prepare", annotations, *options, "--out", data)
    run_cli_checked("train", *options, "--data", data, "--workdir", tmp_path / "run")
    grounder = Grounder(tmp_path / "run")
    assert_agrees_with_ground(grounder, images, EXPRESSIONS, caption=False)

    original, mirrored = Split([Dataset(epath.Path(data))], "train").read_examples([0, 1]).values()
    patches = grounder.encode(shapes.parent / records[0]["image"]).patches
    np.testing.assert_allclose(original.scene.patches.features, patches.features, atol=1e-2)
    np.testing.assert_allclose(original.scene.patches.boxes[0, 1], [0.25, 0, 0.5, 0.25])
    np.testing.assert_allclose(mirrored.scene.patches.boxes[0, 1], [0.5, 0, 0.75, 0.25])


def test_exported_for_tpu_and_cuda_through_a_file_it_agrees_on_captions(default_grounder, images):
    def call_serialised(function, *arguments):
        exported = jax.export.export(jax.jit(function), platforms=["tpu", "cuda", "cpu"])
        restored = jax.export.deserialize(exported(*arguments).serialize())
        assert restored.platforms == ("tpu", "cuda", "cpu")
        return restored.call(*arguments)

    assert_agrees_with_ground(
        default_grounder,
        images,
        CAPTIONS,
        True,
        lambda function: functools.partial(call_serialised, function),
    )


def check_sharded(model, paths, expected):
    """Runs in a process that has four devices."""
    grounder = Grounder(model)
    function, weights = grounder.as_jax()
    inputs = grounder.inputs(paths, EXPRESSIONS)
    for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((4,), ("images",), axis_types=(axis_type,))):
            sharded = jax.device_put((weights, inputs), (jax.P(), jax.P("images")))
            compiled = jax.jit(function).lower(*sharded).compile()
            scores = compiled(*sharded).scores
        assert [shard.data.shape for shard in scores.addressable_shards] == [(1, 1)] * 4
        assert not re.search("all-gather|all-reduce", compiled.as_text())
        np.testing.assert_allclose(np.ravel(jax.device_get(scores)), expected, atol=2e-3)


def test_it_runs_sharded_over_four_devices(dga_run, shapes, tmp_path):
    paths = [shapes.parent / line["image"] for line in read_jsonl(shapes)[:4]]
    expected = [g.score for [g] in Grounder(dga_run).ground(paths, EXPRESSIONS)]
    command = f"{__name__}:check_sharded", dga_run, paths, expected
    WorkerProcess(tmp_path / "log", [command], device_count=4).wait_for_success()


def test_other_texts_of_similar_length_reuse_the_trace(default_grounder, images):
    traced_inputs = []
    function = jax.jit(traced_inputs.append)  # `jit` traces again exactly if it would recompile.
    other_texts = ["a square", "the green triangle right of a yellow dog", "man", "circle above it"]
    for texts in (EXPRESSIONS, other_texts):
        function(default_grounder.inputs(images, texts))
    assert len(traced_inputs) == 1
    function(default_grounder.inputs(images, " ".join(EXPRESSIONS * 3)))
    assert len(traced_inputs) == 2


def test_one_image_is_repeated_for_each_text(default_grounder, images):
    assert {
        len(x) for x in jax.tree.leaves(default_grounder.inputs(images[0], EXPRESSIONS[:3]))
    } == {3}


def test_bad_inputs(default_grounder, images):
    for arguments, message in [
        (([], []), "at least one image"),
        ((images, EXPRESSIONS[:2]), "4 images, but 2 texts"),
        ((default_grounder.encode(images[0]), "a dog"), "images and not scenes"),
    ]:
        with pytest.raises(GroundingError, match=message):
            default_grounder.inputs(*arguments)


@pytest.mark.real_weights
@pytest.mark.shipped
def test_the_shipped_models_agree_with_ground_on_real_images():
    images = [Image.open(ROOT / f"examples/{name}.jpg") for name in ("astronaut", "coffee")]
    grounder = Grounder.from_pretrained()
    assert_agrees_with_ground(grounder, images, ["the flag", "the spoon by the cup"], False)
    assert_agrees_with_ground(grounder, images, ["a woman by a rocket", "[a cup]"], True)
