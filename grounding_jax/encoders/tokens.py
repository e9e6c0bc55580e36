"""Tokenized text: sequence packing, prefix sharing, padding and attention masks."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from grounding_jax.runtime.compilation import round_up_to_bucket

_MIN_PADDED_TOKENS = 16
# Words never outnumber tokens, and phrases seldom do, so the span count rarely adds a shape.
_SPANS_PER_TOKEN = 2


class TokenRow(NamedTuple):
    """The tokens of one text, or of several concatenated texts.

    A text starts at position 0, unless it shares a prefix with the previous text.

    Attributes:
        ids: The vocabulary id of each token.
        positions: The position of each token in its text.
        spans: The token range of each span, with an exclusive end.
        shortened: The texts that were truncated.
    """

    ids: list[int]
    positions: list[int]
    spans: list[tuple[int, int]]
    shortened: tuple[str, ...] = ()


class Tokens(NamedTuple):
    """A padded batch of `TokenRow`s. A padding token has position 0, so it is a separate text."""

    ids: Int[Array | np.ndarray, "rows tokens"]
    positions: Int[Array | np.ndarray, "rows tokens"]
    spans: Int[Array | np.ndarray, "rows spans 2"]

    @property
    def same_text(self) -> Bool[Array | np.ndarray, "rows tokens tokens"]:
        """The attention mask that is True for two tokens of the same text."""
        text_ids = (self.positions == 0).cumsum(1)
        return text_ids[:, :, None] == text_ids[:, None]

    @property
    def causal(self) -> Bool[Array, "rows tokens tokens"]:
        """The causal attention mask within each text, including any shared prefix."""
        indices, positions = jnp.arange(self.ids.shape[1]), jnp.asarray(self.positions)
        # A token is visible from its index on, until a later text reuses its position.
        is_replaced = (indices[:, None] > indices) & (positions[:, :, None] <= positions[:, None])
        end = jnp.where(is_replaced, indices[:, None], len(indices)).min(1, keepdims=True)
        return (indices <= indices[:, None]) & (indices[:, None] < end)


def join_rows(rows: Iterable[TokenRow]) -> TokenRow:
    """Concatenates `rows`, and offsets their spans."""
    ids, positions, spans, shortened = [], [], [], []  # type: ignore[var-annotated]
    for row in rows:
        spans += [(len(ids) + start, len(ids) + end) for start, end in row.spans]
        ids += row.ids
        positions += row.positions
        shortened += row.shortened
    return TokenRow(ids, positions, spans, tuple(shortened))


def strip_shared_prefix(row: TokenRow, previous: TokenRow) -> TokenRow:
    """Removes the leading tokens of `row` that `previous` also starts with.

    A causal encoder computes the same states for them, and most prompts differ only in the suffix.
    """
    prefix_length = sum(itertools.takewhile(bool, map(operator.eq, row.ids[:-1], previous.ids)))
    spans = [(max(start - prefix_length, 0), end - prefix_length) for start, end in row.spans]
    return TokenRow(row.ids[prefix_length:], row.positions[prefix_length:], spans, row.shortened)


def pack_rows(
    rows: Iterable[TokenRow], max_tokens: float, *, share_prefixes: bool = False
) -> Iterator[TokenRow]:
    """Concatenates consecutive `rows` while their total length is at most `max_tokens`.

    With `share_prefixes`, each row must be one text.
    """
    pending_rows: list[TokenRow] = []
    length, previous = 0, TokenRow([], [], [])
    for row in rows:
        stripped_row = strip_shared_prefix(row, previous) if share_prefixes else row
        if pending_rows and length + len(stripped_row.ids) > max_tokens:
            yield join_rows(pending_rows)
            pending_rows, length, stripped_row = [], 0, row
        pending_rows.append(stripped_row)
        length, previous = length + len(stripped_row.ids), row
    if pending_rows:
        yield join_rows(pending_rows)


def get_padded_length(token_count: int) -> int:
    return round_up_to_bucket(token_count, _MIN_PADDED_TOKENS)


def pad_rows(rows: Sequence[TokenRow], row_count: int, min_length: int = 0) -> Tokens:
    """Pads `rows` to `row_count` rows, of a bucketed length of at least `min_length`."""
    length = get_padded_length(max(min_length, *(len(row.ids) for row in rows)))
    span_count = round_up_to_bucket(max(len(row.spans) for row in rows), _SPANS_PER_TOKEN * length)
    spans = np.zeros((row_count, span_count, 2), np.int32)
    ids, positions = np.zeros((2, row_count, length), np.int32)
    for index, row in enumerate(rows):
        row_slice = index, slice(len(row.ids))
        ids[row_slice], positions[row_slice] = row.ids, row.positions
        spans[index, : len(row.spans)] = np.reshape(row.spans, (-1, 2))
    return Tokens(ids, positions, spans)
