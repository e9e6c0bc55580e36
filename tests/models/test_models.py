"""What must hold for every model."""

import dataclasses
import functools
import re
import types

import jax
import numpy as np
import pytest

from grounding_jax.config import loading as configs
from grounding_jax.inference.scoring import score_batch
from grounding_jax.layers.training import TrainingContext
from grounding_jax.ops import nms
from grounding_jax.runtime.devices import DeviceGroup, target_device_override
from grounding_jax.training import optimizer
from grounding_jax.training.step import TrainState, make_train_step
from tests import tiny
from tests.models.batches import corrupt_padding, make_batch

pytestmark = pytest.mark.slow

MAIN = ["dign_paper", "dign_gates", "dign", "dga_paper", "dga_gates", "dga", "dga_joint"]
ALL = [
    *(name for name in configs.list_built_in_configs() if name.startswith(("dign", "dga"))),
    *(f"{name}:{v}" for name in ("dign_paper", "dga_paper") for v in configs.variants_of(name)),
    "dga:no_detector",
    "dign:interventions",
]
# A step compiles slowly. These differ from another only in size, or other tests train them.
COVERED = {
    *(name for name in MAIN if name != "dign"),
    *("dga_small_pixels", "dign_small_resnet"),
    *("dga_shapes", "dga_small_photos", "dga_paper:t2", "dign_paper:k2", "dign_paper:k8"),
}
# A softmax cancels what is added to all of its logits, and a batch norm what is added before it.
ZERO_GRADIENT_PATTERN = r"attention\.key\.bias|box\.bias"


def make_unsaturated_model(config):
    """Larger weights saturate the scores."""
    module, weights = tiny.make_module_and_weights(config)
    return module, {name: x / 2 for name, x in weights.items()}


@functools.cache
def compile_model(name):
    """The config, and a function from a batch to its scores, loss, gradients and statistics."""
    config = tiny.make_config(name)
    module, weights = make_unsaturated_model(config)

    def compute_loss(weights, batch):
        model = module.bind(weights)
        terms = model.loss(batch, TrainingContext(jax.random.key(0)))
        return sum(t.total / t.weight.clip(1) for t in terms.values()), module.get_weights(model)

    @jax.jit
    def evaluate(batch):
        (value, updated), gradients = jax.value_and_grad(compute_loss, has_aux=True)(weights, batch)
        return module.bind(weights)(batch).scores, value, gradients, updated

    return config, evaluate


@pytest.mark.parametrize("name", MAIN)
def test_garbage_in_the_padding_changes_nothing(name):
    config, evaluate = compile_model(name)
    batch = make_batch(config)
    clean, corrupted = evaluate(batch), evaluate(corrupt_padding(batch))
    for a, b in zip(jax.tree.leaves(clean), jax.tree.leaves(corrupted), strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(clean[0].sum(-1) > 0, batch.phrases.mask)
    assert not clean[0][~batch.candidates].any() and clean[0].max() <= 1


@pytest.mark.parametrize("name", ["dign", "dga"])
def test_less_padding_changes_no_score(name):
    config, evaluate = compile_model(name)
    (module, weights), batch = make_unsaturated_model(config), make_batch(config)
    sizes = {6: 5, 5: 4}  # Region slots, and word slots.
    trimmed = jax.tree.map(lambda x: x[tuple(slice(sizes.get(size)) for size in x.shape)], batch)
    scores = jax.jit(lambda: module.bind(weights)(trimmed).scores)()
    np.testing.assert_allclose(scores, evaluate(batch)[0][..., :5], atol=1e-5)


@pytest.mark.parametrize("name", MAIN)
def test_reordering_regions_reorders_scores(name):
    config, evaluate = compile_model(name)
    batch, order = make_batch(config), np.array([3, 5, 0, 4, 1, 2])
    new_index = np.argsort(order).astype(np.int32)

    reordered = batch.replace(
        regions=jax.tree.map(lambda x: x[:, order], batch.regions),
        phrases=batch.phrases.replace(
            finalists=jax.tree.map(
                lambda x: np.where(x < 0, x, new_index[x]), batch.phrases.finalists
            )
        ),
        edges=batch.edges.replace(
            source=new_index[batch.edges.source], target=new_index[batch.edges.target]
        ),
    )
    scores = evaluate(batch)[0]
    assert np.ptp(scores[0, 0, :5]) > 0.001
    np.testing.assert_allclose(evaluate(reordered)[0], scores[..., order], atol=1e-5)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    "sizes",
    [
        {"regions": (0, 0, 0), "edges": (0, 0, 0)},
        {"regions": (1, 1, 0), "edges": (0, 0, 0)},
        {"edges": (0, 0, 0)},
        {"words": (1, 1, 0, 0), "phrases": (1, 1, 1, 0)},
        {"words": (0, 0, 0, 0), "phrases": (0, 0, 0, 0)},
    ],
    ids=["no regions", "one region", "no edges", "one word or none", "no sentences"],
)
def test_sparse_batches_stay_finite(name, sizes):
    config, evaluate = compile_model(name)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(evaluate(make_batch(config, **sizes))))


def make_full_batch(config):
    batch = make_batch(config)
    related = batch.phrases.related  # Attention needs two neighbours to choose between.
    related[0] = ~np.eye(related.shape[1], dtype=bool)
    if related.shape[1] > 2:  # And two words, between phrases and within one.
        batch.phrases.word_range[0, :3] = [[0, 1], [3, 4], [0, 2]]
    return batch


@pytest.mark.parametrize("name", MAIN)
def test_every_weight_has_a_gradient(name):
    config, evaluate = compile_model(name)
    gradients = jax.device_get(evaluate(make_full_batch(config))[2])
    pattern = ZERO_GRADIENT_PATTERN + ("" if config.model.get("groups") else r"|group\.")
    unchanged = [
        weight
        for weight in tiny.make_spec(config).module.trainable_names
        if not gradients[weight].any()
    ]
    assert [weight for weight in unchanged if not re.search(pattern, weight)] == []


def make_training_step(config):
    module, weights = make_unsaturated_model(config)
    transform = optimizer.create_optimizer(config.optimizer, 10)
    moments = jax.jit(transform.init)({name: weights[name] for name in module.trainable_names})
    state = TrainState(np.int32(0), np.int32(0), weights, moments)
    step = DeviceGroup("jit", jax.devices()[:1]).compile_update(
        make_train_step(tiny.make_spec(config), transform)
    )
    return (
        module,
        step,
        state,
        jax.tree.map(lambda x: x[None, None], make_full_batch(config).replace(matcher=None)),
    )


@pytest.mark.parametrize("name", [name for name in ALL if name not in COVERED])
@pytest.mark.exhaustive
def test_configs_and_variants_train_a_step(name):
    overrides = {"model__width": 48} if name.endswith("k16") else {}
    config = tiny.make_config(
        name, optimizer__weight_decay=0.0, optimizer__learning_rate=0.1, **overrides
    )
    module, step, state, batch = make_training_step(config)
    after, scalars = jax.device_get(step(state, batch))
    assert np.isfinite(scalars["loss"]) and after.step == 1
    pattern = ZERO_GRADIENT_PATTERN + (
        "|static.edge" if name.endswith("static") else ""
    )  # One step follows no edge.
    pattern += (
        "|reader.pairing" if name == "dga:no_detector" else ""
    )  # It mixes the detector's logits.
    pattern += "" if config.model.get("groups") else r"|group\."  # Stored models have them anyway.
    unchanged = [
        weight
        for weight in module.trainable_names
        if (after.weights[weight] == state.weights[weight]).all()
    ]
    assert [weight for weight in unchanged if not re.search(pattern, weight)] == []


@dataclasses.dataclass(frozen=True)
class FakeAccelerator:
    """Selects the code paths that a TPU and a GPU share. test_h100.py covers cuDNN's attention."""

    platform = "tpu"
    client = types.SimpleNamespace(platform_version="")


@pytest.mark.parametrize("name", ["dign", "dga"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_accelerator_code_path_lowers_for_tpu_and_cuda(name, precision, monkeypatch):
    config = tiny.make_config(name, precision=precision)
    spec, (_, step, state, batch) = tiny.make_spec(config), make_training_step(config)
    monkeypatch.setattr(nms, "_suppress_sequentially", lambda *_: pytest.fail("the CPU's NMS ran"))

    @jax.jit
    def predict(weights, batch):
        return score_batch(spec, weights, jax.tree.map(lambda x: x[0, 0], batch), top_k=2)

    for function, first_argument in [(step, state), (predict, state.weights)]:
        with target_device_override(FakeAccelerator()):
            exported = jax.export.export(function, platforms=["tpu", "cuda"])(first_argument, batch)
        products = [
            line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line
        ]
        assert {"bf16" in line for line in products} == {precision == "bfloat16"}
        assert "bfloat16" not in {str(x.dtype) for x in exported.out_avals}
