"""The Python `train` API: custom optimizers, callbacks and logged metrics."""

import gzip
import json
import runpy
import sys

import jax
import numpy as np
import optax
import pytest
from etils import epath

from grounding_jax import GroundingError, load_config, models, train
from grounding_jax.config import loading as configs
from grounding_jax.models import losses as loss_terms
from grounding_jax.models import storage
from grounding_jax.training import optimizer, start
from grounding_jax.training.logs import lines
from tests.conftest import ROOT, read_jsonl, run_cli, run_cli_checked
from tests.processes import load_latest_weights
from tests.training.runs import (
    SMALL_RUN_OVERRIDES,
    build_train_command,
    read_losses,
    read_metric_values,
)


def test_train_matches_the_cli_and_passes_metrics_to_callbacks(labels_data, finished, tmp_path):
    received_metrics = []

    def record_metrics(step, metrics):
        received_metrics.append({"step": step, **metrics})
        assert received_metrics[-1] in read_jsonl(tmp_path / "metrics.jsonl")

    model = train(
        load_config("mlp"),
        labels_data,
        tmp_path,
        callbacks=[record_metrics],
        overrides=SMALL_RUN_OVERRIDES,
    )
    assert received_metrics == read_jsonl(tmp_path / "metrics.jsonl") and read_losses(
        tmp_path
    ) == read_losses(finished)
    best_model = storage.load_trained_model(finished)
    np.testing.assert_equal(
        jax.device_get(best_model.spec.module.get_weights(model)), best_model.weights
    )

    assert read_metric_values(tmp_path, "train/learning_rate") == pytest.approx([3e-3] * 6)
    assert min(read_metric_values(tmp_path, "train/gradient_norm")) > 0
    batch_sizes = np.divide(
        *(
            read_metric_values(tmp_path, f"train/{unit}_per_second")
            for unit in ("examples", "steps")
        )
    )
    evaluation = run_cli(
        "evaluate", "--model", finished, "--data", labels_data, "--split", "train", "--json"
    )
    assert batch_sizes[:2].sum() == pytest.approx(
        evaluation.json["count"]
    )  # One epoch, without padding.


def test_a_custom_optimizer_resumes_after_a_callback_fails(labels_data, tmp_path):
    def raise_on_validation(step, metrics):
        if "val/loss" in metrics:
            raise RuntimeError("the tracker is down")

    overrides = SMALL_RUN_OVERRIDES | {"train.steps": 3, "train.validate_every": 1}
    with pytest.raises(RuntimeError, match="tracker"):
        train(
            "mlp", labels_data, tmp_path, optax.sgd(0.1), [raise_on_validation], overrides=overrides
        )
    trained_weights = load_latest_weights(tmp_path)
    weight_deltas = jax.tree.map(
        np.subtract,
        trained_weights,
        start.initialize_weights(storage.load_trained_model(tmp_path).spec),
    )
    assert optax.tree.norm(weight_deltas) == pytest.approx(
        0.1 * read_metric_values(tmp_path, "train/gradient_norm")[0], rel=1e-3
    )

    error = run_cli("train", "--data", labels_data, "--workdir", tmp_path).error
    assert "was trained with an optimizer given to `train`" in error
    with pytest.raises(GroundingError, match="has a different state structure"):
        train(None, labels_data, tmp_path, optax.adam(0.1))
    train(None, labels_data, tmp_path, optax.sgd(0.1))
    assert len(read_metric_values(tmp_path, "train/loss")) == 3
    assert not read_metric_values(tmp_path, "train/learning_rate")  # The config's rate is unused.


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        ({"config": 3}, "config must be"),
        ({"data": []}, "data must be"),
        ({"workdir": None}, "workdir must"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"optimizer": optax.noisy_sgd(0.1, key=0)}, "random key"),
        ({"callbacks": print}, "callbacks must be"),
    ],
)
def test_invalid_arguments_are_rejected(labels_data, tmp_path, invalid_arguments, message):
    arguments = {"config": "mlp", "data": labels_data, "workdir": tmp_path / "run"}
    with pytest.raises(GroundingError, match=message):
        train(**arguments | invalid_arguments)
    assert not (tmp_path / "run").exists()


def test_the_example_trains_on_a_mixture(labels_data, few_data, tmp_path, monkeypatch, capsys):
    example = ROOT / "examples/own_training.py"
    monkeypatch.setattr(sys, "argv", list(map(str, [example, labels_data, few_data, tmp_path])))
    runpy.run_path(str(example), run_name="__main__")
    assert "val/few/accuracy" in capsys.readouterr().out
    assert len(example.read_text().splitlines()) < 40
    schedule = optax.cosine_decay_schedule(3e-3, 60)
    expected_rates = [float(schedule(step - 1)) for step in (20, 40, 60)]
    assert read_metric_values(tmp_path, "train/learning_rate") == pytest.approx(
        expected_rates, rel=1e-3
    )
    first_loss, *_, last_loss = read_metric_values(tmp_path, "train/loss")
    assert last_loss < first_loss


def test_a_logged_metric_is_averaged_and_excluded_from_the_loss(labels_data, finished, tmp_path):
    @models.register("counting")
    class Counting(models.mlp.Mlp):
        def loss(self, batch, training):
            word_count = models.Logged.of(batch.words.mask.sum(1), batch.targets.mask.any(1))
            penalty = models.Logged(1e6 * self.score.kernel[...].sum())
            return {**super().loss(batch, training), "words": word_count, "pull": penalty}

    overrides = {"model.name": "counting", "train.steps": 2, "train.log_every": 2}
    train(
        "mlp",
        labels_data,
        tmp_path,
        overrides=SMALL_RUN_OVERRIDES | overrides | {"train.accumulate": 2},
    )
    assert read_metric_values(tmp_path, "train/loss") == [
        pytest.approx(np.mean(read_losses(finished)[0][:2]))
    ]
    assert read_metric_values(tmp_path, "val/loss") == [
        pytest.approx(read_losses(finished)[1][0], rel=1e-4)
    ]
    for split in ("train", "val"):
        records = read_jsonl(labels_data.with_name("shapes.jsonl"))
        texts = [
            sentence["text"]
            for record in records
            if record["split"] == split
            for sentence in record["sentences"]
        ]
        word_count = np.mean([len(text.split()) for text in texts])
        assert read_metric_values(tmp_path, f"{split}/words") == [pytest.approx(word_count)]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"a": 1.0}, "'a' must be a sum and its count"),
        ({"a": models.Logged(np.ones(3))}, "single numbers"),
        ({"a": models.Logged(1.0)}, "no term to minimise"),
    ],
)
def test_malformed_loss_terms_are_rejected(terms, message):
    with pytest.raises(GroundingError, match=message):
        loss_terms.partition_terms(terms)


def test_warm_up_and_rate_multipliers_set_each_layers_learning_rate():
    def make_optimizer_config(**fields):
        return configs.resolve_config("mlp", {"optimizer": {"learning_rate": 1} | fields}).optimizer

    for schedule in ("constant", "one_cycle"):
        rates = optimizer.create_schedule(
            make_optimizer_config(schedule=schedule, warmup_steps=4), 100
        )(np.arange(6))
        assert (np.diff(rates[:5]) > 0).all() and rates[4] == pytest.approx(1) and rates[5] <= 1
    with pytest.raises(GroundingError, match="under the run's 4 steps"):
        optimizer.create_schedule(make_optimizer_config(warmup_steps=4), 4)

    weights = dict.fromkeys(["a.b.kernel", "a.bb.kernel", "c.kernel"], np.ones((2, 2), "f4"))
    chain = optimizer.create_optimizer(
        make_optimizer_config(rate_multipliers={"a": {"b": 0.5}, "c": 0}), 10
    )
    updates = jax.jit(lambda x: chain.update(x, chain.init(x), x)[0])(weights)
    half_rate_update, full_rate_update, zero_rate_update = (
        float(x.sum()) for x in updates.values()
    )
    assert half_rate_update == full_rate_update / 2 < 0 == zero_rate_update


@pytest.mark.slow
def test_steps_per_call_matches_single_steps_and_the_profile_window_is_traced(
    labels_data, tmp_path
):
    overrides = {"train__batch_size": 4, "train__buckets": 2, "train__validation_loss": False}
    overrides |= {"train__steps": 12, "train__checkpoint_every": 7, "train__profile": "2,3"}
    for steps_per_call in (1, 4):
        stderr = run_cli_checked(
            *build_train_command(
                labels_data,
                tmp_path / str(steps_per_call),
                **overrides,
                train__steps_per_call=steps_per_call,
            )
        ).stderr
        assert "in 2 shapes" in stderr
    single_step_run, four_step_run = tmp_path / "1", tmp_path / "4"
    np.testing.assert_allclose(
        read_losses(four_step_run)[0], read_losses(single_step_run)[0], rtol=1e-5
    )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        *map(load_latest_weights, (single_step_run, four_step_run)),
    )
    assert (four_step_run / "checkpoints/7").is_dir()
    for workdir, expected_steps in [(single_step_run, ["2", "3"]), (four_step_run, ["2"])]:
        [trace] = workdir.glob("profile/**/*.trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        assert [
            event["args"]["step_num"] for event in events if event.get("name") == "train"
        ] == expected_steps


def test_remote_metric_lines_are_buffered_until_a_flush_or_the_upload_interval(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(lines.outputs, "is_remote", lambda path: True)
    writer = lines.JsonLinesWriter(epath.Path(path := tmp_path / "metrics.jsonl"), 0)
    writer.write_scalars(1, {"a": float("nan")})
    assert read_jsonl(path) == []
    writer.flush()
    assert read_jsonl(path) == [{"step": 1, "a": None}]
    monkeypatch.setattr(lines, "_UPLOAD_INTERVAL_SECONDS", -1)
    writer.write_scalars(2, {"a": 1.0})
    writer.close()
    assert len(read_jsonl(path)) == 2
