"""`train-parser`: trains the caption parser's phrase tagger and relation links on annotations."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.formats.annotations import AnnotatedSentence
from grounding_jax.io import console
from grounding_jax.layers.training import TrainingContext
from grounding_jax.runtime.weights import Weights
from grounding_jax.text import spans
from grounding_jax.text.parser import parser, tagger
from grounding_jax.training.optimizer import create_one_cycle_schedule

_BATCH_SIZE = 64
_BUCKET_LENGTHS = (8, 14, 20, 40)  # A longer sentence is truncated.
_PEAK_LEARNING_RATE = 6e-3

log = logging.getLogger(__name__)


class _LabelledBatch(NamedTuple):
    """Sentences from one length bucket, with their targets."""

    tokens: tagger.HashedWords
    tags: Int[np.ndarray, "sentences words"]
    is_head: Bool[np.ndarray, "sentences words"]  # All false in a sentence without `relations`.
    links: Bool[np.ndarray, "sentences words words"]


def fit_parser(sentences: Sequence[AnnotatedSentence], *, epochs: int, seed: int) -> parser.Parser:
    """Trains a parser on `sentences` with AdamW and a one-cycle schedule, and returns it."""
    buckets = list(_bucket_by_length(sentences))
    total_steps = epochs * sum(-(-len(bucket.tags) // _BATCH_SIZE) for bucket in buckets)
    schedule = create_one_cycle_schedule(_PEAK_LEARNING_RATE, total_steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.01)
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(
        weights: Weights, optimizer_state: Any, batch: _LabelledBatch, step: int
    ) -> tuple[Weights, Any]:
        gradients = jax.grad(_compute_loss)(
            weights, batch, jax.random.fold_in(jax.random.key(seed), step)
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, weights)
        return optax.apply_updates(weights, updates), optimizer_state

    weights = parser.get_tagger_def().init_weights(seed)
    optimizer_state = optimizer.init(weights)
    with console.track_progress("training the parser", total_steps) as advance:
        for step, batch in enumerate(_iter_batches(buckets, epochs, np.random.default_rng(seed))):
            weights, optimizer_state = train_step(weights, optimizer_state, batch, step)
            advance(1)
    return parser.Parser(jax.device_get(weights))


def _compute_loss(weights: Weights, batch: _LabelledBatch, key: Array) -> Float[Array, ""]:
    logits = parser.get_tagger_def().bind(weights)(batch.tokens, TrainingContext(key))
    tags = optax.softmax_cross_entropy_with_integer_labels(logits.tags, batch.tags)
    links = optax.sigmoid_binary_cross_entropy(logits.links, batch.links)
    is_pair = batch.is_head[:, :, None] & batch.is_head[:, None]
    return (tags.sum(where=batch.tokens.mask) + links.sum(where=is_pair)) / _BATCH_SIZE


def _iter_batches(
    buckets: list[_LabelledBatch], epochs: int, rng: np.random.Generator
) -> Iterator[_LabelledBatch]:
    for _ in range(epochs):
        batches = []
        for bucket in buckets:  # The last batch is padded with rows of the first.
            sentence_count = len(bucket.tags)
            batch_rows = np.resize(
                rng.permutation(sentence_count), (-(-sentence_count // _BATCH_SIZE), _BATCH_SIZE)
            )
            batches += [(bucket, row_indices) for row_indices in batch_rows]
        for index in rng.permutation(len(batches)):
            bucket, row_indices = batches[index]
            yield jax.tree.map(lambda x, indices=row_indices: x[indices], bucket)


def _bucket_by_length(sentences: Sequence[AnnotatedSentence]) -> Iterator[_LabelledBatch]:
    hashed_sentences = [
        tagger.hash_words(spans.blank_brackets(sentence.text)) for sentence in sentences
    ]
    bucket_indices = np.searchsorted(
        _BUCKET_LENGTHS, [len(hashed_words) for hashed_words in hashed_sentences]
    )
    if truncated_count := int((bucket_indices == len(_BUCKET_LENGTHS)).sum()):
        log.info(
            "%d sentences are truncated to their first %d words",
            truncated_count,
            _BUCKET_LENGTHS[-1],
        )
    for index, length in enumerate(_BUCKET_LENGTHS):
        if sentence_indices := np.flatnonzero(
            bucket_indices.clip(max=len(_BUCKET_LENGTHS) - 1) == index
        ).tolist():
            tokens = tagger.pad_sentences(
                [hashed_sentences[i][:length] for i in sentence_indices],
                len(sentence_indices),
                length,
            )
            targets = zip(
                *(_build_targets(sentences[i], length) for i in sentence_indices), strict=True
            )
            yield _LabelledBatch(tokens, *map(np.stack, targets))


def _build_targets(
    sentence: AnnotatedSentence, length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    word_spans, phrase_spans = (
        spans.find_word_spans(sentence.text),
        [phrase.span for phrase in sentence.effective_phrases],
    )
    tags = np.full(length, tagger.OUTSIDE, np.int32)
    for start, end in (spans.find_word_range(word_spans, span) for span in phrase_spans):
        tags[start:end] = tagger.INSIDE
        tags[start:end][:1] = tagger.BEGIN
    is_head, links = np.zeros(length, bool), np.zeros((length, length), bool)
    if sentence.relations is not None:
        head_indices = {
            i: word_index
            for i, word_index in parser.find_head_words(word_spans, phrase_spans).items()
            if word_index < length
        }
        is_head[list(head_indices.values())] = True
        for i, j in sentence.relations:
            if i != j and {i, j} <= head_indices.keys():
                links[head_indices[i], head_indices[j]] = True
    return tags, is_head, links
