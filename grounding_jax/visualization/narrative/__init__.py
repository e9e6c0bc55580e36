"""Narrative explanation: describes a model's reasoning in plain sentences, each with an image."""

from collections.abc import Sequence

from grounding_jax.results import Trace
from grounding_jax.visualization.narrative import links, outcome, steps
from grounding_jax.visualization.panel import Panel
from grounding_jax.visualization.ranking import PhraseRanking

# The overview and the attention panels cover all phrases and traces.
_MAX_NARRATED_PHRASES, _MAX_NARRATED_TRACES = 8, 3


def build_panels(
    text: str, trace_rankings: Sequence[tuple[Trace, list[PhraseRanking]]]
) -> list[Panel]:
    """Returns the results, and then the reasoning of each trace, given with its rankings."""
    phrases = [(trace, ranking) for trace, rankings in trace_rankings for ranking in rankings]
    panels = outcome.build_panels(text, phrases, _MAX_NARRATED_PHRASES)
    for trace, rankings in trace_rankings[:_MAX_NARRATED_TRACES]:
        if len(rankings) > 1:
            panels += links.build_panels(text, trace, rankings)
        else:
            panels += steps.build_panels(text, trace, rankings[0])
    return panels
