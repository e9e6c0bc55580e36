"""Float64 reference implementation of DGA's eq. 1-13, sharing no code with the model."""

import math

import numpy as np

from tests.models.reference_dign import relu, softmax, unit


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def edge_type(a, b):
    """Returns e_ij of section 3.2.1, for the boxes `a` = o_i and `b` = o_j."""

    def contains_box(outer, inner):
        return all(outer[:2] <= inner[:2]) and all(outer[2:] >= inner[2:]) and any(outer != inner)

    if contains_box(a, b):
        return 1
    if contains_box(b, a):
        return 2
    intersection = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(
        0, min(a[3], b[3]) - max(a[1], b[1])
    )
    if intersection / (math.prod(a[2:] - a[:2]) + math.prod(b[2:] - b[:2]) - intersection) > 0.5:
        return 3
    dx, dy = (a[:2] + a[2:] - b[:2] - b[2:]) / 2
    if math.hypot(dx, dy) / math.sqrt(2) > 0.5:
        return 0
    return 4 + int((math.degrees(math.atan2(-dy, dx)) % 360 + 22.5) // 45) % 8


class Reference:
    def __init__(self, steps, weights):
        self.steps = steps
        self.w = {name: x.astype(float) for name, x in weights.items()}

    def linear(self, name, x):
        return x @ self.w[f"{name}.kernel"] + self.w.get(f"{name}.bias", 0)

    def lstm(self, name, inputs):
        cell = hidden = np.zeros(len(self.w[f"{name}.from_state.kernel"]))
        outputs = []
        for x in inputs:
            gate_logits = self.linear(f"{name}.from_input", x) + self.linear(
                f"{name}.from_state", hidden
            )
            i, f, g, o = np.split(gate_logits, 4)
            cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
            hidden = sigmoid(o) * np.tanh(cell)
            outputs.append(hidden)
        return outputs

    def compute_guidance(self, h, q):
        """Returns each step's word distribution (eq. 1-3)."""
        y, r = self.w["analyzer.first_summary"], []
        for t in range(self.steps):
            u = np.concatenate([self.linear(f"analyzer.queries.{t}", q), y])
            s = self.linear("analyzer.from_control", relu(self.linear("analyzer.control", u)))
            a = [
                self.linear(
                    "analyzer.relevance", np.tanh(s + self.linear("analyzer.from_word", x))
                )[0]
                for x in h
            ]
            r.append(softmax(a))
            y = sum(weight * x for weight, x in zip(r[-1], h, strict=True))
        return r

    def apply_static_attention(self, f, x):
        """Returns the node attention, the edge attention and the node features (eq. 4-8)."""
        alpha, beta = [], []
        for word in f:
            z = sigmoid(self.linear("static.kind", self.linear("static.kind_hidden", word)))[0]
            word_projection = self.linear("static.from_word", word)
            a = [
                self.linear(
                    "static.affinity",
                    np.tanh(self.linear("static.from_node", node) + word_projection),
                )[0]
                for node in x
            ]
            alpha.append(z * softmax(a))
            beta.append(
                (1 - z)
                * softmax(self.linear("static.edge", relu(self.linear("static.edge_hidden", word))))
            )
        mix_kernel = np.concatenate(
            [self.w["static.mix_node.kernel"], self.w["static.mix_words.kernel"]]
        )
        nodes = []
        for k, node in enumerate(x):
            c = sum(weights[k] * word for weights, word in zip(alpha, f, strict=True))
            nodes.append(np.concatenate([node, c]) @ mix_kernel + self.w["static.mix_node.bias"])
        return alpha, beta, nodes

    def run_reasoning_steps(self, r, alpha, beta, m, boxes):
        """Returns the memories and each step's gates (eq. 9-12)."""
        p, nu, gates = np.zeros(len(m)), np.zeros(11), []
        for t in range(self.steps):
            lam = sum(weight * x for weight, x in zip(r[t], alpha, strict=True))
            nu = nu + sum(weight * x for weight, x in zip(r[t], beta, strict=True))
            updated = []
            for k in range(len(m) if t else 0):
                received = np.zeros_like(m[k])
                for j in range(len(m)):
                    if j != k and (e := edge_type(boxes[j], boxes[k])):
                        message = self.linear("dynamic.message", m[j]) * p[j]
                        received += nu[e - 1] * (message + self.w["dynamic.edge_bias"][e - 1])
                compound = self.linear(
                    "dynamic.combine", received + self.linear("dynamic.keep", m[k])
                )
                updated.append((lam[k] * compound + p[k] * m[k]) / (lam[k] + p[k]))
            m, p = updated or m, p + lam
            gates.append((p, nu))
        return m, gates

    def __call__(self, ids, features, boxes):
        """Returns the cosines, each step's word distribution, and each step's gates."""
        f = [self.w["words.embedding"][i] for i in ids]
        forward, backward = self.lstm("lstm.forward", f), self.lstm("lstm.backward", f[::-1])
        h = [np.concatenate(pair) for pair in zip(forward, backward[::-1], strict=True)]
        q = np.concatenate([forward[-1], backward[-1]])
        x = []
        for feature, (x1, y1, x2, y2) in zip(features, boxes, strict=True):
            box_features = np.array(
                [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, (x2 - x1) * (y2 - y1)]
            )
            visual = self.w["nodes.visual_scale"] * unit(feature)
            x.append(np.concatenate([visual, self.linear("nodes.box", box_features)]))
        alpha, beta, m = self.apply_static_attention(f, x)
        r = gates = None
        if self.steps > 1:
            r = self.compute_guidance(h, q)
            m, gates = self.run_reasoning_steps(r, alpha, beta, m, boxes)
        text = unit(self.linear("match_text", q))
        return np.array([unit(self.linear("match_node", node)) @ text for node in m]), r, gates
