"""Reference implementation of the glance head (docs/reference/dga.md, eq. B19 and B20)."""

import math

import numpy as np

from tests.models.legacy import reference_beliefs
from tests.models.legacy.reference_beliefs import area, shared
from tests.models.reference_dign import relu, softmax


class Reference(reference_beliefs.Reference):
    def glance(self, words, regions):
        list(self.read(words, regions))
        word_states = [
            relu(self.linear("glance.words", np.r_[state, prompt * math.sqrt(len(prompt))]))
            for state, prompt in zip(self.last["states"], words.prompts, strict=True)
        ]
        heads = [
            softmax([self.linear("glance.attend", x)[h] for x in word_states]) for h in range(3)
        ]
        text = self.linear(
            "glance.modulate", np.concatenate([head @ word_states for head in heads])
        )
        gain, shift, query = np.split(text, 3)
        alignments = np.array(
            [
                head @ [regions.keys @ [*q, 1, 1] for q in queries]
                for queries in (words.queries, words.pair_queries)
                for head in heads
            ]
        )
        boxes, probabilities, logits = regions.boxes.astype(float), [*map(softmax, alignments)], []
        for i, box in enumerate(boxes):
            part_features = np.zeros((2, len(alignments)))
            for other_box, probability in zip(boxes, np.transpose(probabilities), strict=True):
                containment, coverage = (
                    shared(box, other_box) / area(other_box),
                    shared(box, other_box) / area(box),
                )
                part_features += np.outer(
                    [containment**2, containment * math.sqrt(coverage)], probability
                )
            region_alignments = alignments[:, i]
            features = np.r_[
                (region_alignments + 6) / 3,
                2 * np.exp((region_alignments - alignments.max(1)) / 2),
                3 * part_features.ravel(),
            ]
            inputs = regions.features[i], regions.labels[i], box, regions.objectness[i]
            hidden = self.linear("glance.from_state", self.region(*inputs, name="glance.regions"))
            hidden += self.linear("glance.from_evidence", features)
            x = relu(self.linear("glance.hidden", relu(hidden * (1 + gain) + shift)))
            logits.append(self.linear("glance.score", x)[0] + x @ query / math.sqrt(len(x)) - 3)
        return np.array(logits)
