"""Float64 reference implementation of eq. M1-M8 and M10 of docs/reference/dign.md."""

import numpy as np

from tests.models.legacy.reference_beliefs import area, centre, edge
from tests.models.reference_dga import sigmoid
from tests.models.reference_dign import relu, softmax, unit


def compute_box_features(box):
    extent = np.array([*(box[2:] - box[:2]), area(box) ** 0.5])
    return np.r_[(np.r_[box, centre(box), extent] - 0.5) / 0.25, np.log(extent + 1e-3) + 1.5]


class Reference:
    def __init__(self, weights, layers):
        self.w, self.layers = {name: np.float64(x) for name, x in weights.items()}, layers

    def linear(self, name, x):
        return x @ self.w[f"{name}.kernel"] + self.w.get(f"{name}.bias", 0)

    def __call__(self, words, phrases, regions, region_states):
        """Returns each phrase's logits. `region_states` is the output of the region encoder."""
        word_states = [
            self.linear("words", unit(x) * len(x) ** 0.5) for x in np.float64(words.features)
        ]
        spans = [range(*span) for span in phrases.word_range]
        noun_attentions = [
            softmax(np.array([self.linear("phrase_reader.noun", word_states[i])[0] for i in span]))
            for span in spans
        ]
        phrase_states = [  # Eq. M1
            relu(
                self.linear(
                    "phrase_reader.mix",
                    np.r_[
                        noun_attention @ [word_states[i] for i in span],
                        np.mean([word_states[i] for i in span], 0),
                    ],
                )
            )
            for span, noun_attention in zip(spans, noun_attentions, strict=True)
        ]
        nodes = []
        for index, span in enumerate(spans):
            queries = phrases.queries[index], noun_attentions[index] @ words.queries[span]
            alignments = np.array([regions.keys @ [*q, 1, 1] for q in queries])
            nodes.append(
                self.compute_node(phrase_states[index], alignments, regions, region_states)
            )
        boxes = np.float64(regions.boxes)
        routing = np.array(
            [
                [
                    self.compute_routing(a, b, x, y)
                    for b, y in zip(boxes, region_states, strict=True)
                ]
                for a, x in zip(boxes, region_states, strict=True)
            ]
        )
        edges, self_loops = self.compute_edges(
            word_states, spans, noun_attentions, phrase_states, phrases.related
        )
        for layer in range(self.layers):
            nodes = [
                self.apply_layer(f"layers.{layer}", i, nodes, edges, self_loops[i], routing)
                for i in range(len(nodes))
            ]
        return np.array([logits for _, logits in nodes])

    def compute_node(self, phrase_state, alignments, regions, states):
        """Returns one phrase's per-region states and logits (eq. M2 and M3)."""
        *query, phrase_weight, noun_weight = self.linear("shortlister.query", phrase_state)
        max_alignments = alignments.max(1)
        margins = alignments - max_alignments[:, None]
        match_logits = (
            states @ query / len(query) ** 0.5
            + (1 + phrase_weight) * margins[0]
            + noun_weight * margins[1]
        )
        match_logits -= match_logits.max()
        gain, shift = np.split(self.linear("shortlister.modulate", phrase_state), 2)
        node_states = []
        for a, state in enumerate(states):
            alignment_features = np.r_[
                (alignments[:, a] + 6) / 3,
                (alignments[:, a] - regions.objectness[a]) / 3,
                (max_alignments + 6) / 3,
            ]
            margin_features = 2 * np.exp(np.r_[margins[:, a], match_logits[a]] / 2)
            features = np.r_[
                alignment_features,
                margin_features,
                compute_box_features(np.float64(regions.boxes[a])),
            ]
            x = self.linear("shortlister.from_region", state) * (1 + gain) + shift
            x = relu(x + self.linear("shortlister.from_evidence", features))
            node_states.append(x + relu(self.linear("shortlister.mix", x)))
        return node_states, match_logits.clip(-20) + self.linear(
            "shortlister.score", np.array(node_states)
        )[:, 0]

    def compute_routing(self, box, other_box, state, other_state):
        """Returns the distribution over motifs of one ordered region pair (eq. M4)."""
        receiver = np.split(self.linear("router.ends", state), 2)[0]
        sender = np.split(self.linear("router.ends", other_state), 2)[1]
        hidden = (
            edge(box, other_box) @ self.w["router.layout"]
            + (np.tanh(receiver) + np.tanh(sender)) / 2
        )
        return softmax(
            edge(box, other_box) @ self.w["router.leanings"] + relu(hidden) @ self.w["router.read"]
        )

    def run_lstm(self, name, words):
        cell = hidden = np.zeros(len(self.w[f"{name}.from_state.kernel"]))
        for word in words:
            gates = self.linear(f"{name}.from_input", word) + self.linear(
                f"{name}.from_state", hidden
            )
            input_gate, forget_gate, cell_input, output_gate = np.split(gates, 4)
            cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * np.tanh(cell_input)
            yield (hidden := sigmoid(output_gate) * np.tanh(cell))

    def compute_edges(self, word_states, spans, noun_attentions, phrase_states, related):
        """Returns the features of the phrase edges and of the self-loops (eq. M5)."""
        backward_states = list(self.run_lstm("edge_reader.lstm.backward", word_states[::-1]))[::-1]
        states = np.c_[
            list(self.run_lstm("edge_reader.lstm.forward", word_states)), backward_states
        ]
        endpoints = [
            np.split(
                self.linear("edge_reader.ends", np.r_[phrase_state, noun_attention @ states[span]]),
                3,
            )
            for span, noun_attention, phrase_state in zip(
                spans, noun_attentions, phrase_states, strict=True
            )
        ]
        positions = [sum(other_span.start < span.start for other_span in spans) for span in spans]
        edges = {}
        for i, j in np.ndindex(len(spans), len(spans)):
            order_features = np.r_[
                np.eye(7)[np.clip(positions[j] - positions[i], -3, 3) + 3],
                related[i, j],
                related[j, i],
            ]
            x = endpoints[i][0] + endpoints[j][1] + self.linear("edge_reader.order", order_features)
            for half, (first, second) in enumerate([(i, j), (j, i)]):
                if len(gap_states := states[spans[first].stop : spans[second].start]):
                    attention = softmax(3 * self.linear("edge_reader.relevance", gap_states)[:, 0])
                    x += np.split(self.linear("edge_reader.between", attention @ gap_states), 2)[
                        half
                    ]
            edges[i, j] = relu(x)
        return edges, [relu(endpoint[2]) for endpoint in endpoints]

    def apply_layer(self, name, i, nodes, edges, self_loop, routing):
        """Returns the updated states and logits of phrase `i` (eq. M6 to M8)."""
        (states, logits), motif_count = nodes[i], routing.shape[-1]
        node_attentions = [softmax(node_logits) for _, node_logits in nodes]
        routed_mass = [
            [attention @ routing[a] for a in range(len(states))] for attention in node_attentions
        ]
        updated_logits, (weighted_mass, total_mass) = (
            logits.copy(),
            np.zeros((2, len(states), motif_count)),
        )
        for j, a in np.ndindex(len(nodes), len(states)):
            if j != i:
                phrase_routing = softmax(self.linear(f"{name}.route", edges[i, j]))
                strength = np.log1p(np.exp(self.linear(f"{name}.gate", edges[i, j])[0]))
                updated_logits[a] += strength * np.log(
                    motif_count * phrase_routing @ routed_mass[j][a] + 0.02
                )
                weighted_mass[a] += strength * phrase_routing * routed_mass[j][a]
                total_mass[a] += routed_mass[j][a]
        updated_logits += (
            np.log1p(np.array(routed_mass[i]) / 0.02)
            / 2
            @ self.linear(f"{name}.weigh_own", self_loop)
        )
        gain, shift = np.split(self.linear(f"{name}.modulate", self_loop), 2)
        new_states = []
        for a, state in enumerate(states):
            mass_features = (
                np.log1p(np.r_[routed_mass[i][a], weighted_mass[a], total_mass[a]] / 0.02) / 2
            )
            messages = np.r_[mass_features, node_attentions[i][a], softmax(updated_logits)[a]]
            x = self.linear(f"{name}.from_state", state) + self.linear(
                f"{name}.from_messages", messages
            )
            new_states.append(
                state + relu(self.linear(f"{name}.mix", relu(x * (1 + gain) + shift)))
            )
        return new_states, updated_logits + self.linear(f"{name}.score", np.array(new_states))[:, 0]

    def objections(self, words, span, noun_attention, region_attention, regions):
        """Returns the penalty of each word in `span` (eq. M10)."""
        name, penalties = "presence.objector", []
        for word_index in span:
            query = np.float64(words.queries[word_index])
            word = self.linear(f"{name}.from_word", query * len(query) ** 0.5 / 4)
            direction, gain, shift = np.split(word, 3)
            alignments, appearance_score = regions.keys @ [*query, 1, 1], 0
            for weight, x in zip(region_attention, np.float64(regions.features), strict=True):
                appearance = self.linear(f"{name}.from_features", unit(x) * len(x) ** 0.5)
                appearance_score += weight * appearance @ direction / len(direction) ** 0.5
            word_features = np.array(
                [
                    (region_attention @ alignments + 6) / 3,
                    (alignments.max() + 6) / 3,
                    0.3 * appearance_score,
                    noun_attention[word_index],
                ]
            )
            state = relu(self.linear(f"{name}.from_levels", word_features) * (1 + gain) + shift)
            penalties.append(np.log1p(np.exp(self.linear(f"{name}.objection", state)[0] - 3)))
        return penalties
