"""`Heads`, which builds and runs the refinement and presence heads that a config enables.

The papers' configs disable both.
"""

from typing import Annotated, NamedTuple, Self

from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from grounding_jax.io import validation
from grounding_jax.layers import masking
from grounding_jax.models.batch import Batch, InputSizes
from grounding_jax.models.heads import refinement
from grounding_jax.models.heads.presence import PresenceHead
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output


class HeadsConfig(validation.StrictModel):
    # The width of the refinement head. 0 disables it.
    second_look: Annotated[NonNegativeInt, Field(multiple_of=2)] = 0
    groups: bool = False  # The refinement head adds a candidate that spans several regions.
    # The presence head's prior odds that a phrase is absent from the image. 0 disables it.
    absent_odds: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _validate_groups(self) -> Self:
        if self.groups and not self.second_look:
            raise ValueError("groups needs second_look")
        return self


class HeadInputs(NamedTuple):
    """The input of the heads: a model's final states, logits and attention."""

    phrases: Float[Array, "sentences phrases dim"]
    regions: Float[Array, "sentences regions dim"]
    logits: Float[Array, "sentences phrases regions"]
    attention: dict[str, Array]


class Heads(nnx.Module):
    def __init__(self, config: HeadsConfig, sizes: InputSizes, dim: int, rngs: nnx.Rngs) -> None:
        width, odds = config.second_look, config.absent_odds
        self.absent_odds = odds
        self.refinement = (
            refinement.RefinementHead(dim, width, config.groups, rngs) if width else None
        )
        self.presence = PresenceHead(sizes, odds, rngs) if odds else None

    def __call__(self, batch: Batch, inputs: HeadInputs) -> Output:
        if self.refinement is None:
            output = Output(masking.softmax(inputs.logits, batch.candidates), inputs.logits)
        else:
            output = refinement.build_output(self.refinement(batch, *inputs[:3]))
        if self.presence is not None:
            output = output.replace(scores=output.scores * self.presence(batch))
        return output.replace(attention=inputs.attention)

    def loss(self, batch: Batch, inputs: HeadInputs) -> dict[str, LossTerm]:
        terms = {} if self.presence is None else self.presence.loss(batch)
        if self.refinement is not None:
            terms |= refinement.compute_loss(
                batch, self.refinement(batch, *inputs[:3]), self.absent_odds
            )
        return terms
