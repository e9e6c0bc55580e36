"""Float64 reference implementation of eq. B1-B10 of docs/reference/dga.md, as explicit loops."""

import math

import numpy as np

from tests.models import reference_dga
from tests.models.reference_dga import sigmoid
from tests.models.reference_dign import relu, softmax, unit


def area(box):
    return math.prod(box[2:] - box[:2])


def centre(box):
    return (box[:2] + box[2:]) / 2


def shared(a, b):
    """Returns the intersection area of the boxes `a` and `b`."""
    return math.prod(relu(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])))


def iou(a, b):
    return shared(a, b) / (area(a) + area(b) - shared(a, b))


def same(overlap):
    """Returns a soft indicator that two boxes with the IoU `overlap` are duplicates."""
    return sigmoid(12 * (overlap - 0.55))


def describe(box):
    """Returns the standardised geometric features of `box`."""
    extent = np.array([*(box[2:] - box[:2]), math.sqrt(area(box))])
    return [*(4 * np.array([*box, *centre(box), *extent]) - 2), *np.log(extent + 1e-3) + 1.5]


def edge(a, b):
    """Returns the geometric features of the box `a` relative to the box `b`."""
    (dx, dy), sides, other_sides = centre(a) - centre(b), a[2:] - a[:2], b[2:] - b[:2]
    overlap_sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    distance, gap, intersection = (
        math.hypot(dx, dy),
        math.hypot(*relu(-overlap_sides)),
        shared(a, b),
    )
    area_a, area_b = area(a) + 1e-4, area(b) + 1e-4
    lengths = [3 * dx, 3 * dy, 3 * distance]
    overlaps = [
        intersection / (area_a + area_b - intersection),
        intersection / area_a,
        intersection / area_b,
    ]
    saturated_offsets = [math.tanh(10 * dx), math.tanh(10 * dy), math.exp(-5 * distance)]
    separation = [3 * gap, math.exp(-20 * gap), math.log(area_a / area_b) / 4]
    axis_overlaps = relu(overlap_sides) / (np.minimum(sides, other_sides) + 0.01)
    relative_offsets = [
        math.exp(-abs(2 * dx) / (sides[0] + 0.01)),
        math.tanh(2 * dy / (sides[1] + 0.01)),
    ]
    return np.array(
        [
            *lengths,
            *overlaps,
            *saturated_offsets,
            *separation,
            *axis_overlaps,
            *relative_offsets,
            3 * (a[3] - b[3]),
        ]
    )


def compute_message(box, boxes, node_attention):
    """Returns the message to `box`: edge features weighted by `node_attention` (eq. B7)."""
    mean = sum(
        weight * edge(box, sender) for weight, sender in zip(node_attention, boxes, strict=True)
    )
    return np.array([*mean, *np.log1p(mean[4:6] / 0.02) / 2, sum(node_attention)])


def compute_rank_features(i, boxes, is_object, messages):
    """Returns the soft rank features of region `i` (eq. B8)."""

    def get_sort_keys(k):
        size = math.log(area(boxes[k]) + 1e-4) / 10
        return np.array([*centre(boxes[k]), boxes[k][3], size, messages[k][2] / 3])

    count, log_probability_first = np.zeros(12), np.zeros(12)
    for j in range(len(boxes)):
        before = sigmoid((get_sort_keys(i) - get_sort_keys(j)) / 0.015)
        offset, other_offset = messages[i][:2] / 3, messages[j][:2] / 3
        is_between = sigmoid((abs(offset) - abs(other_offset)) / 0.015) * (
            offset * other_offset > 0
        )
        precedes = np.array([*before, *(1 - before), *is_between]) * (
            1 - same(iou(boxes[i], boxes[j]))
        )
        object_weight = is_object[j] * (1 - same(messages[j][3]))
        count, log_probability_first = (
            count + precedes * object_weight,
            log_probability_first + precedes * math.log(1 - 0.98 * object_weight),
        )
    ordinal_features = [np.exp(-2 * (count - ordinal) ** 2) for ordinal in (1, 2, 3)]
    return np.concatenate(
        [np.exp(log_probability_first), -np.log1p(-log_probability_first), *ordinal_features]
    )


class Reference(reference_dga.Reference):
    def read(self, words, regions):
        """Eq. B1-B3. Yields each step's attention, description, control, and whether it runs."""
        f = []
        for x, *queries in zip(words.features, words.queries, words.pair_queries, strict=True):
            max_alignments = np.array([max(regions.keys @ [*q, 1, 1]) for q in queries])
            embedded = self.linear("words", unit(x) * math.sqrt(len(x)))
            f.append(embedded + self.linear("salience", (max_alignments + 6) / 3))
        forward, backward = self.lstm("lstm.forward", f), self.lstm("lstm.backward", f[::-1])
        h = [np.concatenate(pair) for pair in zip(forward, backward[::-1], strict=True)]
        q = np.concatenate([forward[-1], backward[-1]])
        self.last = {"embeddings": f, "states": h}  # The last step's inputs to the heads.
        hidden = [relu(self.linear("reader.hidden", x)) for x in h]
        pairing = np.array([sigmoid(self.linear("reader.pairing", x)) for x in hidden])
        step_logits = self.linear("reader.need", relu(self.linear("reader.need_hidden", q)))
        for t in range(3 - self.steps, 3):
            category, attribute, location = (
                softmax([3 * self.linear("reader.relevance", x)[3 * t + role] for x in hidden])
                for role in range(3)
            )
            description = relu(
                self.linear("reader.describe", np.concatenate([category @ f, attribute @ f]))
            )
            control = relu(self.linear("reader.control", location @ h))
            yield (category, attribute), pairing, description, control, all(step_logits[t:] > 0)

    def region(self, features, label, box, objectness, name="regions"):
        embedded = self.w[f"{name}.labels.embedding"][label]
        other_features = [
            *describe(box),
            1,
            (objectness + 4) / 2,
            *embedded * math.sqrt(len(embedded)),
        ]
        visual = self.linear(f"{name}.visual", unit(features) * math.sqrt(len(features)))
        return self.linear(
            f"{name}.mix", relu(self.linear(f"{name}.rest", np.array(other_features)) + visual)
        )

    def select_candidates(self, states, boxes, alignment, description):
        """Returns states and object probabilities (eq. B4-B6), with every region shortlisted."""
        *query, category_weight, attribute_weight = self.linear("finder.query", description)
        margins = alignment - alignment.max(0)
        match_logits = states @ query / math.sqrt(len(query)) + margins @ [
            1 + category_weight,
            attribute_weight,
        ]
        match_logits -= match_logits.max()
        gain, shift = np.split(self.linear("finder.modulate", description), 2)
        x, refined_logits = [], []
        for i, state in enumerate(states):
            features = [
                *(alignment[i] + 6) / 3,
                *2 * np.exp(margins[i] / 2),
                2 * math.exp(match_logits[i] / 2),
            ]
            part_features, probabilities = (
                np.zeros((2, 2)),
                np.array(list(map(softmax, alignment.T))).T,
            )
            for other_box, probability in zip(boxes, probabilities, strict=True):
                intersection = shared(boxes[i], other_box)
                containment, coverage = (
                    intersection / area(other_box),
                    intersection / area(boxes[i]),
                )
                part_features += np.outer(
                    [containment**2, containment * math.sqrt(coverage)], probability
                )
            features += list(3 * part_features.ravel())
            x.append(relu(state * (1 + gain) + shift + self.linear("finder.from_fit", features)))
            refined_logits.append(
                max(match_logits[i], -20) + self.linear("finder.match", x[i])[0] + 1
            )
        logits = []
        for i, box in enumerate(boxes):
            higher_overlaps, lower_overlaps = np.zeros(4), np.zeros(4)
            for j, other_box in enumerate(boxes):
                intersection, overlap = shared(box, other_box), iou(box, other_box)
                overlap_features = np.array(
                    [overlap, overlap**4, intersection / area(box), intersection / area(other_box)]
                )
                overlap_features *= (i != j) * sigmoid(refined_logits[j])
                higher_overlaps += overlap_features * sigmoid(
                    4 * (refined_logits[j] - refined_logits[i])
                )
                lower_overlaps += overlap_features * sigmoid(
                    4 * (refined_logits[i] - refined_logits[j])
                )
            distractor_term = self.linear(
                "finder.from_rivals", 3 * np.log1p([*higher_overlaps, *lower_overlaps])
            )
            x[i] = x[i] + relu(self.linear("finder.mix", x[i]) + distractor_term)
            logits.append(refined_logits[i] + self.linear("finder.keep", x[i])[0])
        self.last |= {"fit": match_logits, "objects": np.array(logits)}
        return x, sigmoid(np.array(logits))

    def score_relations(self, x, boxes, is_object, control, previous_attentions):
        """Returns the node attention, with duplicates merged (eq. B9 and B10)."""
        messages = [
            [compute_message(box, boxes, node_attention) for box in boxes]
            for node_attention in previous_attentions[:-3:-1]
        ]
        gain, shift = np.split(self.linear("chooser.modulate", control), 2)
        logits, graphs = [], []
        for i in range(len(boxes)):
            graph = np.array(
                [
                    *messages[0][i],
                    *messages[1][i],
                    *compute_rank_features(i, boxes, is_object, messages[0]),
                ]
            )
            graphs.append(graph)
            y = self.linear("chooser.from_state", x[i]) + self.linear("chooser.from_graph", graph)
            y = relu(self.linear("chooser.hidden", relu(y * (1 + gain) + shift)))
            linear_term = graph @ self.linear("chooser.weigh", control)
            logits.append(math.log(is_object[i]) + linear_term + self.linear("chooser.score", y)[0])
        node_attention, merged = softmax(logits), np.zeros(len(boxes))
        for i, box in enumerate(boxes):
            duplicates = [j for j, other_box in enumerate(boxes) if iou(box, other_box) > 0.5]
            merged[max(duplicates, key=node_attention.__getitem__)] += node_attention[i]
        self.last |= {"choice": np.array(logits), "belief": node_attention, "graphs": graphs}
        return merged

    def __call__(self, words, regions):
        """Returns each step's node attention, which is all zeros for a skipped step."""
        boxes, node_attentions = regions.boxes.astype(float), [np.zeros(len(regions.boxes))] * 2
        inputs = regions.features, regions.labels, boxes, regions.objectness
        states = np.array(
            [self.region(*region_inputs) for region_inputs in zip(*inputs, strict=True)]
        )
        for attention, pairing, description, control, is_active in self.read(words, regions):
            alignment = np.zeros((len(boxes), 2))
            for role, word_index in np.ndindex(2, len(pairing)):
                pair_weight = pairing[word_index, role]
                query = (1 - pair_weight) * words.queries[
                    word_index
                ] + pair_weight * words.pair_queries[word_index]
                logits = regions.keys @ [*query, 1, 1]
                alignment[:, role] += attention[role][word_index] * logits
            x, is_object = self.select_candidates(states, boxes, alignment, description)
            node_attentions.append(
                is_active * self.score_relations(x, boxes, is_object, control, node_attentions)
            )
        return np.array(node_attentions[2:])
