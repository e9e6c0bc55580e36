"""The zero-shot baseline, which scores each phrase-region pair by the detector's logit alone."""

import jax

from grounding_jax.models.base import Model
from grounding_jax.models.batch import Batch
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register


@register("zero_shot")
class ZeroShot(Model):
    def __call__(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        alignment = batch.phrase_alignment
        assert alignment is not None
        return self.output(batch, alignment, scores=jax.nn.sigmoid(alignment))
