"""The fields of `config.model`. configs/dga.py has the shipped values."""

from typing import Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from grounding_jax.config.schema import Fraction
from grounding_jax.io import validation


class BeliefConfig(validation.StrictModel):
    steps: PositiveInt  # The most. With 1 no thing is found from another.
    word_width: PositiveInt
    word_dropout: Fraction
    lstm_width: PositiveInt  # Of each direction.
    attention_width: PositiveInt
    box_width: PositiveInt  # Of a label's embedding.
    memory_width: PositiveInt  # Of a region's state.
    ranks: bool = False  # Tell each region where it stands among its like.
    visual_dropout: Fraction = 0.0
    words_in_context: bool = False  # A step reads its place from the BiLSTM's states.
    second_look: NonNegativeInt = 0  # The width of the layer that refines each box. 0 is off.
    verifier: NonNegativeInt = 0  # The width of the head that gives the scores. 0 is off.
    glance: NonNegativeInt = 0  # The width of the second opinion on a description. 0 is off.
    checker: NonNegativeInt = 0  # The width of the head that reads the closer look. 0 is off.
    namer: NonNegativeInt = 0  # The width of the head that scores a bare name. 0 is off.
    # Without the verifier, `ground` and `find` may each have a head. 0 is off.
    absent_odds: NonNegativeFloat = 0.0  # For the presence head, as in `HeadsConfig`.
    members: NonNegativeInt = 0  # The width of the head for `find`.
    members_see: bool = False  # That head also goes by the regions' states, and trains the steps.
    name_shift: float = 0.0  # Goes with `features.name_prompts`. Only `migrate` sets it.

    @pydantic.model_validator(mode="after")
    def _one_way_to_score(self) -> Self:
        if self.verifier and (self.members or self.members_see or self.absent_odds):
            raise ValueError(
                "the verifier does the work of members, members_see and absent_odds; turn those off"
            )
        if (self.checker or self.namer or self.glance) and not self.verifier:
            raise ValueError("checker, namer and glance need verifier")
        return self
