"""The presence head, a binary classifier of whether a phrase occurs in the image.

Its input is the phrase's alignment with the image's regions. Training contrasts the phrase's image
with the other images on the same device (in-batch negatives), so the head learns the likelihood
ratio of this image against a random one.
"""

import math

import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.losses import LossTerm

_HIDDEN_WIDTH = 32
# For softmax pooling of the alignments, from the best region to many.
_TEMPERATURES = (0.1, 1.0, 3.0)
_TYPICAL_PEAK, _TYPICAL_MEAN = -4, -8  # Subtracted to centre the pooled alignments.
_TEXT_GAIN = 4  # The entries of a unit-norm query are far smaller than the alignments.
_PEAK_WEIGHT = 0.5  # The best region's alignment is a useful prediction at initialisation.


class PresenceHead(nnx.Module):
    def __init__(self, sizes: InputSizes, absent_odds: float, rngs: nnx.Rngs) -> None:
        if not (sizes.alignment and sizes.text):
            raise GroundingError(
                "model.absent_odds needs inputs.detector_logits, and inputs.text from an encoder"
            )
        self.absent_odds = absent_odds
        self.text = Linear(sizes.text, _HIDDEN_WIDTH, rngs=rngs)
        self.summary = Linear(len(_TEMPERATURES) + 1, _HIDDEN_WIDTH, use_bias=False, rngs=rngs)
        self.ratio = Linear(_HIDDEN_WIDTH, 1, rngs=rngs)

    def __call__(self, batch: Batch) -> Float[Array, "sentences phrases 1"]:
        """Returns the probability that each phrase is present in its image."""
        return nnx.sigmoid(self.compute_presence_logits(batch) - math.log(self.absent_odds))

    def compute_presence_logits(self, batch: Batch) -> Float[Array, "sentences phrases 1"]:
        """Returns the presence logits at even prior odds, that is, without `absent_odds`."""
        alignment = batch.phrase_alignment
        assert alignment is not None
        return self._compute_log_ratio(batch, alignment[:, :, None], batch.candidates[:, :, None])

    def loss(self, batch: Batch) -> dict[str, LossTerm]:
        regions = batch.regions
        log_ratio = self._compute_log_ratio(batch, batch.cross_image_alignment, regions.mask)
        is_positive = (batch.image[:, None] == jnp.arange(len(regions.mask)))[:, None]
        is_pair = batch.targets.mask[..., None] & regions.mask.any(1)
        pair_losses = optax.sigmoid_binary_cross_entropy(log_ratio, is_positive)
        return {
            "present": LossTerm.from_values(pair_losses, is_pair & is_positive),
            "absent": LossTerm.from_values(pair_losses, is_pair & ~is_positive),
        }

    def _compute_log_ratio(
        self,
        batch: Batch,
        alignment: Float[Array, "sentences phrases images regions"],
        mask: Bool[Array, "*#pairs regions"],
    ) -> Float[Array, "sentences phrases images"]:
        """Returns each phrase's log-likelihood ratio of each image against a random image."""
        embeddings = batch.phrases.embeddings
        assert embeddings is not None
        peaks = [
            (masking.softmax(alignment / temperature, mask) * alignment).sum(-1)
            for temperature in _TEMPERATURES
        ]
        mean = jnp.where(mask, alignment, 0).sum(-1) / mask.sum(-1).clip(1)
        summary = jnp.stack([*(peak - _TYPICAL_PEAK for peak in peaks), mean - _TYPICAL_MEAN], -1)
        hidden = self.summary(summary) + self.text(_TEXT_GAIN * embeddings)[:, :, None]
        return self.ratio(nnx.gelu(hidden))[..., 0] + _PEAK_WEIGHT * summary[..., 0]
