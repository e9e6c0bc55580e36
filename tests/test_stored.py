"""Backward compatibility with each release's stored files. Never regenerate tests/stored."""

import json
import re
import shutil

import numpy as np
import pytest
from etils import epath

from grounding_jax.config import loading, migrations
from grounding_jax.data.store import Dataset
from grounding_jax.encoders.owl.head import OwlMatcher
from grounding_jax.few_shot import linear_probe
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.models import storage
from grounding_jax.models.custom_classes import CustomClasses
from tests import stored_outputs
from tests.conftest import ROOT, read_jsonl, run_cli, run_cli_checked

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize(
    ("version", "model"),
    [
        ("v1", "dga"),
        ("v1", "dign"),
        ("v2", "beliefs"),
        ("v3", "members"),
        ("v3", "matching"),
        ("v4", "mlp"),
    ],
)
@pytest.mark.slow
def test_stored_models_reproduce_their_predictions_and_runs_resume(version, model, tmp_path):
    stored_directory = shutil.copytree(STORED / version, tmp_path / version)
    expected = json.loads((stored_directory / "answers.json").read_text())[model]
    for model_directory in (f"{model}_run", f"{model}_export"):
        options, output_path = (
            ("--model", stored_directory / model_directory),
            tmp_path / "out.jsonl",
        )
        result = run_cli(
            "evaluate", *options, "--data", stored_directory / "data", "--split", "val", "--json"
        )
        assert result.json["accuracy"] == expected["accuracy"]
        run_cli_checked(
            "predict", stored_directory / "annotations.jsonl", *options, "--out", output_path
        )
        scores = [
            grounding["score"]
            for sentence in read_jsonl(output_path)[-1]["sentences"]
            for grounding in sentence["groundings"]
        ]
        assert scores == pytest.approx(expected["scores"], rel=1e-3)
    directory_flags = (
        "--data",
        stored_directory / "data",
        "--workdir",
        stored_directory / f"{model}_run",
    )
    assert (
        "resumed at step 2"
        in run_cli_checked("train", *directory_flags, "--config.train.steps=3").stderr
    )
    assert run_cli(
        "evaluate", "--model", directory_flags[-1], *directory_flags[:2], "--split", "val", "--json"
    ).json["count"]


def test_repeated_prepare_leaves_version_3_data_unchanged(tmp_path):
    stored_directory = shutil.copytree(STORED / "v3", tmp_path / "v3")
    expected_fingerprint = Dataset(epath.Path(stored_directory / "data")).fingerprint
    options = (
        "--config",
        "dga_labels",
        "--config.features.visual=file",
        "--out",
        stored_directory / "data",
    )
    assert (
        "already prepared"
        in run_cli_checked("prepare", stored_directory / "annotations.jsonl", *options).stderr
    )
    assert Dataset(epath.Path(stored_directory / "data")).fingerprint == expected_fingerprint


def test_upgraded_record_gives_the_detector_logits_of_its_format():
    rng = np.random.default_rng(0)
    class_embeddings, queries = (rng.normal(size=(n, 8)).astype(np.float16) / 3 for n in (5, 2))
    shift, scale = np.float32(rng.normal(-1.5, 0.2, 5)), np.float32(rng.uniform(4, 7, 5))
    record = {
        "class_embedding": class_embeddings,
        "shift": shift,
        "scale": scale,
        "phrase_queries": queries,
    }
    arrays = migrations.upgrade_record(record, "detector")
    inputs = (np.float32(arrays[name]) for name in ("phrases.detector", "regions.detector.keys"))
    actual = OwlMatcher()(next(inputs), None, next(inputs), None)
    np.testing.assert_allclose(
        actual, (np.float32(queries) @ np.float32(class_embeddings).T + shift) * scale, atol=3e-3
    )


def test_version_3_model_keeps_its_class_name_rule_after_export(tmp_path):
    model_directory = shutil.copytree(STORED / "v3/members_export", tmp_path / "model")
    assert not storage.load_trained_model(model_directory).spec.config.features.name_prompts
    fields = json.loads((model_directory / "config.json").read_text())
    fields["features"]["name_prompts"] = True
    (model_directory / "config.json").write_text(json.dumps(fields))
    run_cli_checked("export", "--model", model_directory, "--out", tmp_path / "again")
    config = storage.load_trained_model(tmp_path / "again").spec.config
    is_class_name = config.features.name_prompts.matches_phrase
    assert all(map(is_class_name, ["dog", "Dogs", "a red car", "traffic light"]))
    assert not any(map(is_class_name, ["left guy", "man in red", "2nd dog", "a big old red car"]))
    assert config.model["name_shift"] == 2.8


def test_stored_custom_classes_reproduce_their_detections():
    """The sample has synthetic proposals, so that it needs no encoder."""
    custom_classes = CustomClasses.load(STORED / "v4/taught")
    sample = json.loads((STORED / "v4/taught/sample.json").read_text())
    renamed_fields = {"looks": "features", "level": "tile_level"}
    proposals = ImageProposals(
        **{renamed_fields.get(name, name): np.array(x) for name, x in sample["proposed"].items()}
    )
    assert [(x.name, x.has_head) for x in custom_classes.classes] == [
        ("bolt", True),
        ("cup", False),
    ]
    [actual] = linear_probe.detect_objects(
        [custom_classes.heads["bolt"]], [0], proposals, np.array(sample["by_name"])
    )
    np.testing.assert_allclose(np.c_[actual], sample["found"], atol=1e-5)


@pytest.fixture
def pretrained_samples(tmp_path, monkeypatch):
    """Enters a copy of the small pretrained architectures, and returns their expected outputs."""
    directory = shutil.copytree(STORED / "v4/pretrained", tmp_path / "pretrained")
    monkeypatch.chdir(directory)
    return json.loads((directory / "expected.json").read_text())


@pytest.mark.parametrize(
    ("name", "compute_outputs", "directories"),
    [
        ("dga", stored_outputs.compute_dga_outputs, ["dga_export", "dga_run"]),
        # The same weights, but for a bias that routes every text to the head for class names.
        ("dga_names", stored_outputs.compute_dga_outputs, ["dga_names_export"]),
        ("dign", stored_outputs.compute_dign_outputs, ["dign_export", "dign_run"]),
        ("taught", stored_outputs.compute_taught_outputs, ["taught"]),
    ],
)
@pytest.mark.slow
def test_version_4_architectures_give_their_recorded_outputs(
    pretrained_samples, name, compute_outputs, directories
):
    for directory in directories:
        actual = compute_outputs(directory)
        assert actual.keys() == pretrained_samples[name].keys()
        for method, expected_rows in pretrained_samples[name].items():
            assert expected_rows
            for row, (label, *box, score) in zip(actual[method], expected_rows, strict=True):
                assert row[0] == label
                assert row[1:5] == pytest.approx(box, abs=0.05)
                # That release cut the reranking crops from a JPEG preview, and not from the image.
                assert row[5] == pytest.approx(score, rel=5e-3 if name == "dga" else 1e-3)


@pytest.mark.parametrize("name", ["dga", "dign"])
@pytest.mark.slow
def test_version_4_runs_of_the_pretrained_architectures_resume(
    pretrained_samples, name, monkeypatch
):
    # Releases store absolute encoder paths. The samples' are relative, and must stay so to match.
    monkeypatch.setattr(loading, "_DIRECTORY_FIELD_PATTERN", re.compile("(?!)"))
    arguments = "--data", f"{name}_data", "--workdir", f"{name}_run", "--config.train.steps=3"
    assert "resumed at step 2" in run_cli_checked("train", *arguments).stderr
