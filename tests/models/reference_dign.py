"""Float64 reference implementation of DIGN's equations, sharing no code with the model."""

import itertools

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def unit(x):
    return x / np.sqrt(x @ x + 1e-8)


def softmax(x):
    return np.exp(x - np.max(x)) / np.exp(x - np.max(x)).sum()


def compute_distance_correlation(a, b):
    def compute_centred_distances(x):
        distances = np.abs(x[:, None] - x)
        return distances - distances.mean(0) - distances.mean(1)[:, None] + distances.mean()

    a, b = compute_centred_distances(a), compute_centred_distances(b)
    return np.sqrt((a * b).sum() / np.sqrt(((a * a).sum() + 1e-8) * ((b * b).sum() + 1e-8)))


def compute_pearson_correlation(a, b):
    return unit(a - a.mean()) @ unit(b - b.mean())


def compute_layout_features(a, b):
    intersection = np.prod(relu(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])))
    area_a, area_b = np.prod(a[2:] - a[:2]), np.prod(b[2:] - b[:2])
    iou, top_left_offset, bottom_right_offset = (
        intersection / (area_a + area_b - intersection),
        a[:2] - b[:2],
        a[2:] - b[2:],
    )
    offsets = np.concatenate(
        [(top_left_offset + bottom_right_offset) / 2, bottom_right_offset - top_left_offset]
    )
    return np.array([iou, iou**4, intersection / area_a, intersection / area_b, *(3 * offsets)])


DEPENDENCE_MEASURES = {
    "pearson": compute_pearson_correlation,
    "squared_pearson": lambda a, b: compute_pearson_correlation(a, b) ** 2,
    "distance": compute_distance_correlation,
}


class Reference:
    def __init__(self, config, weights):
        self.config = config
        self.w = {name: x.astype(float) for name, x in weights.items()}

    def linear(self, name, x):
        return x @ self.w[f"{name}.kernel"] + self.w.get(f"{name}.bias", 0)

    def encode(self, name, nodes, batch_nodes=None):
        """Encodes `nodes`. If given, `batch_nodes` supplies batch norm's training statistics."""
        mean, variance = self.w[f"{name}.norm.mean"], self.w[f"{name}.norm.variance"]
        if batch_nodes is not None:
            hidden = [self.linear(f"{name}.first", x) for x in batch_nodes]
            mean, variance = np.mean(hidden, 0), np.var(hidden, 0)
        encoded = []
        for x in nodes:
            x = (self.linear(f"{name}.first", x) - mean) / np.sqrt(variance + 1e-5)
            x = x * self.w[f"{name}.norm.scale"] + self.w[f"{name}.norm.bias"]
            encoded.append(self.linear(f"{name}.second", relu(x)))
        return encoded

    def compute_chunks(self, name, node):
        parts = np.split(relu(self.linear(f"{name}.subspaces", node)), self.config["motifs"])
        return [unit(part) for part in parts]

    def pairs(self, nodes, boxes):
        """Returns each pair's learned edge logit, followed by its routing bias for each motif."""
        states = [np.concatenate(self.compute_chunks("region_graph", x)) for x in nodes]
        endpoints = [np.split(4 * self.linear("relations.ends", x), 2) for x in states]
        pair_outputs = {}
        for i, j in itertools.permutations(range(len(nodes)), 2):
            hidden = self.linear("relations.layout", compute_layout_features(boxes[i], boxes[j]))
            pair_outputs[i, j] = self.linear(
                "relations.read", relu(hidden + endpoints[i][0] + endpoints[j][1])
            )
        return pair_outputs

    def graph(self, name, nodes, edges, pairs=None):
        """Returns each node's chunks after message passing (eq. 2-5, identical to eq. 6-8)."""
        motif_count = self.config["motifs"]
        states = [self.compute_chunks(name, x) for x in nodes]
        total = np.array(states)
        for layer in range(self.config["layers"]):
            ego, neighbour = (self.w[f"{name}.layers.{layer}.{w}"] for w in ("ego", "neighbour"))
            updated = np.zeros_like(total)
            for i, k in itertools.product(range(len(nodes)), range(motif_count)):
                x = states[i][k] @ ego[k]
                for j in range(len(nodes)):
                    if i != j and ((i, j) in edges or (j, i) in edges):
                        agreement = np.array(
                            [states[j][m] @ states[i][m] for m in range(motif_count)]
                        )
                        routing = softmax(agreement + (pairs[i, j][1:] if pairs else 0))
                        x = x + routing[k] * (states[j][k] @ neighbour[k])
                updated[i, k] = relu(x)
            gate = self.w[f"{name}.gates"][layer] if self.config.get("gated_layers") else 1
            states, total = updated, total + gate * updated
        return total

    def apply_transformer(self, x, context):
        """Applies cross-attention from the node `x` to `context` (eq. 10-11)."""

        def project_heads(name, y):
            return np.split(self.linear(f"fusion.layer.attention.{name}", y), self.config["heads"])

        def apply_layer_norm(name, y):
            y = (y - y.mean()) / np.sqrt(y.var() + 1e-5)
            return y * self.w[f"fusion.layer.{name}.scale"] + self.w[f"fusion.layer.{name}.bias"]

        attended = []
        for h, query in enumerate(project_heads("query", x)):
            weights = softmax(
                [query @ project_heads("key", y)[h] / np.sqrt(len(query)) for y in context]
            )
            attended.append(
                sum(a * project_heads("value", y)[h] for a, y in zip(weights, context, strict=True))
            )
        x = apply_layer_norm(
            "attention_norm",
            x + self.linear("fusion.layer.attention.out", np.concatenate(attended)),
        )
        hidden = relu(self.linear("fusion.layer.mlp_in", x))
        return apply_layer_norm("mlp_norm", x + self.linear("fusion.layer.mlp_out", hidden))

    def compute_similarity(self, a, b):
        """Eq. 12."""
        if self.config["similarity"] == "dot":
            return a @ b
        chunks = zip(*(np.split(x, self.config["motifs"]) for x in (a, b)), strict=True)
        return np.mean([unit(x) @ unit(y) for x, y in chunks])

    def logits(self, phrases, regions, negatives=()):
        phrases, regions, negatives = (
            [x.ravel() for x in nodes] for nodes in (phrases, regions, negatives)
        )
        fused = [self.apply_transformer(x, phrases) for x in [*regions, *negatives]]
        rows = [
            [self.compute_similarity(self.apply_transformer(p, regions), r) for r in fused]
            for p in phrases
        ]
        return np.array(rows) / self.config["temperature"]

    def dependences(self, nodes):
        """Returns the terms of eq. 13 and 15."""
        measure = DEPENDENCE_MEASURES[self.config["independence"]]
        return [measure(a, b) for chunks in nodes for a, b in itertools.combinations(chunks, 2)]
