"""SigLIP and SigLIP 2 (Tschannen et al., 2025), at a fixed resolution.

The image and text towers load separately. The dot product of a crop's embedding and a text's is
their cosine similarity.
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8
from tokenizers import Tokenizer

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading, vit
from grounding_jax.encoders.base import ImageEncoder, TextEncoder
from grounding_jax.encoders.registry import register
from grounding_jax.encoders.siglip import preprocessing
from grounding_jax.encoders.siglip.params import IMAGE_WEIGHT_NAME_MAP, TEXT_WEIGHT_NAME_MAP
from grounding_jax.encoders.tokens import TokenRow, Tokens, join_rows
from grounding_jax.encoders.transformer import (
    apply_layers,
    build_layer_norm,
    build_transformer_layers,
    get_activation,
)
from grounding_jax.layers.masking import l2_normalize
from grounding_jax.text.spans import Span, normalize_text

_SIGLIP_STATISTICS = vit.ChannelStatistics(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


class AttentionPool(nnx.Module):
    """Attention pooling: one learned probe attends to all patches."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.activation = get_activation(config)
        self.probe = nnx.Param(jnp.zeros((1, 1, width)))
        self.projections = nnx.Linear(width, 3 * width, rngs=rngs)  # Queries, keys and values.
        self.norm = build_layer_norm(config, rngs)
        # These layers get one row per crop, for which a CPU would cast all their weights back to
        # float32. They are `LinearGeneral`, which `cast_linear_layers_to_bfloat16` skips.
        self.out = nnx.LinearGeneral(width, width, rngs=rngs)
        self.mlp_in = nnx.LinearGeneral(width, config.intermediate_size, rngs=rngs)
        self.mlp_out = nnx.LinearGeneral(config.intermediate_size, width, rngs=rngs)

    def __call__(self, states: Float[Array, "crops patches width"]) -> Float[Array, "crops width"]:
        tokens = jnp.concatenate([jnp.tile(self.probe[...], (len(states), 1, 1)), states], axis=1)
        qkv = self.projections(tokens).reshape(*tokens.shape[:2], 3, self.heads, -1)
        queries, keys, values = jnp.unstack(qkv, axis=2)
        attended = jax.nn.dot_product_attention(queries[:, :1], keys[:, 1:], values[:, 1:])
        x = self.out(attended.reshape(len(states), -1))
        return x + self.mlp_out(self.activation(self.mlp_in(self.norm(x))))


@register("siglip")
class SiglipImage(ImageEncoder):
    def __init__(self, config: Any, size: int, rngs: nnx.Rngs) -> None:
        super().__init__(size)
        self.width = config.hidden_size
        self.patches = vit.PatchEmbedding(size, config.patch_size, self.width, bias=True, rngs=rngs)
        trained_side = config.image_size // config.patch_size
        self.positions = nnx.Embed(trained_side**2, self.width, rngs=rngs)
        self.layers = build_transformer_layers(config, norm_first=True, rngs=rngs)
        self.last_norm = build_layer_norm(config, rngs)
        self.pool = AttentionPool(config, rngs)

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        config = hf_configs.load_config(settings.name).vision_config
        encoder = loading.load_weights(
            settings.name,
            lambda rngs: cls(config, settings.image_size, rngs),
            IMAGE_WEIGHT_NAME_MAP,
        )
        if settings.reads == "photo":  # `encode_crops` does its own resampling.
            encoder.resampling = preprocessing.read_resampling(settings.name)
        return encoder

    def __call__(
        self, pixels: UInt8[Array, "images size size 3"]
    ) -> Float[Array, "images rows columns width"]:
        grid = self.patches.embed_patches(_SIGLIP_STATISTICS.standardize(pixels))
        grid += vit.interpolate_position_embeddings(self.positions.embedding[...], *grid.shape[1:3])
        states = apply_layers(self.layers, jax.lax.collapse(grid, 1, 3))
        return self.last_norm(states).reshape(grid.shape)

    def pooled(self, pixels: UInt8[Array, "crops size size 3"]) -> Float[Array, "crops width"]:
        return l2_normalize(self.pool(jax.lax.collapse(self(pixels), 1, 3)).astype(jnp.float32))


@register("siglip")
class SiglipText(TextEncoder):
    reads_context = False

    def __init__(
        self, config: Any, tokenizer: Tokenizer, rngs: nnx.Rngs, pad_id: int | None = None
    ) -> None:
        """With no `pad_id`, texts are padded with their end-of-sequence token."""
        self.width, self.tokenizer, self.pad_id = config.projection_size, tokenizer, pad_id
        self.max_tokens = config.max_position_embeddings - 1  # Excludes the end token.
        self.tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, config.hidden_size, rngs=rngs)
        self.layers = build_transformer_layers(config, norm_first=True, rngs=rngs)
        self.last_norm = build_layer_norm(config, rngs)
        self.projection = nnx.Linear(config.hidden_size, self.width, rngs=rngs)

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        config = hf_configs.load_config(settings.name).text_config
        tokenizer, pad_id = preprocessing.load_tokenizer(settings.name)
        return loading.load_weights(
            settings.name, lambda rngs: cls(config, tokenizer, rngs, pad_id), TEXT_WEIGHT_NAME_MAP
        )

    def tokenize(self, text: str, spans: Sequence[Span]) -> TokenRow:
        return join_rows(
            self._tokenize_span(normalize_text(text[start:end])) for start, end in spans
        )

    def __call__(self, tokens: Tokens) -> Float[Array, "rows spans width"]:
        """Returns each span's unit embedding, which is the state at its last position."""
        ids, positions, spans = map(jnp.asarray, tokens)
        x = self.tokens(ids) + self.positions(positions)
        x = apply_layers(self.layers, x, jnp.asarray(tokens.same_text))
        last_states = jnp.take_along_axis(x, (spans[..., 1:] - 1).clip(0), axis=1)
        return l2_normalize(self.projection(self.last_norm(last_states)))

    def _tokenize_span(self, text: str) -> TokenRow:
        """Pads to the fixed length that SigLIP was trained on, since it attends to the padding."""
        *token_ids, end_id = self.tokenizer.encode(text).ids
        pad_id = end_id if self.pad_id is None else self.pad_id
        ids = [*token_ids[: self.max_tokens], end_id] + [pad_id] * (
            self.max_tokens - len(token_ids)
        )
        truncated_texts = (text,) if len(token_ids) > self.max_tokens else ()
        return TokenRow(ids, list(range(len(ids))), [(0, len(ids))], truncated_texts)
