"""Tests of the public `grounding_jax.models` API: loading, gradients and custom models."""

import jax
import numpy as np
import pytest
from flax import nnx

from grounding_jax import Grounder, GroundingError, models
from grounding_jax.config import loading as configs
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models import registry
from tests import tiny
from tests.conftest import ROOT, read_jsonl, run_cli, run_cli_checked, to_config_flags
from tests.models.batches import make_batch

CUSTOM_MODEL_CONFIG = ROOT / "examples/my_model.py"


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry.MODELS, "classes", dict(registry.MODELS.classes))


@pytest.fixture(scope="module")
def grounder(dga_run):
    return Grounder(dga_run)


def test_loaded_model_output_matches_ground(grounder, dga_run, shapes):
    first_scene, second_scene = grounder.encode(
        [shapes.parent / record["image"] for record in read_jsonl(shapes)[:2]]
    )
    scenes, texts = (
        [first_scene, second_scene, first_scene],
        ["a circle", "the red square", "the left dog"],
    )
    model = models.load(dga_run)
    output = nnx.jit(lambda model, batch: model(batch))(model, grounder.batch(scenes, texts))
    assert isinstance(model, models.Model) and isinstance(output, models.Output)
    for row, [expected] in enumerate(grounder.ground(scenes, texts)):
        best_index = output.logits[row, 0].argmax()
        assert output.scores[row, 0, best_index] == pytest.approx(expected.score, abs=1e-4)
        np.testing.assert_allclose(256 * output.boxes[row, 0, best_index], expected.box, atol=0.02)


@pytest.mark.slow
def test_pretrained_dga_gradients_are_finite_and_mostly_nonzero():
    model, rng = models.load("dga"), np.random.default_rng(0)
    batch = make_batch(model._loaded_from.config, input_sizes=model.sizes)
    direction = rng.normal(size=batch.candidates.shape)

    def compute_objective(model):
        terms = model.loss(batch, TrainingContext(jax.random.key(0)))
        return (model(batch).scores * direction).sum() + sum(term.total for term in terms.values())

    gradients = nnx.jit(nnx.grad(compute_objective))(model)
    leaves = jax.tree.leaves(gradients)
    assert all(np.isfinite(x).all() for x in leaves) and np.mean([x.any() for x in leaves]) > 0.8


def test_targets_are_validated_like_annotations(grounder, image_file):
    batch = grounder.batch(image_file, ["a", "b"], targets=[[0, 64, 128, 300], [None]])
    assert batch.targets.mask.tolist() == [[True], [False]]
    assert batch.targets.box[0, 0].tolist() == [0, 0.25, 0.5, 1]
    for targets, message in [
        ([[9, 9, 5, 5]], r"targets\[0\].*xywh"),
        ([[0.1, 0.1, 0.5, 0.5]], "normalised"),
        ([[[1, 2, 30, 40]] * 2], "has 2 boxes, and its text 1 phrases"),
        ([], "1 texts, but 0 targets"),
    ]:
        with pytest.raises(GroundingError, match=message):
            grounder.batch(image_file, "a", targets=targets)


@pytest.mark.slow
def test_custom_model_prepares_trains_evaluates_exports_and_grounds(
    shapes, image_file, encoders, tmp_path
):
    data_directory, workdir, export_directory = (
        tmp_path / name for name in ("data", "run", "export")
    )
    overrides = {"train.steps": 30, "train.buckets": 1, "train.log_every": 10}
    config_flags = (
        "--config",
        CUSTOM_MODEL_CONFIG,
        *to_config_flags(encoders, overrides, {"train.validate_every": 30, "candidates": "given"}),
    )
    run_cli_checked("prepare", shapes, *config_flags, "--out", data_directory)
    run_cli_checked("train", *config_flags, "--data", data_directory, "--workdir", workdir)
    losses = [line.get("train/loss") for line in read_jsonl(workdir / "metrics.jsonl")]
    assert losses[2] < losses[0]

    def run_cli_unregistered(*command):
        registry.MODELS.classes.pop(("placed", models.Model), None)
        return run_cli(*command)

    registration_flags = "--config", CUSTOM_MODEL_CONFIG
    evaluate_command = (
        "evaluate",
        "--model",
        workdir,
        "--data",
        data_directory,
        "--split",
        "val",
        "--json",
    )
    assert run_cli_unregistered(*evaluate_command, *registration_flags).json["count"]
    assert (
        run_cli_unregistered(
            "export", "--model", workdir, "--out", export_directory, *registration_flags
        ).exit_code
        == 0
    )
    predictions = [
        run_cli_unregistered(
            "ground",
            image_file,
            "a circle",
            "--model",
            model_directory,
            "--json",
            *registration_flags,
        ).json
        for model_directory in (workdir, export_directory)
    ]
    assert predictions[0] == predictions[1]  # Equality implies that dropout is disabled.

    error = run_cli_unregistered(
        "ground", image_file, "a circle", "--model", export_directory
    ).error
    assert "config.json: model.name: no model 'placed' is registered" in error
    assert "give --config" in error
    with pytest.raises(GroundingError, match="no model 'placed' is registered"):
        models.load(export_directory)


def test_model_is_resolved_from_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_models.py").write_text(
        "from grounding_jax import models\nclass Theirs(models.Model): ...\n"
    )
    (dist_info_directory := tmp_path / "theirs-1.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (dist_info_directory / "entry_points.txt").write_text(
        "[grounding_jax.models]\ntheirs = their_models:Theirs\nbroken = no_such_module:Model\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.resolve_model({"name": "theirs"})[0].__name__ == "Theirs"
    with pytest.raises(GroundingError, match="cannot import no_such_module"):
        registry.resolve_model({"name": "broken"})
    with pytest.raises(GroundingError, match="no model 'their_models:Theirs' is registered"):
        registry.resolve_model({"name": "their_models:Theirs"})


def test_invalid_custom_model_usage_raises():
    class Dga(models.Model): ...

    with pytest.raises(GroundingError, match="'dga' is taken"):
        models.register("dga")(Dga)
    with pytest.raises(GroundingError, match="needs a name"):
        models.register(Dga)
    with pytest.raises(GroundingError, match="must be a subclass"):
        models.register("plain")(nnx.Linear)
    model, batch = Dga(None, None, None), make_batch(tiny.make_config("dga"))
    with pytest.raises(GroundingError, match="sentences x phrases x regions"):
        model.output(batch, np.zeros((4, 6)))
    with pytest.raises(GroundingError, match="only a model from"):
        model.save("unused")


def test_loaded_models_have_equal_pytree_structure(dga_run):
    mean = jax.tree.map(lambda a, b: (a + b) / 2, models.load(dga_run), models.load(dga_run))
    assert isinstance(mean, models.Model)


def test_batch_for_another_model_is_rejected(grounder, dga_run, dign_run, image_file):
    dign_batch = Grounder(dign_run).batch(image_file, "[a dog] by [a man]", caption=True)
    for model, batch, message in [
        (dga_run, dign_batch, "another model: its rows are captions"),
        (
            dign_run,
            grounder.batch(image_file, "a dog"),
            "another model: its rows are single expressions",
        ),
        (dga_run, grounder.inputs(image_file, "a dog"), "not a PaddedInputs"),
    ]:
        with pytest.raises(GroundingError, match=message):
            models.load(model)(batch)
    with pytest.raises(GroundingError, match="`inputs` of the same Grounder"):
        grounder.as_jax()[0](None, dign_batch)


def test_mean_loss_seeds_flax_dropout_from_its_key():
    config = configs.resolve_config(CUSTOM_MODEL_CONFIG, {"model.dropout": 0.5})
    module, weights = tiny.make_module_and_weights(config)
    model, batch = module.bind(weights), make_batch(config)
    compute_loss = nnx.jit(lambda model, seed: model.mean_loss(batch, jax.random.key(seed)))
    assert compute_loss(model, 0) == compute_loss(model, 0) != compute_loss(model, 1)
    assert model.dropout.deterministic
