"""Attention visualisation for researchers: panels of steps, reranking, motifs and logit terms."""

from collections.abc import Sequence

from grounding_jax.results import Trace
from grounding_jax.visualization.attention import check, motifs, steps, terms
from grounding_jax.visualization.panel import Panel
from grounding_jax.visualization.ranking import PhraseRanking
from grounding_jax.visualization.wording import format_label


def build_panels(
    text: str, trace_rankings: Sequence[tuple[Trace, list[PhraseRanking]]]
) -> list[Panel]:
    """Returns the panels of all traces, each given with the rankings of its phrases."""
    panels: list[Panel] = []
    for trace, rankings in trace_rankings:
        prefix = f"{format_label(text, trace.phrases[0])}: " * (len(trace_rankings) > 1)
        panels += steps.build_panels(prefix, text, trace, labeller := steps.RegionLabeller(trace))
        if trace.check:
            panels.append(
                check.build_reranking_panel(
                    f"{prefix}Closer look", text, trace, trace.check, labeller
                )
            )
        panels += motifs.build_panels(text, trace, rankings)
        panels += terms.build_panels(f"{prefix}Logit terms", text, trace, rankings)
    return panels
