"""Gives each region of the last step its own probability of being a right answer (eq. B11, B12).

A belief sums to 1, so it cannot say that several things fit, or none. The verifier can. It only
watches the steps: no gradient flows back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import standardize_alignment
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.legacy.dga_beliefs.choice import Belief, graph_width
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.heads import evidence
from grounding_jax.models.legacy.dga_beliefs.heads.evidence import FAR_BEHIND, standardize_lead
from grounding_jax.models.legacy.dga_beliefs.reading import NAME, Reading
from grounding_jax.ops import boxes as box_ops

_NAME_WIDTH = 7  # The name's prompt in five ways, the belief, and the weakest anchor.
_WORD_LEVELS = 6  # Of a word and of its pair: in the region, in the photo, and beside objectness.
_WORD_WIDTH = 16  # There is a state for each word and region.
_FIRST_PENALTY_LOGIT = -4.0  # Before training, no word counts against a region.
_TINY = 1e-9


class Verdict(NamedTuple):
    logits: Float[Array, "sentences shortlist"]
    describes: Float[Array, " sentences"]  # The logit that some word says how the thing looks.
    # The verifier's addends of `logits`: its score, the belief, and then each word's penalty.
    terms: Float[Array, "sentences terms shortlist"]

    def averaged(self, logits: Float[Array, "sentences shortlist"]) -> "Verdict":
        """Returns the mean of its logits and others, where the words describe (eq. B21)."""
        mean = (self.logits + logits) / 2
        is_averaged = (self.describes > 0)[:, None]
        return self._replace(
            logits=jnp.where(is_averaged, mean, self.logits),
            terms=jnp.where(is_averaged[..., None], self.terms / 2, self.terms),
        )


class Verifier(nnx.Module):
    def __init__(self, config: BeliefConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        width, zeros, state = config.verifier, nnx.initializers.zeros, 2 * config.lstm_width
        self.from_evidence = Linear(evidence.WIDTH + _NAME_WIDTH, width, rngs=rngs)
        self.from_graph = Linear(graph_width(config), width, use_bias=False, rngs=rngs)
        self.modulate = Linear(config.attention_width, 2 * width + 1, kernel_init=zeros, rngs=rngs)
        self.hidden = Linear(2 * width, width, rngs=rngs)
        self.score = Linear(width, 1, kernel_init=zeros, rngs=rngs)
        self.from_word = Linear(state + 1, 2 * _WORD_WIDTH, rngs=rngs)
        self.from_levels = Linear(_WORD_LEVELS, _WORD_WIDTH, use_bias=False, rngs=rngs)
        self.penalty = Linear(_WORD_WIDTH, 1, kernel_init=zeros, rngs=rngs)
        self.word_kind = Linear(state + config.word_width, width, rngs=rngs)
        self.describes = Linear(width, 1, kernel_init=zeros, rngs=rngs)

    def __call__(self, batch: Batch, reading: Reading, beliefs: Sequence[Belief]) -> Verdict:
        reading, beliefs = jax.lax.stop_gradient((reading, list(beliefs)))
        last, is_word = beliefs[-1], batch.words.mask
        belief = masking.subtract_max(jnp.log(last.of_objects + _TINY), last.objects.mask).clip(
            FAR_BEHIND
        )
        known = [evidence.gather(batch, reading, last), _of_names(batch, reading, beliefs, belief)]
        seen = self.from_evidence(jnp.concatenate(known, -1))
        modulation, width = self.modulate(reading.control[:, -1])[:, None], seen.shape[-1]
        gain, shift, trust = jnp.split(modulation, [width, 2 * width], axis=-1)
        placed = (seen + self.from_graph(last.choice.graph)) * (1 + gain) + shift
        states = nnx.relu(self.hidden(nnx.relu(jnp.concatenate([seen, placed], -1))))
        # "The left dog" goes by the belief. In "dogs", how far one dog trails another says little.
        score, weighted_belief = self.score(states)[..., 0], nnx.sigmoid(trust[..., 0]) * belief

        words = jnp.concatenate([reading.states, reading.attention[:, -1, NAME, :, None]], -1)
        gain, shift = jnp.split(self.from_word(words)[:, :, None], 2, axis=-1)
        unmet = nnx.relu(self.from_levels(_of_words(batch, last)) * (1 + gain) + shift)
        penalties = nnx.softplus(self.penalty(unmet)[..., 0] + _FIRST_PENALTY_LOGIT)
        penalties = masking.zero_padding(penalties, is_word)
        logits = score + weighted_belief - penalties.sum(1)  # Eq. B11, eq. B12

        kinds = nnx.relu(self.word_kind(jnp.concatenate([reading.states, reading.embeddings], -1)))
        describes = self.describes(kinds)[..., 0].max(1, where=is_word, initial=FAR_BEHIND)
        terms = jnp.concatenate([score[:, None], weighted_belief[:, None], -penalties], 1)
        return Verdict(logits, describes, terms)


def _of_names(
    batch: Batch,
    reading: Reading,
    beliefs: Sequence[Belief],
    belief: Float[Array, "sentences shortlist"],
) -> Float[Array, "sentences shortlist name"]:
    """Says how well the target's name fits each region, and whether the anchors were found."""
    names = reading.mix(*evidence.of_prompts(batch).swapaxes(0, 1))[:, :, NAME]
    objects = beliefs[-1].objects
    fit, objectness = (objects.shortlisted(x) for x in (names[:, -1], evidence.objectness(batch)))
    best = fit.max(1, keepdims=True, where=objects.mask, initial=FAR_BEHIND)
    weakest = jnp.zeros(len(fit))
    for step, anchor in enumerate(beliefs[:-1]):
        found = (anchor.of_objects * anchor.objects.shortlisted(names[:, step])).sum(1)
        weakest = jnp.minimum(weakest, anchor.runs * found)
    parts = [
        standardize_alignment(fit),
        standardize_alignment(best),
        standardize_lead(fit - objectness),
        standardize_lead(fit - best),
        standardize_lead(objectness),
        standardize_lead(belief) / 2,
        standardize_alignment(weakest[:, None]),
    ]
    return jnp.stack(jnp.broadcast_arrays(*parts), -1)


def _of_words(batch: Batch, last: Belief) -> Float[Array, "sentences words shortlist levels"]:
    """Says how well each word fits anything inside each region, as a vest is inside its wearer."""
    boxes, is_region = batch.regions.boxes[batch.image], batch.regions.mask[batch.image]
    shared = box_ops.intersection(boxes[:, :, None], last.objects.boxes[:, None])
    inside = jnp.square(shared / (box_ops.area(boxes)[..., None] + _TINY))
    alignments = evidence.of_prompts(batch)
    odds = jnp.where(is_region[:, None, None], jnp.exp(alignments.clip(max=0)), 0)
    in_region, in_photo = odds @ inside[:, None], odds.sum(-1, keepdims=True)
    # As a share of the best noun's odds, which are high for a thing that is plainly something.
    shares = (
        odds * jnp.exp((alignments - evidence.objectness(batch)[:, None, None]).clip(max=0))
    ) @ inside[:, None]
    levels = [in_region, jnp.broadcast_to(in_photo, in_region.shape), shares]
    return standardize_alignment(jnp.moveaxis(jnp.log(jnp.concatenate(levels, 1) + _TINY), 1, -1))
