"""Reference implementation of the namer head (docs/reference/dga.md, eq. B15 to B17)."""

import math

import numpy as np
from scipy.special import logsumexp

from tests.models.legacy import reference_checks
from tests.models.legacy.reference_beliefs import area, describe, iou, shared
from tests.models.legacy.reference_checks import lead, level
from tests.models.reference_dga import sigmoid
from tests.models.reference_dign import relu, unit


class Reference(reference_checks.Reference):
    def prompt(self, words, regions):
        """Eq. B15. Returns the category's query, and whether the text is a bare name."""
        *_, ((category, _), *_) = self.read(words, regions)
        roles = []
        for word_index in range(len(category)):
            attention_window = np.r_[0, category, 0][word_index : word_index + 3]
            word = np.r_[
                self.last["states"][word_index],
                self.last["embeddings"][word_index],
                attention_window,
            ]
            roles.append(
                self.linear("namer.word_roles", relu(self.linear("namer.from_word", word)))
            )
        is_restrictive, is_head, is_paired = np.transpose(roles)
        head = is_head.argmax()
        return (words.pair_prompts if is_paired[head] > 0 else words.prompts)[head], max(
            is_restrictive
        ) < 0

    def name(self, prompt, regions, max_distractors):
        """Eq. B16 and B17. Returns the logits and the boxes."""
        boxes, alignments = regions.boxes.astype(float), regions.keys @ [*prompt, 1, 1]
        category_state = np.tanh(self.linear("namer.kind", prompt * math.sqrt(len(prompt)) / 4))
        tuned_alignments = regions.keys @ [
            *prompt + 0.02 * self.linear("namer.tune", category_state),
            1,
            1,
        ]
        gain, shift = np.split(self.linear("namer.modulate", category_state), 2)
        hidden, match_logits = [], []
        for i, box in enumerate(boxes):
            objectness = regions.objectness[i]
            evidence_features = [
                *(
                    level(alignments[i]),
                    level(alignments.max()),
                    level(logsumexp(alignments)),
                    lead(alignments[i] - alignments.max()),
                ),
                *(lead(alignments[i] - objectness), (objectness + 4) / 2),
                *(tuned_alignments[i] - alignments[i], *describe(box)),
            ]
            projection = self.linear("namer.from_evidence", np.array(evidence_features))
            features = unit(regions.features[i]) * math.sqrt(regions.features.shape[1])
            projection += 0.3 * self.linear("namer.from_features", features)
            hidden.append(relu(projection * (1 + gain) + shift))
            match_logits.append(tuned_alignments[i] + 1 + self.linear("namer.match", hidden[i])[0])
        logits, refined_boxes = [], []
        for i, box in enumerate(boxes):
            distractor_features = np.zeros((2, 4))
            for j in np.argsort(match_logits)[-max_distractors:]:
                other_box = boxes[j]
                overlap, intersection = iou(box, other_box), shared(box, other_box)
                overlaps = np.array(
                    [overlap, overlap**4, intersection / area(box), intersection / area(other_box)]
                )
                is_higher = sigmoid(4 * (match_logits[j] - match_logits[i]))
                distractor_features += (
                    (i != j)
                    * sigmoid(match_logits[j])
                    * np.outer([is_higher, 1 - is_higher], overlaps)
                )
            distractor_term = self.linear(
                "namer.from_rivals", 3 * np.log1p(distractor_features.ravel())
            )
            x = hidden[i] + relu(self.linear("namer.mix", hidden[i]) + distractor_term)
            logits.append(match_logits[i] + self.linear("namer.keep", x)[0])
            sides = np.tile(box[2:] - box[:2], 2)
            refined_boxes.append(box + 0.25 * sides * self.linear("namer.move", x))
        return np.array(logits), np.array(refined_boxes)
