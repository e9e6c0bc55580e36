"""Request schemas, and the queries that return each phrase's predictions and alternatives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import pydantic

from grounding_jax.api.grounder import Grounder
from grounding_jax.errors import GroundingError
from grounding_jax.features.scene import Scene, Sentence
from grounding_jax.inference import class_queries, detection, engine
from grounding_jax.io import validation
from grounding_jax.results import Box, Grounding, Reasoning
from grounding_jax.text import spans
from grounding_jax.text.spans import Span
from grounding_jax.visualization.explanation import SetExplanation
from grounding_jax.visualization.ranking import MAX_ALTERNATIVES

TopK = Annotated[int, pydantic.Field(ge=1, le=100)]  # COCO's maximum detections per image.
MAX_EXEMPLARS = 32  # Each costs a pass over the image's boxes. With more, `teach` is better.


class GroundRequest(validation.StrictModel):
    text: str
    threshold: float | None = None
    masks: bool = False
    caption: bool = False
    top_k: TopK = 1


class ExemplarBox(validation.StrictModel):
    box: tuple[float, float, float, float]
    scene: str | None = None  # The key of its scene, if that is not the queried scene.


class FindRequest(validation.StrictModel):
    text: str = ""
    like: Annotated[tuple[ExemplarBox, ...], pydantic.Field(max_length=MAX_EXEMPLARS)] = ()
    threshold: float | None = None
    masks: bool = False
    top_k: TopK | None = None


class ExemplarError(GroundingError):
    """`find` rejected the exemplar at `index` of the request's `like`."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class PhraseResult(NamedTuple):
    label: str
    span: Span
    sentence: Sentence  # The model's input for this phrase.
    groundings: list[Grounding]
    # The next-best boxes. If `groundings` is empty, the first is the top-scoring box.
    alternatives: list[Grounding]
    match_count: int | None = None  # The number of boxes that `find` returned, before `top_k`.
    is_custom_class: bool = False


def validate_text(text: str) -> str:
    """Rejects text with no words, such as "???", for which a model returns any salient object."""
    if not spans.find_word_spans(spans.validate_text(text)):
        raise GroundingError("the text has no words; type what to find")
    return text


def run_ground_request(
    grounder: Grounder, scene: Scene, request: GroundRequest
) -> list[PhraseResult]:
    """Runs `grounder.ground`, and returns one result for each phrase of `request.text`."""
    engine.check_threshold(request.threshold)
    text, top_k = validate_text(request.text), request.top_k
    boxes = grounder.ground(scene, text, caption=request.caption, top_k=top_k + MAX_ALTERNATIVES)
    sentence, phrases = grounder._parse_sentence(text, request.caption), []
    for span in (phrase.span for phrase in sentence.phrases):
        ranked = [box for box in boxes if box.span == span]
        groundings = [box for box in ranked[:top_k] if box.score >= (request.threshold or 0)]
        alternatives = ranked[len(groundings) :][:MAX_ALTERNATIVES]
        phrases.append(PhraseResult(text[slice(*span)], span, sentence, groundings, alternatives))
    return phrases


def run_find_request(
    grounder: Grounder,
    scene: Scene,
    request: FindRequest,
    exemplars: Sequence[tuple[Scene, Box]] = (),
) -> list[PhraseResult]:
    """Runs `grounder.find`, and returns one result for each class name.

    Each name in a list, such as "cat, remote", is one phrase. So are `exemplars` with no text.
    """
    engine.check_threshold(threshold := request.threshold)
    text = None if exemplars and not request.text.strip() else validate_text(request.text)
    queries = (
        class_queries.parse_text_queries(text, grounder._engine.custom_detector)
        if text
        else [detection.EXEMPLAR_QUERY]
    )
    find_boxes = functools.partial(grounder.find, scene, text, like=exemplars or None)
    try:
        boxes = find_boxes(threshold=0)
    except GroundingError as error:
        for index, exemplar in enumerate(exemplars):
            if not _is_valid_exemplar(grounder, exemplar):
                raise ExemplarError(str(error), index) from error
        raise
    # Cross-class suppression applies only to boxes that reach `threshold`, so several classes need
    # a second call.
    thresholded_boxes = (
        [box for box in boxes if box.score >= threshold]
        if threshold is not None and len(queries) == 1
        else find_boxes(threshold=threshold)
    )
    phrases = []
    for query in queries:
        matches = [box for box in thresholded_boxes if box.span == query.span]
        non_matches = [box for box in boxes if box.span == query.span and box not in matches]
        groundings = matches[: request.top_k]
        alternatives = [*matches[len(groundings) :], *non_matches][:MAX_ALTERNATIVES]
        phrase = PhraseResult(
            query.label, query.span, query.sentence, groundings, alternatives, len(matches)
        )
        phrases.append(phrase._replace(is_custom_class=query.custom_class is not None))
    return phrases


def _is_valid_exemplar(grounder: Grounder, exemplar: tuple[Scene, Box]) -> bool:
    try:
        grounder.find(exemplar[0], like=[exemplar])
    except GroundingError:
        return False
    return True


def explain_find_results(
    grounder: Grounder,
    scene: Scene,
    text: str,
    phrases: list[PhraseResult],
    threshold: float | None,
) -> SetExplanation:
    """Traces each phrase of `find` separately, as it was queried, and maps its spans to `text`."""
    traces, default_thresholds = [], {}
    for phrase in phrases:
        explanation = grounder.explain(scene, phrase.sentence.text)
        [trace], offset = explanation.traces, phrase.span[0] - phrase.sentence.phrases[0].span[0]
        words = [(start + offset, end + offset) for start, end in trace.words]
        trace = dataclasses.replace(trace, phrases=[phrase.span], words=words)
        if phrase.is_custom_class:  # Its scores come from the fitted class, not from the words.
            trace = dataclasses.replace(trace, words=[], **Reasoning()._asdict())
        [default_thresholds[phrase.span]] = explanation.default_thresholds.values()
        traces.append(trace)
    groundings = [box for phrase in phrases for box in phrase.groundings]
    alternatives = [box for phrase in phrases for box in phrase.alternatives]
    return SetExplanation(
        text,
        groundings,
        traces,
        scene,
        explanation.model,
        threshold,
        alternatives,
        default_thresholds=default_thresholds,
    )
