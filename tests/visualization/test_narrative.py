"""Tests of an explanation's narrative summaries, against synthetic traces."""

import dataclasses

import numpy as np
import pytest

from grounding_jax import Grounding
from grounding_jax.models.base import RowLengths
from grounding_jax.models.legacy.dga_beliefs.model import BeliefDga
from grounding_jax.text import spans
from grounding_jax.visualization import narrative, wording
from grounding_jax.visualization.draw import normalise_text
from grounding_jax.visualization.explanation import SetExplanation
from tests.visualization import traces
from tests.visualization.traces import CUPS, WOMAN, make_term

LOCATION_REASON = (
    "It lost on “left of the brown dog”: the last step gave it 7% of its attention, against 90%. "
    "It is right of the box for “brown dog”, whereas the best box is left of it."
)


def build_panels(explanation):
    return narrative.build_panels(explanation.text, explanation._build_trace_rankings())


def get_summaries(explanation):
    return [normalise_text(panel.summary) for panel in build_panels(explanation)]


def test_expression_starts_with_the_answer_and_has_a_panel_for_each_step():
    explanation = traces.make_expression_explanation()
    assert get_summaries(explanation) == [
        "The solid box is its answer, with a score of 0.83. The runner-up scores 0.21. "
        + LOCATION_REASON,
        "First it looked for “brown dog”. This box got 97% of its attention.",
        "Then it looked for “cup”, going by “left of the brown dog”. This box got 90% of "
        "its attention. It is left of the box for “brown dog”.",
        "Then it cut out 2 candidates, and compared each with the words, one by one. That raised "
        "the score of the best box, and hardly changed the score of the runner-up.",
    ]
    region_indices = [
        [CUPS.tolist().index(list(mark.box)) for mark in panel.marks]
        for panel in build_panels(explanation)
    ]
    assert region_indices == [[0, 1], [2], [0, 2], [0, 1]]
    assert [arrow.line for arrow in build_panels(explanation)[2].arrows] == [(200, 110, 40, 110)]


def test_steps_without_roles_follow_their_edge_attention():
    explanation = traces.make_edge_attention_explanation()
    answer_summary, _, last_step_summary = get_summaries(explanation)
    assert answer_summary.endswith(
        "It lost on “cup left of the brown dog”: the last step gave it 15% of its attention, "
        "against 80%. It is right of a box for “brown dog”, whereas the best box is left of it."
    )
    assert last_step_summary.endswith(
        "It is left of a box for “brown dog”, which sends its strongest edge."
    )
    assert [arrow.line for arrow in build_panels(explanation)[2].arrows] == [(200, 110, 40, 110)]
    assert explanation.figure().width > 600


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"matches": (0.95, 0.1, 0, 0)}, "It matches “cup” less well: 0.10, against 0.95."),
        (
            {"weights": (0.4, 0.57, 0.03, 0)},
            "The last step did not favour the best box: the final scoring layers did.",
        ),
        ({"terms": [make_term("crop", [1, -1, 0, 0])]}, "Its crop fails “brown”."),
        ({"terms": [make_term("attention", [0, -2, 0, 0])]}, LOCATION_REASON),
        (
            {"terms": [make_term("word", [0, -1, 0, 0], 5), make_term("word", [0, -2, 0, 0], 3)]},
            "It fails “brown”.",  # Word 3 is "of".
        ),
        (
            {"terms": [make_term("features", [0, -3, 0, 0]), make_term("word", [0, -1, 0, 0], 1)]},
            "It fails “cup”. Its features fit “the cup left of the brown dog” less well.",
        ),
        (
            {"terms": [make_term("head", [0, -3, 0, 0]), make_term("word", [0, -1, 0, 0], 1)]},
            "It fails “cup”. Most of the difference comes from the final scoring layers.",
        ),
        (
            {"terms": [make_term("head", [0, -3, 0, 0]), make_term("attention", [-1, 0, 0, 0])]},
            "The final scoring layers decided, and the trace does not attribute that to words.",
        ),
    ],
)
def test_runner_up_reason_follows_the_largest_margins(changes, reason):
    summary = get_summaries(traces.make_expression_explanation(**changes))[0]
    assert summary.endswith(f"The runner-up scores 0.21. {reason}")


def test_tied_runner_up_has_no_reason():
    summary = get_summaries(traces.make_expression_explanation(scores=(0.83, 0.82, 0, 0)))[0]
    assert summary.endswith("0.82, so it fits too. The two are as good as tied.")


def test_pooled_box_takes_the_terms_of_the_region_that_it_matches():
    terms = [make_term("features", [0, -2, -5, np.nan]), make_term("head", [-3, 0, 0, 1])]
    [trace] = traces.make_expression_explanation(scores=(0.05, 0.21, 0, 0.83), terms=terms).traces
    for pooled_box, reason in [(CUPS[0] + 2, "Its features fit"), ([0, 0, 400, 200], "decided")]:
        trace = dataclasses.replace(trace, boxes=np.array([[*CUPS[:3], pooled_box]]))
        assert reason in get_summaries(traces.make_explanation(traces.EXPRESSION, trace))[0]


@pytest.mark.parametrize(
    ("word_indices", "expected"),
    [
        ([2, 5], "“with a hat” and “in a red coat”"),
        ([2, 3], "“with a hat”"),
        ([1, 12], "“man” and “near”"),
    ],
)
def test_quoted_function_word_is_extended_to_its_object(word_indices, expected):
    text = "the man with a hat in a red coat holding a cup near"
    trace, word_spans = traces.make_trace(text, [text], CUPS, []), spans.find_word_spans(text)
    quotation = wording.quote_complete_spans(text, trace, [word_spans[i] for i in word_indices])
    assert normalise_text(quotation) == expected


def test_step_with_split_attention_shows_both_boxes():
    explanation = traces.make_expression_explanation(weights=(0.54, 0.46, 0, 0))
    assert (
        "Its attention was split, and the solid box got the most, 54%."
        in get_summaries(explanation)[2]
    )
    labels = [normalise_text(mark.label) for mark in build_panels(explanation)[2].marks]
    assert labels == ["cup 54%", "cup 46%", "brown dog"]


def test_bare_class_name_is_summarised_without_steps():
    text, one_hot = "a photo of a tea cup", np.eye(8)
    attention = {"is_bare": np.array(2.0), "is_head": one_hot[5], "is_paired": one_hot[5] - 0.5}
    reasoning = BeliefDga.reasoning(attention, RowLengths(4, 6, 1))._asdict()
    trace = traces.make_trace(text, [text], CUPS, [[0.9, 0.8, 0.1, 0]], **reasoning)
    outcome_summary, search_summary = get_summaries(
        explanation := traces.make_explanation(text, trace)
    )
    assert search_summary.startswith("The text only names a kind of thing, “tea cup”.")
    assert [mark.label for mark in build_panels(explanation)[1].marks] == ["0.90", "0.80", "0.10"]
    assert outcome_summary.endswith("0.80, so it fits too. It fits the name “tea cup” less well.")


def test_duplicate_box_uses_the_step_weight_of_its_object():
    explanation = traces.make_expression_explanation(scores=(0, 0.21, 0.02, 0.83))
    regions = np.array([*CUPS[:3], CUPS[0] + 2])
    trace = dataclasses.replace(explanation.traces[0], regions=regions, boxes=regions[None])
    summary = get_summaries(traces.make_explanation(explanation.text, trace))[0]
    assert summary.endswith(LOCATION_REASON)


@pytest.mark.parametrize(
    ("score", "threshold", "expected"),
    [
        (0.06, 0.4, "0.06, under the threshold of 0.40."),
        (0.06, None, "0.06, under the threshold of 0.50."),
        (0.499, None, "0.50, just under the threshold of 0.50."),
    ],
)
def test_score_under_the_threshold_is_reported_as_a_guess(score, threshold, expected):
    explanation = traces.make_expression_explanation(
        scores=(score, 0.02, 0, 0), odds=(0.2, 0.1), threshold=threshold
    )
    assert get_summaries(explanation)[0].startswith(
        f"It has only a best guess, which scores {expected} What counts most against it is “cup”."
    )
    assert [(mark.label, mark.strength < 0.5) for mark in build_panels(explanation)[0].marks] == [
        (f"best guess {score:.2f}", True),
        ("runner-up 0.02", True),
    ]


def test_crop_shared_by_two_boxes_is_reported_once(monkeypatch):
    monkeypatch.setattr(traces, "CUPS", CUPS[[0, 0, 2, 3]])
    summary = get_summaries(traces.make_expression_explanation())[-1]
    assert summary.endswith("That raised the score of the best box.")


def test_set_explanation_uses_grounding_scores_instead_of_trace_scores():
    explanation = traces.make_expression_explanation(scores=(0.92, 0.05, 0.02, 0))
    first, second, dog = (
        Grounding(explanation.text, (0, len(explanation.text)), tuple(box), score)
        for box, score in zip(CUPS, (0.7, 0.6, 0.1), strict=False)
    )
    two_box_explanation = SetExplanation(
        **vars(explanation) | {"groundings": [first, second]}, alternatives=[dog]
    )
    assert get_summaries(two_box_explanation)[0].startswith(
        "These 2 boxes reach the threshold of 0.40, with scores from 0.60 to 0.70. "
        "The runner-up scores 0.10. It matches “cup” less well"
    )
    empty_explanation = SetExplanation(**vars(explanation) | {"groundings": []}, alternatives=[dog])
    assert "best guess, which scores 0.10" in get_summaries(empty_explanation)[0]


def test_caption_starts_with_the_closest_call_and_ends_with_the_strongest_links():
    explanation = traces.make_caption_explanation()
    overview_summary, woman_summary, _, *link_summaries = get_summaries(explanation)
    assert overview_summary == (
        "It found “a woman” (0.98), “a dress” (0.77) and “a café cup” (0.66). The closest call is "
        "“a café cup”. The runner-up scores 0.31. The detector matches it less well with "
        "“a café cup”, though “cup” alone does not decide."
    )
    assert woman_summary.endswith("scores 0.02. Its features fit “a woman” less well.")
    assert link_summaries == [
        "This link leads from “a woman” to “a café cup”, whose box is inside it. It raises that "
        "box's logit by 0.60, relative to the average candidate.",
        "This link leads from “a dress” to “a woman”, whose box is the same region. It raises that "
        "box's logit by 0.10, relative to the average candidate.",
    ]
    overview_panel, *_, link_panel, _ = build_panels(explanation)
    assert [arrow.line for arrow in link_panel.arrows] == [(100, 100, 120, 110)]
    assert [mark.box for mark in overview_panel.marks[-2:]] == list(map(tuple, WOMAN[1:3]))


def test_caption_without_terms_reports_only_the_edges_of_its_phrase_graph():
    summaries = get_summaries(traces.make_caption_explanation(terms=()))
    assert summaries[0].endswith("does not attribute the difference to any words.")
    assert summaries[3] == (
        "This link leads from “a café cup” to “a dress”, whose box is around it. The phrase graph "
        "has this edge, and 80% of it is routed to motif 1."
    )
