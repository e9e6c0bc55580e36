"""The attention layers of the last step, from each node to the words, patches and other nodes."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.layers import pairs
from grounding_jax.layers.scaling import standardize_alignment
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.dga.joint.config import JointConfig
from grounding_jax.models.dga.joint.image import ImageStates
from grounding_jax.models.dga.joint.layers import (
    EdgeAttention,
    KeyValueProjection,
    Mlp,
    Senders,
    States,
)
from grounding_jax.models.dga.joint.text import AnalyzerOutput
from grounding_jax.ops import boxes as box_ops

_WORD_EDGE_WIDTH, _PATCH_EDGE_WIDTH, _NODE_EDGE_WIDTH = 2, 5, 7
_MIN_SIDE = 0.05  # Added to a box's sides, so that a box smaller than a patch still reaches one.


class Context(NamedTuple):
    """What the nodes attend to. It is the same in every layer."""

    words: Senders
    patches: Senders
    node_mask: Bool[Array, "sentences nodes"]
    node_edges: Float[Array, "sentences features nodes nodes"]


def build_context(
    text: AnalyzerOutput,
    word_projection: KeyValueProjection,
    image: ImageStates,
    indices: Int[Array, "sentences nodes"],
) -> Context:
    """Returns the context of the regions at `indices`. `image` has a row for each sentence."""
    boxes = jnp.take_along_axis(image.boxes, indices[..., None], 1)
    alignment = jnp.take_along_axis(text.alignment, indices[:, None, None], -1).mT
    word_keys, word_values = word_projection(text.states)
    return Context(
        Senders(word_keys, word_values, text.mask, standardize_alignment(alignment) / 2),
        Senders(
            image.patch_keys,
            image.patch_values,
            (image.patch_boxes[..., :2] < 1).all(-1),  # False in a square input's padding.
            _compute_patch_edges(boxes, image.patch_boxes),
        ),
        jnp.take_along_axis(image.mask, indices, 1),
        _compute_node_edges(boxes),
    )


class NodeLayer(nnx.Module):
    def __init__(self, config: JointConfig, rngs: nnx.Rngs) -> None:
        self.words = EdgeAttention(config, _WORD_EDGE_WIDTH, rngs)
        self.patches = EdgeAttention(config, _PATCH_EDGE_WIDTH, rngs)
        self.projection = KeyValueProjection(config.width, rngs)
        self.nodes = EdgeAttention(config, _NODE_EDGE_WIDTH, rngs)
        self.mlp = Mlp(config, rngs)

    def __call__(self, x: States, context: Context, training: TrainingContext | None) -> States:
        """Computes eq. J11."""
        x = self.patches(self.words(x, context.words, training), context.patches, training)
        keys, values = self.projection(x)
        x = self.nodes(x, Senders(keys, values, context.node_mask, context.node_edges), training)
        return self.mlp(x, training)


def _compute_patch_edges(
    boxes: Float[Array, "sentences nodes 4"], patch_boxes: Float[Array, "sentences patches 4"]
) -> Float[Array, "sentences features nodes patches"]:
    """Returns whether a patch is inside a box, and its squashed offset from the box's centre."""
    box, patch = box_ops.xyxy_to_cxcywh(boxes)[:, :, None], box_ops.xyxy_to_cxcywh(patch_boxes)
    # The offsets are -1 and 1 at about the box's sides.
    u, v = (
        2 * (patch[:, None, :, axis] - box[..., axis]) / (box[..., axis + 2] + _MIN_SIDE)
        for axis in (0, 1)
    )
    inside = 1 / (1 + u**4 + v**4)
    u, v = (2 * offset / (1 + jnp.abs(offset)) for offset in (u, v))
    return jnp.stack([inside, u, v, u**2 / 2, v**2 / 2], 1)


def _compute_node_edges(
    boxes: Float[Array, "sentences nodes 4"],
) -> Float[Array, "sentences features nodes nodes"]:
    features = pairs.compute_pair_features(boxes[:, :, None], boxes[:, None])
    indices = [pairs.IOU, pairs.INSIDE, pairs.INSIDE + 1, pairs.RIGHT, pairs.BELOW, pairs.LARGER]
    return jnp.stack([features[index] for index in [*indices, pairs.DISTANCE]], 1)
