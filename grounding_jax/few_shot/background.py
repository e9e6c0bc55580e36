"""Negatives from the background bank, so that a linear probe rejects unrelated images."""

import numpy as np
from jaxtyping import Float

from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.few_shot import linear_probe, proposals
from grounding_jax.few_shot.pretrained import FewShotWeights
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.few_shot.sampling import BACKGROUND, NO_IMAGE, ProposalSamples
from grounding_jax.few_shot.similarity import normalize_vectors
from grounding_jax.ops import boxes as box_ops

# The bank has everyday objects, and a custom class may be one. A row is therefore no negative of a
# class if its cosine with the class's mean embedding, averaged over the encoders, exceeds this.
_MAX_CLASS_SIMILARITY = 0.25


def build_background_samples(
    encoders: EncoderSet,
    weights: FewShotWeights,
    samples: ProposalSamples,
    queries: Float[np.ndarray, "classes query_dim"],
) -> ProposalSamples:
    """Returns a negative for each row of the bank, to add to the `samples` of the user's images.

    Each takes the box and tile level of a random foreground sample, so that a probe must reject it
    by its appearance and not by its size.
    """
    bank, row_count = weights.background, len(weights.background.features)
    foreground = samples.take(samples.label != BACKGROUND)
    templates = foreground if len(foreground.label) else samples
    templates = templates.take(
        np.random.default_rng(0).integers(len(templates.label), size=row_count)
    )
    bank_proposals = ImageProposals(
        templates.boxes, bank.features, bank.keys, bank.objectness, templates.tile_level
    )
    membership = foreground.label == np.arange(len(queries))[:, None]
    membership = membership * np.square(box_ops.iou(foreground.boxes, foreground.target))
    class_embeddings = normalize_vectors(
        np.tensordot(
            membership.astype(np.float32), weights.similarity.embed_features(foreground.features), 1
        )
    )
    bank_embeddings = weights.similarity.embed_features(bank.features)
    cosines = np.tensordot(bank_embeddings, class_embeddings, ([1, 2], [1, 2]))
    return ProposalSamples(
        features=linear_probe.build_features(bank_proposals).astype(np.float16),
        zero_shot_logits=proposals.compute_match_logits(encoders, bank_proposals, queries),
        boxes=templates.boxes,
        tile_level=templates.tile_level,
        label=np.full(row_count, BACKGROUND),
        target=np.zeros((row_count, 4)),
        weight=np.ones(row_count),
        is_ignored=cosines / bank_embeddings.shape[1] > _MAX_CLASS_SIMILARITY,
        image_index=np.full(row_count, NO_IMAGE),
    )
