"""Tests of `Grounder.explain`: traces, panels and output files, on tiny models."""

import html
import io
import pickle
import re

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import special

from data_prep import shapes as generator
from grounding_jax import Grounder, GroundingError, models
from grounding_jax.formats import annotations
from grounding_jax.layers.edges import compute_relation_types
from grounding_jax.models.base import RowLengths
from grounding_jax.visualization import attention
from grounding_jax.visualization.draw import normalise_text
from tests import tiny
from tests.conftest import run_cli, run_cli_checked, to_config_flags
from tests.visualization.test_narrative import build_panels

EXPRESSION = "the circle left of the red square"
CAPTION = "[a circle] left of [a square] above [a triangle]"
assert_allclose = np.testing.assert_allclose


@pytest.fixture(scope="module")
def dga(thorough_dga):
    return Grounder(thorough_dga)


@pytest.fixture(scope="module")
def dign(dign_run):
    return Grounder(dign_run)


@pytest.mark.slow
def test_trace_scores_and_boxes_match_the_predictions(dga, dign, image_file):
    for grounder, text, caption in [(dga, EXPRESSION, False), (dign, CAPTION, True)]:
        explanation = grounder.explain(image_file, text, caption=caption, top_k=1)
        groundings, [trace] = grounder.ground(image_file, text, caption=caption), explanation.traces
        assert (
            trace.phrases
            == [grounding.span for grounding in groundings]
            == [grounding.span for grounding in explanation.groundings]
        )
        assert_allclose(
            trace.scores.max(1), [grounding.score for grounding in groundings], rtol=1e-4
        )
        best_boxes = trace.boxes[np.arange(len(groundings)), trace.scores.argmax(1)]
        assert_allclose(best_boxes, [grounding.box for grounding in groundings], atol=0.02)


@pytest.mark.slow
def test_dga_gate_steps_satisfy_the_papers_equations(detector_data, encoders, image_file, tmp_path):
    paper_overrides = {"model.second_look": 0, "model.absent_odds": 0, "candidates": "given"}
    config_flags = to_config_flags(
        encoders,
        tiny.get_model_overrides("dga"),
        paper_overrides,
        {"train.steps": 1, "train.buckets": 1},
    )
    run_cli_checked(
        "train",
        "--config",
        "dga_gates",
        *config_flags,
        "--data",
        detector_data,
        "--workdir",
        tmp_path,
    )
    [trace] = Grounder(tmp_path).explain(image_file, EXPRESSION).traces
    assert [EXPRESSION[slice(*span)] for span in trace.words] == EXPRESSION.split()
    assert (len(trace.steps), trace.motifs) == (3, ()) and not trace.steps[0].edges.any()
    for previous_step, step in zip(trace.steps, trace.steps[1:], strict=False):
        assert_allclose(step.word_weights.sum(), 1, rtol=1e-5)
        assert_allclose(step.node_gates, previous_step.node_gates + step.node_weights, rtol=1e-5)
        gates = np.vectorize(lambda name, step=step: step.edge_gates.get(name, 0.0))(step.relations)
        assert_allclose(step.edges, gates * previous_step.node_gates, rtol=1e-5)
        assert step.edges.any()


def test_relation_gives_the_receivers_position_relative_to_the_sender():
    centre, offsets = np.array([0.45, 0.45, 0.55, 0.55]), [(-1, 0), (0, -1), (1, 1)]
    boxes = np.array(
        [centre, *(centre + 0.2 * np.tile(offset, 2) for offset in offsets), [0, 0, 1, 1]]
    )
    attention = dict.fromkeys(["words", "node_weight", "node_gate", "edge_gate"], np.ones((1, 11)))
    attention |= {
        "flow": np.ones((1, 5, 5)),
        "edge_types": compute_relation_types(boxes, np.ones(5, bool)),
    }
    [step] = models.Dga.reasoning(attention, RowLengths(words=1, phrases=1, regions=5)).steps
    assert step.relations[:, 0].tolist() == ["", "left of", "above", "below right of", "around"]


def test_motif_routing_sums_to_one_on_each_edge(dign, image_file):
    [trace] = dign.explain(image_file, CAPTION, caption=True).traces
    region_totals, phrase_totals = (
        sum(getattr(motif, name) for motif in trace.motifs)
        for name in ("region_routing", "phrase_routing")
    )
    assert (len(trace.motifs), trace.steps, phrase_totals.shape) == (8, (), (2, 3, 3))
    assert all(motif.is_matched for motif in trace.motifs)
    assert region_totals.shape == (2, len(trace.regions), len(trace.regions))
    for total in (region_totals, phrase_totals):
        assert total.any()
        assert_allclose(total, total > 0, rtol=1e-5)


def test_dga_traces_each_phrase_of_a_caption(dga, image_file):
    explanation = dga.explain(image_file, CAPTION, caption=True)
    assert [trace.phrases for trace in explanation.traces] == [[(1, 9)], [(20, 28)], [(37, 47)]]
    titles = [
        normalise_text(panel.title)
        for panel in attention.build_panels(CAPTION, explanation._build_trace_rankings())
    ]
    assert titles[2:6] == [
        "a circle: Step 3",
        "a circle: Closer look",
        "a circle: Logit terms",
        "a square: Step 1",
    ]
    assert len(titles) == 15


def test_narrative_reports_the_values_of_the_trace(dga, image_file):
    explanation = dga.explain(image_file, EXPRESSION, threshold=0)
    [trace], (best, runner_up, _) = explanation.traces, explanation.groundings
    outcome_panel, *step_panels, rerank_panel = build_panels(explanation)
    for panel, step in zip(step_panels, trace.steps, strict=True):
        assert f" {step.node_weights.max():.0%}" in panel.summary
        assert_allclose(panel.marks[0].box, trace.regions[step.node_weights.argmax()])
        assert_allclose([step.name_weights.sum(), step.place_weights.sum()], 1, rtol=1e-5)
        assert (step.matches[step.node_weights > 0] > 0).all() and step.matches.max() <= 1
    assert f"cut out {len(trace.check.regions)} candidates" in rerank_panel.summary
    assert f"score of {best.score:.2f}." in outcome_panel.summary
    assert f"The runner-up scores {runner_up.score:.2f}." in outcome_panel.summary
    assert [mark.box for mark in outcome_panel.marks] == [best.box, runner_up.box]
    # The runner-up remains in the trace even if `top_k` excludes it.
    top_one_explanation = dga.explain(image_file, EXPRESSION, top_k=1, threshold=0)
    assert build_panels(top_one_explanation)[0].summary == outcome_panel.summary


def test_logit_terms_sum_to_the_logits(dga, dign, image_file):
    for grounder, text, expected_sources in [
        (dga, EXPRESSION, {"head", "attention", "word", "features", "crop"}),
        (dign, CAPTION, {"head", "noun", "phrase", "features", "word", "link"}),
    ]:
        [trace] = grounder.explain(image_file, text, caption=text == CAPTION).traces
        assert {term.source for term in trace.terms} == expected_sources
        for phrase_index, scores in enumerate(trace.scores):
            logits = [term.logits for term in trace.terms if term.phrase_index == phrase_index]
            assert_allclose(special.expit(np.nansum(logits, 0)), scores, rtol=1e-3, atol=1e-7)


def test_text_without_words_is_explained(dga, dign, image_file):
    dga_explanation, dign_explanation = (
        grounder.explain(image_file, "?!") for grounder in (dga, dign)
    )
    assert dign_explanation.figure().width > 1800
    # With no head noun, the query is scored as a bare class name, so the trace has no steps.
    [outcome_panel] = build_panels(dga_explanation)
    assert outcome_panel.marks[0].box == dga_explanation.groundings[0].box
    assert dga_explanation.figure().width > 600
    for explanation in (dga_explanation, dign_explanation):
        assert "NaN" not in re.sub(r"base64,[^\"]*", "", explanation.html())


def test_results_render_in_a_notebook(dign, image_file):
    groundings = dign.ground(image_file, CAPTION, caption=True)
    rendered_image, original_image = (
        Image.open(io.BytesIO(groundings._repr_jpeg_())),
        Image.open(image_file),
    )
    assert np.abs(np.asarray(rendered_image, int) - np.asarray(original_image)).max() > 100
    assert pickle.loads(pickle.dumps(groundings)) == groundings
    explanation = dign.explain(image_file, '"><b>a</b>')
    iframe = explanation._repr_html_()
    assert iframe.count("<") == 2 and explanation.html() in html.unescape(iframe)


def test_explain_flag_writes_html_or_an_image(dign_run, image_file, tmp_path):
    for name in ("why.HTML", "why.png"):
        run_cli_checked(
            "ground",
            image_file,
            CAPTION,
            "--caption",
            "--model",
            dign_run,
            "--explain",
            tmp_path / name,
        )
    assert "Motif 4" in (tmp_path / "why.HTML").read_text()
    assert Image.open(tmp_path / "why.png").width > 4 * 600
    assert "must end in .html" in run_cli("ground", image_file, "a", "--explain", "why.pdf").error
    assert "would overwrite" in run_cli("ground", image_file, "a", "--explain", image_file).error


def test_an_explanation_respects_the_threshold(dga, image_file):
    first, second, _ = dga.explain(image_file, EXPRESSION).groundings
    assert dga.explain(image_file, EXPRESSION, threshold=second.score).groundings == [first, second]
    assert "only a best guess" in dga.explain(image_file, EXPRESSION, threshold=1).html()


def test_save_rejects_an_unsupported_suffix(dga, image_file, tmp_path):
    with pytest.raises(GroundingError, match="must end in"):
        dga.explain(image_file, "a").save(tmp_path / "why.txt")


def test_mentioned_regions_lead_from_the_last_noun_to_the_target(shapes):
    hop_counts = set()
    for record in (line.parse_record() for line in annotations.iter_lines(shapes)):
        for sentence_index, sentence in enumerate(record.sentences):
            mentioned_regions = generator.get_mentioned_regions(record, sentence_index)
            assert mentioned_regions[-1] == [sentence.phrases[0].region] and all(mentioned_regions)
            assert sentence.text.endswith(record.regions[mentioned_regions[0][0]].label)
            hop_counts.add(len(mentioned_regions) - 1)
    assert hop_counts == {0, 1, 2}


@pytest.mark.parametrize(("step_bias", "step_count"), [((-9, -9), 1), ((-9, 9), 2), ((9, 9), 3)])
def test_belief_dga_trace_has_the_predicted_step_count(
    dga_run, image_file, tmp_path, step_bias, step_count
):
    model = models.load(dga_run)
    model.reader.need.bias[...] = np.float32(step_bias)
    model.save(tmp_path / "model")
    explanation = Grounder(tmp_path / "model").explain(image_file, EXPRESSION, top_k=1)
    [trace] = explanation.traces
    assert len(trace.steps) == step_count
    for step in trace.steps:  # The forward pass has no gates, edge types or edge weights.
        assert step.edges is step.node_gates is step.relations is None and not step.edge_gates
    assert_allclose(trace.steps[-1].node_weights.sum(), 1, atol=1e-5)
    assert len(build_panels(explanation)) == step_count + 1 + bool(trace.check)


def test_rerank_odds_ratios_match_the_change_in_logits(dga, thorough_dga, image_file):
    [trace] = dga.explain(image_file, EXPRESSION).traces
    model, batch = models.load(thorough_dga), dga.batch(image_file, EXPRESSION)
    phrases_without_reranking = batch.phrases.replace(
        finalists=np.full_like(batch.phrases.finalists, -1)
    )
    initial_logits = jax.jit(
        lambda: model(batch.replace(phrases=phrases_without_reranking)).logits
    )()[0, 0, trace.check.regions]
    reranked_logits = special.logit(trace.scores[0, trace.check.regions])
    assert np.abs(reranked_logits - initial_logits).min() > 0.01
    assert_allclose(np.log(trace.check.odds_ratios), reranked_logits - initial_logits, atol=2e-3)
