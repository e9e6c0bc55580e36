"""Converts one sentence's attention arrays to the motifs and logit terms of a `Trace`."""

import dataclasses

import numpy as np

from grounding_jax.models.base import RowLengths
from grounding_jax.models.dign import graph
from grounding_jax.results import LogitTerm, Reasoning


def extract_reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
    motifs = graph.extract_motifs(attention, lengths).motifs
    return Reasoning(
        motifs=tuple(dataclasses.replace(motif, is_matched=True) for motif in motifs),
        terms=tuple(
            term
            for phrase_index in range(lengths.phrases)
            for term in _extract_phrase_terms(attention, lengths, phrase_index)
        ),
    )


def _extract_phrase_terms(
    attention: dict[str, np.ndarray], lengths: RowLengths, phrase_index: int
) -> list[LogitTerm]:
    """Returns the addends of one phrase's logits. The "head" term is what later layers add."""

    def get_region_values(key: str) -> np.ndarray:
        return attention[key][phrase_index, ..., : lengths.regions]

    def get_scored_logits(key: str) -> np.ndarray:
        return np.where(get_region_values("is_scored"), get_region_values(key), np.nan)

    phrase_logits, noun_logits = get_scored_logits("detector_logits")
    feature_logits = get_scored_logits("node_logits") - phrase_logits - noun_logits
    noun_attention = attention["noun_attention"][phrase_index]
    noun_index = int(noun_attention.argmax()) if noun_attention.any() else None
    terms = [
        LogitTerm("noun", phrase_index, noun_logits, noun_index),
        LogitTerm("phrase", phrase_index, phrase_logits),
        LogitTerm("features", phrase_index, feature_logits),
    ]
    if "link_logits" in attention:
        terms += [
            LogitTerm("link", phrase_index, logits, sender)
            for sender, logits in enumerate(get_scored_logits("link_logits")[: lengths.phrases])
            if sender != phrase_index
        ]
    if "word_penalties" in attention:
        penalties = attention["word_penalties"][phrase_index, : lengths.words]
        terms += [
            LogitTerm("word", phrase_index, np.full(lengths.regions, -penalties[index]), index)
            for index in np.flatnonzero(penalties).tolist()
        ]
    head_logits = get_region_values("logits") - np.nansum([term.logits for term in terms], 0)
    return [*terms, LogitTerm("head", phrase_index, head_logits)]
