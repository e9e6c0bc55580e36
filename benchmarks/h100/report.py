"""Compiles each program, and reports its cost and memory on one device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from benchmarks.h100 import card, hlo
from benchmarks.h100.programs import Programs
from grounding_jax.config import loading as configs
from grounding_jax.config.schema import Config
from grounding_jax.features.encoder_set import estimate_batch_size
from grounding_jax.runtime.compilation import enable_compilation_cache

# Images are independent, and a step sums only gradients, losses and batch statistics.
_ALLOWED_COLLECTIVES = {"inference": set(), "training": {"all-reduce"}}
_VALIDATION_FRACTION = 0.25  # Of `train.resident_gigabytes`, which the val split may add to it.


def iter_rows(
    names: Sequence[str],
    overrides: Mapping[str, Any],
    programs: Sequence[str],
    device_counts: Sequence[int],
    batch_size: int | None,
    word_count: int,
) -> Iterator[dict[str, Any]]:
    """Yields each program's metrics, as soon as it is compiled."""
    device_groups = list(map(card.get_devices, device_counts))
    enable_compilation_cache()
    for name, config in [(name, configs.resolve_config(name, overrides)) for name in names]:
        model = Programs(config, word_count)
        for program in programs:
            for devices in device_groups:
                size = batch_size or _get_default_batch_size(config, program, len(devices))
                lowered = getattr(model, f"lower_{program}")(devices, size)
                compiled = lowered.compile(card.COMPILER_OPTIONS)
                settings = {"config": name, "program": program, "devices": len(devices)}
                yield settings | {"batch_size": size} | _compute_metrics(compiled, config, program)


def find_violations(row: dict[str, Any]) -> list[str]:
    """Returns a message for each unexpected collective, and one if the program does not fit."""
    unexpected = row["collectives"].keys() - _ALLOWED_COLLECTIVES[row["program"]]
    violations = [f"it has {row['collectives'][opcode]} {opcode}" for opcode in sorted(unexpected)]
    if not row["fits"]:
        violations.append(
            f"it needs {row['gigabytes']:.1f} GB on each device, "
            f"and JAX takes {card.USABLE_MEMORY_BYTES / 1e9:.1f}"
        )
    return [
        f"{row['config']}, {row['program']} on {row['devices']}: {violation}"
        for violation in violations
    ]


def _get_default_batch_size(config: Config, program: str, device_count: int) -> int:
    if program == "training":
        return config.train.batch_size
    return device_count * estimate_batch_size(
        config.features.max_image_size, card.USABLE_MEMORY_BYTES
    )


def _compute_metrics(compiled: jax.stages.Compiled, config: Config, program: str) -> dict[str, Any]:
    cost, memory = hlo.estimate_cost(compiled.as_text()), compiled.memory_analysis()
    program_bytes = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    )
    program_bytes -= memory.alias_size_in_bytes
    data_gigabytes = (
        (1 + _VALIDATION_FRACTION) * config.train.resident_gigabytes * (program == "training")
    )
    return {
        "launches": cost.launch_count,
        "loops": cost.loops,
        "collectives": cost.collectives,
        "gigabytes": program_bytes / 1e9 + data_gigabytes,
        "of_which_data": data_gigabytes,
        "fits": program_bytes + 1e9 * data_gigabytes <= card.USABLE_MEMORY_BYTES,
        "gflops": cost.flops / 1e9,
        "gigabytes_moved": cost.byte_count / 1e9,
        "estimated_milliseconds": 1e3 * cost.seconds,
    }
