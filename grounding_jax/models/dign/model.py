"""The DIGN model: the forward pass through its four stages, and its InfoNCE and total losses."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking
from grounding_jax.layers.edges import build_adjacency_matrix
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models import losses
from grounding_jax.models.base import Model, RowLengths
from grounding_jax.models.batch import Batch, Edges, InputSizes
from grounding_jax.models.dign import graph, interventions, relations
from grounding_jax.models.dign.config import DignConfig
from grounding_jax.models.dign.encoders import PhraseEncoder, RegionEncoder
from grounding_jax.models.dign.fusion import CrossModalTransformer, MlpFusion
from grounding_jax.models.dign.independence import compute_dependence
from grounding_jax.models.heads.heads import HeadInputs, Heads
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register
from grounding_jax.results import Reasoning

# Typical node degrees. A phrase has a subject or an object. The paper has five edges per region,
# each of which counts at both ends.
_PHRASE_DEGREE, _REGION_DEGREE = 2, 10


class _RegionGraph(NamedTuple):
    chunks: graph.Chunks
    edges: Edges
    pairs: relations.PairScores | None


class _RoutedGraphs(NamedTuple):
    phrases: graph.Chunks
    regions: graph.Chunks
    attention: dict[str, Array]


@register("dign")
class Dign(Model):
    """Disentangled graph network: motif routing on the phrase graph and the region graph.

    Each batch row is one caption.

    Args:
        config: The validated `config.model`.
        sizes: The feature widths and vocabulary sizes of the data.
        rngs: The RNG streams for weight initialisation.

    Raises:
        GroundingError: If the regions have no input features, or `config.absent_odds` is set
            without detector logits and text embeddings.
    """

    Config = DignConfig
    reads = "phrases"
    word_embedding_name = "phrase_encoder.words.embedding"

    def __init__(self, config: DignConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        self.phrase_encoder = PhraseEncoder(config, sizes, rngs)
        self.region_encoder = RegionEncoder(
            sizes, config.width, config.geometry, config.input_dropout, rngs
        )
        self.phrase_graph = graph.GraphNetwork(config, _PHRASE_DEGREE, rngs)
        self.region_graph = graph.GraphNetwork(config, _REGION_DEGREE, rngs)
        self.fusion = (
            CrossModalTransformer(config, self.region_graph.motifs, rngs)
            if config.fusion == "transformer"
            else MlpFusion(config, rngs)
        )
        self.prior_weight = nnx.Param(jnp.ones(())) if sizes.alignment else None
        self.relations = (
            relations.RelationScorer(config.width, self.region_graph.motifs, rngs)
            if config.learned_edges
            else None
        )
        self.heads = Heads(config, sizes, config.width, rngs)

    def __call__(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        routed = self._route_graphs(batch, self._build_region_graph(batch, None), None)
        output = self.heads(batch, self._fuse_graphs(batch, routed))
        return self.output(
            batch,
            output.logits,
            scores=output.scores,
            boxes=output.boxes,
            attention=output.attention,
        )

    def loss(self, batch: Batch, training: TrainingContext) -> dict[str, LossTerm]:
        """Computes the terms of the total loss (eq. 17), and those of learned edges and heads."""
        batch, config = self.validate_batch(batch), self.config
        regions = self._build_region_graph(batch, training)
        replay_context = training.clone()
        clean = self._route_graphs(batch, regions, training)

        scored_chunks, mask = clean.regions, batch.candidates
        if config.interventions != "none":
            intervened = self._route_intervened_regions(regions, training, replay_context)
            is_changed = (
                jnp.abs(intervened - clean.regions) > interventions.UNCHANGED_TOLERANCE
            ).any((0, 3))
            scored_chunks = jnp.concatenate([scored_chunks, intervened], 2)
            mask = jnp.concatenate([mask, mask & is_changed[batch.image, None]], -1)
        head_inputs = self._fuse_graphs(batch, clean._replace(regions=scored_chunks))
        terms = {"grounding": self._compute_info_nce_loss(batch, head_inputs.logits, mask)}
        if self.region_graph.motifs > 1 and config.independence_weight:
            # eq. 13
            terms["phrase_independence"] = self._compute_independence_loss(
                clean.phrases, batch.phrases.mask
            )
            # eq. 15
            terms["region_independence"] = self._compute_independence_loss(
                clean.regions, batch.region_counts
            )
        if config.reduction == "sum":  # Sums within a sentence, and a mean over the batch.
            sentence_count = batch.phrases.mask.any(1).sum(dtype=jnp.float32)
            terms = {name: LossTerm(term.total, sentence_count) for name, term in terms.items()}
        if regions.pairs is not None:
            terms["relations"] = relations.compute_relation_loss(batch, regions.pairs)
        # The heads exclude the intervened regions.
        clean_slice = slice(batch.regions.mask.shape[1])
        head_inputs = head_inputs._replace(
            regions=head_inputs.regions[:, clean_slice], logits=head_inputs.logits[..., clean_slice]
        )
        return terms | self.heads.loss(batch, head_inputs)

    @staticmethod
    def reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
        return graph.extract_motifs(attention, lengths)

    def _build_region_graph(self, batch: Batch, training: TrainingContext | None) -> _RegionGraph:
        chunks = self.region_graph.disentangle(self.region_encoder(batch, training))
        if self.relations is None:
            return _RegionGraph(chunks, batch.edges, None)
        pairs = self.relations(batch, graph.concatenate_chunks(chunks))
        return _RegionGraph(chunks, relations.select_top_edges(batch, pairs), pairs)

    def _route_regions(
        self, regions: _RegionGraph, training: TrainingContext | None
    ) -> tuple[graph.Chunks, list[graph.EdgeWeights]]:
        bias = 0 if regions.pairs is None else regions.pairs.routing_bias
        return self.region_graph(regions.chunks, _build_adjacency(regions), training, bias)

    def _route_graphs(
        self, batch: Batch, region_graph: _RegionGraph, training: TrainingContext | None
    ) -> _RoutedGraphs:
        regions, region_routing = self._route_regions(region_graph, training)
        phrases = self.phrase_graph.disentangle(self.phrase_encoder(batch, training))
        phrases, phrase_routing = self.phrase_graph(phrases, batch.phrases.related, training)
        attention = {}
        if region_routing:  # Each is [sentences, motifs, layers, receivers, senders].
            attention["phrase_routing"] = jnp.stack(phrase_routing, 2).swapaxes(0, 1)
            attention["region_routing"] = jnp.stack(region_routing, 2).swapaxes(0, 1)[batch.image]
        return _RoutedGraphs(phrases, regions, attention)

    def _fuse_graphs(self, batch: Batch, routed: _RoutedGraphs) -> HeadInputs:
        """Scores `routed.regions`: the clean regions, followed in training by the intervened."""
        fused = self.fusion(
            graph.concatenate_chunks(routed.phrases),
            graph.concatenate_chunks(routed.regions),
            batch,
        )
        logits = self.fusion.compute_similarity(fused) / self.config.temperature
        if self.prior_weight is not None:
            repeat_count = logits.shape[-1] // batch.regions.mask.shape[1]
            logits += jnp.tile(self.prior_weight * batch.phrase_alignment, repeat_count)
        return HeadInputs(*fused, logits, routed.attention)

    def _route_intervened_regions(
        self, region_graph: _RegionGraph, training: TrainingContext, replay_context: TrainingContext
    ) -> graph.Chunks:
        """Routes the regions after an intervention. `replay_context` repeats the dropout masks."""
        neighbours = self.region_graph.get_neighbours(_build_adjacency(region_graph))
        chunks, edges = interventions.apply_intervention(
            training.key(), self.config, region_graph.chunks, region_graph.edges, neighbours
        )
        return self._route_regions(
            region_graph._replace(chunks=chunks, edges=edges), replay_context
        )[0]

    def _compute_info_nce_loss(
        self,
        batch: Batch,
        logits: Float[Array, "sentences phrases clean_and_intervened"],
        mask: Bool[Array, "sentences phrases clean_and_intervened"],
    ) -> LossTerm:
        """Computes the InfoNCE grounding loss (eq. 16)."""
        target_distribution = losses.compute_target_distribution(batch, self.config.soft_targets)
        log_probability = masking.log_softmax(logits, mask)[..., : target_distribution.shape[-1]]
        loss_mask = (
            losses.has_positive_region(batch)
            if self.config.skip_unreachable
            else batch.targets.mask
        )
        return LossTerm.from_values(-(target_distribution * log_probability).sum(-1), loss_mask)

    def _compute_independence_loss(
        self, chunks: graph.Chunks, counts: Float[Array, "batch nodes"]
    ) -> LossTerm:
        """Computes the independence loss of the phrases (eq. 13) or of the regions (eq. 15)."""
        dependence = compute_dependence(chunks, self.config.independence)
        weights = jnp.broadcast_to(counts, dependence.shape)
        return LossTerm.from_values(dependence, weights).scale_by(self.config.independence_weight)


def _build_adjacency(regions: _RegionGraph) -> graph.Neighbours:
    edges = regions.edges
    return build_adjacency_matrix(edges.source, edges.target, edges.mask, regions.chunks.shape[2])
