"""DIGN in PyTorch, with dense adjacency matrices and fused attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.peers.common import Tensors, load_linear, load_parameter, to_tensors
from grounding_jax.runtime.weights import Weights

# These disable randomness, so that both sides have the same loss and gradients.
DETERMINISTIC_OVERRIDES = {"model.dropout": 0, "model.interventions": "none"}


def convert_batch(batch: Any, *, shared: bool) -> Tensors:
    regions, phrases = batch.regions, batch.phrases
    edges = np.stack([batch.edges.source, batch.edges.target], 1)
    image_fields = {"regions": regions.features, "is_region": regions.mask, "edges": edges}
    row_fields = {
        "phrases": phrases.features,
        "is_phrase": phrases.mask,
        "related": phrases.related,
    }
    return to_tensors(batch, image_fields, row_fields | {"target": batch.targets.best}, shared)


def create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)


def clip_gradients(model: nn.Module) -> None:
    """DIGN clips nothing."""


def _build_symmetric_adjacency(source: Tensor, target: Tensor, node_count: int) -> Tensor:
    flat = source.new_zeros((len(source), node_count * node_count), dtype=torch.bool)
    matrix = flat.scatter(1, source * node_count + target, source != target).unflatten(
        1, (node_count, node_count)
    )
    return matrix | matrix.mT


def _count_region_uses(batch: Tensors) -> Tensor:
    row_counts = torch.zeros_like(batch["is_region"][:, 0], dtype=torch.long)
    return (
        batch["is_region"]
        * row_counts.index_add(0, batch["image"], torch.ones_like(batch["image"]))[:, None]
    )


class ModalityEncoder(nn.Module):
    """One modality's encoder and graph network. Like ours, its norm starts as the identity."""

    def __init__(self, config: dict[str, Any], weights: Weights, name: str) -> None:
        super().__init__()
        self.motifs, layers = config["motifs"], range(config["layers"])
        self.first = load_linear(weights, f"{name}_encoder.layers.first")
        self.norm = nn.BatchNorm1d(config["width"])
        self.second = load_linear(weights, f"{name}_encoder.layers.second")
        self.subspaces = load_linear(weights, f"{name}_graph.subspaces")
        self.ego, self.neighbour = (
            nn.ParameterList(
                load_parameter(weights, f"{name}_graph.layers.{i}.{w}") for i in layers
            )
            for w in ("ego", "neighbour")
        )

    def encode_chunks(self, x: Tensor, counts: Tensor) -> Tensor:
        """Returns [batch, motifs, nodes, chunk]. The batch norm weights each node by `counts`."""
        hidden = self.first(x[mask := counts > 0])
        if self.training:
            node_weights = counts[mask] / counts.sum()
            centred = hidden - node_weights @ hidden
            hidden = centred * (node_weights @ centred.square() + self.norm.eps).rsqrt()
            hidden = hidden * self.norm.weight + self.norm.bias
        else:
            hidden = self.norm(hidden)
        unpadded = self.subspaces(self.second(hidden.relu())).relu()
        padded = unpadded.new_zeros((*mask.shape, unpadded.shape[-1])).index_put((mask,), unpadded)
        return F.normalize(padded.unflatten(-1, (self.motifs, -1)), dim=-1).transpose(1, 2)

    def forward(self, chunks: Tensor, neighbours: Tensor, dropout_masks: Tensor) -> Tensor:
        total = chunks
        for ego, neighbour, scale in zip(self.ego, self.neighbour, dropout_masks, strict=True):
            routing = (chunks @ chunks.mT).softmax(1) * neighbours[:, None]
            ego_term, messages = (
                torch.einsum("bknc,kcd->bknd", chunks, w) for w in (ego, neighbour)
            )
            chunks = (ego_term + routing @ messages).relu() * scale
            total = total + chunks
        return total.transpose(1, 2)


class Peer(nn.Module):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__()
        self.config, width = config, config["width"]
        self.phrase, self.region = (
            ModalityEncoder(config, weights, name) for name in ("phrase", "region")
        )
        self.query, self.key, self.value, self.out = (
            load_linear(weights, f"fusion.layer.attention.{name}")
            for name in ("query", "key", "value", "out")
        )
        layers = [load_linear(weights, f"fusion.layer.mlp_{name}") for name in ("in", "out")]
        self.mlp = nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1])
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def compute_logits(self, batch: Tensors) -> Tensor:
        phrases, _, regions, _, _ = self._run_graphs(batch)
        return self._score_pairs(phrases, regions, regions, batch)

    def forward(self, batch: Tensors) -> Tensor:
        phrases, chunks, regions, neighbours, dropout_masks = self._run_graphs(batch)
        scored, mask = regions, batch["is_region"]
        if self.config["interventions"] != "none":
            intervened = self.region(
                *self._apply_intervention(chunks, neighbours, batch["edges"]), dropout_masks
            )
            changed = ((intervened - regions).abs() > 1e-5).flatten(2).any(-1)
            scored, mask = torch.cat([regions, intervened], 1), torch.cat([mask, mask & changed], 1)
        logits, mask = self._score_pairs(phrases, regions, scored, batch), mask[batch["image"]]
        losses = F.cross_entropy(
            logits.masked_fill(~mask[:, None], -1e9).mT, batch["target"], reduction="none"
        )
        loss = (losses * batch["is_phrase"]).sum() / batch["is_phrase"].sum()
        for nodes, node_weights in [
            (phrases, batch["is_phrase"]),
            (regions, _count_region_uses(batch)),
        ]:
            unit, motifs = F.normalize(nodes - nodes.mean(-1, keepdim=True), dim=-1), nodes.shape[2]
            pairs = (unit @ unit.mT).triu(1).square().sum((2, 3)) / (motifs * (motifs - 1) / 2)
            loss = loss + (pairs * node_weights).sum() / node_weights.sum()
        return loss

    def _run_graphs(self, batch: Tensors) -> tuple[Tensor, ...]:
        def sample_dropout_masks(chunks: Tensor) -> Tensor:
            ones = chunks.new_ones((self.config["layers"], *chunks.shape))
            return F.dropout(ones, self.config["dropout"], self.training)

        phrases = self.phrase.encode_chunks(batch["phrases"], batch["is_phrase"])
        phrases = self.phrase(
            phrases, batch["related"] | batch["related"].mT, sample_dropout_masks(phrases)
        )
        chunks = self.region.encode_chunks(batch["regions"], _count_region_uses(batch))
        neighbours, dropout_masks = (
            _build_symmetric_adjacency(*batch["edges"].unbind(1), chunks.shape[2]),
            sample_dropout_masks(chunks),
        )
        return (
            phrases,
            chunks,
            self.region(chunks, neighbours, dropout_masks),
            neighbours,
            dropout_masks,
        )

    def _apply_intervention(
        self, chunks: Tensor, neighbours: Tensor, edges: Tensor
    ) -> tuple[Tensor, Tensor]:
        image_count, motifs, node_count, _ = chunks.shape
        feature_draw, donor_draw, motif_draw = torch.rand(
            3, image_count, 1, 1, 1, device=chunks.device
        )
        source, target = edges.unbind(1)
        order = torch.rand(target.shape, device=target.device).argsort(1)
        shuffled = _build_symmetric_adjacency(source, target.gather(1, order), node_count)
        donor = (torch.rand(neighbours.shape, device=chunks.device) * neighbours).argmax(-1)
        donor_chunks = chunks.gather(2, donor[:, None, :, None].expand_as(chunks))
        noise = F.normalize(torch.randn_like(chunks[:, :1]), dim=-1)
        corrupted = torch.where(
            (donor_draw < 0.5) & neighbours.any(-1)[:, None, :, None], donor_chunks, noise
        )
        is_motif = (motif_draw * motifs).long() == torch.arange(motifs, device=motif_draw.device)[
            :, None, None
        ]
        chunks = torch.where((feature_draw < 0.5) & is_motif, corrupted, chunks)
        return chunks, torch.where(feature_draw[:, 0] < 0.5, neighbours, shuffled)

    def _score_pairs(
        self, phrases: Tensor, regions: Tensor, scored: Tensor, batch: Tensors
    ) -> Tensor:
        phrases, regions, scored = (x.flatten(2) for x in (phrases, regions, scored))
        image = batch["image"]  # An image's projections serve all of its rows.
        keys, values = self.key(regions)[image], self.value(regions)[image]
        text = self._apply_attention(
            phrases, [self.query(phrases), keys, values], batch["is_region"][image]
        )
        projections = [self.query(scored)[image], self.key(phrases), self.value(phrases)]
        visual = self._apply_attention(scored[image], projections, batch["is_phrase"])
        return text @ visual.mT / (self.config["motifs"] * self.config["temperature"])

    def _apply_attention(self, x: Tensor, projections: list[Tensor], mask: Tensor) -> Tensor:
        heads = (y.unflatten(-1, (self.config["heads"], -1)).transpose(1, 2) for y in projections)
        attended = F.scaled_dot_product_attention(*heads, attn_mask=mask[:, None, None])
        x = self.norms[0](x + self.out(attended.transpose(1, 2).flatten(2)))
        x = self.norms[1](x + self.mlp(x))
        return F.normalize(x.unflatten(-1, (self.config["motifs"], -1)), dim=-1).flatten(2)
