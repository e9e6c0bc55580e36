"""Optax optimizers (AdamW, SGD, Muon) and learning rate schedules from `config.optimizer`."""

import hashlib
from collections.abc import Sequence

import jax
import optax

from grounding_jax.config.schema import OptimizerConfig
from grounding_jax.errors import GroundingError
from grounding_jax.io import validation
from grounding_jax.models.spec import ModelSpec

_START_DIVISOR = 25  # Peak rate / initial rate, as in the standard one-cycle schedule.
_END_DIVISOR = 100  # Peak rate / final rate. The last steps still make small updates.
_ADAM_UPDATE_SIZE = 0.2  # Muon's updates are scaled to this RMS, to share Adam's learning rate.
_MIN_HIDDEN_WIDTH = 32  # A narrower kernel outputs scores or has few input features.


def create_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    peak_rate, warmup_steps = config.learning_rate, config.warmup_steps
    if config.schedule == "constant":
        if warmup_steps:
            return optax.warmup_constant_schedule(
                peak_rate / _START_DIVISOR, peak_rate, warmup_steps
            )
        return optax.constant_schedule(peak_rate)
    if warmup_steps and warmup_steps >= total_steps:
        raise GroundingError(f"optimizer.warmup_steps must be under the run's {total_steps} steps")
    return create_one_cycle_schedule(peak_rate, total_steps, peak_rate / _END_DIVISOR, warmup_steps)


def create_one_cycle_schedule(
    peak_rate: float, total_steps: int, end_rate: float = 0, warmup_steps: int | None = None
) -> optax.Schedule:
    """Returns a linear warm-up to `peak_rate`, followed by cosine decay to `end_rate`.

    `warmup_steps` defaults to a tenth of `total_steps`.
    """
    warmup_steps = total_steps // 10 if warmup_steps is None else warmup_steps
    return optax.warmup_cosine_decay_schedule(
        peak_rate / _START_DIVISOR, peak_rate, warmup_steps, total_steps, end_rate
    )


def create_optimizer(config: OptimizerConfig, total_steps: int) -> optax.GradientTransformation:
    """Returns the configured optimizer, with `config.rate_multipliers` applied to its updates.

    An update is proportional to the learning rate, so scaling it is the same as scaling the rate.
    This adds no optimizer state, so the multipliers may change when a run resumes.
    """
    base_optimizer = _create_base_optimizer(config, total_steps)

    def compute_updates(gradients: dict, state: optax.OptState, weights: dict) -> tuple:
        updates, state = base_optimizer.update(gradients, state, weights)
        for module_path, multiplier in config.rate_multipliers.items():
            updates = updates | {
                name: multiplier * x
                for name, x in updates.items()
                if _contains_weight(module_path, name)
            }
        return updates, state

    return optax.GradientTransformation(base_optimizer.init, compute_updates)


def check_multipliers(config: OptimizerConfig, trainable_names: Sequence[str]) -> None:
    """Raises `GroundingError` if a key of `config.rate_multipliers` matches no trainable weight."""
    for module_path in config.rate_multipliers:
        if not any(_contains_weight(module_path, name) for name in trainable_names):
            known_paths = sorted(
                {
                    ".".join(name.split(".")[: module_path.count(".") + 1])
                    for name in trainable_names
                }
            )
            raise GroundingError(
                f"optimizer.rate_multipliers: no part that is trained is named {module_path!r}"
                f"{validation.format_suggestion(module_path, known_paths)}"
            )


def hash_state_structure(optimizer: optax.GradientTransformation, spec: ModelSpec) -> str:
    """Returns a hash of the names, shapes and dtypes in a custom optimizer's state for `spec`."""
    zero_weights = spec.module.create_zero_weights()
    state = jax.eval_shape(
        optimizer.init, {name: zero_weights[name] for name in spec.module.trainable_names}
    )
    arrays = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    for name, x in arrays.items():
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise GroundingError(
                f"optimizer: a checkpoint cannot store the random key in its state, at {name}"
            )
    shapes = [(name, x.shape, str(x.dtype)) for name, x in arrays.items()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def _contains_weight(module_path: str, weight_name: str) -> bool:
    return f"{weight_name}.".startswith(f"{module_path}.")


def _create_base_optimizer(
    config: OptimizerConfig, total_steps: int
) -> optax.GradientTransformation:
    schedule, weight_decay = create_schedule(config, total_steps), config.weight_decay
    gradient_clipping = optax.chain(
        optax.clip(config.clip_elements) if config.clip_elements else optax.identity(),
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
    )
    if config.name == "sgd":
        return optax.chain(
            gradient_clipping,
            optax.add_decayed_weights(weight_decay),
            optax.sgd(schedule, config.momentum),
        )
    if config.name == "muon":
        muon = optax.contrib.muon(
            schedule,
            weight_decay=weight_decay,
            adam_b1=config.momentum,
            consistent_rms=_ADAM_UPDATE_SIZE,
            muon_weight_dimension_numbers=_get_muon_dimension_numbers,
        )
        return optax.chain(gradient_clipping, muon)

    def get_decay_mask(weights: dict) -> dict[str, bool]:
        return {name: x.ndim > 1 for name, x in weights.items()}

    return optax.chain(
        gradient_clipping,
        optax.adamw(schedule, config.momentum, weight_decay=weight_decay, mask=get_decay_mask),
    )


def _get_muon_dimension_numbers(weights: dict) -> dict:
    """Selects the hidden kernels for Muon. Adam updates embeddings, output layers and vectors."""

    def get_dimension_numbers(path: jax.tree_util.KeyPath, x: jax.Array) -> object:
        is_kernel = path[0].key.endswith(".kernel") and x.ndim == 2
        is_hidden = is_kernel and min(x.shape) >= _MIN_HIDDEN_WIDTH
        return optax.contrib.MuonDimensionNumbers() if is_hidden else None

    return jax.tree.map_with_path(get_dimension_numbers, weights)
