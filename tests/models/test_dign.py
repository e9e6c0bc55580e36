"""Tests of the paper's DIGN: forward pass, losses, learned edges and interventions."""

import jax
import numpy as np
import pytest

from grounding_jax.layers.edges import build_nearest_neighbour_edges
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models import losses
from grounding_jax.models.batch import Edges
from grounding_jax.models.dign import interventions
from tests import tiny
from tests.models.batches import make_batch
from tests.models.reference_dign import Reference, softmax


def get_edge_set(edges, image):
    endpoints = zip(edges.source[image].tolist(), edges.target[image].tolist(), strict=True)
    return {edge for edge, is_valid in zip(endpoints, edges.mask[image], strict=True) if is_valid}


def compute_reference_graphs(reference, batch, row, region_edges, training):
    """Returns the phrase chunks and the region chunks of the sentence at `row`."""
    image, valid_rows = batch.image[row], range(3)
    phrases = [batch.phrases.features[r][batch.phrases.mask[r]] for r in valid_rows]
    regions = [batch.regions.features[i][batch.regions.mask[i]] for i in batch.image[:3]]
    encoded = [
        reference.encode(
            f"{node_type}_encoder.layers", x[row], np.concatenate(x) if training else None
        )
        for node_type, x in [("phrase", phrases), ("region", regions)]
    ]
    related = set(map(tuple, np.argwhere(batch.phrases.related[row]).tolist()))
    return (
        reference.graph("phrase_graph", encoded[0], related),
        reference.graph("region_graph", encoded[1], get_edge_set(region_edges, image)),
    )


@pytest.mark.parametrize(
    ("name", "gated"),
    [
        ("dign_paper", False),
        ("dign_paper", True),
        ("dign_paper:literal", False),
        ("dign_paper:k1", False),
    ],
)
def test_scores_match_reference(name, gated):
    config = tiny.make_config(name, model__gated_layers=gated)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    output = jax.jit(lambda w: module.bind(w)(batch))(weights)
    reference = Reference(config.model, weights)
    for row in range(3):
        expected = reference.logits(
            *compute_reference_graphs(reference, batch, row, batch.edges, training=False)
        )
        valid_slice = (row, *map(slice, expected.shape))
        np.testing.assert_allclose(output.logits[valid_slice], expected, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(
            output.scores[valid_slice], list(map(softmax, expected)), atol=1e-4
        )


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("dign_paper", "squared_pearson"),
        ("dign_paper", "distance"),
        ("dign_paper:literal", "pearson"),
    ],
)
def test_loss_matches_reference(monkeypatch, name, measure):
    config = tiny.make_config(name, model__dropout=0.0, model__independence=measure)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    batch.targets.hits[0, 1] = False  # This phrase has no positive region.
    # Image 0 loses three edges. Image 1 is unchanged, so it has no intervened negatives.
    intervened_edges = batch.edges.replace(mask=batch.edges.mask & (np.arange(8) < 4))
    monkeypatch.setattr(
        interventions, "apply_intervention", lambda key, _, chunks, *__: (chunks, intervened_edges)
    )
    actual = jax.jit(lambda w: module.bind(w).loss(batch, TrainingContext(jax.random.key(0))))(
        weights
    )

    reference, expected, intervened_count = (
        Reference(config.model, weights),
        {name: [] for name in actual},
        0,
    )
    for row in range(3):
        phrases, regions = compute_reference_graphs(
            reference, batch, row, batch.edges, training=True
        )
        _, intervened_regions = compute_reference_graphs(
            reference, batch, row, intervened_edges, training=True
        )
        intervened_regions = [
            intervened
            for intervened, original in zip(intervened_regions, regions, strict=True)
            if not np.allclose(intervened, original)
        ]
        intervened_count += len(intervened_regions)
        for phrase, logits in enumerate(reference.logits(phrases, regions, intervened_regions)):
            if (row, phrase) != (0, 1) or name.endswith("literal"):
                expected["grounding"].append(
                    -np.log(softmax(logits)[batch.targets.best[row, phrase]])
                )
        expected["phrase_independence"] += reference.dependences(phrases)
        expected["region_independence"] += reference.dependences(regions)
    assert intervened_count > 0
    for term, values in expected.items():
        divisor = 3 if name.endswith("literal") else len(values)
        assert actual[term].total / actual[term].weight == pytest.approx(
            sum(values) / divisor, rel=2e-3
        )


def test_learned_edges_match_reference():
    config = tiny.make_config("dign_paper", model__learned_edges=True, model__dropout=0.0)
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    logits = jax.jit(lambda w: module.bind(w)(batch).logits)(weights)
    loss = jax.jit(lambda w: module.bind(w).loss(batch, TrainingContext(jax.random.key(0))))(
        weights
    )
    reference, pair_losses = Reference(config.model, weights), []
    regions = [batch.regions.features[i][batch.regions.mask[i]] for i in batch.image[:3]]
    for row, image in enumerate(batch.image[:3]):
        nodes = reference.encode("region_encoder.layers", regions[row])
        pairs = reference.pairs(nodes, batch.regions.boxes[image])
        edges = sorted(pairs, key=lambda pair: -pairs[pair][0])[: batch.edges.mask.shape[1]]
        phrases, _ = compute_reference_graphs(reference, batch, row, batch.edges, training=False)
        expected = reference.logits(phrases, reference.graph("region_graph", nodes, edges, pairs))
        np.testing.assert_allclose(logits[row, *map(slice, expected.shape)], expected, atol=1e-3)

        nodes = reference.encode("region_encoder.layers", regions[row], np.concatenate(regions))
        pairs = reference.pairs(nodes, batch.regions.boxes[image])
        negative_log_probabilities = -np.log(
            softmax([pair_outputs[0] for pair_outputs in pairs.values()])
        )
        target_distribution = np.array(
            losses.compute_target_distribution(batch.blanked(), soft=True)
        )[row]
        for p, q in np.argwhere(batch.phrases.related[row]):
            if max(p, q) < len(phrases):
                pair_losses.append(
                    np.dot(
                        [target_distribution[p, i] * target_distribution[q, j] for i, j in pairs],
                        negative_log_probabilities,
                    )
                )
    relation_loss = loss["relations"]
    assert relation_loss.total / relation_loss.weight == pytest.approx(
        0.3 * np.mean(pair_losses), rel=2e-3
    )


def test_routing_weights_of_each_edge_sum_to_one_over_motifs():
    config = tiny.make_config("dign_paper")
    (module, weights), batch = tiny.make_module_and_weights(config), make_batch(config)
    routing = jax.jit(lambda w: module.bind(w)(batch).attention["region_routing"])(weights)
    expected = np.zeros((6, 6))
    for i, j in get_edge_set(batch.edges, 0):
        expected[i, j] = expected[j, i] = i != j
    np.testing.assert_allclose(
        routing[np.flatnonzero(batch.image == 0)[0]].sum(0), [expected, expected], atol=1e-6
    )


def test_structure_intervention_permutes_unmasked_edge_targets():
    mask = np.array([[True, False, True, True, True, True, False, True]])
    edges = Edges(mask, np.zeros((1, 8), int), np.arange(8)[None])
    permuted = jax.jit(interventions.permute_targets)(jax.random.key(0), edges)
    assert (
        sorted(permuted.target[mask].tolist())
        == [0, 2, 3, 4, 5, 7]
        != permuted.target[mask].tolist()
    )
    np.testing.assert_array_equal(permuted.source, edges.source)


def test_feature_intervention_replaces_one_chunk_with_neighbour_chunk_or_noise():
    chunks = np.random.default_rng(0).normal(size=(4, 60, 4, 5)).astype(np.float32)
    neighbours = np.zeros((60, 4, 4), bool)
    neighbours[:, [0, 0, 1, 2], [1, 2, 0, 0]] = True  # Node 3 is isolated.
    intervened = np.array(
        jax.jit(interventions.replace_chunk)(jax.random.key(0), chunks, neighbours)
    )
    changed = (intervened != chunks).any(-1)
    assert (changed.all(-1).sum(0) == 1).all() and (changed.any(-1).sum(0) == 1).all()
    motif = changed[..., 0].argmax(0)
    before, after = chunks[motif, range(60)], intervened[motif, range(60)]
    is_source = (after[:, :, None] == before[:, None]).all(-1)
    is_copied = is_source.any(-1)
    assert set(motif) == {0, 1, 2, 3}
    np.testing.assert_array_equal(is_source.any(0), neighbours[0])
    assert 15 < is_copied[:, 0].sum() < 45
    # The ReLU can zero all 5 components of a noise chunk, so a norm is 0 or 1.
    norms = np.linalg.norm(after[~is_copied], axis=-1)
    assert np.isclose(norms, norms > 0).all() and norms.mean() > 0.9


def test_noise_chunks_are_non_negative_with_unit_norm():
    chunks, no_neighbours = np.full((2, 8, 5, 16), 0.25, np.float32), np.zeros((8, 5, 5), bool)
    intervened = interventions.replace_chunk(jax.random.key(0), chunks, no_neighbours)
    assert (intervened != chunks).any() and intervened.min() >= 0
    np.testing.assert_allclose(np.linalg.norm(intervened, axis=-1), 1, atol=1e-3)


def test_prefer_disjoint_ranks_disjoint_boxes_first_and_duplicates_last():
    boxes = np.array([[0, 0, 4, 4], [0, 0, 4, 3.9], [1, 1, 2, 2], [5, 0, 9, 4]]) / 10
    for prefer_disjoint, expected in [(False, [1, 2, 3]), (True, [3, 2, 1])]:
        _, source, target = build_nearest_neighbour_edges(
            boxes, np.ones(4, bool), 12, prefer_disjoint=prefer_disjoint
        )
        assert target[source == 0].tolist() == expected
