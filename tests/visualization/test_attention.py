"""Tests of the attention panels for steps and motifs, on synthetic traces."""

import dataclasses

import numpy as np
import pytest

from grounding_jax import Motif, Step
from grounding_jax.models import spatial_relations
from grounding_jax.visualization import attention
from grounding_jax.visualization.draw import normalise_text
from tests.visualization import traces
from tests.visualization.traces import CUPS, WOMAN


def build_panels(explanation):
    return attention.build_panels(explanation.text, explanation._build_trace_rankings())


def get_rows(table):
    return [(normalise_text(name), round(value, 2)) for name, value in table.rows]


def build_step_panels(text, regions, *steps):
    trace = traces.make_trace(text, [text], regions, np.eye(len(regions))[:1], steps=steps)
    return build_panels(traces.make_explanation(text, trace))


def test_step_panel_shows_word_weights_and_regions():
    first_panel, second_panel, rerank_panel = build_panels(traces.make_expression_explanation())
    assert [normalise_text(panel.title) for panel in (first_panel, second_panel)] == [
        "Step 1: brown dog",
        "Step 2: cup",
    ]
    assert [word.weight_label for word in second_panel.lit[:4]] == ["0.00", "0.50", "0.35", "0.10"]
    assert get_rows(second_panel.tables[0]) == [("cup B", 0.9), ("cup C", 0.07), ("cup A", 0.03)]
    assert not second_panel.tables[-1].rows and not second_panel.arrows  # It has no edge weights.
    assert get_rows(rerank_panel.tables[0]) == [("cup B", 0.83), ("cup C", 0.21)]
    assert get_rows(rerank_panel.tables[1]) == [("cup B", 0.62), ("cup C", 0.52)]


def test_step_panel_shows_the_strongest_edges():
    _, panel = build_panels(traces.make_edge_attention_explanation())
    expected = "From brown dog B to cup left of C, which is left of it", 0.72
    assert get_rows(panel.tables[-1])[0] == expected
    assert panel.arrows[0].line == (200, 110, 40, 110)


def test_term_panel_lists_every_addend_by_its_margin():
    assert get_rows(build_panels(traces.make_caption_explanation())[-1].tables[-1]) == [
        ("The detector's logit for the phrase (0.00, -1.20)", 1.2),
        ("The final scoring layers (1.00, 0.80)", 0.2),
        ("The link from “a woman” (0.60, 0.50)", 0.1),
        ("The detector's logit for the noun (0.00, 0.00)", 0),
        ("The word “café” (-0.90, -0.90)", 0),
    ]


def test_uniform_attention_renders_uniformly():
    uniform_weights = np.full(4, 0.25)
    [panel] = build_step_panels("cup left of dog", CUPS, Step(uniform_weights, uniform_weights))
    assert {element.strength for element in (*panel.lit, *panel.marks)} == {0.25}
    assert panel.summary == "It reads all the words alike. The most weight on one box is 0.25."


def test_summary_quotes_a_contiguous_span_of_the_original_text():
    text, node_weights = "the Man beside the man in a shirt", np.eye(4)[0]
    word_weights = np.array([0, 0.3, 0, 0, 0.3, 0, 0, 0.4])
    [panel] = build_step_panels(text, CUPS, Step(word_weights, node_weights))
    assert normalise_text(panel.summary).startswith(
        "It attends to “Man beside the man in a shirt”."
    )


def test_containment_relation_tolerates_a_subpixel_overhang():
    regions, (man, shirt) = np.array([[50, 10, 150, 190], [49.7, 40, 140, 100]]), np.eye(2)
    shirt_step = Step(np.eye(3)[2], shirt)
    man_step = Step(np.eye(3)[0], man, edges=np.tile(shirt, (2, 1)))
    expected = "From shirt A to man B, which is around it"
    assert get_rows(
        build_step_panels("man in shirt", regions, shirt_step, man_step)[1].tables[-1]
    ) == [(expected, 1)]
    strict_step = dataclasses.replace(man_step, relations=np.full((2, 2), "below"))
    [(strict_label, _)] = get_rows(
        build_step_panels("man in shirt", regions, shirt_step, strict_step)[1].tables[-1]
    )
    assert strict_label == f"{expected} (its edge type is “below”)"


def test_relations_are_invariant_to_axis_scaling():
    centre, offsets = np.array([45.0, 45, 55, 55]), [(-1, 0), (0, -1), (1, 1), (0.05, 0.1)]
    boxes = np.array(
        [centre, *(centre + 20 * np.tile(offset, 2) for offset in offsets), [0, 0, 99, 99]]
    )
    expected = ["overlapping", "left of", "above", "below right of", "overlapping", "around"]
    assert spatial_relations.classify_relations(boxes)[:, 0].tolist() == expected
    assert (
        spatial_relations.classify_relations(boxes / [640, 48, 640, 48])
        == spatial_relations.classify_relations(boxes)
    ).all()


@pytest.mark.parametrize("seed", range(3))
def test_motif_panel_lists_the_top_edges_in_descending_order(seed):
    def sample_routing(node_count):
        samples = rng.dirichlet(np.full(4, 0.4), (2, node_count, node_count))
        return np.moveaxis(samples, -1, 0) * (1 - np.eye(node_count))

    rng, names, predicted_indices = np.random.default_rng(seed), ["ant", "bee", "cat"], [3, 0, 2]
    motifs = tuple(map(Motif, sample_routing(3), sample_routing(4)))
    trace = traces.make_trace(
        "ant bee cat", names, CUPS, np.eye(4)[predicted_indices], motifs=motifs
    )
    centres = CUPS.reshape(4, 2, 2).mean(1)[predicted_indices]
    for motif, panel in zip(
        motifs, build_panels(traces.make_explanation("ant bee cat", trace)), strict=True
    ):
        region_routing = motif.region_routing.mean(0)[np.ix_(predicted_indices, predicted_indices)]
        for table, routing in zip(
            panel.tables, [motif.phrase_routing.mean(0), region_routing], strict=True
        ):
            edges = sorted(np.argwhere(routing >= 0.005).tolist(), key=lambda edge: -routing[*edge])
            assert [(name.split(",")[0], weight) for name, weight in get_rows(table)] == [
                (f"From “{names[j]}” to “{names[i]}”", round(routing[i, j], 2))
                for i, j in edges[:4]
            ]
            assert (f"4 strongest of its {len(edges)} links" in table.heading) == (len(edges) > 4)
        expected_lines = [
            (*centres[j], *centres[i]) for i, j in edges[:4] if region_routing[i, j] >= 1 / 4
        ]
        assert [arrow.line for arrow in panel.arrows] == expected_lines


def test_two_phrases_on_one_region_are_both_labelled():
    around_panel, inside_panel, *_ = build_panels(traces.make_caption_explanation())
    assert [normalise_text(mark.label) for mark in around_panel.marks] == [
        "a woman",
        "a dress",
        "a café cup",
    ]
    assert get_rows(around_panel.tables[1])[0] == (
        "From “a café cup” to “a woman” and “a dress”, which is around it",
        0.96,
    )
    assert get_rows(inside_panel.tables[0])[0] == ("From “a dress” to “a café cup”", 0.7)


def test_motif_title_names_its_dominant_relation_only_if_its_strongest_link_has_it():
    regions = np.array([[50.0 * i, 0, 50 * i + 40, 40] for i in range(5)])
    left_routing = 0.9 * np.triu(np.ones((5, 5)), 1)
    right_routing = left_routing.T.copy()
    right_routing[0, 1] = 1  # Region 0 is left of region 1.
    motifs = [Motif(np.zeros((1, 2, 2)), x[None]) for x in (left_routing, right_routing)]
    trace = traces.make_trace("ant bee", ["ant", "bee"], regions, np.eye(5)[:2], motifs=motifs)
    panels = build_panels(traces.make_explanation("ant bee", trace))
    assert [panel.title for panel in panels] == ["Motif 1: left of", "Motif 2"]


def test_motif_without_edges_between_predictions_shows_incident_edges():
    routing = np.zeros((2, 1, 4, 4))
    routing[:, 0, 1, 3], routing[:, 0, 2, 3] = (0.9, 0.1), (1, 0)
    motifs = [Motif(np.zeros((1, 3, 3)), region_routing) for region_routing in routing]
    panel, *_ = build_panels(traces.make_caption_explanation(motifs=motifs))
    assert get_rows(panel.tables[1]) == [
        ("From region 3 to “a café cup”, which is below and left of it", 0.9)
    ]
    assert panel.marks[-1].box == tuple(WOMAN[3])
