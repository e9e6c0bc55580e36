"""Logit term panel: each addend of the logit, for a phrase's best box and its runner-up."""

from collections.abc import Sequence

from grounding_jax.results import LogitTerm, Trace
from grounding_jax.visualization import margins
from grounding_jax.visualization.draw import Mark
from grounding_jax.visualization.panel import LOW_STRENGTH, Highlight, Panel, Table
from grounding_jax.visualization.ranking import PhraseRanking
from grounding_jax.visualization.wording import format_label, quote_spans

_SOURCE_NAMES = {
    "noun": "The detector's logit for the noun",
    "phrase": "The detector's logit for the phrase",
    "features": "The region's features",
    "word": "Other words",
    "link": "Other links",
    "attention": "The last step's attention",
    "crop": "Reranking",
    "head": "The final scoring layers",
}
_MIN_LISTED_LOGIT = 0.1  # Words and links with smaller terms share one row.
_FULL_BAR_MARGIN = 4  # In logits.
_NOTE = (
    "In brackets are a term's values for the best box and for its runner-up, which is dashed. They "
    "sum to each box's logit before calibration. The bar is their difference: blue favours the "
    "best box, and orange the runner-up."
)


def build_panels(
    title: str, text: str, trace: Trace, rankings: Sequence[PhraseRanking]
) -> list[Panel]:
    tables, marks, highlights = [], [], []
    for ranking in rankings if trace.terms else ():
        if not (runner_up := ranking.runner_up):
            continue
        best, rows = ranking.ranked_candidates[0], dict[str, tuple[float, float]]()
        for term, *logits in margins.compute_term_margins(trace, ranking.span, best, runner_up):
            is_listed = max(map(abs, logits)) >= _MIN_LISTED_LOGIT
            name = _format_term_name(text, trace, term) if is_listed else _SOURCE_NAMES[term.source]
            best_sum, runner_up_sum = rows.get(name, (0, 0))
            rows[name] = best_sum + logits[0], runner_up_sum + logits[1]
        table_rows = [
            (f"{name} ({best_logit:z.2f}, {runner_up_logit:z.2f})", best_logit - runner_up_logit)
            for name, (best_logit, runner_up_logit) in rows.items()
        ]
        table_rows.sort(key=lambda row: -row[1])
        tables.append(Table(quote_spans(text, ranking.span), table_rows, _FULL_BAR_MARGIN))
        strength, colour_index = 1 if ranking.predictions else LOW_STRENGTH, ranking.phrase_index
        marks += [
            Mark(best.box, format_label(text, ranking.span), colour_index, "best", strength),
            Mark(runner_up.box, "runner-up", colour_index, "next", LOW_STRENGTH),
        ]
        highlights.append(Highlight(ranking.span, strength, colour_index))
    summary = "What each part of the model adds to the best box's lead over its runner-up."
    return [Panel(title, summary, highlights, marks, tables=tables, note=_NOTE)] if tables else []


def _format_term_name(text: str, trace: Trace, term: LogitTerm) -> str:
    if term.source == "word" and term.index is not None:
        return f"The word {quote_spans(text, trace.words[term.index])}"
    if term.source == "link" and term.index is not None:
        return f"The link from {quote_spans(text, trace.phrases[term.index])}"
    return _SOURCE_NAMES[term.source]
