"""The schema of `config.model` for DGA. configs/dga_paper.py has the paper's values."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from grounding_jax.config.schema import Fraction
from grounding_jax.models.heads.heads import HeadsConfig


class DgaConfig(HeadsConfig):
    steps: PositiveInt  # T. 1 disables dynamic reasoning, which gives the static DGA.
    guide: Literal["analyzer", "parser"]
    word_width: PositiveInt
    word_dropout: Fraction
    lstm_width: PositiveInt  # Per direction.
    attention_width: PositiveInt
    box_width: PositiveInt
    memory_width: PositiveInt  # Also the width of the joint space for matching.
    margin: PositiveFloat
    negatives: Literal["hardest", "violating"]

    # Scales the control projection of eq. 2, which otherwise grows until the tanh saturates.
    control_gain: PositiveFloat = 1.0
    # Scales the message matrix of eq. 12. The gates shrink messages to a tenth of a node's memory.
    message_gain: PositiveFloat = 1.0

    # Options that the paper does not have.
    loss: Literal["triplet", "cross_entropy"] = "triplet"
    temperature: PositiveFloat = 0.05  # Divides the cosines, for scores and the cross-entropy.
    ranks: bool = False  # Adds each region's rank by position and size among similar regions.
    visual_dropout: Fraction = 0.0
    # Uses BiLSTM states instead of word embeddings in eq. 4, eq. 5, eq. 6 and eq. 7.
    words_in_context: bool = False
    nonlinear: bool = False  # A ReLU layer in eq. 8, and a ReLU in eq. 12.
