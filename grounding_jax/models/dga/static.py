"""DGA's static attention, which assigns each word to graph nodes and edge types."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.edges import RELATIONS
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dga.config import DgaConfig
from grounding_jax.models.dga.prior import DetectorPrior


class MultiModalGraph(NamedTuple):
    word_to_node: Float[Array, "sentences words regions"]  # alpha
    word_to_edge: Float[Array, "sentences words edge_types"]  # beta
    nodes: Float[Array, "sentences regions dim"]  # x^M


class StaticAttention(nnx.Module):
    def __init__(
        self, config: DgaConfig, sizes: InputSizes, node_width: int, rngs: nnx.Rngs
    ) -> None:
        word_width = 2 * config.lstm_width if config.words_in_context else config.word_width
        hidden_width, memory_width = config.attention_width, config.memory_width
        self.kind_hidden = Linear(word_width, hidden_width, rngs=rngs)
        self.kind = Linear(hidden_width, 1, rngs=rngs)
        self.from_word = Linear(word_width, hidden_width, use_bias=False, rngs=rngs)
        self.from_node = Linear(node_width, hidden_width, use_bias=False, rngs=rngs)
        self.affinity = Linear(hidden_width, 1, use_bias=False, rngs=rngs)
        self.edge_hidden = Linear(word_width, hidden_width, rngs=rngs)
        self.edge = Linear(hidden_width, len(RELATIONS), rngs=rngs)
        # The matrix of eq. 8 is split in two, so that the visual half runs once per image.
        self.mix_node = Linear(node_width, memory_width, rngs=rngs)
        self.mix_words = Linear(word_width, memory_width, use_bias=False, rngs=rngs)
        self.mix_again = Linear(memory_width, memory_width, rngs=rngs) if config.nonlinear else None
        self.prior = DetectorPrior(word_width, memory_width, rngs) if sizes.alignment else None

    def __call__(
        self,
        words: Float[Array, "sentences words word_dim"],
        nodes: Float[Array, "images regions node_dim"],
        batch: Batch,
    ) -> MultiModalGraph:
        """Builds the multimodal graph (eq. 4, eq. 5, eq. 6, eq. 7 and eq. 8).

        Args:
            words: The word embeddings, or with `words_in_context` the BiLSTM's states.
            nodes: The node features x^I, from `NodeEncoder`.
            batch: The source of the masks, the image indices and the detector's logits.
        """
        is_word, is_region = batch.words.mask[..., None], batch.regions.mask[batch.image]
        entity_weight = nnx.sigmoid(self.kind(self.kind_hidden(words)))  # eq. 4
        entity_weight, relation_weight = is_word * entity_weight, is_word * (1 - entity_weight)

        pairs = self.from_word(words)[:, :, None] + self.from_node(nodes)[batch.image, None]
        affinity = self.affinity(jnp.tanh(pairs))[..., 0]
        if self.prior is not None:
            affinity += self.prior.word_weight * batch.word_alignment
        word_to_node = entity_weight * masking.softmax(affinity, is_region[:, None])  # eq. 5
        language_features = word_to_node.mT @ words  # eq. 6
        # The word's attention over the edge types (eq. 7).
        word_to_edge = relation_weight * nnx.softmax(self.edge(nnx.relu(self.edge_hidden(words))))

        mixed = self.mix_node(nodes)[batch.image] + self.mix_words(language_features)  # eq. 8
        if self.prior is not None:
            mixed += self.prior(words, batch)
        if self.mix_again is not None:
            mixed += self.mix_again(nnx.relu(mixed))
        return MultiModalGraph(word_to_node, word_to_edge, mixed)
