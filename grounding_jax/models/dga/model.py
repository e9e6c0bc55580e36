"""The DGA model: the forward pass through its four modules, cosine matching and triplet loss."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import masking
from grounding_jax.layers.edges import INVERSE_RELATIONS, compute_relation_types
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.recurrence import BiLSTM
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models import losses
from grounding_jax.models.base import Model, RowLengths
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dga.analyzer import Analyzer, compute_parser_guidance
from grounding_jax.models.dga.config import DgaConfig
from grounding_jax.models.dga.dynamic import DynamicAttention, compute_gates
from grounding_jax.models.dga.nodes import NodeEncoder
from grounding_jax.models.dga.static import StaticAttention
from grounding_jax.models.dga.words import create_embedding_layer, embed_words
from grounding_jax.models.heads.heads import HeadInputs, Heads
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register
from grounding_jax.results import Reasoning, Step


@register("dga")
class Dga(Model):
    """Dynamic Graph Attention: multi-step reasoning over the region graph.

    Each batch row is one referring expression.

    Args:
        config: The validated `config.model`.
        sizes: The feature widths and vocabulary sizes of the data.
        rngs: The RNG streams for weight initialisation.

    Raises:
        GroundingError: If `config.guide` is "parser" and the data has no parses, or
            `config.absent_odds` is set without detector logits and text embeddings.
    """

    Config = DgaConfig
    reads = "words"

    def __init__(self, config: DgaConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        if config.guide == "parser" and not sizes.parses:
            raise GroundingError("model.guide = 'parser' needs inputs.parser")
        super().__init__(config, sizes, rngs)
        self.words = create_embedding_layer(sizes, config.word_width, rngs)
        self.lstm = BiLSTM(config.word_width, config.lstm_width, rngs)
        is_dynamic, memory_width = config.steps > 1, config.memory_width
        self.analyzer = (
            Analyzer(config, rngs) if is_dynamic and config.guide == "analyzer" else None
        )
        self.nodes = NodeEncoder(config, sizes, rngs)
        self.static = StaticAttention(config, sizes, self.nodes.width, rngs)
        self.dynamic = DynamicAttention(config, rngs) if is_dynamic else None
        self.match_node = Linear(memory_width, memory_width, use_bias=False, rngs=rngs)
        self.match_text = Linear(2 * config.lstm_width, memory_width, use_bias=False, rngs=rngs)
        self.heads = Heads(config, sizes, memory_width, rngs)

    def __call__(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        output = self.heads(batch, self._forward(batch, None))
        return self.output(
            batch,
            output.logits,
            scores=output.scores,
            boxes=output.boxes,
            attention=output.attention,
        )

    def loss(self, batch: Batch, training: TrainingContext) -> dict[str, LossTerm]:
        """Computes the triplet loss (eq. 14) or a cross-entropy, and the heads' loss terms."""
        batch = self.validate_batch(batch)
        head_inputs = self._forward(batch, training)
        if self.config.loss == "triplet":
            term = self._compute_triplet_loss(head_inputs.logits * self.config.temperature, batch)
        else:
            term = losses.cross_entropy(batch, head_inputs.logits, soft=True)
        return {self.config.loss: term} | self.heads.loss(batch, head_inputs)

    @staticmethod
    def reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
        return Reasoning(
            _build_steps(attention, lengths.words, lengths.regions) if attention else ()
        )

    def _forward(self, batch: Batch, training: TrainingContext | None) -> HeadInputs:
        """Runs the analyzer and both attention modules, then scores the regions by eq. 13."""
        config, words = self.config, batch.words
        embeddings = dropout(embed_words(self.words, words), config.word_dropout, training)
        states, expression = self.lstm(embeddings, words.mask)
        if self.analyzer is None:
            guidance = compute_parser_guidance(words, config.steps)
        else:
            guidance = self.analyzer(states, expression, words.mask)

        nodes = self.nodes(batch.regions, training)
        graph = self.static(states if config.words_in_context else embeddings, nodes, batch)
        gates = compute_gates(guidance, graph)
        edge_types = compute_relation_types(batch.regions.boxes, batch.regions.mask)[batch.image]
        memory, attention = graph.nodes, {}
        if self.dynamic is not None:
            memory, flow = self.dynamic(memory, gates, edge_types)
            attention = {"words": guidance, "edge_types": edge_types, "flow": flow}
            attention |= gates._asdict()

        text = masking.l2_normalize(self.match_text(expression))[:, None]
        regions = masking.l2_normalize(self.match_node(memory))
        # The cosine is the matching score (eq. 13).
        logits = (regions * text).sum(-1)[:, None] / config.temperature
        scale = config.memory_width**0.5  # The heads expect entries of magnitude near 1.
        return HeadInputs(scale * text, scale * regions, logits, attention)

    def _compute_triplet_loss(
        self, cosines: Float[Array, "sentences 1 regions"], batch: Batch
    ) -> LossTerm:
        """Computes the triplet loss (eq. 14). Regions in `targets.hits` are never negatives."""
        positive = jnp.take_along_axis(cosines, batch.targets.best[..., None], axis=-1)
        is_negative = batch.candidates & ~batch.targets.hits
        violation = jnp.where(is_negative, nnx.relu(cosines + self.config.margin - positive), 0)
        if self.config.negatives == "hardest":
            return LossTerm.from_values(violation.max(-1), losses.has_positive_region(batch))
        return LossTerm.from_values(
            violation.sum(-1) / (violation > 0).sum(-1).clip(1), losses.has_positive_region(batch)
        )


def _build_steps(
    attention: dict[str, np.ndarray], word_count: int, region_count: int
) -> tuple[Step, ...]:
    """Converts one row's attention to unpadded `Step`s.

    The relation names are inverted: eq. 12 gates an edge by the sender's position, whereas an
    expression describes the receiver's.
    """
    relations = np.array(["", *INVERSE_RELATIONS])[
        attention["edge_types"][:region_count, :region_count].T
    ]
    return tuple(
        Step(
            word_weights=attention["words"][step, :word_count],
            node_weights=attention["node_weight"][step, :region_count],
            node_gates=attention["node_gate"][step, :region_count],
            edge_gates=dict(zip(INVERSE_RELATIONS, edge_gate.tolist(), strict=True)),
            edges=attention["flow"][step, :region_count, :region_count],
            relations=relations,
        )
        for step, edge_gate in enumerate(attention["edge_gate"])
    )
