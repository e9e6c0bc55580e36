"""Float64 reference implementation of eq. J1-J12 of docs/reference/dga.md, as explicit loops."""

import math

import numpy as np

from tests.models.legacy.reference_beliefs import (
    centre,
    compute_message,
    compute_rank_features,
    describe,
    edge,
    iou,
    shared,
)
from tests.models.reference_dga import sigmoid
from tests.models.reference_dign import relu, softmax, unit


def scale_to_unit_rms(x):
    return unit(x) * math.sqrt(len(x))


def standardize_logit(logit):
    return (logit + 6) / 3


def compute_offset_edge(offset):
    return [math.exp(-abs(offset) / 2), math.tanh(offset / 4), offset == -1, offset == 1]


def compute_patch_edge(box, patch):
    u, v = 2 * (centre(patch) - centre(box)) / (box[2:] - box[:2] + 0.05)
    squashed_u, squashed_v = 2 * u / (1 + abs(u)), 2 * v / (1 + abs(v))
    return [1 / (1 + u**4 + v**4), squashed_u, squashed_v, squashed_u**2 / 2, squashed_v**2 / 2]


class Reference:
    def __init__(self, config, weights):
        self.config = config
        self.weights = {name: np.float64(x) for name, x in weights.items()}

    def apply_linear(self, name, x):
        return np.array(x) @ self.weights[f"{name}.kernel"] + self.weights.get(f"{name}.bias", 0)

    def apply_norm(self, name, x):
        normalized = (x - x.mean()) / math.sqrt(x.var() + 1e-6)
        return normalized * self.weights[f"{name}.scale"] + self.weights[f"{name}.bias"]

    def project_sender(self, name, x):
        return np.split(
            self.apply_linear(f"{name}.projection", self.apply_norm(f"{name}.norm", x)), 2
        )

    def apply_attention(self, name, x, senders, edges):
        """Eq. J1, for one receiver."""
        heads, edges = self.config["heads"], np.array(edges, float)
        extended = self.apply_linear(f"{name}.query", self.apply_norm(f"{name}.norm", x))
        attended = []
        for head in range(heads):
            query, edge_query = (np.split(y, heads)[head] for y in np.split(extended, [len(x)]))
            keys, values = (
                [np.split(sender[i], heads)[head] for sender in senders] for i in (0, 1)
            )
            logits = [
                query @ key / math.sqrt(len(key))
                + edge_query @ features
                + 4 * head / (heads - 1) * features[0]
                for key, features in zip(keys, edges, strict=True)
            ]
            weights = softmax(np.array(logits))
            attended += [*weights @ np.array(values), *weights @ edges]
        return x + self.apply_linear(f"{name}.output", attended)

    def apply_mlp(self, name, x):
        """Eq. J2."""
        hidden = relu(self.apply_linear(f"{name}.hidden", self.apply_norm(f"{name}.norm", x)))
        return x + self.apply_linear(f"{name}.output", hidden)

    def apply_modulation(self, name, x, control):
        gain, shift = np.split(self.apply_linear(name, control), 2)
        return x * (1 + gain) + shift

    def encode_image(self, regions, patch_boxes, patch_features):
        """Eq. J3 and J4."""
        patches = [
            self.apply_mlp(
                "image.patch_mlp",
                self.apply_linear("image.patch_features", scale_to_unit_rms(features))
                + self.apply_linear("image.patch_centres", 2 * centre(box) - 1),
            )
            for box, features in zip(patch_boxes, patch_features, strict=True)
        ]
        states = []
        for box, features, objectness in zip(
            regions.boxes, regions.features, regions.objectness, strict=True
        ):
            pooled = np.average(patches, 0, [shared(box, patch) for patch in patch_boxes])
            x = self.apply_linear("image.region_features", scale_to_unit_rms(features))
            x += self.apply_linear("image.pooled", pooled)
            x += self.apply_linear("image.geometry", [*describe(box), (objectness + 4) / 2])
            states.append(self.apply_norm("image.norm", self.apply_mlp("image.region_mlp", x)))
        return states, [self.project_sender("image.patch_projection", x) for x in patches]

    def encode_words(self, words, alignment):
        """Eq. J5."""
        x = []
        for i, (features, prompt) in enumerate(zip(words.features, words.prompts, strict=True)):
            peaks = [*standardize_logit(alignment[i].max(1)), words.is_plural[i]]
            embedding = [*scale_to_unit_rms(features), *scale_to_unit_rms(prompt)]
            x.append(
                self.apply_linear("analyzer.embed", embedding)
                + self.apply_linear("analyzer.from_peaks", peaks)
            )
        for layer in range(self.config["text_layers"]):
            name = f"analyzer.layers.{layer}"
            senders = [self.project_sender(f"{name}.projection", state) for state in x]
            for i in range(len(x)):
                edges = [compute_offset_edge(j - i) for j in range(len(x))]
                attended = self.apply_attention(f"{name}.attention", x[i], senders, edges)
                x[i] = self.apply_mlp(f"{name}.mlp", attended)
        return np.array([self.apply_norm("analyzer.norm", state) for state in x])

    def apply_node_layer(self, layer, x, nodes):
        """Eq. J11."""
        name, x = f"reasoner.layers.{layer}", list(x)
        words = [self.project_sender("reasoner.word_projection", state) for state in self.words]
        for i, node in enumerate(nodes):
            word_edges = standardize_logit(self.alignment[:, :, node]) / 2
            patch_edges = [compute_patch_edge(self.boxes[node], box) for box in self.patch_boxes]
            x[i] = self.apply_attention(f"{name}.words", x[i], words, word_edges)
            x[i] = self.apply_attention(f"{name}.patches", x[i], self.patches, patch_edges)
        senders = [self.project_sender(f"{name}.projection", state) for state in x]
        for i, node in enumerate(nodes):
            edges = [edge(self.boxes[node], self.boxes[j])[[3, 4, 5, 6, 7, 11, 2]] for j in nodes]
            attended = self.apply_attention(f"{name}.nodes", x[i], senders, edges)
            x[i] = self.apply_mlp(f"{name}.mlp", attended)
        return x

    def compute_graph_features(self, nodes, matches, earlier_steps):
        """Eq. J10's messages and ranks."""
        boxes, features = self.boxes[nodes], [[] for _ in nodes]
        for sender in [*earlier_steps[::-1], None, None][:2]:
            for i, box in enumerate(boxes):
                if sender is None:
                    features[i] += [0] * 21
                else:
                    sender_nodes, attention, sender_matches = sender
                    message = compute_message(box, self.boxes[sender_nodes], attention)
                    features[i] += [*message, attention @ sigmoid(sender_matches)]
        is_peer = [
            sigmoid(matches[i])
            * (
                not any(
                    iou(box, b) > 0.5 and m > matches[i]
                    for b, m in zip(boxes, matches, strict=True)
                )
            )
            for i, box in enumerate(boxes)
        ]
        return [
            [*features[i], *compute_rank_features(i, boxes, is_peer, np.array(features))]
            for i in range(len(nodes))
        ]

    def run_step(self, step, earlier_steps):
        """Eq. J6 to J12. Returns the step's nodes, attention and match logits."""
        is_last = step == self.config["steps"] - 1
        relevance = np.array([self.apply_linear("analyzer.relevance", x) for x in self.words])
        category, location = (softmax(relevance[:, 2 * step + role]) for role in (0, 1))
        summary = [*category @ self.words, *location @ self.words]
        control, category_logits = self.apply_linear("analyzer.control", summary), 0
        for weight, state, (word, pair) in zip(category, self.words, self.alignment, strict=True):
            pairing = sigmoid(self.apply_linear("analyzer.pairing", state)[0])
            category_logits += weight * ((1 - pairing) * word + pairing * pair)

        *query, gain, shift = self.apply_linear("reasoner.select", control)
        similarity = np.array([state @ query for state in self.regions]) / math.sqrt(len(query))
        logits = (1 + gain) * category_logits + shift + similarity
        nodes = np.argsort(-logits)[: self.config["target_nodes" if is_last else "anchor_nodes"]]
        x = []
        for node in nodes:
            evidence = [standardize_logit(values[node]) for values in (category_logits, logits)]
            evidence += [2 * math.exp((y[node] - y.max()) / 2) for y in (category_logits, logits)]
            state = self.apply_modulation("reasoner.modulate_regions", self.regions[node], control)
            state += control + self.apply_linear("reasoner.from_evidence", evidence)
            x.append(self.apply_mlp("reasoner.entry_mlp", state))
        x = self.apply_node_layer(0, x, nodes) if is_last else x

        matches = logits[nodes] + [self.apply_linear("reasoner.match", state)[0] for state in x]
        for i, features in enumerate(self.compute_graph_features(nodes, matches, earlier_steps)):
            update = self.apply_linear("reasoner.from_graph", features)
            update = self.apply_modulation("reasoner.modulate_graph", update, control)
            x[i] = self.apply_mlp("reasoner.graph_mlp", x[i] + update)
        for layer in range(1, self.config["node_layers"] if is_last else 0):
            x = self.apply_node_layer(layer, x, nodes)

        self.logits, self.output_boxes = logits.copy(), self.boxes.copy()
        for node, state in zip(nodes, x, strict=True):
            state, sides = (
                self.apply_norm("reasoner.norm", state),
                np.diff(self.boxes[node].reshape(2, 2), axis=0)[0],
            )
            self.logits[node] += self.apply_linear("reasoner.score", state)[int(is_last)]
            self.output_boxes[node] += self.apply_linear("offsets", state) * [*sides, *sides] / 4
        gate = is_last or max(self.apply_linear("analyzer.gate", x)[step] for x in self.words) > 0
        return nodes, gate * softmax(self.logits[nodes]), matches

    def __call__(self, words, regions, patches):
        """Returns each region's logit and box, and each step's attention over the regions."""
        self.boxes, self.patch_boxes = np.float64(regions.boxes), np.float64(patches.boxes[0])
        self.alignment = np.array(
            [
                [[query @ key[:-2] + key[-2:].sum() for key in regions.keys] for query in queries]
                for queries in zip(words.prompts, words.pair_prompts, strict=True)
            ]
        )
        self.words = self.encode_words(words, self.alignment)
        self.regions, self.patches = self.encode_image(
            regions, self.patch_boxes, patches.features[0]
        )
        steps, attention = [], np.zeros((self.config["steps"], len(self.boxes)))
        for step in range(self.config["steps"]):
            steps.append(self.run_step(step, steps))
            attention[step, steps[-1][0]] = steps[-1][1]
        return self.logits, self.output_boxes, attention
