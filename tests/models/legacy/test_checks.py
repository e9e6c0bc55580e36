"""Tests of the legacy DGA's scoring heads: verifier, glance, checker (reranking) and namer."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special

from grounding_jax.models.batch import NO_PEER
from grounding_jax.models.legacy.dga_beliefs import routing, supervision
from grounding_jax.models.legacy.dga_beliefs.heads import groups, namer
from grounding_jax.models.legacy.dga_beliefs.heads.namer import Name, Named
from grounding_jax.models.legacy.dga_beliefs.objects import Objects
from grounding_jax.ops.nms import NO_BOX
from tests import tiny
from tests.models.batches import make_batch
from tests.models.legacy.reference_namer import Reference
from tests.models.legacy.test_beliefs import with_a_copy

MAX_DISTRACTORS = 4


@pytest.fixture(scope="module")
def run_model():
    """Runs `find` with fewer namer distractors than regions, as on a real image."""
    config = tiny.make_config("dga")
    module, weights = tiny.make_module_and_weights(config)
    weights = {name: x / 4 for name, x in weights.items()}
    compiled = jax.jit(lambda weights, batch: module.bind(weights).find(batch))

    def run_find(**biases):
        biases = {"namer__word_roles": [50, 0, 0]} | biases  # By default no text is a bare name.
        merged_weights = weights | {
            f"{name.replace('__', '.')}.bias": np.float32(x) for name, x in biases.items()
        }
        batch = with_a_copy(make_batch(config))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(namer, "_RIVALS", MAX_DISTRACTORS)
            return merged_weights, batch, jax.device_get(compiled(merged_weights, batch))

    return run_find


@pytest.mark.parametrize(("step_bias", "description_bias"), [((9, 9), 50), ((9, -9), -50)])
def test_scores_match_reference(run_model, step_bias, description_bias):
    penalty_biases = {
        "verifier__penalty": [4],
        "checker__objection": [3],
    }  # Otherwise the penalties are too small to test.
    weights, batch, output = run_model(
        reader__need=step_bias, verifier__describes=[description_bias], **penalty_biases
    )
    for row, image in enumerate(batch.image[:3]):
        words = batch.words.take(row).take(batch.words.mask[row])
        regions, phrase = (
            batch.regions.take(image).take(batch.regions.mask[image]),
            batch.phrases.take((row, 0)),
        )
        rerank_inputs = phrase.finalists, phrase.crops["crops"]
        expected = Reference(3, weights).check(
            words, regions, *rerank_inputs, describes=description_bias > 0
        )
        np.testing.assert_allclose(output.logits[row, 0, : len(expected)], expected, atol=3e-3)
        np.testing.assert_allclose(
            output.scores[row, 0, : len(expected)], special.expit(expected), atol=1e-3
        )


def test_reranking_selects_distinct_likely_regions_only_for_descriptions(run_model):
    def get_rerank_indices(description_bias, score_bias):
        return run_model(verifier__describes=[description_bias], verifier__score=[score_bias])[
            2
        ].finalists[0, 0]

    assert (indices := set(get_rerank_indices(50, 50).tolist())) <= {0, 1, 2, 3, 4}
    assert len(indices) == 2 and indices != {0, 1}  # Regions 0 and 1 are duplicates.
    assert (get_rerank_indices(-50, 50) == NO_BOX).all() and (
        get_rerank_indices(50, -50) == NO_BOX
    ).all()


def test_score_loss_has_one_positive_per_object_and_none_if_absent():
    batch = make_batch(tiny.make_config("dga"))
    batch.targets.member[0, 0], batch.targets.member[1:] = [1, 1, 2, 0, 0, 0], NO_PEER
    batch.targets.is_group[0], batch.targets.mask[1:], batch.targets.is_absent[1] = (
        True,
        False,
        True,
    )
    is_region, logits = batch.regions.mask[batch.image], np.tile([1.0, 2, -1, 3, 0, 9], (4, 1))
    objects = Objects(np.tile(np.arange(6), (4, 1)), is_region, None, None, None, None)
    boxes = batch.regions.boxes[batch.image, None]
    actual = supervision.of_scores("head", batch.blanked(), objects, boxes, logits)
    signed_logits = np.r_[[-1, 2, -1, -3, 0], [-1, -2, 1]]
    assert tuple(actual["head"]) == pytest.approx((-special.log_expit(signed_logits).sum(), 2))
    target_probability = special.softmax([1, 2, -1, 3, 0])[:3].sum()
    assert tuple(actual["head_ranking"]) == pytest.approx(
        (-np.log(target_probability), 1), rel=1e-4
    )


def test_glance_loss_uses_all_hits_and_ignores_plain_expressions():
    batch = make_batch(tiny.make_config("dga"))
    row, hits = np.arange(4)[:, None], np.zeros((4, 1, 6), bool)
    hits[0, 0, :2] = hits[2, 0, 0] = True
    flags = {"is_absent": row == 1, "is_plain": row == 2, "is_bare": row < 0, "is_group": row < 0}
    batch = batch.replace(targets=batch.targets.replace(hits=hits, mask=hits.any(-1), **flags))
    actual = supervision.of_glance(batch.blanked(), np.tile([1.0, 2, -1, 3, 0, 9], (4, 1)))
    signed_logits = np.r_[[1, 2, 1, -3, 0], [-1, -2, 1]]
    assert tuple(actual["glance"]) == pytest.approx(
        (-0.3 * special.log_expit(signed_logits).sum(), 2)
    )
    assert actual["glance_ranking"].weight == 1


def test_namer_ranking_loss_covers_all_names_and_score_loss_requires_peers():
    batch, row = make_batch(tiny.make_config("dga")), np.arange(4)[:, None]
    member = np.where((row[..., None] < 2) & (np.arange(6) == 0), 1, NO_PEER)
    flags = {"is_bare": row < 2, "has_peers": row == 0, "is_absent": row < 0, "is_group": row >= 0}
    batch = batch.replace(targets=batch.targets.replace(member=member, **flags)).blanked()
    zeros = np.zeros(batch.words.mask.shape, np.float32)
    logits = np.tile(np.float32([1, 2, -1, 3, 0, 9]), (4, 1))
    name, named = Name(zeros[:, 0], zeros, zeros), Named(logits, batch.regions.boxes[batch.image])
    actual = supervision.of_naming(batch, supervision.Mentions.of(batch, 3), name, named)
    assert tuple(actual["namer"]) == pytest.approx((-special.log_expit([1, -2, 1, -3, 0]).sum(), 1))
    target_probabilities = [special.softmax(logits[0, :count])[0] for count in (5, 3)]
    assert tuple(actual["namer_ranking"]) == pytest.approx(
        (-np.log(target_probabilities) @ [0.15, 0.5], 2), 1e-3
    )


@pytest.mark.parametrize("pair_bias", [-50, 50])
def test_bare_name_matches_reference_and_skips_reranking(run_model, pair_bias):
    weights, batch, output = run_model(
        namer__word_roles=[-50, 0, pair_bias], verifier__describes=[50]
    )
    assert (output.finalists == NO_BOX).all()
    for row in range(3):  # Two rows have crops, which inference would not have computed.
        image, reference = batch.image[row], Reference(3, weights)
        words = batch.words.take(row).take(batch.words.mask[row])
        regions = batch.regions.take(image).take(batch.regions.mask[image])
        prompt, is_bare = reference.prompt(words, regions)
        logits, boxes = reference.name(prompt, regions, MAX_DISTRACTORS)
        assert is_bare
        np.testing.assert_allclose(output.logits[row, 0, : len(logits)], logits, atol=3e-3)
        np.testing.assert_allclose(output.boxes[row, 0, : len(logits)], boxes.clip(0, 1), atol=1e-3)


@pytest.mark.parametrize(
    ("is_bare", "expected_call_count"), [([1, 1], 0), ([1, -1], 1), ([-1, -1], 1)]
)
def test_routing_is_per_row_and_batch_of_bare_names_skips_steps(is_bare, expected_call_count):
    calls, ones = [], np.ones((2, 1, 3, 4), np.float32)

    def run_steps():
        jax.debug.callback(lambda: calls.append(1))
        return routing.Answer(ones[..., 0], ones, {"belief": ones[:, 0]}, np.zeros((2, 1, 2), int))

    def route_queries(is_bare):
        named = Named(2 * ones[:, 0, :, 0], 2 * ones[:, 0])
        return routing.by_name_or_steps(Name(is_bare, None, None), named, run_steps)

    actual = jax.device_get(jax.jit(route_queries)(np.float32(is_bare)))
    jax.effects_barrier()
    assert len(calls) == expected_call_count
    for row, bare_logit in enumerate(is_bare):
        assert {*actual.logits[row].flat, *actual.boxes[row].flat} == {2 if bare_logit > 0 else 1}
        assert {*actual.finalists[row].flat} == {NO_BOX if bare_logit > 0 else 0}


def test_plural_gets_one_box_enclosing_its_likely_objects():
    boxes = np.array([[0, 0, 0.2, 0.2], [0.4, 0.3, 0.6, 0.5], [0.8, 0.8, 1, 1]], np.float32)
    batch = SimpleNamespace(
        words=SimpleNamespace(
            is_plural=np.array([[0, 1], [1, 0], [0, 1], [1, 0]], bool), mask=np.ones((4, 2), bool)
        ),
        candidates=np.ones((4, 1, 3), bool),
        is_detected=np.array([True, True, False, True]),
    )
    # In the last row, another word follows the head noun.
    name = Name(None, np.array([[0, 1.0]] * 3 + [[1, 0]]), None)
    logits = np.tile(special.logit([0.6, 0.8, 0.1]), (4, 1, 1))
    plural, *others = groups.around_plural(batch, name, logits, np.tile(boxes, (4, 1, 1, 1)))[:, 0]
    np.testing.assert_allclose(plural, [boxes[0], [0, 0, 0.6, 0.5], boxes[2]])
    np.testing.assert_allclose(others, [boxes] * 3)
