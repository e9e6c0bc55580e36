"""The `dign_matching` model: its forward pass through nodes, edges and layers, and its loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.training import TrainingContext, dropout, mix_word_embeddings
from grounding_jax.models import losses
from grounding_jax.models.base import Model, RowLengths
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dign import graph, interventions
from grounding_jax.models.dign.encoders import RegionEncoder
from grounding_jax.models.dign.matching import trace
from grounding_jax.models.dign.matching.config import MatchingConfig
from grounding_jax.models.dign.matching.edges import (
    PhraseEdgeEncoder,
    PhraseEdges,
    RegionRouter,
    Routing,
)
from grounding_jax.models.dign.matching.layer import MatchingLayer
from grounding_jax.models.dign.matching.nodes import (
    PhrasePooler,
    PhraseStates,
    Shortlists,
    ShortlistSelector,
)
from grounding_jax.models.dign.matching.presence import PresenceHead
from grounding_jax.models.heads import refinement
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register
from grounding_jax.results import Reasoning

_SHORTLIST_WEIGHT = 0.3  # An auxiliary loss. The grounding loss has a weight of 1.
# Added to the match logit of a region outside the shortlist, so that it ranks last.
_UNLISTED_LOGIT_OFFSET = -50


class _GraphInputs(NamedTuple):
    """The phrase graph and the region graph. `edges` and `routing` are None with no layers."""

    phrases: PhraseStates
    regions: Float[Array, "images regions dim"]
    edges: PhraseEdges | None
    routing: Routing | None


@register("dign_matching")
class MatchingDign(Model):
    """Routes edges to motifs as the paper's DIGN does, and matches the two graphs' motifs."""

    Config = MatchingConfig

    def __init__(self, config: MatchingConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        width = config.width
        self.words = (
            nnx.Embed(sizes.words, width, rngs=rngs)
            if sizes.words
            else Linear(sizes.text, width, rngs=rngs)
        )
        self.region_encoder = RegionEncoder(
            sizes, width, config.geometry, config.input_dropout, rngs
        )
        self.phrase_reader = PhrasePooler(config, rngs)
        self.shortlister = ShortlistSelector(config, rngs)
        self.edge_reader = PhraseEdgeEncoder(config, rngs) if config.layers else None
        self.router = RegionRouter(config, rngs) if config.layers else None
        self.layers = nnx.List(MatchingLayer(config, rngs) for _ in range(config.layers))
        self.read_out = (
            refinement.ReadoutHead(config.second_look, config.groups, rngs)
            if config.second_look
            else None
        )
        self.presence = PresenceHead(config, sizes, rngs) if config.presence else None
        self.uses_ground_scores = bool(config.presence)

    def __call__(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        inputs = self._encode_graphs(batch, None)
        nodes, attention = self._match_graphs(batch, inputs, None)
        if self.read_out is None:
            attention["logits"] = _scatter_logits(nodes, nodes.logits)
            return self.output(batch, attention["logits"], attention=attention)
        candidates = self._predict_candidates(batch, nodes)
        if self.config.box_voting:
            candidates = refinement.apply_box_voting(candidates, batch.is_detected)
        candidates, penalties = self._apply_presence_shift(batch, inputs.phrases, candidates, None)
        output = refinement.build_output(candidates)
        attention["logits"], attention["word_penalties"] = output.logits, penalties
        # The group's box replaces one region's output, and has none of that region's terms.
        attention["is_scored"] &= output.logits == candidates.confidence[..., :-1]
        return self.output(
            batch, output.logits, scores=output.scores, boxes=output.boxes, attention=attention
        )

    def loss(self, batch: Batch, training: TrainingContext) -> dict[str, LossTerm]:
        batch, soft = self.validate_batch(batch), self.config.soft_targets
        inputs = self._encode_graphs(batch, training)
        replay_context = training.clone()
        nodes, _ = self._match_graphs(batch, inputs, training)
        logits = _scatter_logits(nodes, nodes.logits)
        mask = nodes.scatter_to_regions(jnp.ones_like(nodes.logits)) > 0
        target_distribution = losses.normalize_weights(
            mask * losses.compute_target_distribution(batch, soft)
        )
        if self.config.interventions != "none":
            intervened, _ = self._match_graphs(
                batch, self._apply_intervention(batch, inputs, training), replay_context
            )
            logits = jnp.concatenate([logits, intervened.logits], -1)
            clean_logits = (
                intervened.selection_matrix * logits[:, :, None, : target_distribution.shape[-1]]
            ).sum(-1)
            is_changed = (
                jnp.abs(intervened.logits - clean_logits) > interventions.UNCHANGED_TOLERANCE
            )
            mask = jnp.concatenate([mask, intervened.mask & is_changed], -1)
        cross_entropy = -(
            target_distribution
            * masking.log_softmax(logits, mask)[..., : target_distribution.shape[-1]]
        ).sum(-1)
        terms = {
            "grounding": LossTerm.from_values(cross_entropy, batch.targets.mask),
            "shortlist": losses.cross_entropy(batch, nodes.match_logits, soft=soft).scale_by(
                _SHORTLIST_WEIGHT
            ),
        }
        if self.read_out is not None:
            candidates = self._predict_candidates(batch, nodes)
            candidates, _ = self._apply_presence_shift(batch, inputs.phrases, candidates, training)
            terms |= refinement.compute_loss(batch, candidates, self.config.absent_odds)
        return terms

    @staticmethod
    def reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
        return trace.extract_reasoning(attention, lengths)

    def _encode_graphs(self, batch: Batch, training: TrainingContext | None) -> _GraphInputs:
        if (ids := batch.words.ids) is not None:
            words = self.words(ids) * self.config.width**0.5
        elif (embeddings := batch.words.embeddings) is not None:
            words = self.words(masking.l2_normalize(embeddings) * self.sizes.text**0.5)
        else:
            raise GroundingError("the model 'dign_matching' needs inputs.caption_words")
        if self.config.input_dropout:
            words = dropout(
                mix_word_embeddings(words, training), self.config.input_dropout, training
            )
        phrases, regions = self.phrase_reader(words, batch), self.region_encoder(batch, training)
        if self.edge_reader is None or self.router is None:
            return _GraphInputs(phrases, regions, None, None)
        edges = self.edge_reader(words, phrases, batch)
        return _GraphInputs(phrases, regions, edges, self.router(regions, batch.regions.boxes))

    def _match_graphs(
        self, batch: Batch, inputs: _GraphInputs, training: TrainingContext | None
    ) -> tuple[Shortlists, dict[str, Array]]:
        nodes = self.shortlister(inputs.phrases, inputs.regions, batch, training)
        attention = {
            "is_scored": nodes.scatter_to_regions(jnp.ones_like(nodes.logits)) > 0,
            "noun_attention": inputs.phrases.noun_attention,
            "detector_logits": nodes.detector_logits,
            "node_logits": nodes.scatter_to_regions(nodes.logits),
        }
        if inputs.edges is None or inputs.routing is None:
            return nodes, attention
        routing, layer_routings, layer_link_logits = inputs.routing[batch.image], [], []
        for layer in self.layers:
            nodes, phrase_routing, link_logits = layer(nodes, inputs.edges, routing)
            layer_link_logits.append(link_logits)
            layer_routings.append(jnp.moveaxis(phrase_routing, -1, 1))
        is_region = batch.regions.mask[batch.image]
        is_pair = (
            is_region[:, :, None] & is_region[:, None] & ~jnp.eye(is_region.shape[1], dtype=bool)
        )
        region_routing = jnp.where(is_pair[:, None], routing, 0)
        return nodes, attention | {
            "link_logits": sum(layer_link_logits) @ nodes.selection_matrix,
            # Each is [sentences, motifs, layers, receivers, senders].
            "phrase_routing": jnp.stack(layer_routings, 2),
            "region_routing": jnp.stack([region_routing] * len(layer_routings), 2),
        }

    def _apply_intervention(
        self, batch: Batch, inputs: _GraphInputs, training: TrainingContext
    ) -> _GraphInputs:
        """Perturbs each image's graph: permutes its edges' senders, or replaces a node chunk."""
        config, regions = self.config, batch.regions
        feature_probability = {"structure": 0, "feature": 1}.get(
            config.interventions, config.feature_odds
        )
        is_feature_intervention = jax.random.bernoulli(
            training.key(), feature_probability, (len(regions.mask), 1, 1)
        )
        is_other = regions.mask[:, None] & ~jnp.eye(regions.mask.shape[1], dtype=bool)
        is_overlapping = (geometry.compute_intersection_over_smaller(regions.boxes) > 0) & is_other
        chunks = graph.split_chunks(inputs.regions, config.motifs)
        norms = jnp.sqrt(jnp.square(chunks).sum(-1, keepdims=True) + 1e-8)
        replaced = norms * interventions.replace_chunk(
            training.key(), chunks / norms, is_overlapping, signed=True
        )
        intervened = inputs._replace(
            regions=jnp.where(
                is_feature_intervention, graph.concatenate_chunks(replaced), inputs.regions
            )
        )
        if inputs.routing is None:
            return intervened
        senders = nnx.one_hot(
            interventions.sample_permutation(training.key(), regions.mask), is_overlapping.shape[1]
        )
        permuted_routing = inputs.routing @ senders[:, None].mT
        return intervened._replace(
            routing=jnp.where(is_feature_intervention[..., None], inputs.routing, permuted_routing)
        )

    def _predict_candidates(self, batch: Batch, nodes: Shortlists) -> refinement.Candidates:
        """Runs the readout head on the shortlists, and scatters the results to the regions."""
        assert self.read_out is not None
        is_detected = batch.is_detected[:, None, None]
        shortlist_candidates = self.read_out.predict_candidates(
            nodes.states, nodes.logits, nodes.mask, nodes.boxes, is_detected
        )
        offsets = masking.zero_padding(
            shortlist_candidates.boxes[:, :, :-1] - nodes.boxes, nodes.mask
        )
        region_candidates = refinement.Candidates(
            mask=nodes.scatter_to_regions(jnp.ones_like(nodes.logits)) > 0,
            boxes=batch.regions.boxes[batch.image, None] + nodes.selection_matrix.mT @ offsets,
            selection_logits=nodes.scatter_to_regions(
                shortlist_candidates.selection_logits[..., :-1]
            ),
            confidence=_scatter_logits(nodes, shortlist_candidates.confidence[..., :-1]),
        )
        return jax.tree.map(
            lambda by_region, by_shortlist: jnp.concatenate(
                [by_region, by_shortlist[:, :, -1:]], 2
            ),
            region_candidates,
            shortlist_candidates,
        )

    def _apply_presence_shift(
        self,
        batch: Batch,
        phrases: PhraseStates,
        candidates: refinement.Candidates,
        training: TrainingContext | None,
    ) -> tuple[refinement.Candidates, Float[Array, "sentences phrases words"]]:
        """Returns the shifted candidates, and the word penalties that the shift includes."""
        if self.presence is None:
            return candidates, jnp.zeros_like(phrases.noun_attention)
        shift, penalties = self.presence(batch, phrases, candidates, training)
        shift -= penalties.sum(-1, keepdims=True)
        return candidates._replace(confidence=candidates.confidence + shift), penalties


def _scatter_logits(
    nodes: Shortlists, shortlist_logits: Float[Array, "sentences phrases shortlist"]
) -> Float[Array, "sentences phrases regions"]:
    is_shortlisted = nodes.scatter_to_regions(jnp.ones_like(shortlist_logits)) > 0
    return jnp.where(
        is_shortlisted,
        nodes.scatter_to_regions(shortlist_logits),
        nodes.match_logits + _UNLISTED_LOGIT_OFFSET,
    )
