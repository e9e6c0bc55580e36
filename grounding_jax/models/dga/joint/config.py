"""The config of `dga_joint`."""

from typing import Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from grounding_jax.config.schema import Fraction
from grounding_jax.io import validation


class JointConfig(validation.StrictModel):
    width: PositiveInt = 96
    heads: PositiveInt = 4
    text_layers: NonNegativeInt = 1
    node_layers: PositiveInt = 2  # Of the last step, which finds the target.
    steps: PositiveInt = 3  # All but the last find anchors, and a text may skip them.
    anchor_nodes: PositiveInt = 12  # The top k of each step but the last.
    target_nodes: PositiveInt = 24
    dropout: Fraction = 0.1
    feature_dropout: Fraction = 0.2  # Of the channels of the image encoders' features.

    @pydantic.model_validator(mode="after")
    def _check_heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self
