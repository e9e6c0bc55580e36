"""Reference implementation of the verifier and reranking (docs/reference/dga.md, B11-B14)."""

import math

import numpy as np
from scipy.special import log_expit

from tests.models.legacy import reference_glance
from tests.models.legacy.reference_beliefs import area, describe, iou, same, shared
from tests.models.reference_dga import sigmoid
from tests.models.reference_dign import relu


def level(logit):
    """Standardises a detector alignment logit."""
    return (logit + 6) / 3


def lead(logit):
    """Standardises a logit margin."""
    return (logit + 2) / 2


class Reference(reference_glance.Reference):
    def compute_verifier_logits(self, words, regions):
        """Eq. B11 and B12."""
        steps, node_attentions = list(self.read(words, regions)), self(words, regions)
        ((category, attribute), _, _, control, _), boxes = steps[-1], regions.boxes.astype(float)
        word_alignments, pair_alignments, prompts, pair_prompts = (
            np.array([regions.keys @ [*query, 1, 1] for query in queries])
            for queries in (words.queries, words.pair_queries, words.prompts, words.pair_prompts)
        )
        category_alignments = [
            (attention * (1 - pairing[:, 0])) @ prompts + (attention * pairing[:, 0]) @ pair_prompts
            for (attention, _), pairing, *_ in steps
        ]
        min_anchor_alignment = min(
            0,
            *(node_attentions[step] @ category_alignments[step] for step in range(len(steps) - 1)),
        )
        alignments = np.array(
            [
                category @ word_alignments,
                attribute @ word_alignments,
                category @ pair_alignments,
                attribute @ pair_alignments,
            ]
        ).T
        detector_features = np.c_[level(alignments), lead(alignments - regions.objectness[:, None])]
        log_margins = np.log(node_attentions[-1] + 1e-9) - math.log(
            node_attentions[-1].max() + 1e-9
        )
        gain, shift, [attention_gate] = np.split(
            self.linear("verifier.modulate", control), [64, 128]
        )
        logits = []
        for i, box in enumerate(boxes):
            alignment, max_alignment, objectness = (
                category_alignments[-1][i],
                category_alignments[-1].max(),
                regions.objectness[i],
            )
            log_margin = max(log_margins[i], -12)
            features = [
                *(
                    *detector_features[i],
                    *detector_features.max(0),
                    *self.compute_step_features(i),
                    node_attentions[-1][i] > 0,
                ),
                *(
                    *describe(box),
                    level(alignment),
                    level(max_alignment),
                    lead(alignment - objectness),
                ),
                *(
                    lead(alignment - max_alignment),
                    lead(objectness),
                    lead(log_margin) / 2,
                    level(min_anchor_alignment),
                ),
            ]
            evidence_state = self.linear("verifier.from_evidence", np.array(features))
            graph_state = evidence_state + self.linear(
                "verifier.from_graph", self.last["graphs"][i]
            )
            state = self.linear(
                "verifier.hidden", relu(np.r_[evidence_state, graph_state * (1 + gain) + shift])
            )
            logit = (
                self.linear("verifier.score", relu(state))[0] + sigmoid(attention_gate) * log_margin
            )
            for word_index, weight in enumerate(category):
                logit -= self.compute_word_penalty(
                    word_index,
                    weight,
                    [prompts[word_index], pair_prompts[word_index]],
                    box,
                    regions,
                )
            logits.append(logit)
        return np.array(logits)

    def compute_step_features(self, i):
        object_logits, relation_logits = self.last["objects"], self.last["choice"]
        location_logits = relation_logits - log_expit(object_logits)
        margins = [
            object_logits[i],
            self.last["fit"][i],
            relation_logits[i] - relation_logits.max(),
        ]
        return lead(
            np.clip([*margins, location_logits[i] - self.last["belief"] @ location_logits], -12, 12)
        )

    def compute_word_penalty(self, word_index, category_weight, alignments, box, regions):
        inside_odds, total_odds, relative_odds = np.zeros((3, 2))
        for form, j in np.ndindex(2, len(regions.boxes)):
            other_box, logit = regions.boxes[j], alignments[form][j]
            odds, containment = (
                math.exp(min(logit, 0)),
                (shared(box, other_box) / area(other_box)) ** 2,
            )
            inside_odds[form] += odds * containment
            total_odds[form] += odds
            relative_odds[form] += (
                odds * containment * math.exp(min(logit - regions.objectness[j], 0))
            )
        features = level(np.log(np.r_[inside_odds, total_odds, relative_odds] + 1e-9))
        word = np.r_[self.last["states"][word_index], category_weight]
        gain, shift = np.split(self.linear("verifier.from_word", word), 2)
        hidden = relu(self.linear("verifier.from_levels", features) * (1 + gain) + shift)
        return math.log1p(math.exp(self.linear("verifier.penalty", hidden)[0] - 4))

    def check(self, words, regions, rerank_indices, crops, *, describes):
        """Returns the reranked logits (eq. B21, B13 and B14). -1 pads `rerank_indices`."""
        logits, boxes = self.compute_verifier_logits(words, regions), regions.boxes.astype(float)
        if describes:
            logits = (logits + self.glance(words, regions)) / 2
        if not (valid_slots := [slot for slot, region in enumerate(rerank_indices) if region >= 0]):
            return logits
        *_, ((category, _), _, _, control, _) = self.read(words, regions)
        category_state = relu(self.linear("checker.kind", category @ self.last["embeddings"]))
        prototype_crop = self.linear("checker.usual_crop", category_state) / math.sqrt(
            crops.shape[1]
        )
        directions = [
            self.linear("translator", np.r_[word_query, pair_query])
            for word_query, pair_query in zip(words.queries, words.pair_queries, strict=True)
        ]
        phrase = sum(directions) / math.sqrt(len(directions))
        penalties = sum(
            self.compute_crop_penalties(embedding, direction, crops[valid_slots] - prototype_crop)
            for embedding, direction in zip(words.embeddings, directions, strict=True)
        )
        crop_features = np.array(
            [
                [
                    crop @ phrase / 0.02,
                    (crop - prototype_crop) @ phrase / 0.02,
                    10 * crop @ prototype_crop - 6,
                    -total,
                ]
                for crop, total in zip(crops[valid_slots], penalties, strict=True)
            ]
        )
        weight, reranked_logits = 2 * sigmoid(self.linear("checker.from_place", control)[0]), []
        for box, logit in zip(boxes, logits, strict=True):
            overlaps = [iou(box, boxes[rerank_indices[slot]]) for slot in valid_slots]
            nearest_features, max_features, duplicate_weight = (
                crop_features[np.argmax(overlaps)],
                crop_features.max(0),
                same(max(overlaps)),
            )
            logit_features = (np.maximum([logit, logit - logits.max()], -8) + 2) / 3
            other_features = [
                duplicate_weight,
                max(overlaps) ** 2,
                *logit_features,
                math.sqrt(area(box)),
            ]
            features = np.r_[
                duplicate_weight * nearest_features,
                duplicate_weight * (nearest_features - max_features),
                max_features,
                other_features,
                len(valid_slots) / len(rerank_indices),
            ]
            hidden = relu(self.linear("checker.from_evidence", features))
            logit_offset = self.linear("checker.weigh", features) + self.linear(
                "checker.score", hidden
            )
            reranked_logits.append(
                logit + weight * (logit_offset[0] + duplicate_weight * nearest_features[3])
            )
        return np.array(reranked_logits)

    def compute_crop_penalties(self, embedding, direction, crops):
        """Returns one word's penalty for each of `crops` (eq. B13)."""
        norm = math.sqrt(direction @ direction + 0.05**2)
        similarities = [crop @ direction / norm / 0.04 for crop in crops]
        scaled = embedding * math.sqrt(len(embedding) / (embedding @ embedding))
        word = relu(self.linear("checker.from_word", scaled))
        gain, shift = np.split(self.linear("checker.modulate", word), 2)
        penalties = []
        for similarity in similarities:
            hidden = self.linear(
                "checker.from_levels", np.array([similarity, similarity - max(similarities), norm])
            )
            logit = self.linear("checker.objection", relu(hidden * (1 + gain) + shift))[0]
            penalties.append(math.log1p(math.exp(logit - 3)))
        return np.array(penalties)
