"""OWL's CLIP image and text towers."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8
from PIL import Image
from tokenizers import Tokenizer

from grounding_jax.encoders import vit
from grounding_jax.encoders.base import ImageEncoder, TextEncoder
from grounding_jax.encoders.tokens import TokenRow, Tokens, join_rows, pack_rows
from grounding_jax.encoders.transformer import (
    apply_layers,
    build_layer_norm,
    build_transformer_layers,
)
from grounding_jax.text.spans import Span, normalize_text

_CLIP_STATISTICS = vit.ChannelStatistics(
    mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
)


def l2_normalize(x: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
    """Normalises `x` with the reference code's epsilon, which is added outside the square root."""
    return x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)


class ImageTower(ImageEncoder):
    def __init__(self, config: Any, size: int, *, pads: bool, rngs: nnx.Rngs) -> None:
        super().__init__(size)
        self.width, self.pads = config.hidden_size, pads
        self.resampling = Image.Resampling.BILINEAR if pads else Image.Resampling.BICUBIC
        self.patches = vit.PatchEmbedding(
            size, config.patch_size, self.width, bias=False, rngs=rngs
        )
        trained_side = config.image_size // config.patch_size
        self.class_token = nnx.Param(jnp.zeros(self.width))
        self.positions = nnx.Embed(1 + trained_side**2, self.width, rngs=rngs)
        self.first_norm = build_layer_norm(config, rngs)
        self.layers = build_transformer_layers(config, norm_first=True, rngs=rngs)
        self.last_norm = build_layer_norm(config, rngs)
        self.merge_norm = build_layer_norm(config, rngs)

    def __call__(
        self, pixels: UInt8[Array, "images height width 3"]
    ) -> Float[Array, "images rows columns dim"]:
        grid = self.patches.embed_patches(_CLIP_STATISTICS.standardize(pixels))
        (image_count, rows, columns, width), positions = grid.shape, self.positions.embedding[...]
        grid += vit.interpolate_position_embeddings(positions[1:], rows, columns)
        class_tokens = jnp.tile(self.class_token[...] + positions[0], (image_count, 1, 1))
        x = self.first_norm(
            jnp.concatenate([class_tokens, grid.reshape(image_count, -1, width)], axis=1)
        )
        x = self.last_norm(apply_layers(self.layers, x))
        return self.merge_norm(x[:, 1:] * x[:, :1]).reshape(grid.shape)


class TextTower(TextEncoder):
    reads_context = False
    shares_prefixes = True

    def __init__(self, config: Any, width: int, tokenizer: Tokenizer, rngs: nnx.Rngs) -> None:
        self.width, self.tokenizer = width, tokenizer
        self.max_tokens = config.max_position_embeddings - 2  # Excludes the start and end tokens.
        self.tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, config.hidden_size, rngs=rngs)
        self.layers = build_transformer_layers(config, norm_first=True, rngs=rngs)
        self.last_norm = build_layer_norm(config, rngs)
        self.projection = nnx.Linear(config.hidden_size, width, use_bias=False, rngs=rngs)

    def tokenize(self, text: str, spans: Sequence[Span]) -> TokenRow:
        """Tokenizes each span as a separate text. Spans are short, so all are packed in one row."""
        span_rows = (self._tokenize_span(normalize_text(text[start:end])) for start, end in spans)
        return join_rows(pack_rows(span_rows, math.inf, share_prefixes=True))

    def __call__(self, tokens: Tokens) -> Float[Array, "rows spans width"]:
        """Returns each span's unit embedding, which is the state of its last token."""
        x = self.tokens(jnp.asarray(tokens.ids)) + self.positions(jnp.asarray(tokens.positions))
        x = apply_layers(self.layers, x, tokens.causal)
        last_states = jnp.take_along_axis(x, (tokens.spans[..., 1:] - 1).clip(0), axis=1)
        return l2_normalize(self.projection(self.last_norm(last_states)))

    def _tokenize_span(self, text: str) -> TokenRow:
        start_id, *token_ids, end_id = self.tokenizer.encode(text).ids
        ids = [start_id, *token_ids[: self.max_tokens], end_id]
        truncated_texts = (text,) if len(token_ids) > self.max_tokens else ()
        return TokenRow(ids, list(range(len(ids))), [(0, len(ids))], truncated_texts)
