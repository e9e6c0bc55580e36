"""The learned similarity between an exemplar and an image's proposals.

A small MLP reads cosine similarities and box geometry, and never an embedding itself, so that it
generalises to classes that it was not trained on. `recipes/few_shot.py` fits it.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from grounding_jax.ops import boxes as box_ops

ENCODER_COUNT = 2  # The auxiliary encoder and the detector, in the order of their features.
_SIZE_BANDWIDTH = 0.3  # Divides the squared distance between the log sides of two boxes.
_ANCHOR_TEMPERATURE = 0.05  # In units of the cosine similarity, summed over the encoders.
_EPSILON = 1e-3
_LOGIT_SCALE = 4  # Scales the detector's logits to about the range of the other inputs.


class Appearance(NamedTuple):
    """The embeddings of an image's proposals, or their weighted mean over an exemplar."""

    embeddings: Float[np.ndarray, "*proposals encoders dim"]  # Unit vectors.
    objectness: Float[np.ndarray, "*proposals"]
    # Log width and height, relative to the square root of the image's area.
    log_sides: Float[np.ndarray, "*proposals 2"]
    # The embedding of the whole image. Zero for a cut-out, whose scene and scale are unknown.
    context: Float[np.ndarray, " dim"]

    def compute_mean(self, weights: Float[np.ndarray, " proposals"]) -> "Appearance":
        return Appearance(
            normalize_vectors(np.tensordot(weights.astype(np.float32), self.embeddings, 1)),
            weights @ self.objectness,
            weights @ self.log_sides,
            self.context,
        )

    def compute_size_similarity(
        self, log_sides: Float[np.ndarray, "2"]
    ) -> Float[np.ndarray, " proposals"]:
        return np.exp(-np.square(self.log_sides - log_sides).sum(1) / _SIZE_BANDWIDTH)


class SimilarityWeights(NamedTuple):
    # For each encoder, the mean feature and the whitening of the within-class covariance.
    mean: Float[np.ndarray, "encoders dim"]
    whitening: Float[np.ndarray, "encoders dim dim"]
    input_kernel: Float[np.ndarray, "inputs+1 hidden"]  # The last row of each kernel is the bias.
    hidden_kernel: Float[np.ndarray, "hidden+1 hidden"]
    output_kernel: Float[np.ndarray, "hidden+1 1"]

    def embed_features(
        self, features: Float[np.ndarray, "proposals features"]
    ) -> Float[np.ndarray, "proposals encoders dim"]:
        """Whitens the leading columns of `ImageProposals.features`, and normalises them."""
        centered = features[:, : self.mean.size].reshape(-1, *self.mean.shape) - self.mean
        return normalize_vectors((centered.swapaxes(0, 1) @ self.whitening).swapaxes(0, 1))

    def compute_logits(
        self, x: Float[np.ndarray, "proposals inputs"]
    ) -> Float[np.ndarray, " proposals"]:
        """Applies the MLP to the result of `build_pair_features`. Supports `jax.grad`."""
        for kernel in (self.input_kernel, self.hidden_kernel):
            x = (x @ kernel[:-1] + kernel[-1]).clip(0)
        return (x @ self.output_kernel[:-1] + self.output_kernel[-1])[:, 0]


def build_pair_features(
    exemplar: Appearance,
    candidates: Appearance,
    boxes: Float[np.ndarray, "proposals 4"],
    match_logits: Float[np.ndarray, " proposals"],
) -> Float[np.ndarray, "proposals inputs"]:
    """Returns the MLP's inputs for one exemplar and each of an image's proposals.

    Each proposal is also compared with the anchor: the best match in its own image, which shares
    its lighting and scale where the exemplar may not.

    Args:
        exemplar: The exemplar's appearance.
        candidates: The appearance of the image's proposals.
        boxes: The proposals' boxes.
        match_logits: The detector's logits for the exemplar's query.
    """

    def compute_cosines(reference: Appearance) -> Float[np.ndarray, "proposals encoders"]:
        return np.einsum("ped,ed->pe", candidates.embeddings, reference.embeddings)

    cosines, has_context = compute_cosines(exemplar), exemplar.context.any()
    anchor_weights = scipy.special.softmax(
        cosines.sum(1) / _ANCHOR_TEMPERATURE + candidates.objectness
    )
    anchor = candidates.compute_mean(anchor_weights)
    scaled_logits = match_logits / _LOGIT_SCALE
    columns = [
        *(2 * cosines.T),
        *(2 * cosines.mean(0)),
        *((cosines - cosines.mean(0)) / (cosines.std(0) + _EPSILON) / 4).T,
        *(4 * (cosines - anchor_weights @ cosines).T),
        *(2 * anchor_weights @ cosines),
        *(2 * compute_cosines(anchor).T),
        scaled_logits,
        scaled_logits - scaled_logits.max(),
        candidates.objectness / _LOGIT_SCALE + 1,
        anchor.objectness / _LOGIT_SCALE + 1,
        exemplar.objectness / _LOGIT_SCALE + 1,
        candidates.log_sides.mean(1) / 2 + 1,
        np.abs(np.diff(candidates.log_sides - exemplar.log_sides))[:, 0],
        candidates.compute_size_similarity(anchor.log_sides),
        box_ops.iou(boxes[anchor_weights.argmax()], boxes),
        has_context * candidates.compute_size_similarity(exemplar.log_sides),
        has_context * (candidates.log_sides - exemplar.log_sides).mean(1) / 2,
        exemplar.context @ candidates.context,
        has_context,
    ]
    return np.stack(np.broadcast_arrays(*columns), 1, dtype=np.float32)


def normalize_vectors(x: Float[np.ndarray, "*vectors dim"]) -> Float[np.ndarray, "*vectors dim"]:
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(np.finfo(np.float32).tiny)
