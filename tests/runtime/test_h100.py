"""Compiles for H100s without one. `make test-h100` installs the compiler, and runs these."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.h100 import card, command, hlo, report
from tests import tiny
from tests.conftest import to_config_flags

pytest.importorskip("jax_cuda12_plugin")


@pytest.fixture
def run_benchmark(encoders, monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # Restored afterwards, since the command sets it.

    def run_benchmark(*options):
        small_model_flags = to_config_flags(encoders, tiny.get_model_overrides("dga"))
        exit_code = command.main(
            ["--config", "dga_paper:static", "--devices", "8", *options, *small_model_flags]
        )
        return exit_code, *capsys.readouterr()

    return run_benchmark


def test_inference_has_no_collective_and_training_has_only_all_reduce(run_benchmark):
    exit_code, stdout, stderr = run_benchmark("--words", "4", "--json")
    inference, training = map(json.loads, stdout.splitlines())
    assert exit_code == 0, stderr
    assert not inference["collectives"] and [*training["collectives"]] == ["all-reduce"]
    assert len(inference["loops"]) == 1 and not training["loops"]  # NMS only; no LSTM loop.
    for row in (inference, training):
        assert row["fits"] and row["launches"] > 100 and row["estimated_milliseconds"] > 0


def test_a_batch_size_not_divisible_by_the_device_count_is_rejected(run_benchmark):
    exit_code, _, stderr = run_benchmark("--batch-size", "12")
    assert exit_code == 1 and "(12) must be a multiple of 8" in stderr


def test_loop_cost_scales_with_trip_count_and_an_unexpected_collective_is_a_violation():
    mesh = jax.sharding.Mesh(np.array(card.get_devices(2)), ("rows",))
    row_sharding, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P("rows"), jax.P()))

    def apply_layers(x, kernel):
        return jax.lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x @ kernel), x)

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(128, 256), (256, 256)])
    lowered = jax.jit(
        apply_layers, in_shardings=(row_sharding, replicated), out_shardings=replicated
    ).lower(*shapes)
    cost = hlo.estimate_cost(lowered.compile(card.COMPILER_OPTIONS).as_text())
    [(trip_count, launches_per_trip)] = cost.loops
    assert trip_count == 7 and cost.launch_count > trip_count * launches_per_trip >= 2 * trip_count
    assert cost.flops == 7 * 2 * 64 * 256 * 256 and cost.byte_count > 7 * 4 * 256 * 256

    row = {"config": "mine", "program": "inference", "devices": 2, "gigabytes": 70, "fits": False}
    collective_violation, memory_violation = report.find_violations(
        row | {"collectives": cost.collectives}
    )
    assert (
        collective_violation.endswith("it has 1 all-gather") and "needs 70.0 GB" in memory_violation
    )
