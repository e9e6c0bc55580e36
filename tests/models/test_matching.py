"""Tests of `dign_matching`, the DIGN variant that matches phrase edges with region geometry."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special

from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.dign.matching import nodes
from tests import tiny
from tests.models.batches import make_batch
from tests.models.reference_matching import Reference


def make_batch_with_context_word(config):
    """Caption 0 has a two-word phrase, a context word, and two phrases in reverse order."""
    batch = make_batch(config, words=(5, 1, 3, 0))
    batch.phrases.word_range[0, :3] = [[0, 2], [4, 5], [3, 4]]
    return batch


def make_model_weights_and_batch(name, **changes):
    config = tiny.make_config(name, **changes)
    module, weights = tiny.make_module_and_weights(config)
    weights = {name: x / 2 for name, x in weights.items()}
    return module.bind(weights), weights, make_batch_with_context_word(config)


def test_logits_match_reference():
    model, weights, batch = make_model_weights_and_batch("dign:no_second_look")
    logits, states = jax.jit(
        lambda: (model(batch).logits, model.region_encoder(batch.blanked(), None))
    )()
    for row, image in enumerate(batch.image[:3]):
        words, phrases = (
            group.take(row).take(group.mask[row]) for group in (batch.words, batch.phrases)
        )
        regions = batch.regions.take(image).take(batch.regions.mask[image])
        region_count = len(regions.mask)
        expected = Reference(weights, 2)(
            words, phrases, regions, np.float64(states[image, :region_count])
        )
        np.testing.assert_allclose(logits[row, : len(expected), :region_count], expected, atol=2e-3)


@pytest.mark.parametrize(("name", "expects_change"), [("dign", True), ("dign:no_graph", False)])
def test_only_graph_layers_depend_on_words_between_phrases(name, expects_change):
    model, _, batch = make_model_weights_and_batch(name)
    compute_logits = jax.jit(lambda batch: model(batch).logits[0, :3, :5])
    original_logits = np.array(compute_logits(batch))
    batch.words.features[0, 2] *= -1
    assert (np.abs(compute_logits(batch) - original_logits).max() > 1e-4) == expects_change


def test_region_outside_shortlist_ranks_last(monkeypatch):
    monkeypatch.setattr(nodes, "_SHORTLIST_SIZE", 2)
    model, _, batch = make_model_weights_and_batch("dign:no_groups")
    output = jax.jit(lambda: model(batch))()
    scores, logits = np.array(output.scores[0, 0, :5]), np.array(output.logits[0, 0, :5])
    assert (scores > 0).sum() == 2 and logits[scores > 0].min() > logits[scores == 0].max()


def test_absent_phrase_changes_only_the_doubt_loss_term():
    module, weights = tiny.make_module_and_weights(config := tiny.make_config("dign"))
    batch, weights = make_batch(config), jax.device_put(weights)
    compute_loss = jax.jit(
        lambda batch: module.bind(weights).loss(batch, TrainingContext(jax.random.key(0)))
    )
    for field in (batch.targets.mask, batch.targets.hits, batch.targets.is_group):
        field[0, 1] = False
    # Dispatch is asynchronous, so wait for the result before mutating `batch`.
    baseline_terms = jax.device_get(compute_loss(batch))
    batch.targets.is_absent[0, 1] = True
    changed_terms = {
        name
        for name, term in compute_loss(batch).items()
        if term.total != baseline_terms[name].total
    }
    assert changed_terms == {"doubt"}


def test_presence_head_shifts_all_logits_of_a_phrase_equally():
    model, weights, batch = make_model_weights_and_batch("dign", model__box_voting=False)
    ablated_module = tiny.make_spec(
        tiny.make_config("dign:no_presence", model__box_voting=False)
    ).module
    ablated_model = ablated_module.bind(
        {name: weights[name] for name in ablated_module.create_zero_weights()}
    )
    scores, ablated_scores = jax.jit(
        lambda: [variant(batch).scores[0, :3, :5] for variant in (model, ablated_model)]
    )()
    shifts = special.logit(np.float64(scores)) - special.logit(np.float64(ablated_scores))
    assert np.ptp(shifts, axis=1).max() < 1e-3 < np.ptp(shifts[:, 0])


def test_word_penalties_match_reference():
    model, weights, batch = make_model_weights_and_batch("dign")
    rng, phrase_shape = np.random.default_rng(0), batch.phrases.mask.shape
    noun_attention = rng.random((*phrase_shape, batch.words.mask.shape[1]), np.float32)
    region_attention = rng.random(batch.candidates.shape, np.float32) * batch.candidates
    phrases = SimpleNamespace(noun_attention=noun_attention)
    actual = jax.jit(
        lambda: model.presence.objector(batch.blanked(), phrases, region_attention, None)
    )()
    words, regions = batch.words.take(0), batch.regions.take(0).take(batch.regions.mask[0])
    for phrase, (start, end) in enumerate(batch.phrases.word_range[0, :3]):
        expected = np.zeros(len(words.mask))
        expected[start:end] = Reference(weights, 2).objections(
            words,
            range(start, end),
            noun_attention[0, phrase],
            region_attention[0, phrase, :5],
            regions,
        )
        np.testing.assert_allclose(actual[0, phrase], expected, atol=1e-4)
