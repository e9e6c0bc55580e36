"""Text feature extraction: `encode_text`, and the host-side tokenization and sequence packing."""

import functools
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders.base import TextEncoder
from grounding_jax.encoders.tokens import TokenRow, Tokens, get_padded_length, pack_rows, pad_rows
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Sentence, TextFeatures
from grounding_jax.models.batch import (
    DETECTOR_PAIR_PROMPTS,
    DETECTOR_PAIRS,
    DETECTOR_PROMPTS,
    Phrases,
    Words,
)
from grounding_jax.ops.boxes import ArrayT
from grounding_jax.runtime import prefetch
from grounding_jax.runtime.compilation import jit_frozen, round_up_to_bucket
from grounding_jax.runtime.devices import is_cpu_target
from grounding_jax.text import spans
from grounding_jax.text.nouns import singularize
from grounding_jax.text.spans import Span

_ROWS_PER_CPU, _ROWS_PER_ACCELERATOR = 4, 32
_PROMPT_CACHE_SIZE = 4_096
_MAX_PACKED_TOKENS = 128  # Attention is quadratic in this, and still a small part of the cost.

Vectors = Float[np.ndarray, "spans dim"]
TextSpans = tuple[str, tuple[Span, ...]]  # A text, and the spans of it to embed.

log = logging.getLogger(__name__)


def encode_text(encoder: TextEncoder, tokens: Tokens) -> Float[Array, "rows spans dim"]:
    """Returns each span's embedding, rounded to float16 as in prepared data."""
    return encoder(tokens).astype(jnp.float16)


class TextEncodingPlan(NamedTuple):
    """The spans of one sentence that each encoder embeds, and the slot of each embedding."""

    spans: dict[str, TextSpans]  # Keyed by encoder name.
    # Instead of a vector, each slot has the 1-based index of its span, or 0 for none.
    span_indices: TextFeatures

    @classmethod
    def from_sentence(
        cls, sentence: Sentence, config: FeatureConfig, *, words: bool
    ) -> "TextEncodingPlan":
        plain_text, phrase_spans = (
            spans.blank_brackets(sentence.text),
            [phrase.span for phrase in sentence.phrases],
        )
        word_spans = spans.find_word_spans(plain_text) if words else []
        encoder_names = [DETECTOR] * config.detector_queries + list(
            config.get_encoder_configs("words")
        )
        texts = dict.fromkeys(encoder_names, plain_text)
        phrase_sets: dict[str, Sequence[Span | None]] = dict.fromkeys(encoder_names, phrase_spans)
        word_sets: dict[str, Sequence[Span | None]] = dict.fromkeys(encoder_names, word_spans)
        bigram_spans = [
            (a[0], b[1]) for a, b in zip(word_spans[:1] + word_spans, word_spans, strict=False)
        ]

        def add_prompts(names: Iterable[str]) -> list[Span | None]:
            texts[DETECTOR], prompts = _append_prompts(texts[DETECTOR], names)
            return prompts

        if config.detector_queries and config.prompts_only:
            del phrase_sets[DETECTOR], word_sets[DETECTOR]
        elif config.detector_queries and config.word_pairs:
            del phrase_sets[DETECTOR]
            word_sets[DETECTOR_PAIRS] = bigram_spans
        if config.detector_queries and config.word_prompts:
            for name, prompt_spans in [
                (DETECTOR_PROMPTS, word_spans),
                (DETECTOR_PAIR_PROMPTS, bigram_spans),
            ]:
                word_sets[name] = add_prompts(
                    singularize(spans.normalize_text(plain_text[a:b])) for a, b in prompt_spans
                )
        if config.detector_queries and (prompt_config := config.name_prompts):
            phrase_texts = (plain_text[slice(*phrase)] for phrase in phrase_spans)
            phrase_sets[DETECTOR_PROMPTS] = add_prompts(
                phrase_text * prompt_config.matches_phrase(phrase_text)
                for phrase_text in phrase_texts
            )
        indices_by_encoder: dict[str, dict[Span, int]] = {name: {} for name in encoder_names}

        def index_spans(name: str, slot_spans: Sequence[Span | None]) -> Int[np.ndarray, "slots 1"]:
            index_of_span = indices_by_encoder[get_encoder_name(name)]
            indices = [
                index_of_span.setdefault(span, len(index_of_span) + 1) if span else 0
                for span in slot_spans
            ]
            return np.array(indices, np.int32)[:, None]

        span_indices = TextFeatures(
            *(
                group_class(
                    np.ones(len(group_spans), bool),
                    sets={
                        set_name: index_spans(set_name, set_spans)
                        for set_name, set_spans in sets.items()
                    },
                )
                for group_class, group_spans, sets in [
                    (Phrases, phrase_spans, phrase_sets),
                    (Words, word_spans, word_sets),
                ]
            )
        )
        return cls(
            {name: (texts[name], tuple(indices_by_encoder[name])) for name in encoder_names},
            span_indices,
        )


def get_encoder_name(set_name: str) -> str:
    """Returns the encoder of a feature set. The detector has several, such as "detector.pairs"."""
    return set_name.partition(".")[0]


def gather_embeddings(group: Any, vectors: dict[str, Float[ArrayT, "spans dim"]]) -> Any:
    """Replaces the span indices in `group.sets` with `vectors`. Runs in NumPy or under jit."""

    def gather_vectors(span_vectors: Any, indices: Any) -> Any:
        xp = span_vectors.__array_namespace__()
        zeros = xp.zeros((1, span_vectors.shape[1]), span_vectors.dtype)
        return xp.concat([zeros, span_vectors])[indices[..., 0]]

    return group.replace(
        sets={
            name: gather_vectors(vectors[get_encoder_name(name)], indices)
            for name, indices in group.sets.items()
        }
    )


def encode_sentences(
    encoders: EncoderSet, config: FeatureConfig, sentences: Sequence[Sentence], *, words: bool
) -> list[TextFeatures]:
    """Returns the text features of each of `sentences`.

    Args:
        encoders: The encoders to run.
        config: Selects the feature sets. It may differ between models that share `encoders`.
        sentences: The sentences to embed.
        words: Whether to embed words as well as phrases.
    """
    warn_if_not_english(encoders, sentences)
    plans = [
        TextEncodingPlan.from_sentence(sentence, config, words=words) for sentence in sentences
    ]
    names = plans[0].spans if plans else ()
    embeddings = {
        name: _embed_spans(encoders, name, [plan.spans[name] for plan in plans]) for name in names
    }
    return [
        TextFeatures(
            *(
                gather_embeddings(group, {name: embeddings[name][i] for name in names})
                for group in plan.span_indices
            )
        )
        for i, plan in enumerate(plans)
    ]


def embed_strings(encoders: EncoderSet, name: str, strings: Sequence[str]) -> Vectors:
    """Returns one embedding for each whole string, using an LRU cache."""
    with encoders.text_cache_lock:
        vectors = {x: encoders.text_cache.get((name, x)) for x in dict.fromkeys(strings)}
    # Sorting maximises the common prefixes of adjacent strings.
    uncached_strings = sorted(string for string, vector in vectors.items() if vector is None)
    rows = [
        tokenize_spans(encoders, name, (string, ((0, len(string)),))) for string in uncached_strings
    ]
    embeddings = _encode_token_rows(encoders, name, rows)
    with encoders.text_cache_lock:
        for string, [vector] in zip(uncached_strings, embeddings, strict=True):
            # A view would keep the whole batch's array in memory.
            vectors[string] = encoders.text_cache[name, string] = vector.copy()
    return np.array([*map(vectors.get, strings)], np.float16).reshape(
        -1, encoders.get_text_encoder(name).width
    )


def match_queries(
    encoders: EncoderSet, queries: Vectors, keys: Float[np.ndarray, "regions key_width"]
) -> Float[np.ndarray, "spans regions"]:
    """Returns the detector's logits for host arrays, which are padded to limit compilations."""

    def pad_array(x: np.ndarray, min_size: int) -> tuple[np.ndarray, np.ndarray]:
        size = round_up_to_bucket(len(x), min_size, growth_factor=4)
        return np.pad(x.astype(np.float32), [(0, size - len(x)), (0, 0)]), np.arange(size) < len(x)

    match = encoders.get_or_create(
        match_queries,
        lambda: jit_frozen(
            encoders.detector.matcher(encoders.config.detector_settings), shard_inputs=False
        ),
    )
    logits = match(*pad_array(queries, 8), *pad_array(keys, encoders.config.regions))
    return logits[: len(queries), : len(keys)]


@functools.lru_cache(_PROMPT_CACHE_SIZE)
def format_prompt(name: str) -> str:
    """Returns the detector's standard prompt, which makes logits more comparable across names."""
    has_article = spans.split_words(name)[:1] in (["a"], ["an"], ["the"])
    return f"a photo of {name}" if has_article else f"a photo of a {name}"


def tokenize_spans(encoders: EncoderSet, name: str, text_spans: TextSpans) -> TokenRow:
    row = encoders.get_text_encoder(name).tokenize(*text_spans)
    if row.shortened and name not in encoders.logged_warnings:
        encoders.logged_warnings.add(name)
        log.warning(
            "%s, such as %.60r", _format_truncation_warning(encoders, name), row.shortened[0]
        )
    encoders.truncated_count += len(row.shortened)
    return row


def validate_sentence(encoders: EncoderSet, config: FeatureConfig, sentence: Sentence) -> None:
    """Raises the errors of `encode_sentences` early, so that one sentence cannot fail a batch."""
    for name in config.get_encoder_configs("words"):
        encoders.get_text_encoder(name).tokenize(spans.blank_brackets(sentence.text), [])


def list_warnings(encoders: EncoderSet, sentence: Sentence, plan: TextEncodingPlan) -> list[str]:
    """Returns the warnings for `sentence`. A page shows them per text; the log, only once."""
    is_english = spans.is_probably_english(sentence.text)
    return ["The models read English, and this text may not be."] * (not is_english) + [
        f"{_format_truncation_warning(encoders, name).capitalize()}."
        for name, text_spans in plan.spans.items()
        if encoders.get_text_encoder(name).tokenize(*text_spans).shortened
    ]


def warn_if_not_english(encoders: EncoderSet, sentences: Sequence[Sentence]) -> None:
    non_english_texts = (
        sentence.text for sentence in sentences if not spans.is_probably_english(sentence.text)
    )
    if "other languages" not in encoders.logged_warnings and (
        first_text := next(non_english_texts, "")
    ):
        encoders.logged_warnings.add("other languages")
        log.warning("the encoders and models read English, and %.60r may not be", first_text)


def precompile_encoder(encoders: EncoderSet, name: str) -> None:
    """Compiles every input shape for texts of up to `_MAX_PACKED_TOKENS` tokens each."""
    for token_count in sorted({*map(get_padded_length, range(1, _MAX_PACKED_TOKENS + 1))}):
        _encode_token_rows(
            encoders, name, [row := TokenRow([0] * token_count, [0] * token_count, [(0, 1)])]
        )
    _encode_token_rows(encoders, name, [row, row._replace(ids=[1] * token_count)])


def _embed_spans(encoders: EncoderSet, name: str, texts: Sequence[TextSpans]) -> list[Vectors]:
    """Returns the embeddings of each text's spans. Duplicates are embedded once."""
    if not encoders.get_text_encoder(name).reads_context:
        strings = [
            spans.normalize_text(text[start:end]) for text, ranges in texts for start, end in ranges
        ]
        ends = list(itertools.accumulate(len(ranges) for _, ranges in texts))
        return np.split(embed_strings(encoders, name, strings), ends)[:-1]
    unique_texts = list(dict.fromkeys(texts))
    embeddings = _encode_token_rows(
        encoders, name, [tokenize_spans(encoders, name, text_spans) for text_spans in unique_texts]
    )
    embeddings_by_text = dict(zip(unique_texts, embeddings, strict=True))
    return [embeddings_by_text[text_spans] for text_spans in texts]


def _encode_token_rows(encoders: EncoderSet, name: str, rows: Sequence[TokenRow]) -> list[Vectors]:
    """Returns each row's span embeddings. Short rows are packed together to minimise padding."""
    encoder = encoders.get_text_encoder(name)
    packed = list(pack_rows(rows, _MAX_PACKED_TOKENS, share_prefixes=encoder.shares_prefixes))
    rows_per_device = _ROWS_PER_CPU if is_cpu_target() else _ROWS_PER_ACCELERATOR
    batch_size, length = rows_per_device * jax.local_device_count(), _MAX_PACKED_TOKENS
    batch_size, length = (1, 0) if len(packed) == 1 else (batch_size, length)
    encode_batch, embeddings = (
        encoders.compile_function(encode_text, name, encoder),
        [np.zeros((0, encoder.width), np.float16)],
    )
    dispatched = (
        (batch_rows, encode_batch(pad_rows(batch_rows, batch_size, length)))
        for batch_rows in prefetch.iter_chunks(packed, batch_size)
    )
    for batch_rows, padded in prefetch.prefetch(dispatched):
        embeddings += [
            vectors[: len(row.spans)].copy()
            for row, vectors in zip(batch_rows, jax.device_get(padded), strict=False)
        ]
    return np.split(
        np.concatenate(embeddings), list(itertools.accumulate(len(row.spans) for row in rows))
    )[:-1]


def _append_prompts(text: str, names: Iterable[str]) -> tuple[str, list[Span | None]]:
    """Appends a prompt to `text` for each non-empty name, and also returns the prompts' spans."""
    prompts: list[Span | None] = []
    for name in names:
        start = len(text) + 1
        text += f" {format_prompt(name)}" if name else ""
        prompts.append((start, len(text)) if name else None)
    return text, prompts


def _format_truncation_warning(encoders: EncoderSet, name: str) -> str:
    subject = "the detector" if name == DETECTOR else f"the encoder {name}"
    return (
        f"{subject} reads only the first {encoders.get_text_encoder(name).max_tokens} tokens "
        f"of a phrase"
    )
