"""Training throughput at the papers' sizes, data loader included, on one device."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from etils import epath

from benchmarks import flops, synthetic, timing
from benchmarks.peers import common, dga, dign
from grounding_jax.config import loading as configs
from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.padding import PADDING, BatchShape
from grounding_jax.data.plan import PlannedBatch
from grounding_jax.data.store import Split
from grounding_jax.models import registry
from grounding_jax.models.batch import Batch
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.runtime.precision import is_bfloat16
from grounding_jax.training import start
from grounding_jax.training.trainer import Trainer

_TOLERANCE = 1e-3  # For the logits, and for each gradient as a fraction of the largest.
_REFCOCO_EXPRESSIONS = 120_624


def dga_train(batch_size: int | None) -> dict[str, Any]:
    # An epoch is some 110 steps. Fewer would leave too many buckets half empty.
    result = _measure_training(
        "dga_paper", batch_size or 64, 16, dga, flops.count_dga_flops, peer_steps=16
    )
    return result | {"refcoco_epoch_seconds": _REFCOCO_EXPRESSIONS / result["examples_per_second"]}


def dign_train(batch_size: int | None) -> dict[str, Any]:
    return _measure_training(
        "dign_paper", batch_size or 32, 4, dign, flops.count_dign_flops, peer_steps=6
    )


def _measure_training(
    config_name: str,
    batch_size: int,
    images_per_row: int,
    peer: ModuleType,
    count_flops: Callable[..., float],
    peer_steps: int,
) -> dict[str, Any]:
    enable_compilation_cache()
    if jax.device_count() > 1:
        raise SystemExit("this benchmark compares one device; hide the others")
    overrides = {"train.batch_size": batch_size, "features.detector_queries": False}
    config = configs.resolve_config(config_name, overrides)
    with tempfile.TemporaryDirectory() as scratch_directory:
        datasets = [
            synthetic.create_dataset(
                Path(scratch_directory, "data"), config, images_per_row * batch_size
            )
        ]
        spec = start.resolve_spec(epath.Path(scratch_directory, "run"), config, datasets)
        trainer, split = Trainer(spec, datasets), Split(datasets, "train")
        rows = RowIndex.from_split(split, batcher := Batcher(spec))
        train = _compile_training(trainer)
        peak_rate = timing.measure_matmul_rate()
        seconds = timing.measure_seconds(lambda: train(0, trainer.plan.steps_per_epoch))
        peak_rate = max(peak_rate, timing.measure_matmul_rate())

        def collate_batch(planned: PlannedBatch) -> Batch:
            is_real = planned.rows != PADDING
            row_indices = np.where(is_real, is_real.cumsum(1) - 1, PADDING)
            batch_rows = rows.read_rows(planned.rows[is_real], split, batcher)
            return jax.tree.map(
                lambda x: x[0], batcher.collate_rows(batch_rows, row_indices, planned.shape)
            )

        planned_batches = [collate_batch(trainer.plan[step]) for step in range(peer_steps)]
        order = np.random.default_rng(0).permutation(len(rows.record))
        plain_batches = [
            collate_batch(
                PlannedBatch(
                    BatchShape(len(indices), *rows.sizes[indices].max(0).clip(1).tolist()),
                    indices[None],
                )
            )
            for indices in order[: peer_steps // 2 * batch_size].reshape(-1, batch_size)
        ]
        deterministic_config = configs.resolve_config(
            config_name, overrides | peer.DETERMINISTIC_OVERRIDES
        )
        differences = _compute_peer_differences(
            peer, dataclasses.replace(spec, config=deterministic_config), planned_batches[0]
        )
        rates = _compare_throughput(train, peer, spec, planned_batches, plain_batches)

    def compute_speedup(peer_name: str) -> float:
        return rates["ours_on_those_steps"] / max(
            rates[f"{peer_name}_eager"], rates[f"{peer_name}_compiled"]
        )

    steps = [trainer.plan[step].rows for step in range(trainer.plan.steps_per_epoch)]
    sizes = _get_model_options(spec), spec.metadata.widths
    flop_count = sum(
        count_flops(
            *sizes,
            RowIndex(*(x[indices[indices != PADDING]] for x in rows)),
            config.inputs.region_edges,
        )
        for indices in steps
    )
    rate = len(rows.record) / seconds
    return {
        "batch_size": batch_size,
        "bfloat16": is_bfloat16(config.precision),
        "examples_per_second": rate,
        **rates,
        **differences,
        "speedup": compute_speedup("peer"),
        "speedup_over_plain_batches": compute_speedup("plain_peer"),
        "gflops": flop_count / seconds / 1e9,
        "limit_gflops": peak_rate / 1e9,
        "share_of_limit": flop_count / seconds / peak_rate,
    }


def _compare_throughput(
    train: Callable[[int, int], None],
    peer: ModuleType,
    spec: ModelSpec,
    planned_batches: list[Batch],
    plain_batches: list[Batch],
) -> dict[str, float]:
    """Returns examples per second: ours on `planned_batches`, and the peer's on both lists.

    `planned_batches` must be the first batches of the epoch.
    """
    workloads: dict[str, Callable[[], None]] = {
        "ours_on_those_steps": lambda: train(0, len(planned_batches))
    }
    example_counts = dict.fromkeys(workloads, _count_examples(planned_batches))
    for name, batches, shared in [
        ("peer", planned_batches, True),
        ("plain_peer", plain_batches, False),
    ]:
        peer_workloads = _create_peer_workloads(
            name, peer, spec, [peer.convert_batch(batch, shared=shared) for batch in batches]
        )
        workloads |= peer_workloads
        example_counts |= dict.fromkeys(peer_workloads, _count_examples(batches))
    seconds = timing.measure_medians(*workloads.values(), rounds=3)
    return {
        name: example_counts[name] / duration
        for name, duration in zip(workloads, seconds, strict=True)
    }


def _count_examples(batches: list[Batch]) -> int:
    return sum(int(batch.phrases.mask.any(1).sum()) for batch in batches)


def _get_model_options(spec: ModelSpec) -> dict[str, Any]:
    """Returns `config.model` with its defaults filled in."""
    return registry.resolve_model(spec.config.model)[1].model_dump()


def _compile_training(trainer: Trainer) -> Callable[[int, int], None]:
    """Compiles each batch shape, and returns a function that trains a range of steps."""
    state, steps_per_epoch = trainer.initialize_state(), trainer.plan.steps_per_epoch

    def train_steps(first: int, end: int) -> None:
        nonlocal state
        for _, inputs in trainer.iter_inputs(first, end):
            state, _ = trainer.train_step(state, inputs)
        jax.block_until_ready(state)

    for step in {trainer.plan[step].shape: step for step in range(steps_per_epoch)}.values():
        train_steps(step, step + 1)
    return train_steps


def _compute_peer_differences(peer: ModuleType, spec: ModelSpec, batch: Batch) -> dict[str, float]:
    """Returns the peer's logit and gradient errors, and exits if one reaches `_TOLERANCE`."""
    weights, inputs = start.initialize_weights(spec), peer.convert_batch(batch, shared=True)
    model, is_real = peer.Peer(_get_model_options(spec), weights), batch.phrases.mask.any(1)
    with jax.default_matmul_precision("float32"):
        logits = jax.jit(lambda weights: spec.module.bind(weights)(batch).logits)(weights)
        key = jax.random.key(0)
        compute_gradients = jax.jit(
            jax.grad(lambda weights: spec.module.bind(weights, key).mean_loss(batch, key))
        )
        gradients = compute_gradients(weights)
    peer_logits = model.eval().compute_logits(inputs).detach().numpy()
    model.train()(inputs).backward()
    gradient_errors = [
        np.abs(
            parameter.grad.numpy() - common.to_torch_layout(gradients, parameter.weight_name)
        ).max()
        for parameter in model.parameters()
        if hasattr(parameter, "weight_name")
    ]
    differences = {
        "logit_difference": float(
            np.abs(peer_logits - logits[is_real])[batch.candidates[is_real]].max()
        ),
        "gradient_difference": float(
            max(gradient_errors) / max(np.abs(x).max() for x in gradients.values())
        ),
    }
    if not all(difference < _TOLERANCE for difference in differences.values()):
        raise SystemExit(f"the peer's errors must be below {_TOLERANCE}: {differences}")
    return differences


def _create_peer_workloads(
    name: str, peer: ModuleType, spec: ModelSpec, batches: list[common.Tensors]
) -> dict[str, Callable[[], None]]:
    """Returns the peer's eager and compiled training, in our precision, on preloaded batches."""
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    batches = [{name: x.to(device) for name, x in batch.items()} for batch in batches]
    model = peer.Peer(_get_model_options(spec), start.initialize_weights(spec)).to(device).train()
    optimizer = peer.create_optimizer(model)

    def train_steps(compute_loss: Callable[..., torch.Tensor]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=is_bfloat16(spec.config.precision)):
                loss = compute_loss(batch)
            loss.backward()
            peer.clip_gradients(model)
            optimizer.step()
        loss.item()

    variants = {"eager": model, "compiled": torch.compile(model, dynamic=True)}
    return {
        f"{name}_{mode}": functools.partial(train_steps, variant)
        for mode, variant in variants.items()
    }
