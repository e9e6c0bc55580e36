"""The schema of `config.model` for DIGN. configs/dign_paper.py has the paper's values."""

from typing import Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from grounding_jax.config.schema import Fraction
from grounding_jax.models.heads.heads import HeadsConfig


class DignConfig(HeadsConfig):
    width: PositiveInt
    graph: Literal["disentangled", "attention", "none"]
    motifs: PositiveInt  # K
    layers: NonNegativeInt  # L
    symmetric_edges: bool
    dropout: Fraction
    fusion: Literal["transformer", "mlp"]
    heads: PositiveInt
    feedforward: PositiveInt
    interventions: Literal["both", "structure", "feature", "none"]
    # Delta: the probability of a feature intervention, if `interventions` is "both".
    feature_odds: Fraction
    temperature: PositiveFloat  # Tau

    # The departures from the paper that docs/reference/dign.md lists.
    similarity: Literal["cosine", "dot"]
    independence: Literal["squared_pearson", "pearson", "distance"]
    independence_weight: NonNegativeFloat
    reduction: Literal["mean", "sum"]
    skip_unreachable: bool

    # Options that the paper does not have.
    geometry: bool = False
    gated_layers: bool = False
    learned_edges: bool = False
    soft_targets: bool = False
    input_dropout: Fraction = 0.0

    @pydantic.model_validator(mode="after")
    def _validate_width(self) -> Self:
        for name in ("motifs", "heads"):
            if self.width % getattr(self, name):
                raise ValueError(
                    f"width ({self.width}) must be a multiple of {name} ({getattr(self, name)})"
                )
        return self
