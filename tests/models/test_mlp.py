"""Tests of the MLP baseline."""

import jax
import numpy as np
import pytest

from grounding_jax.config import loading as configs
from grounding_jax.layers import geometry
from tests import tiny
from tests.conftest import read_jsonl, run_cli, run_cli_checked, to_config_flags
from tests.models.batches import corrupt_padding, make_batch

FROZEN_FEATURE_OVERRIDES = {
    "features.visual": "detector",
    "features.detector_queries": True,
    "inputs.text": "detector",
    "inputs.labels": False,
}


def compute_reference_logit(weights, batch, row, region):
    def apply_linear(name, x):
        return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    words, regions, image = batch.words, batch.regions, batch.image[row]
    text = 0
    for i in np.flatnonzero(words.mask[row]):
        embedding = (
            words.embeddings[row, i]
            if words.ids is None
            else weights["words.embedding"][words.ids[row, i]]
        )
        text = text + embedding
    region_features = np.asarray(geometry.compute_box_features(regions.boxes[image, region]))
    if regions.features is not None:
        region_features = np.concatenate([region_features, regions.features[image, region]])
    pair = apply_linear("text", text) + apply_linear("region", region_features)
    if regions.labels is not None:
        pair += weights["labels.embedding"][regions.labels[image, region]]
    return (apply_linear("hidden", pair.clip(0)).clip(0) @ weights["score.kernel"]).item()


@pytest.mark.parametrize(
    "overrides", [{}, FROZEN_FEATURE_OVERRIDES], ids=["labels", "frozen features"]
)
def test_logits_match_reference_with_corrupted_padding(overrides):
    config = configs.resolve_config("mlp", {"model.width": 7} | overrides)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    output = jax.jit(lambda x: module.bind(weights)(x))(corrupt_padding(batch))
    for row, _, region in np.argwhere(batch.candidates):
        expected = compute_reference_logit(weights, batch, row, region)
        assert output.logits[row, 0, region] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(output.scores.sum(-1), batch.phrases.mask, atol=1e-6)


def test_mlp_trains_evaluates_and_predicts_through_cli(labels_data, shapes, tmp_path):
    model_directory, output_path = tmp_path / "run", tmp_path / "out.jsonl"
    training_flags = to_config_flags(
        {"train.steps": 150, "train.buckets": 1, "train.validate_every": 150}
    )
    run_cli_checked(
        "train",
        "--config",
        "mlp",
        "--data",
        labels_data,
        "--workdir",
        model_directory,
        *training_flags,
    )
    report = run_cli(
        "evaluate", "--model", model_directory, "--data", labels_data, "--split", "train", "--json"
    )
    assert report.json["accuracy"] > 0.5  # The random baseline is 0.1.

    run_cli_checked("predict", shapes, "--model", model_directory, "--out", output_path)
    [grounding] = read_jsonl(output_path)[0]["sentences"][0]["groundings"]
    assert grounding["box"] in [region["box"] for region in read_jsonl(shapes)[0]["regions"]]
