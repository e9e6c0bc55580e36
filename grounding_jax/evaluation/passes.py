"""Batched prediction over a split's phrases, with the images sharded across hosts."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from grounding_jax.data.example import Outline
from grounding_jax.data.store import Split
from grounding_jax.errors import GroundingError
from grounding_jax.evaluation.distractors import find_phrases_with_distractors
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Phrase
from grounding_jax.inference.scorer import Scorer
from grounding_jax.io import console
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime import hosts, prefetch
from grounding_jax.runtime.weights import Weights

_IMAGES_PER_CHUNK = 128  # Only the last batch of each chunk is padded.


class PhrasePrediction(NamedTuple):
    """The model's prediction for one phrase that has ground truth."""

    outline: Outline
    text: str
    phrase: Phrase
    ranked_indices: Int[np.ndarray, " top_k"]  # Distinct regions, by descending score.
    scores: Float[np.ndarray, " regions"]
    boxes: Float[np.ndarray, "regions 4"]  # In pixels.
    is_reachable: bool
    has_distractors: bool


def create_scorer(spec: ModelSpec) -> Scorer:
    """Creates a scorer that splits can share, to reuse its encoders and compiled programs."""
    return Scorer(spec, {}, EncoderSet(spec.config.features, cached=True))


class SplitPredictor:
    def __init__(self, spec: ModelSpec, split: Split, scorer: Scorer | None = None) -> None:
        self._split, self._outlines = split, list(split.iter_outlines())
        self._scorer = scorer or create_scorer(spec)
        sentences = (sentence for outline in self._outlines for sentence in outline.sentences)
        # The scored phrases of the whole split, including those of other hosts.
        self.phrases = [
            phrase for sentence in sentences for phrase in sentence.phrases if phrase.is_scored
        ]
        if not self.phrases:
            raise GroundingError(f"the {split.name} split has no phrase with a box")

    def __call__(self, weights: Weights, top_k: int, *, sets: bool) -> Iterator[PhrasePrediction]:
        """Yields this host's predictions: those of `find` if `sets`, else those of `ground`."""
        self._scorer.load_weights(weights)
        record_indices = range(jax.process_index(), len(self._outlines), jax.process_count())
        with console.track_progress(f"scoring {self._split.name}", len(record_indices)) as advance:
            for chunk in prefetch.iter_chunks(record_indices, _IMAGES_PER_CHUNK):
                yield from self._predict_records(chunk, top_k, sets)
                advance(len(chunk))
                hosts.raise_if_stop_requested()

    def _predict_records(
        self, record_indices: list[int], top_k: int, sets: bool
    ) -> Iterator[PhrasePrediction]:
        config, queries, query_sources = self._scorer.spec.config.features, [], []
        for record_index, example in self._split.read_examples(record_indices).items():
            outline, record_queries = self._outlines[record_index], example.build_queries(config)
            phrases_with_distractors = set(find_phrases_with_distractors(outline))
            queries += record_queries
            query_sources += [
                (outline, sentence_index, phrases_with_distractors)
                for sentence_index in range(len(record_queries))
            ]
        for query_index, row, predictions in self._scorer(
            queries, top_k, scored_only=True, sets=sets
        ):
            (outline, sentence_index, phrases_with_distractors), sentence = (
                query_sources[query_index],
                row.query.sentence,
            )
            for phrase_index, phrase in enumerate(sentence.phrases[row.phrases]):
                if phrase.is_scored:
                    yield PhrasePrediction(
                        outline,
                        sentence.text,
                        phrase,
                        predictions.get_ranked_indices(phrase_index),
                        predictions.scores[phrase_index],
                        predictions.boxes[phrase_index] * (outline.size * 2),
                        bool(predictions.reachable[phrase_index]),
                        (sentence_index, row.phrases.start + phrase_index)
                        in phrases_with_distractors,
                    )
