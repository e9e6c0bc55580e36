"""The reasoning steps of `dga_joint`: top-k nodes, edge messages, and node attention."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from grounding_jax.layers import masking, messages
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.scaling import exponentiate_margin, standardize_alignment
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.dga.joint.config import JointConfig
from grounding_jax.models.dga.joint.context import NodeLayer, build_context
from grounding_jax.models.dga.joint.image import ImageStates
from grounding_jax.models.dga.joint.layers import KeyValueProjection, Mlp, States
from grounding_jax.models.dga.joint.text import AnalyzerOutput
from grounding_jax.ops import boxes as box_ops

SENDER_STEPS = 2  # A step gets messages from this many earlier ones: "between" has two anchors.

_EVIDENCE_WIDTH = 4
_ANCHOR_WIDTH = messages.MESSAGE_WIDTH + 1  # Also the probability that the anchor is present.
_GRAPH_WIDTH = SENDER_STEPS * _ANCHOR_WIDTH + messages.RANKS_WIDTH


class StepOutput(NamedTuple):
    region_logits: Float[Array, "sentences regions"]  # They select the nodes.
    indices: Int[Array, "sentences nodes"]
    mask: Bool[Array, "sentences nodes"]
    boxes: Float[Array, "sentences nodes 4"]
    states: Float[Array, "sentences nodes dim"]
    match_logits: Float[Array, "sentences nodes"]  # That the node is of the step's category.
    logits: Float[Array, "sentences nodes"]  # That it is the object that the step refers to.
    gate: Float[Array, " sentences"]  # 1 if the text needs this step, and otherwise 0.

    @property
    def attention(self) -> Float[Array, "sentences nodes"]:
        return self.gate[:, None] * masking.softmax(self.logits, self.mask)

    def gather_nodes(
        self, values: Shaped[Array, "sentences regions"]
    ) -> Shaped[Array, "sentences nodes"]:
        return jnp.take_along_axis(values, self.indices, 1)

    def scatter_nodes(
        self, values: Float[Array, "sentences nodes *rest"], others: Float[Array, "..."]
    ) -> Float[Array, "sentences regions *rest"]:
        """Returns `others`, broadcast over the regions, with `values` at the nodes."""
        others = jnp.broadcast_to(others, (*self.region_logits.shape, *values.shape[2:]))
        return jax.vmap(lambda row, indices, x: row.at[indices].set(x, unique_indices=True))(
            others, self.indices, values
        )


class Reasoner(nnx.Module):
    """The steps share their weights, and the last one adds attention layers."""

    def __init__(self, config: JointConfig, rngs: nnx.Rngs) -> None:
        self.config, width, zeros = config, config.width, nnx.initializers.zeros
        self.select = Linear(width, width + 2, kernel_init=zeros, rngs=rngs)
        self.modulate_regions = Linear(width, 2 * width, kernel_init=zeros, rngs=rngs)
        self.from_evidence = Linear(_EVIDENCE_WIDTH, width, use_bias=False, rngs=rngs)
        self.entry_mlp = Mlp(config, rngs)
        self.match = Linear(width, 1, kernel_init=zeros, rngs=rngs)
        self.from_graph = Linear(_GRAPH_WIDTH, width, use_bias=False, rngs=rngs)
        self.modulate_graph = Linear(width, 2 * width, kernel_init=zeros, rngs=rngs)
        self.graph_mlp = Mlp(config, rngs)
        self.word_projection = KeyValueProjection(width, rngs)
        self.layers = nnx.List(NodeLayer(config, rngs) for _ in range(config.node_layers))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.score = Linear(width, 2, kernel_init=zeros, rngs=rngs)  # For an anchor, and a target.

    def __call__(
        self,
        text: AnalyzerOutput,
        image: ImageStates,
        is_detected: Bool[Array, " sentences"],
        training: TrainingContext | None,
    ) -> list[StepOutput]:
        """Runs the steps in order. `image` has a row for each sentence."""
        steps: list[StepOutput] = []
        for _ in range(self.config.steps):
            steps.append(self._run_step(text, image, is_detected, steps, training))
        return steps

    def _run_step(
        self,
        text: AnalyzerOutput,
        image: ImageStates,
        is_detected: Bool[Array, " sentences"],
        earlier_steps: Sequence[StepOutput],
        training: TrainingContext | None,
    ) -> StepOutput:
        config, step = self.config, len(earlier_steps)
        is_last = step == config.steps - 1
        control, category_logits = text.controls[:, step], text.category_logits[:, step]

        query, gain, shift = jnp.split(self.select(control), [config.width, config.width + 1], -1)
        similarity = (image.regions * query[:, None]).sum(-1) / config.width**0.5
        region_logits = (1 + gain) * category_logits + shift + similarity  # Eq. J8
        indices = masking.select_top_k_indices(
            region_logits, image.mask, config.target_nodes if is_last else config.anchor_nodes
        )
        mask = jnp.take_along_axis(image.mask, indices, 1)
        boxes = jnp.take_along_axis(image.boxes, indices[..., None], 1)

        logits = jnp.stack([category_logits, region_logits], 1)
        margins = exponentiate_margin(masking.subtract_max(logits, image.mask[:, None]))
        evidence = jnp.concatenate([standardize_alignment(logits), margins], 1).mT
        x = jnp.take_along_axis(image.regions, indices[..., None], 1)
        x = _modulate(x, self.modulate_regions(control)) + control[:, None]
        x += self.from_evidence(jnp.take_along_axis(evidence, indices[..., None], 1))
        x = self.entry_mlp(x, training)  # Eq. J9

        first_layers, last_layers = (self.layers[:1], self.layers[1:]) if is_last else ((), ())
        context = build_context(text, self.word_projection, image, indices)
        for layer in first_layers:
            x = layer(x, context, training)
        node_logits = jnp.take_along_axis(region_logits, indices, 1)
        match_logits = node_logits + self.match(x)[..., 0]
        graph = _compute_graph_features(boxes, match_logits, mask, is_detected, earlier_steps)
        x += _modulate(self.from_graph(graph), self.modulate_graph(control))
        x = self.graph_mlp(x, training)  # Eq. J10
        for layer in last_layers:
            x = layer(x, context, training)

        x = self.norm(x)
        return StepOutput(
            region_logits,
            indices,
            mask,
            boxes,
            states=x,
            match_logits=match_logits,
            logits=node_logits + self.score(x)[..., int(is_last)],  # Eq. J12
            gate=jnp.ones(len(x)) if is_last else _binarize_gate(text.gate_logits[:, step]),
        )


def _modulate(x: States, parameters: Float[Array, "sentences 2*dim"]) -> States:
    gain, shift = jnp.split(parameters[:, None], 2, axis=-1)
    return x * (1 + gain) + shift


def _binarize_gate(logits: Float[Array, " sentences"]) -> Float[Array, " sentences"]:
    """Returns 0 or 1, with the sigmoid's gradient (a straight-through estimator)."""
    probability = nnx.sigmoid(logits)
    return (logits > 0) + (probability - jax.lax.stop_gradient(probability))


def _compute_graph_features(
    boxes: Float[Array, "sentences nodes 4"],
    match_logits: Float[Array, "sentences nodes"],
    mask: Bool[Array, "sentences nodes"],
    is_detected: Bool[Array, " sentences"],
    earlier_steps: Sequence[StepOutput],
) -> Float[Array, "sentences nodes graph_dim"]:
    """Returns each node's messages from the latest steps, and its ranks among distinct peers."""
    features = []
    for sender in earlier_steps[::-1][:SENDER_STEPS]:
        presence = (sender.attention * nnx.sigmoid(sender.match_logits)).sum(-1)
        message = messages.compute_messages(boxes, sender.boxes, sender.attention)
        features.append(jnp.concatenate([message, (mask * presence[:, None])[..., None]], -1))
    features += [jnp.zeros((*mask.shape, _ANCHOR_WIDTH))] * (SENDER_STEPS - len(features))

    # An object is counted once, by its best box. User-supplied boxes are all distinct.
    overlaps = box_ops.iou(boxes[:, :, None], boxes[:, None]) > box_ops.MATCH_IOU_THRESHOLD
    is_outranked = mask[:, None] & (match_logits[:, None] > match_logits[..., None])
    is_duplicate = is_detected[:, None] & (overlaps & is_outranked).any(-1)
    is_peer = jnp.where(mask & ~is_duplicate, nnx.sigmoid(match_logits), 0)
    return jnp.concatenate([*features, messages.compute_ranks(boxes, is_peer, features[0])], -1)
