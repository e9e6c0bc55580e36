"""Tests of the paper's DGA: forward pass, triplet loss, relation types and parser guidance."""

import functools

import jax
import numpy as np
import pytest

from grounding_jax import GroundingError
from grounding_jax.layers.edges import RELATIONS, compute_relation_types
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.batch import Words
from grounding_jax.models.dga.analyzer import compute_parser_guidance
from tests import tiny
from tests.models.batches import make_batch
from tests.models.reference_dga import Reference, edge_type

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-5)


def run_reference(config, weights, batch, row):
    image, reference = batch.image[row], Reference(config.model["steps"], weights)
    region_mask = batch.regions.mask[image]
    ids = batch.words.ids[row][batch.words.mask[row]]
    return reference(
        ids, batch.regions.features[image][region_mask], batch.regions.boxes[image][region_mask]
    )


def compute_margin_violations(config, weights, batch):
    """Yields each sentence's hinge losses (eq. 14), one per negative."""
    for row in range(3):
        cosines, target_index = (
            run_reference(config, weights, batch, row)[0],
            batch.targets.best[row, 0],
        )
        yield np.maximum(
            np.delete(cosines, target_index) + config.model["margin"] - cosines[target_index], 0
        )


@pytest.mark.parametrize("name", ["dga_paper", "dga_paper:static", "dga_paper:t4"])
def test_scores_and_attention_match_reference(name):
    config = tiny.make_config(name)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    output = jax.jit(lambda w: module.bind(w)(batch))(weights)
    for row in range(3):
        cosines, guidance, gates = run_reference(config, weights, batch, row)
        assert_close(output.logits[row, 0, : len(cosines)] * 0.05, cosines)
        for step, (node_gate, edge_gate) in enumerate(gates or ()):
            assert_close(
                output.attention["words"][row, step, : len(guidance[step])], guidance[step]
            )
            assert_close(output.attention["node_gate"][row, step, : len(cosines)], node_gate)
            assert_close(output.attention["edge_gate"][row, step], edge_gate)


def test_gain_is_equivalent_to_scaling_the_kernel():
    gains = {"analyzer.from_control.kernel": 0.5, "dynamic.message.kernel": 3.0}
    config = tiny.make_config("dga_paper", model__control_gain=0.5, model__message_gain=3.0)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    scaled_weights = {name: gains.get(name, 1) * x for name, x in weights.items()}
    cosines = run_reference(config, scaled_weights, batch, 0)[0]
    logits = jax.jit(lambda w: module.bind(w)(batch).logits)(weights)
    assert_close(logits[0, 0, : len(cosines)] * 0.05, cosines)


@pytest.mark.parametrize("negatives", ["hardest", "violating"])
def test_triplet_loss_matches_reference(negatives):
    config = tiny.make_config(
        "dga_paper", model__word_dropout=0.0, model__negatives=negatives, model__margin=0.5
    )
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    terms = jax.jit(lambda: module.bind(weights).loss(batch, TrainingContext(jax.random.key(0))))()
    row_violations = [
        hinges[hinges > 0] for hinges in compute_margin_violations(config, weights, batch)
    ]
    assert max(map(len, row_violations)) > 1
    reduce = np.max if negatives == "hardest" else np.mean
    expected = np.mean([reduce(hinges) if hinges.size else 0 for hinges in row_violations])
    assert_close(terms["triplet"].total / terms["triplet"].weight, expected)


def test_zero_gates_preserve_memory_and_have_finite_gradients():
    config, static_config = tiny.make_config("dga_paper"), tiny.make_config("dga_paper:static")
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    weights["static.kind.bias"][:] = -200  # No word is an entity, so every p is 0.

    def compute_logit_sum(w):
        logits = module.bind(w)(batch).logits
        return logits.sum(), logits

    gradients, logits = jax.jit(jax.grad(compute_logit_sum, has_aux=True))(weights)
    assert_close(logits[0, 0, :5] * 0.05, run_reference(static_config, weights, batch, 0)[0])
    assert all(np.isfinite(x).all() for x in gradients.values())


def test_gradient_has_no_regions_by_regions_by_width_array():
    config = tiny.make_config("dga_paper", model__memory_width=77)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    compute_gradient = jax.grad(lambda w: module.bind(w)(batch).logits.sum())
    program = jax.jit(compute_gradient).lower(weights).as_text()
    assert "4x6x77x" in program and "6x6x77x" not in program


CENTRE_BOX = [0.4, 0.4, 0.6, 0.6]


@pytest.mark.parametrize(
    ("box", "relation"),
    [
        ([0.3, 0.3, 0.7, 0.7], "around"),
        ([0.45, 0.45, 0.5, 0.5], "inside"),
        ([0.42, 0.42, 0.62, 0.62], "overlapping"),
        (CENTRE_BOX, "overlapping"),
        ([0.7, 0.4, 0.9, 0.6], "right of"),
        ([0.7, 0.45, 0.9, 0.65], "right of"),  # At 351 degrees, where the paper's formula gives 12.
        ([0.7, 0.1, 0.9, 0.3], "above right of"),
        ([0.4, 0.1, 0.6, 0.3], "above"),
        ([0.1, 0.1, 0.3, 0.3], "above left of"),
        ([0.1, 0.4, 0.3, 0.6], "left of"),
        ([0.1, 0.7, 0.3, 0.9], "below left of"),
        ([0.4, 0.7, 0.6, 0.9], "below"),
        ([0.7, 0.7, 0.9, 0.9], "below right of"),
    ],
)
def test_relation_type_of_box_pair(box, relation):
    types = jax.jit(compute_relation_types)(np.array([box, CENTRE_BOX]), np.ones(2, bool))
    assert types[0, 1] == 1 + RELATIONS.index(relation)
    assert types[0, 0] == types[1, 1] == 0


def test_relation_types_of_random_boxes_match_reference():
    rng = np.random.default_rng(0)
    top_left = rng.uniform(0, 0.9, (40, 2))
    boxes = np.concatenate([top_left, top_left + rng.uniform(0.05, 1, (40, 2)) * (1 - top_left)], 1)
    expected = [
        [edge_type(a, b) * (a is not b) for b in rows] for rows in [list(boxes)] for a in rows
    ]
    assert set(np.ravel(expected)) == set(range(12))
    np.testing.assert_array_equal(
        jax.jit(compute_relation_types)(boxes, np.ones(40, bool)), expected
    )


@pytest.mark.parametrize(
    ("expression", "expected_steps"),
    [
        ("cup left of | plate on | the table", ["the table", "plate on", "cup left of"]),
        ("man in | red", ["red", "red", "man in"]),
        ("left dog", ["left dog"] * 3),
        ("a by | b by | c by | d", ["c by d", "b by", "a by"]),
    ],
)
def test_parser_guidance_visits_constituents_in_reverse_order(expression, expected_steps):
    words = np.array(expression.replace("|", "").split())
    constituent_ids = np.array(
        [[i for i, constituent in enumerate(expression.split("|")) for _ in constituent.split()]]
    )
    guidance = np.array(
        compute_parser_guidance(
            Words(np.ones_like(constituent_ids, bool), constituent=constituent_ids), 3
        )[0]
    )
    assert [" ".join(words[step > 0]) for step in guidance] == expected_steps
    assert_close(guidance.sum(1), 1)


def test_parser_guidance_requires_inputs_parser():
    with pytest.raises(GroundingError, match=r"needs inputs\.parser"):
        tiny.make_module_and_weights(tiny.make_config("dga_paper", model__guide="parser"))
