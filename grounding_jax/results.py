"""Result types of a query: predicted boxes (`Grounding`) and intermediate values (`Trace`)."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from grounding_jax.ops import masks
from grounding_jax.text.spans import Span

Box = tuple[float, float, float, float]  # x1, y1, x2, y2.


@dataclasses.dataclass(frozen=True)
class Grounding:
    """One predicted box for one phrase.

    Attributes:
        label: The phrase, verbatim from the input text.
        span: The phrase's character offsets in the text. The end is exclusive.
        box: x1, y1, x2, y2, in pixels.
        score: The confidence, from 0 to 1.
    """

    label: str
    span: Span
    box: Box
    score: float

    @property
    def mask(self) -> Bool[np.ndarray, "height width"] | None:
        """The object's segmentation mask if `find` was called with `masks=True`, else None."""
        return None


@dataclasses.dataclass(frozen=True)
class MaskedGrounding(Grounding):
    """A `Grounding` with a mask. It is a subclass so that the base fields match the JSON keys."""

    mask: Bool[np.ndarray, "height width"] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )


def serialize_grounding(grounding: Grounding) -> dict[str, Any]:
    """Returns the JSON fields of `grounding`, with its mask, if any, as COCO RLE."""
    fields = {
        "label": grounding.label,
        "span": grounding.span,
        "box": grounding.box,
        "score": grounding.score,
    }
    return fields if grounding.mask is None else fields | {"mask": masks.encode_rle(grounding.mask)}


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One step of reasoning over the region graph, as in DGA's Figure 3."""

    word_weights: Float[np.ndarray, " words"]  # Attention over words. Sums to 1.
    node_weights: Float[np.ndarray, " regions"]  # This step's attention to each region.
    # Message weights, which are zero in the first step. None if the model has no weight per edge.
    edges: Float[np.ndarray, "receivers senders"] | None = None
    # Set only by a step with the paper's gates.
    node_gates: Float[np.ndarray, " regions"] | None = None  # Cumulative sum of `node_weights`.
    # Cumulative gate of each relation type.
    edge_gates: dict[str, float] = dataclasses.field(default_factory=dict)
    # Edge types. Each completes "the receiver is ... the sender", or is "" for no edge.
    relations: Shaped[np.ndarray, "receivers senders"] | None = None
    # Set only by a step that attends to words by role. Each role's weights sum to 1.
    name_weights: Float[np.ndarray, " words"] | None = None  # Attention to category words.
    place_weights: Float[np.ndarray, " words"] | None = None  # Attention to location words.
    # Probability that each region is a whole object of the named category.
    matches: Float[np.ndarray, " regions"] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Motif:
    """One motif's routing weight on each edge, as in DIGN's Figures 4 and 5. Zero for non-edges."""

    phrase_routing: Float[np.ndarray, "layers phrases phrases"]
    region_routing: Float[np.ndarray, "layers regions regions"]
    is_matched: bool = False  # Whether boxes score higher where text and image motifs agree.


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """Reranking of the top regions, each of which was compared with each word."""

    name: int  # Index in `Trace.words` of the word that was selected as the category name.
    regions: Int[np.ndarray, " reranked"]
    odds_ratios: Float[np.ndarray, " reranked"]  # Odds after reranking / odds before.
    # Non-negative logit penalty of each word on each reranked region.
    objections: Float[np.ndarray, "reranked words"]


TermSource = Literal[
    "noun",  # The detector's logit for the phrase's noun, which is word `index`.
    "phrase",  # The detector's logit for the whole phrase.
    "features",  # A layer that scores the region's features and geometry against the phrase.
    "word",  # The penalty of word `index`.
    "link",  # The message from phrase `index`.
    "attention",  # The last step's node attention.
    "crop",  # Reranking.
    "head",  # All other scoring layers.
]


@dataclasses.dataclass(frozen=True, eq=False)
class LogitTerm:
    """One addend of a phrase's logits. Its terms sum to the logits, before calibration."""

    source: TermSource
    phrase_index: int  # Index in `Trace.phrases`.
    logits: Float[np.ndarray, " regions"]  # NaN for a candidate that this term did not score.
    index: int | None = None  # Index in `Trace.words` or `Trace.phrases`, depending on `source`.


class Reasoning(NamedTuple):
    """The model-specific fields of a `Trace`."""

    steps: tuple[Step, ...] = ()
    motifs: tuple[Motif, ...] = ()
    check: Check | None = None
    kind: range | None = None
    terms: tuple[LogitTerm, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """Intermediate values of one forward pass, over a whole caption or over one expression."""

    phrases: list[Span]
    words: list[Span]  # The words that the model processed individually.
    regions: Float[np.ndarray, "regions 4"]  # The graph's nodes, as pixel boxes.
    boxes: Float[np.ndarray, "phrases regions 4"]  # The final candidates, after any refinement.
    scores: Float[np.ndarray, "phrases regions"]
    steps: tuple[Step, ...]
    motifs: tuple[Motif, ...]
    check: Check | None = None
    # Indices in `words` of the category name, if the scores depend on that name alone.
    kind: range | None = None
    terms: tuple[LogitTerm, ...] = ()  # Empty if the model does not report its logits' addends.
    # The external detector's name, for each of the first regions. The others are the model's own.
    proposers: tuple[str, ...] = ()
