"""The closer look: checks each word against a crop of each finalist (eq. B13, B14).

A whole phrase fits a crop well if most of its words do, so a woman in an orange suit passes for
one in a blue suit. Here one word that does not fit is enough to count against a region.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.errors import GroundingError
from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import Standardizer
from grounding_jax.layers.training import TrainingContext, dropout
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.heads.translator import CROPS
from grounding_jax.models.legacy.dga_beliefs.heads.verifier import Verdict
from grounding_jax.models.legacy.dga_beliefs.objects import Objects
from grounding_jax.models.legacy.dga_beliefs.reading import NAME, Reading
from grounding_jax.models.losses import LossTerm
from grounding_jax.ops import boxes as box_ops
from grounding_jax.ops.nms import NO_BOX, non_maximum_suppression

_LEAST_LOGIT = -3.2  # A region whose probability is under 4% is not worth a crop.
_HOPELESS_LOGIT = -8.0  # How much lower a logit is says nothing more.
# The phrase's fit to the crop and to what is unusual in it, how usual that is, and the objections.
_LEVELS = 4
# Each level, how far it is behind the best finalist's, and the best; then the six in `_known`.
_EVIDENCE_WIDTH = 3 * _LEVELS + 6
_WORD_LEVELS = 3  # A word's fit, how far that is behind the best finalist's, and its strength.
_WORD_WIDTH = 16  # There is a state for each word and finalist.
_WORD_DROPOUT = 0.2
_FIRST_OBJECTION_LOGIT = -3.0  # Before training, a word hardly counts against a crop.
# The spreads of a crop's product with a phrase's direction, and with a word's of length 1.
_PHRASE_SPREAD, _WORD_SPREAD = 0.02, 0.04
_WEAKEST_WORD = 0.05  # A word whose direction is shorter than this has nothing to show in a crop.
_standardize_usualness = Standardizer(mean=0.6, std=0.1)  # A product with the kind's mean.
_standardize_logit = Standardizer(mean=-2, std=3)


class Check(NamedTuple):
    change: Float[Array, "sentences shortlist"]  # What the look adds to the logits.
    objections: Float[Array, "sentences finalists words"]  # What each word takes off them.
    unusual: LossTerm  # The loss that teaches what is usual.


def finalists(
    batch: Batch, objects: Objects, verdict: Verdict, count: int
) -> Int[Array, "sentences 1 finalists"]:
    """Asks for the best distinct regions, unless the words say only what and where."""
    is_wanted = objects.mask & (verdict.logits > _LEAST_LOGIT) & (verdict.describes > 0)[:, None]
    max_iou = jnp.where(batch.is_detected, box_ops.MATCH_IOU_THRESHOLD, jnp.inf)
    suppress = jax.vmap(non_maximum_suppression, in_axes=(0, 0, 0, 0, None))
    places = suppress(objects.boxes, verdict.logits, is_wanted, max_iou, count)[:, :count]
    return jnp.where(places == NO_BOX, NO_BOX, jnp.take_along_axis(objects.regions, places, 1))[
        :, None
    ]


class Checker(nnx.Module):
    def __init__(self, config: BeliefConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        width, zeros = config.checker, nnx.initializers.zeros
        if not sizes.text:
            raise GroundingError("model.checker needs inputs.text from an encoder")
        self.dropout = _WORD_DROPOUT if config.word_dropout else 0
        self.kind = Linear(config.word_width, width, rngs=rngs)
        self.usual_crop = Linear(width, sizes.width(CROPS), kernel_init=zeros, rngs=rngs)
        self.from_word = Linear(sizes.text, width, rngs=rngs)
        self.modulate = Linear(width, 2 * _WORD_WIDTH, rngs=rngs)
        self.from_levels = Linear(_WORD_LEVELS, _WORD_WIDTH, rngs=rngs)
        self.objection = Linear(_WORD_WIDTH, 1, rngs=rngs)
        self.from_evidence = Linear(_EVIDENCE_WIDTH, width, rngs=rngs)
        self.from_place = Linear(config.attention_width, 1, kernel_init=zeros, rngs=rngs)
        self.weigh = Linear(_EVIDENCE_WIDTH, 1, kernel_init=zeros, rngs=rngs)
        self.score = Linear(width, 1, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(
        self,
        batch: Batch,
        reading: Reading,
        directions: Float[Array, "sentences words dim"],
        objects: Objects,
        verdict: Verdict,
        training: TrainingContext | None,
    ) -> Check:
        """Where no region had a closer look, the verdict stands."""
        reading, objects, logits = jax.lax.stop_gradient((reading, objects, verdict.logits))
        phrases = batch.phrases.take((slice(None), 0))
        assert phrases.finalists is not None
        is_seen = (phrases.finalists != NO_BOX) & phrases.mask[:, None]
        crops = masking.zero_padding(phrases.crops[CROPS], is_seen)

        # Any clear crop of the right kind fits its words well. So the usual one is taken off.
        kind = nnx.relu(self.kind(reading.attention[:, -1:, NAME] @ reading.embeddings))
        usual = crops.shape[-1] ** -0.5 * self.usual_crop(kind)  # A unit vector's entries are so.
        unusual = LossTerm.from_values(jnp.square(crops - usual).sum(-1), is_seen)
        usual = jax.lax.stop_gradient(usual)

        objections = self._objections(batch, crops - usual, is_seen, directions, training)
        count = batch.words.mask.sum(1).clip(1)[:, None, None]
        phrase = directions.sum(1, keepdims=True) / jnp.sqrt(count)
        levels = [
            (crops * phrase).sum(-1) / _PHRASE_SPREAD,
            ((crops - usual) * phrase).sum(-1) / _PHRASE_SPREAD,
            _standardize_usualness((crops * usual).sum(-1)),
            -objections.sum(-1),
        ]
        boxes = batch.regions.boxes[batch.image[:, None], phrases.finalists]
        known = _known(jnp.stack(levels, -1), is_seen, boxes, objects, logits)
        change = self.weigh(known) + self.score(nnx.relu(self.from_evidence(known)))
        change += known[..., _LEVELS - 1, None]  # The objections count as they are, too.
        # A crop shows how a thing looks, and not where it is. So some texts leave it less to say.
        change *= 2 * nnx.sigmoid(self.from_place(reading.control[:, -1:]))  # Eq. B14
        return Check(is_seen.any(1, keepdims=True) * change[..., 0], objections, unusual)

    def _objections(
        self,
        batch: Batch,
        crops: Float[Array, "sentences finalists dim"],
        is_seen: Bool[Array, "sentences finalists"],
        directions: Float[Array, "sentences words dim"],
        training: TrainingContext | None,
    ) -> Float[Array, "sentences finalists words"]:
        """Eq. B13. How much a poor fit matters depends on the word: "the" fits nothing."""
        strength = jnp.sqrt(jnp.square(directions).sum(-1) + _WEAKEST_WORD**2)[:, None]
        fit = crops @ directions.mT / (strength * _WORD_SPREAD)
        behind = masking.subtract_max(fit.mT, is_seen[:, None]).mT
        levels = jnp.stack(jnp.broadcast_arrays(fit, behind, strength), -1)

        embeddings = batch.words.embeddings
        assert embeddings is not None
        embeddings = masking.l2_normalize(embeddings) * embeddings.shape[-1] ** 0.5
        words = nnx.relu(self.from_word(dropout(embeddings, self.dropout, training)))
        gain, shift = jnp.split(self.modulate(words)[:, None], 2, axis=-1)
        states = nnx.relu(self.from_levels(levels) * (1 + gain) + shift)
        objections = nnx.softplus(self.objection(states)[..., 0] + _FIRST_OBJECTION_LOGIT)
        return jnp.where(is_seen[..., None] & batch.words.mask[:, None], objections, 0)


def _known(
    levels: Float[Array, "sentences finalists levels"],
    is_seen: Bool[Array, "sentences finalists"],
    boxes: Float[Array, "sentences finalists 4"],
    objects: Objects,
    logits: Float[Array, "sentences shortlist"],
) -> Float[Array, "sentences shortlist evidence"]:
    """A region shares in the look at the finalist that it overlaps most."""
    overlap = is_seen[:, None] * box_ops.iou(objects.boxes[:, :, None], boxes[:, None])
    nearest, share = (
        overlap.argmax(-1, keepdims=True),
        geometry.compute_same_object_probability(overlap.max(-1, keepdims=True)),
    )
    best = jnp.where(is_seen[..., None], levels, masking.MASKED_LOGIT).max(1, keepdims=True)
    best = jnp.where(is_seen.any(1)[:, None, None], best, 0)
    seen = jnp.take_along_axis(levels, nearest, 1)
    others = [
        share[..., 0],
        jnp.square(overlap.max(-1)),
        _standardize_logit(logits.clip(_HOPELESS_LOGIT)),
        _standardize_logit(masking.subtract_max(logits, objects.mask).clip(_HOPELESS_LOGIT)),
        jnp.sqrt(box_ops.area(objects.boxes) + 1e-6),  # A small crop is blurred.
        is_seen.mean(1, keepdims=True),
    ]
    parts = [share * seen, share * (seen - best), jnp.broadcast_to(best, seen.shape)]
    return jnp.concatenate([*parts, jnp.stack(jnp.broadcast_arrays(*others), -1)], -1)
