"""The schema of `config.model` for `dign_matching`. configs/dign.py has the shipped values."""

from typing import Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from grounding_jax.config.schema import Fraction
from grounding_jax.models.heads.heads import HeadsConfig


class MatchingConfig(HeadsConfig):
    width: PositiveInt
    motifs: PositiveInt  # K
    layers: NonNegativeInt  # L
    dropout: Fraction
    interventions: Literal["both", "structure", "feature", "none"]
    # The probability of a feature intervention, if `interventions` is "both".
    feature_odds: Fraction
    geometry: bool = False  # A region's state includes its box.
    # Each phrase edge has a strength, predicted from the words between its phrases.
    gated_layers: bool = False
    learned_edges: bool = False  # The routing of a region pair also depends on the regions' states.
    soft_targets: bool = False  # Every positive region is a target.
    input_dropout: Fraction = 0.0
    box_voting: bool = False
    presence: NonNegativeInt = 0  # The width of the presence head. 0 disables it.

    @pydantic.model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.width % self.motifs:
            raise ValueError(f"width ({self.width}) must be a multiple of motifs ({self.motifs})")
        if self.presence and not self.second_look:
            raise ValueError("presence needs second_look")
        return self
