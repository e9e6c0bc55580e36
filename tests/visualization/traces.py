"""Synthetic traces, so that each value in an explanation has a known source."""

import dataclasses
import types

import numpy as np
from PIL import Image

from grounding_jax import Explanation, Grounding, LogitTerm, Motif, Step, Trace
from grounding_jax.io.images import encode_preview_jpeg
from grounding_jax.results import Check
from grounding_jax.text import spans

SCENE = types.SimpleNamespace(
    size=(400, 200),
    is_detected=True,
    preview=encode_preview_jpeg(Image.new("RGB", (400, 200), "gray")),
)
EXPRESSION = "the cup left of the brown dog"
# Two cups, a dog between them, and a background box.
CUPS = np.array([[10.0, 80, 70, 140], [320, 80, 380, 140], [150, 60, 250, 160], [0, 0, 40, 30]])
CAPTION = "a woman in a dress holds a café cup"
# A woman, her cup, another cup, and a background box.
WOMAN = np.array(
    [[20.0, 10, 180, 190], [100, 90, 140, 130], [300, 90, 340, 130], [360, 0, 400, 30]]
)


def find_span(text, substring):
    return text.index(substring), text.index(substring) + len(substring)


def make_term(source, logits, index=None, phrase_index=0):
    return LogitTerm(source, phrase_index, np.array(logits, float), index)


def make_explanation(text, trace, threshold=0.4):
    top_groundings = [
        Grounding(text[slice(*phrase)], phrase, tuple(boxes[scores.argmax()]), scores.max())
        for phrase, boxes, scores in zip(trace.phrases, trace.boxes, trace.scores, strict=True)
    ]
    groundings = [grounding for grounding in top_groundings if grounding.score >= (threshold or 0)]
    default_thresholds = dict.fromkeys(trace.phrases, 0.5)
    return Explanation(
        text, groundings, [trace], SCENE, "stub", threshold, default_thresholds=default_thresholds
    )


def make_trace(text, phrases, regions, scores, **reasoning):
    phrase_spans, boxes = (
        [find_span(text, phrase) for phrase in phrases],
        np.tile(regions, (len(phrases), 1, 1)),
    )
    reasoning = {"steps": (), "motifs": ()} | reasoning
    return Trace(
        phrase_spans, spans.find_word_spans(text), regions, boxes, np.array(scores), **reasoning
    )


def make_trace_step(category_weights, location_weights, weights, matches):
    return Step(
        word_weights=np.mean([category_weights, location_weights], 0),
        node_weights=np.array(weights),
        name_weights=np.array(category_weights),
        place_weights=np.array(location_weights),
        matches=np.array(matches),
    )


def make_expression_explanation(
    scores=(0.83, 0.21, 0.02, 0),
    weights=(0.9, 0.07, 0.03, 0),
    matches=(0.95, 0.94, 0.1, 0),
    odds=(1.6, 1.1),
    threshold=0.4,
    terms=(),
):
    dog_word_weights, dog_node_weights = [0, 0, 0, 0, 0, 0.3, 0.7], [0.02, 0.01, 0.97, 0]
    steps = (
        make_trace_step(dog_word_weights, dog_word_weights, dog_node_weights, dog_node_weights),
        make_trace_step(np.eye(7)[1], [0, 0, 0.7, 0.2, 0.1, 0, 0], weights, matches),
    )
    word_penalties = np.full((2, len(EXPRESSION.split())), 0.1)
    word_penalties[:, 1], word_penalties[1, 5] = 2, 1  # On "cup", and on the second crop's "brown".
    check = odds and Check(1, np.array([0, 1]), np.array(odds), word_penalties)
    trace = make_trace(
        EXPRESSION, [EXPRESSION], CUPS, [scores], steps=steps, check=check, terms=terms
    )
    return make_explanation(EXPRESSION, trace, threshold)


def make_edge_attention_explanation():
    """Its steps have only word, node and edge attention, and the last step's weights are scores.

    Region 0 receives its strongest edge from the dog, which is not the first step's top region.
    """
    edges = np.tile([0, 0, 0.2, 0.8], (4, 1))
    edges[0] = 0, 0, 0.9, 0.1
    steps = (
        Step(np.array([0, 0, 0, 0, 0, 0.4, 0.6]), np.array([0, 0, 0.45, 0.55]), np.zeros((4, 4))),
        Step(np.array([0, 0.4, 0.3, 0.3, 0, 0, 0]), np.array([0.8, 0.15, 0.05, 0]), edges),
    )
    trace = make_trace(EXPRESSION, [EXPRESSION], CUPS, [steps[-1].node_weights], steps=steps)
    return make_explanation(EXPRESSION, trace)


def make_caption_explanation(threshold=0.4, **changes):
    """The woman and her dress share a region. Motif 1 encodes "around", and motif 2 "inside"."""
    phrase_routing, region_routing = np.full((4, 1, 3, 3), 0.25), np.full((4, 1, 4, 4), 0.25)
    phrase_routing[:, 0, 1, 2], phrase_routing[:, 0, 2, 1] = (
        [0.8, 0.1, 0.06, 0.04],
        [0.1, 0.7, 0.15, 0.05],
    )
    phrase_routing[:, 0, 2, 0] = [0.2, 0.3, 0.26, 0.24]
    region_routing[:, 0, 0, 1], region_routing[:, 0, 1, 0] = (
        [0.96, 0.01, 0.02, 0.01],
        [0.01, 0.9, 0.05, 0.04],
    )
    region_routing[:, 0, 2, 0] = [0.05, 0.05, 0.1, 0.8]
    phrase_routing, region_routing = (
        phrase_routing * (1 - np.eye(3)),
        region_routing * (1 - np.eye(4)),
    )
    motifs = tuple(
        Motif(*routing, True) for routing in zip(phrase_routing, region_routing, strict=True)
    )
    scores = [[0.98, 0.02, 0.01, 0], [0.77, 0.03, 0.01, 0], [0.01, 0.66, 0.31, 0]]
    terms = (
        make_term("features", [4, -4, -5, -9]),
        make_term("link", [0.1, 0, 0, -0.1], 1),
        make_term("features", [1, -3, -5, -9], phrase_index=1),
        make_term("noun", [-3, 0, 0, -4], 8, phrase_index=2),
        make_term("phrase", [-3, 0, -1.2, -4], phrase_index=2),
        # The strongest link skips "a dress".
        make_term("link", [-0.8, 0.6, 0.5, -0.3], 0, phrase_index=2),
        make_term("word", [-0.9] * 4, 7, phrase_index=2),
        make_term("head", [3, 1, 0.8, 0], phrase_index=2),
    )
    phrases = ["a woman", "a dress", "a café cup"]
    trace = make_trace(CAPTION, phrases, WOMAN, scores, motifs=motifs, terms=terms)
    return make_explanation(CAPTION, dataclasses.replace(trace, **changes), threshold)
