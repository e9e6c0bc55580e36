"""Result panels of the narrative: each phrase's answer, its runner-up, and why that lost."""

from collections.abc import Sequence

from grounding_jax.results import Trace
from grounding_jax.visualization.draw import WHITE_INDEX, Mark
from grounding_jax.visualization.narrative import reasons
from grounding_jax.visualization.panel import LOW_STRENGTH, MIN_DISPLAYED_WEIGHT, Highlight, Panel
from grounding_jax.visualization.ranking import PhraseRanking
from grounding_jax.visualization.wording import format_label, format_list, quote_spans

# A runner-up with this fraction of the top score is reported as a tie, with no reason given.
_TIE_RATIO = 0.95

TracedPhrase = tuple[Trace, PhraseRanking]


def build_panels(text: str, phrases: Sequence[TracedPhrase], max_phrases: int) -> list[Panel]:
    """Returns one panel for a single phrase, or else an overview and a panel for each phrase."""
    if len(phrases) == 1:
        [(trace, ranking)] = phrases
        title = "The answer" if ranking.predictions else "Not found"
        return [_build_phrase_panel(title, text, trace, ranking)]
    closest_call = max(
        (phrase for phrase in phrases if phrase[1].predictions and phrase[1].alternatives),
        key=lambda phrase: _compute_runner_up_ratio(phrase[1]),
        default=None,
    )
    return [
        _build_overview_panel(text, [ranking for _, ranking in phrases], closest_call),
        *(
            _build_phrase_panel(format_label(text, phrase[1].span), text, *phrase)
            for phrase in phrases[:max_phrases]
            if phrase is not closest_call
        ),
    ]


def build_prediction_marks(text: str, ranking: PhraseRanking) -> list[Mark]:
    """Returns solid marks for the predictions, or else a dashed one for the best guess."""
    label, colour_index = format_label(text, ranking.span), ranking.phrase_index
    return [
        Mark(box, f"{label} {score:.2f}", colour_index, f"{score:.2f}")
        for box, score, *_ in ranking.predictions
    ] or [
        Mark(box, f"best guess {score:.2f}", colour_index, "guess", LOW_STRENGTH)
        for box, score, *_ in ranking.alternatives[:1]
    ]


def _build_overview_panel(
    text: str, rankings: Sequence[PhraseRanking], closest_call: TracedPhrase | None
) -> Panel:
    def format_scored_phrase(ranking: PhraseRanking) -> str:
        count_text = f"{len(ranking.predictions)} boxes, up to " * (len(ranking.predictions) > 1)
        if ranking.predictions:
            score_text = f" ({count_text}{ranking.predictions[0].score:.2f})"
        else:
            score_text = "".join(f" (a guess, {x.score:.2f})" for x in ranking.alternatives[:1])
        return quote_spans(text, ranking.span) + score_text

    detected_text, missing_text = (
        format_list([format_scored_phrase(x) for x in rankings if bool(x.predictions) == is_found])
        for is_found in (True, False)
    )
    sentences = [f"It found {detected_text}."] * bool(detected_text)
    sentences += [f"It did not find {missing_text}."] * bool(missing_text)
    paragraphs = [" ".join(sentences)]
    marks = [mark for ranking in rankings for mark in build_prediction_marks(text, ranking)]
    if closest_call:
        paragraphs.append(
            f"The closest call is {quote_spans(text, closest_call[1].span)}. "
            f"{_describe_runner_up(text, *closest_call)}"
        )
        marks += _build_runner_up_marks(closest_call[1])
    highlights = list(map(_build_highlight, rankings))
    return Panel("The answer", "\n".join(paragraphs), highlights, marks, spotlight=False)


def _build_phrase_panel(title: str, text: str, trace: Trace, ranking: PhraseRanking) -> Panel:
    paragraphs = [
        f"{_describe_result(text, trace, ranking)} {_describe_proposer(trace, ranking)}".strip(),
        _describe_runner_up(text, trace, ranking),
    ]
    marks = [*build_prediction_marks(text, ranking), *_build_runner_up_marks(ranking)]
    return Panel(title, "\n".join(filter(None, paragraphs)), [_build_highlight(ranking)], marks)


def _describe_result(text: str, trace: Trace, ranking: PhraseRanking) -> str:
    predictions, threshold_text = ranking.predictions, f"the threshold of {ranking.threshold:.2f}"
    if len(predictions) > 1:
        return (
            f"These {len(predictions)} boxes reach {threshold_text}, "
            f"with scores from {predictions[-1].score:.2f} to {predictions[0].score:.2f}."
        )
    if predictions:
        return f"The solid box is its answer, with a score of {predictions[0].score:.2f}."
    if not ranking.alternatives:
        return "It found no box."
    guess = ranking.alternatives[0]
    if guess.score >= ranking.threshold:  # Only suppression across classes rejects such a box.
        return f"Its best box scores {guess.score:.2f}, but went to another phrase."
    margin_text = "just " * (f"{guess.score:.2f}" == f"{ranking.threshold:.2f}")
    return (
        f"It has only a best guess, which scores {guess.score:.2f}, {margin_text}under "
        f"{threshold_text}. {reasons.explain_low_score(text, trace, ranking.span, guess)}"
    ).strip()


def _describe_proposer(trace: Trace, ranking: PhraseRanking) -> str:
    """Names the detector of the best box, if an external one supplied any region."""
    if not (trace.proposers and ranking.ranked_candidates):
        return ""
    if (region := ranking.ranked_candidates[0].region) < len(trace.proposers):
        return f"The detector “{trace.proposers[region]}” proposed the best box."
    return "The model's own detector proposed the best box."


def _describe_runner_up(text: str, trace: Trace, ranking: PhraseRanking) -> str:
    if not (runner_up := ranking.runner_up):
        return ""
    best = ranking.ranked_candidates[0]
    threshold_text = ", so it fits too" * (0 < ranking.threshold <= runner_up.score)
    reason = (
        "The two are as good as tied."
        if runner_up.score >= _TIE_RATIO * best.score
        else reasons.explain_runner_up(text, trace, ranking.span, best, runner_up)
    )
    return f"The runner-up scores {runner_up.score:.2f}{threshold_text}. {reason}"


def _compute_runner_up_ratio(ranking: PhraseRanking) -> float:
    return ranking.alternatives[0].score / max(ranking.predictions[0].score, MIN_DISPLAYED_WEIGHT)


def _build_runner_up_marks(ranking: PhraseRanking) -> list[Mark]:
    if not (runner_up := ranking.runner_up):
        return []
    label = f"runner-up {runner_up.score:.2f}"
    return [Mark(runner_up.box, label, WHITE_INDEX, "runner-up", LOW_STRENGTH)]


def _build_highlight(ranking: PhraseRanking) -> Highlight:
    return Highlight(ranking.span, 1 if ranking.predictions else LOW_STRENGTH, ranking.phrase_index)
