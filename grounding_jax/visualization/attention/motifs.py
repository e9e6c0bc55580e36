"""Motif panels for DIGN: each motif's highest routing weights, between phrases and regions."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float

from grounding_jax.models import spatial_relations
from grounding_jax.results import Box, Motif, Trace
from grounding_jax.visualization import wording
from grounding_jax.visualization.draw import WHITE_INDEX, Mark
from grounding_jax.visualization.panel import (
    ARROW_LEGEND,
    LOW_STRENGTH,
    MIN_DISPLAYED_WEIGHT,
    Highlight,
    Panel,
    Table,
    build_arrow,
    select_top_pairs,
    to_box_tuple,
)
from grounding_jax.visualization.ranking import PhraseRanking
from grounding_jax.visualization.wording import format_label, quote_spans

_MAX_LINKS = 4  # More would clutter the image. A table's heading gives the total.
# A motif is named after a relation whose mean weight reaches this multiple of the uniform weight.
_MIN_RATIO_TO_UNIFORM = 1.5
_MIN_RELATION_EDGES = 5  # With fewer edges in the image, a relation says little about a motif.


def build_panels(text: str, trace: Trace, rankings: Sequence[PhraseRanking]) -> list[Panel]:
    if not trace.motifs:
        return []
    builder = _MotifPanelBuilder(text, trace, rankings)
    return [
        builder.build_panel(motif_number, motif)
        for motif_number, motif in enumerate(trace.motifs, 1)
    ]


class _MotifPanelBuilder:
    """Builds the panels. All label a region with every phrase for which it is the prediction."""

    def __init__(self, text: str, trace: Trace, rankings: Sequence[PhraseRanking]) -> None:
        self._text, self._trace, self._rankings = text, trace, rankings
        self._uniform_weight = 1 / len(trace.motifs)
        self._rankings_by_region: dict[int, list[PhraseRanking]] = {}
        for ranking in (ranking for ranking in rankings if ranking.predictions):
            self._rankings_by_region.setdefault(ranking.predictions[0].region, []).append(ranking)
        self._is_edge = sum(motif.region_routing.sum(0) for motif in trace.motifs) > np.zeros(())
        self._relations = spatial_relations.classify_relations(trace.regions)
        is_predicted = np.isin(np.arange(len(trace.regions)), list(self._rankings_by_region))
        is_between_predictions = np.logical_and.outer(is_predicted, is_predicted) & self._is_edge
        # The paper's graph is sparse, and often has no edge between two predicted regions.
        self._is_displayed = (
            is_between_predictions
            if is_between_predictions.any()
            else np.logical_or.outer(is_predicted, is_predicted)
        )
        self._scope_text = "between" if is_between_predictions.any() else "that touch"

    def build_panel(self, motif_number: int, motif: Motif) -> Panel:
        phrase_routing, region_routing = motif.phrase_routing.mean(0), motif.region_routing.mean(0)
        displayed_routing = region_routing * self._is_displayed
        edges = select_top_pairs(displayed_routing, _MAX_LINKS)
        drawn_edges = [edge for edge in edges if displayed_routing[edge] >= self._uniform_weight]
        nodes = dict.fromkeys(
            [*self._rankings_by_region, *(end for edge in drawn_edges for end in edge)]
        )
        relation, mean_weight = self._find_dominant_relation(region_routing)
        preference_text = (
            f"links to a box that is {relation} the other: "
            f"its mean share of those is {mean_weight:.2f}"
            if relation
            else "no one way in which two boxes lie"
        )
        # The title must also describe the strongest link that the panel lists.
        is_named = any(self._describe_edge_relation(*edge) == relation for edge in drawn_edges[:1])
        strengths = np.maximum(phrase_routing.max(0), phrase_routing.max(1)).tolist()
        return Panel(
            title=f"Motif {motif_number}" + f": {relation}" * is_named,
            summary="A motif is a learned kind of link. "
            f"Over all pairs of regions in this photo, it favours {preference_text}.",
            note=f"The motifs share each link, and an even share is {self._uniform_weight:.2f}. "
            "Shares are means over the layers. "
            "Under a phrase is the largest share of any of its links. "
            f"Only links with at least an even share are drawn. {ARROW_LEGEND}",
            lit=[
                Highlight(ranking.span, strength, ranking.phrase_index, f"{strength:.2f}")
                for ranking, strength in zip(self._rankings, strengths, strict=True)
            ],
            marks=[mark for node in nodes for mark in self._build_node_marks(node)],
            arrows=[
                build_arrow(
                    self._get_node_box(sender),
                    self._get_node_box(receiver),
                    displayed_routing[receiver, sender],
                )
                for receiver, sender in drawn_edges
            ],
            tables=[
                _build_link_table("in the caption", phrase_routing, self._describe_phrase_link),
                _build_link_table(
                    f"{self._scope_text} the phrases' boxes",
                    displayed_routing,
                    self._describe_region_link,
                ),
            ],
        )

    def _find_dominant_relation(
        self, routing: Float[np.ndarray, "receivers senders"]
    ) -> tuple[str, float]:
        """Returns the relation with the highest mean weight for this motif, and that mean."""
        relation_masks: dict[str, Bool[np.ndarray, "receivers senders"]] = {
            relation: (self._relations == relation) & self._is_edge
            for relation in np.unique(self._relations)
        }
        mean_weights = [
            (float(routing[mask].mean()), str(relation))
            for relation, mask in relation_masks.items()
            if mask.sum() >= _MIN_RELATION_EDGES
        ]
        mean_weight, relation = max(mean_weights, default=(0, ""))
        return wording.format_relation(relation) * (
            mean_weight >= _MIN_RATIO_TO_UNIFORM * self._uniform_weight
        ), mean_weight

    def _describe_phrase_link(self, receiver: int, sender: int) -> str:
        sender_text, receiver_text = (
            quote_spans(self._text, self._trace.phrases[index]) for index in (sender, receiver)
        )
        return f"From {sender_text} to {receiver_text}"

    def _describe_edge_relation(self, receiver: int, sender: int) -> str:
        return wording.describe_relation(self._get_node_box(receiver), self._get_node_box(sender))

    def _describe_region_link(self, receiver: int, sender: int) -> str:
        relation = self._describe_edge_relation(receiver, sender)
        return (
            f"From {self._format_node_name(sender)} to {self._format_node_name(receiver)}, "
            f"which is {relation} it"
        )

    def _format_node_name(self, node: int) -> str:
        names = [
            quote_spans(self._text, ranking.span)
            for ranking in self._rankings_by_region.get(node, ())
        ]
        return wording.format_list(names) or f"region {node}"

    def _get_node_box(self, node: int) -> Box:
        if node in self._rankings_by_region:
            return self._rankings_by_region[node][0].predictions[0].box
        return to_box_tuple(self._trace.regions[node])

    def _build_node_marks(self, node: int) -> list[Mark]:
        names = [
            (format_label(self._text, ranking.span), ranking)
            for ranking in self._rankings_by_region.get(node, ())
        ]
        marks = [
            Mark(ranking.predictions[0].box, name, ranking.phrase_index, name)
            for name, ranking in names
        ]
        return marks or [
            Mark(
                self._get_node_box(node),
                self._format_node_name(node),
                WHITE_INDEX,
                str(node),
                LOW_STRENGTH,
            )
        ]


def _build_link_table(
    scope_text: str,
    routing: Float[np.ndarray, "receivers senders"],
    describe_link: Callable[[int, int], str],
) -> Table:
    links, link_count = (
        select_top_pairs(routing, _MAX_LINKS),
        (routing >= MIN_DISPLAYED_WEIGHT).sum(),
    )
    heading = (
        f"The {len(links)} strongest of its {link_count} links"
        if link_count > len(links)
        else "Its links"
    )
    return Table(
        f"{heading} {scope_text}", [(describe_link(*link), float(routing[link])) for link in links]
    )
