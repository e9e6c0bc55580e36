"""Edge encoders of `dign_matching`, for its fully connected, directed region and phrase graphs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.layers import masking, pairs
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.recurrence import BiLSTM
from grounding_jax.models.batch import Batch
from grounding_jax.models.dign.matching.config import MatchingConfig
from grounding_jax.models.dign.matching.nodes import PhraseStates

Routing = Float[Array, "images motifs receivers senders"]
_PAIR_WIDTH = 16  # Small, since an image has about 10,000 region pairs.
# Each motif is initialised to favour one pair feature. With random initialisation, all motifs
# converge to the most frequent relation, left and right, and no other is learned.
_INITIAL_MOTIF_WEIGHTS = (
    *(
        (feature, sign * gain)
        for feature, gain in [(pairs.RIGHT, 2), (pairs.BELOW, 2), (pairs.LARGER, 5)]
        for sign in (-1, 1)
    ),
    (pairs.INSIDE, 4),
    (pairs.IOU, 7),
)
_MAX_RELATIVE_POSITION = 3  # Larger distances between phrases are clipped to this.
_ATTENTION_GAIN = 3  # BiLSTM states are small, and an edge must be able to select a single word.


class PhraseEdges(NamedTuple):
    pairs: Float[Array, "sentences receivers senders dim"]
    # Self-loops, from the words around one phrase, such as "on the left".
    loops: Float[Array, "sentences phrases dim"]
    mask: Bool[Array, "sentences receivers senders"]


class RegionRouter(nnx.Module):
    def __init__(self, config: MatchingConfig, rngs: nnx.Rngs) -> None:
        self.layout = nnx.Param(
            rngs.params.normal((pairs.FEATURE_WIDTH, _PAIR_WIDTH)) / pairs.FEATURE_WIDTH**0.5
        )
        self.ends = (
            Linear(config.width, 2 * _PAIR_WIDTH, rngs=rngs) if config.learned_edges else None
        )
        self.read = nnx.Param(rngs.params.normal((_PAIR_WIDTH, config.motifs)) / _PAIR_WIDTH)
        initial_weights = np.zeros((pairs.FEATURE_WIDTH, config.motifs), np.float32)
        for motif, (feature, gain) in enumerate(_INITIAL_MOTIF_WEIGHTS[: config.motifs]):
            initial_weights[feature, motif] = gain
        self.leanings = nnx.Param(jnp.asarray(initial_weights))

    def __call__(
        self, states: Float[Array, "images regions dim"], boxes: Float[Array, "images regions 4"]
    ) -> Routing:
        """Computes each region pair's distribution over the motifs (eq. M4).

        The regions are the trailing axes, so that a CPU vectorises along contiguous rows.
        """
        pair_features = pairs.compute_pair_features(boxes[:, :, None], boxes[:, None]).swapaxes(
            0, 1
        )
        hidden = _project_channels(self.layout[...], pair_features)
        if self.ends is not None:
            receiver, sender = jnp.split(self.ends(states).mT, 2, axis=1)
            hidden += jnp.tanh(receiver)[..., None] / 2 + jnp.tanh(sender)[:, :, None] / 2
        logits = _project_channels(self.read[...], nnx.relu(hidden)) + _project_channels(
            self.leanings[...], pair_features
        )
        return nnx.softmax(logits, axis=1)


def _project_channels(
    kernel: Float[Array, "inputs outputs"], x: Float[Array, "images inputs receivers senders"]
) -> Float[Array, "images outputs receivers senders"]:
    """Applies `kernel` per image. With a single product, XLA transposes `x` for the gradient."""
    kernels = jnp.broadcast_to(kernel.T, (len(x), *kernel.T.shape))
    return (kernels @ x.reshape(*x.shape[:2], -1)).reshape(len(x), -1, *x.shape[2:])


class PhraseEdgeEncoder(nnx.Module):
    def __init__(self, config: MatchingConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        self.lstm = BiLSTM(width, width // 2, rngs)
        state_width = width // 2 * 2
        self.relevance = Linear(state_width, 1, use_bias=False, rngs=rngs)
        self.between = Linear(state_width, 2 * width, use_bias=False, rngs=rngs)
        self.ends = Linear(width + state_width, 3 * width, rngs=rngs)
        self.order = Linear(2 * _MAX_RELATIVE_POSITION + 3, width, use_bias=False, rngs=rngs)

    def __call__(
        self, words: Float[Array, "sentences words dim"], phrases: PhraseStates, batch: Batch
    ) -> PhraseEdges:
        """Computes the edge features of eq. M5, from both phrases and the words between them."""
        states, _ = self.lstm(words, batch.words.mask)
        endpoint_features = self.ends(
            jnp.concatenate([phrases.states, phrases.noun_attention @ states], -1)
        )
        receiver, sender, loops = jnp.split(endpoint_features, 3, axis=-1)
        start, end = jnp.moveaxis(batch.phrases.word_range, -1, 0)
        word_index, mask = jnp.arange(words.shape[1]), batch.phrases.mask
        is_between = (end[:, :, None, None] <= word_index) & (word_index < start[:, None, :, None])
        relevance = _ATTENTION_GAIN * self.relevance(states)[:, None, None, :, 0]
        attention = masking.softmax(relevance, is_between)
        # Each direction has separate features: "A is left of B" constrains A and B differently.
        forward, backward = jnp.split(attention @ self.between(states)[:, None], 2, axis=-1)
        position = (mask[:, None] & (start[:, None] < start[:, :, None])).sum(-1)
        relative_position = (position[:, None] - position[:, :, None]).clip(
            -_MAX_RELATIVE_POSITION, _MAX_RELATIVE_POSITION
        )
        parser_relations = jnp.stack([batch.phrases.related, batch.phrases.related.mT], -1)
        order = self.order(
            jnp.concatenate(
                [
                    nnx.one_hot(
                        relative_position + _MAX_RELATIVE_POSITION, 2 * _MAX_RELATIVE_POSITION + 1
                    ),
                    parser_relations,
                ],
                -1,
            )
        )
        edges = receiver[:, :, None] + sender[:, None] + forward + backward.swapaxes(1, 2) + order
        is_pair = mask[:, :, None] & mask[:, None] & ~jnp.eye(mask.shape[1], dtype=bool)
        return PhraseEdges(nnx.relu(edges), nnx.relu(loops), is_pair)
