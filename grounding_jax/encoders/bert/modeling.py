"""BERT (Devlin et al., 2019) and variants such as MiniLM and RoBERTa, up to the last layer."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from tokenizers import Tokenizer

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading
from grounding_jax.encoders.base import TextEncoder
from grounding_jax.encoders.bert.params import WEIGHT_NAME_MAP
from grounding_jax.encoders.registry import register
from grounding_jax.encoders.tokens import TokenRow, Tokens
from grounding_jax.encoders.transformer import (
    apply_layers,
    build_layer_norm,
    build_transformer_layers,
)
from grounding_jax.errors import GroundingError
from grounding_jax.text.spans import Span, find_word_range


@register("bert")
@register("roberta")
@register("xlm-roberta")
class Bert(TextEncoder):
    def __init__(self, config: Any, tokenizer: Tokenizer, rngs: nnx.Rngs) -> None:
        self.width, self.tokenizer = config.hidden_size, tokenizer
        # RoBERTa's positions start at pad_token_id + 1.
        self.first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
        # Two positions are reserved for the start and end tokens.
        self.max_tokens = config.max_position_embeddings - self.first_position - 2
        self.tokens = nnx.Embed(config.vocab_size, self.width, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, self.width, rngs=rngs)
        self.segments = nnx.Embed(config.type_vocab_size, self.width, rngs=rngs)
        self.first_norm = build_layer_norm(config, rngs)
        self.layers = build_transformer_layers(config, norm_first=False, rngs=rngs)

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        name = settings.name
        config, tokenizer = hf_configs.load_config(name), hf_configs.load_tokenizer(name)
        return loading.load_weights(
            name, lambda rngs: cls(config, tokenizer, rngs), WEIGHT_NAME_MAP
        )

    def tokenize(self, text: str, spans: Sequence[Span]) -> TokenRow:
        """Tokenizes the whole `text`, and maps each span to the word pieces that it overlaps."""
        encoded = self.tokenizer.encode(text)
        if len(encoded.ids) > (limit := self.max_tokens + 2):
            raise GroundingError(
                f"the text {text!r:.60} has {len(encoded.ids)} tokens, "
                f"past the {limit} that the text encoder reads"
            )
        piece_offsets = encoded.offsets[1:-1]  # The start and end tokens belong to no span.
        token_ranges = [
            (start + 1, end + 1)
            for start, end in (find_word_range(piece_offsets, span) for span in spans)
        ]
        return TokenRow(encoded.ids, list(range(len(encoded.ids))), token_ranges)

    def __call__(self, tokens: Tokens) -> Float[Array, "rows spans width"]:
        """Returns, for each span, the sum of its word pieces' last hidden states."""
        ids, positions, spans = map(jnp.asarray, tokens)
        x = self.tokens(ids) + self.positions(positions + self.first_position)
        x += self.segments.embedding[0]
        states = apply_layers(self.layers, self.first_norm(x), jnp.asarray(tokens.same_text))
        token_indices = jnp.arange(ids.shape[1])
        return ((spans[..., :1] <= token_indices) & (token_indices < spans[..., 1:])).astype(
            x.dtype
        ) @ states
