"""DGA in PyTorch, with a packed `nn.LSTM` and eq. 12 as two matrix products."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from benchmarks.peers.common import Tensors, load_linear, load_parameter, masked_softmax, to_tensors
from grounding_jax.runtime.weights import Weights

_LINEAR_NAMES = {
    "analyzer": "control from_control from_word relevance",
    "static": "kind_hidden kind from_word from_node affinity edge_hidden edge mix_node mix_words",
    "dynamic": "message keep combine",
}


# These disable randomness, so that both sides have the same loss and gradients.
DETERMINISTIC_OVERRIDES = {"model.word_dropout": 0}


def convert_batch(batch: Any, *, shared: bool) -> Tensors:
    regions, max_words = batch.regions, batch.words.mask.sum(1).max()
    image_fields = {"features": regions.features, "boxes": regions.boxes, "is_region": regions.mask}
    row_fields = {
        "words": batch.words.ids[:, :max_words],
        "is_word": batch.words.mask[:, :max_words],
    }
    return to_tensors(batch, image_fields, row_fields | {"target": batch.targets.best}, shared)


def create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 5e-4, betas=(0.8, 0.999), fused=True)


def clip_gradients(model: nn.Module) -> None:
    nn.utils.clip_grad_value_(model.parameters(), 0.1)


def _compute_edge_types(boxes: Tensor, is_region: Tensor) -> Tensor:
    i, j = boxes[:, :, None], boxes[:, None]
    contains = (i[..., :2] <= j[..., :2]).all(-1) & (i[..., 2:] >= j[..., 2:]).all(-1)
    sides = torch.minimum(i[..., 2:], j[..., 2:]) - torch.maximum(i[..., :2], j[..., :2])
    intersection, area = sides.clamp(min=0).prod(-1), (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    dx, dy = ((i[..., :2] + i[..., 2:] - j[..., :2] - j[..., 2:]) / 2).unbind(-1)
    types = 4 + ((torch.rad2deg(torch.atan2(-dy, dx)) + 22.5) // 45).long() % 8
    types = types.masked_fill(dx * dx + dy * dy > 0.5, 0)
    types = types.masked_fill(3 * intersection > area[:, :, None] + area[:, None], 3)
    types = types.masked_fill(contains & ~contains.mT, 1).masked_fill(contains.mT & ~contains, 2)
    is_off_diagonal = ~torch.eye(boxes.shape[1], dtype=torch.bool, device=boxes.device)
    return types * (is_region[:, :, None] & is_region[:, None] & is_off_diagonal)


class Peer(nn.Module):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__()
        self.config = config
        for group, names in _LINEAR_NAMES.items():
            layers = {name: load_linear(weights, f"{group}.{name}") for name in names.split()}
            self.add_module(group, nn.ModuleDict(layers))
        steps = range(config["steps"])
        self.queries = nn.ModuleList(load_linear(weights, f"analyzer.queries.{t}") for t in steps)
        self.box = load_linear(weights, "nodes.box")
        self.match_node = load_linear(weights, "match_node")
        self.match_text = load_linear(weights, "match_text")
        self.words = load_parameter(weights, "words.embedding")
        self.scale = load_parameter(weights, "nodes.visual_scale")
        self.first_summary = load_parameter(weights, "analyzer.first_summary")
        self.edge_bias = load_parameter(weights, "dynamic.edge_bias")
        self.lstm = nn.LSTM(
            config["word_width"], config["lstm_width"], batch_first=True, bidirectional=True
        )
        for prefix, torch_suffix in [("lstm.forward", "l0"), ("lstm.backward", "l0_reverse")]:
            weight_names = {
                "weight_ih": "input.kernel",
                "weight_hh": "state.kernel",
                "bias_ih": "input.bias",
            }
            for torch_name, name in weight_names.items():
                setattr(
                    self.lstm,
                    f"{torch_name}_{torch_suffix}",
                    load_parameter(weights, f"{prefix}.from_{name}"),
                )
            nn.init.zeros_(getattr(self.lstm, f"bias_hh_{torch_suffix}"))

    def compute_logits(self, batch: Tensors) -> Tensor:
        return self._compute_cosines(batch)[:, None] / self.config["temperature"]

    def forward(self, batch: Tensors) -> Tensor:
        cosines = self._compute_cosines(batch)
        violation = F.relu(cosines + self.config["margin"] - cosines.gather(1, batch["target"]))
        violation = (violation * batch["is_region"][batch["image"]]).scatter(1, batch["target"], 0)
        return (violation.sum(1) / (violation > 0).sum(1).clamp(min=1)).mean()

    @torch.compiler.disable  # The compiler cannot trace a packed sequence.
    def _run_lstm(self, f: Tensor, is_word: Tensor) -> tuple[Tensor, Tensor]:
        packed = rnn.pack_padded_sequence(f, is_word.sum(1).cpu(), True, enforce_sorted=False)
        h, (last, _) = self.lstm(packed)
        return rnn.pad_packed_sequence(h, batch_first=True)[0], torch.cat([*last], -1)

    def _compute_cosines(self, batch: Tensors) -> Tensor:
        analyzer, static, dynamic = self.analyzer, self.static, self.dynamic
        boxes, is_word, image = batch["boxes"], batch["is_word"], batch["image"]
        is_region = batch["is_region"][image]
        f = F.embedding(batch["words"], self.words)
        f = F.dropout(f, self.config["word_dropout"], self.training)
        h, q = self._run_lstm(f, is_word)

        sides = boxes[..., 2:] - boxes[..., :2]
        box_features = torch.cat(
            [boxes[..., :2] + sides / 2, sides, sides.prod(-1, keepdim=True)], -1
        )
        x = torch.cat(
            [self.scale * F.normalize(batch["features"], dim=-1), self.box(box_features)], -1
        )
        z = static["kind"](static["kind_hidden"](f)).sigmoid()
        pairs = torch.tanh(static["from_word"](f)[:, :, None] + static["from_node"](x)[image, None])
        alpha = masked_softmax(static["affinity"](pairs)[..., 0], is_region[:, None])
        alpha = z * alpha * is_word[..., None]
        beta = (1 - z) * static["edge"](static["edge_hidden"](f).relu()).softmax(-1)
        m = static["mix_node"](x)[image] + static["mix_words"](alpha.mT @ f)

        edges = F.one_hot(_compute_edge_types(boxes, batch["is_region"]).mT, 12)[..., 1:].float()[
            image
        ]
        y, keys, p, nu = self.first_summary.expand_as(q), analyzer["from_word"](h), 0, 0
        for t, query in enumerate(self.queries):
            s = analyzer["from_control"](analyzer["control"](torch.cat([query(q), y], -1)).relu())
            a = analyzer["relevance"](torch.tanh(s[:, None] + keys))[..., 0]
            r = masked_softmax(a, is_word)[:, None]
            y, weight, nu = (r @ h)[:, 0], (r @ alpha).mT, nu + r @ beta
            if t:
                gated = edges * nu[:, None]
                received = gated.sum(-1) @ (dynamic["message"](m) * p)
                received = received + gated.sum(2) @ self.edge_bias
                compound = dynamic["combine"](received + dynamic["keep"](m))
                m = (weight * compound + p * m) / (weight + p).clamp(min=1e-12)
            p = p + weight
        return F.cosine_similarity(self.match_node(m), self.match_text(q)[:, None], dim=-1)
