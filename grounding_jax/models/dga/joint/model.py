"""`JointDga`: runs the analyzer, the image encoder and the steps, and builds the output."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.errors import GroundingError
from grounding_jax.layers import geometry
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.training import TrainingContext
from grounding_jax.models.base import Model, RowLengths
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.dga.joint import losses
from grounding_jax.models.dga.joint.config import JointConfig
from grounding_jax.models.dga.joint.image import ImageEncoder
from grounding_jax.models.dga.joint.steps import SENDER_STEPS, Reasoner, StepOutput
from grounding_jax.models.dga.joint.text import CATEGORY, LOCATION, Analyzer, AnalyzerOutput
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output
from grounding_jax.models.registry import register
from grounding_jax.results import Reasoning, Step

# A plural's box encloses the regions that reach this fraction of the top probability.
_MEMBER_FRACTION = 0.5


class _Forward(NamedTuple):
    text: AnalyzerOutput
    steps: list[StepOutput]
    logits: Float[Array, "sentences regions"]
    boxes: Float[Array, "sentences regions 4"]


@register("dga_joint")
class JointDga(Model):
    """Gives each region the probability that its box is a right answer to a text."""

    Config = JointConfig
    reads = "words"
    reads_word_pairs = True
    uses_ground_scores = True

    def __init__(self, config: JointConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        if not (sizes.alignment and sizes.visual and sizes.text and len(sizes.sets) == 1):
            raise GroundingError(
                "the model 'dga_joint' needs inputs.detector_logits, features.visual, a text "
                "encoder, and one of features.encoders as features.patches"
            )
        [(_, patch_width)] = sizes.sets
        self.analyzer = Analyzer(config, sizes, rngs)
        self.image = ImageEncoder(config, sizes.visual, patch_width, rngs)
        self.reasoner = Reasoner(config, rngs)
        self.offsets = Linear(config.width, 4, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, batch: Batch) -> Output:
        """Like `find`, except that the top box of a plural encloses all its objects."""
        batch = self.validate_batch(batch)
        forward = self._run_forward(batch, None)
        attention = forward.text.attention[:, -1, CATEGORY]
        is_plural = attention.sum(-1, where=batch.words.is_plural) > 0.5
        boxes = _enclose_members(forward, batch.candidates[:, 0], is_plural & batch.is_detected)
        return self._build_output(batch, forward._replace(boxes=boxes))

    def find(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        return self._build_output(batch, self._run_forward(batch, None))

    def loss(self, batch: Batch, training: TrainingContext) -> dict[str, LossTerm]:
        batch = self.validate_batch(batch)
        text, steps, _, boxes = self._run_forward(batch, training)
        return losses.compute_losses(batch, text, steps, boxes)

    @staticmethod
    def reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
        """Returns the steps that ran. A skipped step has no node attention, so sends nothing."""
        node_weights, steps = attention["nodes"][:, : lengths.regions], []
        for step in np.flatnonzero(attention["gates"]):
            word_weights = attention["words"][step, :, : lengths.words]
            sender_weights = node_weights[max(step - SENDER_STEPS, 0) : step].sum(0)
            steps.append(
                Step(
                    word_weights=word_weights.mean(0),
                    node_weights=node_weights[step],
                    edges=np.outer(attention["is_node"][step, : lengths.regions], sender_weights),
                    name_weights=word_weights[CATEGORY],
                    place_weights=word_weights[LOCATION],
                    matches=attention["matches"][step, : lengths.regions],
                )
            )
        return Reasoning(tuple(steps))

    def _run_forward(self, batch: Batch, training: TrainingContext | None) -> _Forward:
        text = self.analyzer(batch, training)
        image = jax.tree.map(lambda x: x[batch.image], self.image(batch, training))
        *_, last = steps = self.reasoner(text, image, batch.is_detected, training)
        node_boxes = geometry.refine_detected_boxes(
            last.boxes, self.offsets(last.states), batch.is_detected[:, None]
        )
        # A region that is not a node keeps its selection logit, which has the same meaning.
        logits = last.scatter_nodes(last.logits, last.region_logits)
        return _Forward(text, steps, logits, last.scatter_nodes(node_boxes, image.boxes))

    def _build_output(self, batch: Batch, forward: _Forward) -> Output:
        def scatter_steps(node_values: list[Array]) -> Float[Array, "sentences steps regions"]:
            pairs = zip(forward.steps, node_values, strict=True)
            return jnp.stack([step.scatter_nodes(x, jnp.zeros(())) for step, x in pairs], 1)

        attention = {
            "gates": jnp.stack([step.gate for step in forward.steps], 1),
            "words": forward.text.attention,
            "nodes": scatter_steps([step.attention for step in forward.steps]),
            "is_node": scatter_steps([1.0 * step.mask for step in forward.steps]),
            "matches": scatter_steps(
                [step.mask * nnx.sigmoid(step.match_logits) for step in forward.steps]
            ),
        }
        logits, boxes = forward.logits[:, None], forward.boxes[:, None]
        return self.output(
            batch, logits, scores=nnx.sigmoid(logits), boxes=boxes, attention=attention
        )


def _enclose_members(
    forward: _Forward, mask: Bool[Array, "sentences regions"], is_plural: Bool[Array, " sentences"]
) -> Float[Array, "sentences regions 4"]:
    scores = jnp.where(mask, nnx.sigmoid(forward.logits), 0)
    top_score = scores.max(-1, keepdims=True)
    is_member = (scores >= _MEMBER_FRACTION * top_score)[..., None]
    low = forward.boxes[..., :2].min(1, keepdims=True, where=is_member, initial=1)
    high = forward.boxes[..., 2:].max(1, keepdims=True, where=is_member, initial=0)
    is_enlarged = is_plural[:, None] & (scores == top_score)
    return jnp.where(is_enlarged[..., None], jnp.concatenate([low, high], -1), forward.boxes)
