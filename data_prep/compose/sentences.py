"""Renders expression specs through templates, and tracks the span of each object's noun."""

import random
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from grounding_jax.formats.annotations import AnnotatedMention, AnnotatedPhrase, AnnotatedSentence
from grounding_jax.text.nouns import pluralize
from grounding_jax.text.spans import Span

from .meanings import ExpressionSpec
from .wording import ORDINALS, Wording

_FORM_WEIGHTS = {"fragment": 3, "phrase": 3, "sentence": 1, "question": 2, "request": 2}
_SYNONYM_PROBABILITY = 0.3
GROUP_NOUNS = {"people", "men", "women", "children", "crowd", "team", "couple", "family", "group"}
_ALTERNATIVES_PATTERN = re.compile(r"\(([^()]*)\)")


class Segment(NamedTuple):
    """A substring of a sentence. A user's label is a segment, never parsed as a template."""

    text: str
    referent: Hashable = None  # What `text` refers to, if anything.


Segments = list[Segment]


def render_expression(
    spec: ExpressionSpec, wording: Wording, rng: random.Random
) -> AnnotatedSentence:
    """Renders `spec` as a sentence in a sampled form, with a mention for each object."""
    [form] = rng.choices(list(_FORM_WEIGHTS), list(_FORM_WEIGHTS.values()))
    renderer = _PhraseRenderer(wording, rng, use_articles=form != "fragment")
    if form in wording.clauses and spec.relation and rng.random() < 1 / 3:
        segments = renderer.render_structure(spec, wording.clauses[form])
    else:
        segments = wrap_noun_phrase(
            renderer.render_noun_phrase(spec, is_outermost=True), form, wording, rng
        )
    text, spans = join_segments(segments)
    mentions = [
        AnnotatedMention(
            span=spans[mentioned],
            box=mentioned.target.pixels,
            peers=[peer.pixels for peer in mentioned.peers],
        )
        for mentioned in _flatten_spec(spec)
    ]
    phrase = AnnotatedPhrase(
        span=(0, len(text)),
        boxes=[spec.target.pixels],
        region=spec.target.region,
        types=[spec.phrase_type, form],
        mentions=mentions,
        plain=True,
        bare_name="" if spec.relation else spec.target.label,
    )
    return AnnotatedSentence(text=text, phrases=[phrase])


def join_segments(segments: Segments) -> tuple[str, dict[Hashable, Span]]:
    """Returns the concatenated text, and the span of each referent in it."""
    spans, text = {}, ""
    for segment in segments:
        spans[segment.referent] = len(text), len(text) + len(segment.text)
        text += segment.text
    return text, spans


def sample_noun(label: str, wording: Wording, rng: random.Random) -> str:
    """Returns `label`, or with probability `_SYNONYM_PROBABILITY` one of its synonyms."""
    synonyms = wording.synonyms.get(label, [label])
    return rng.choice(synonyms) if rng.random() < _SYNONYM_PROBABILITY else label


def add_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def wrap_noun_phrase(
    noun_phrase: Segments, form: str, wording: Wording, rng: random.Random
) -> Segments:
    """Embeds `noun_phrase` in a sentence, question or request. Other forms leave it unchanged."""
    return fill_template(wording.frames.get(form, ["{it}"]), {"it": noun_phrase}, rng)


def _flatten_spec(spec: ExpressionSpec) -> list[ExpressionSpec]:
    """Lists `spec` and its anchors recursively, each after the anchors that it depends on."""
    return [*(nested for anchor in spec.anchors for nested in _flatten_spec(anchor)), spec]


class _PhraseRenderer:
    def __init__(self, wording: Wording, rng: random.Random, *, use_articles: bool) -> None:
        self._wording, self._rng = wording, rng
        self._article = [Segment("the ")] if use_articles else []

    def render_noun_phrase(self, spec: ExpressionSpec, *, is_outermost: bool = False) -> Segments:
        """Renders `spec`. Anchors use `plain_structures`, so that their words stay contiguous."""
        if not spec.relation:
            return [*self._article, Segment(self._sample_noun(spec), spec)]
        wording = self._wording
        if spec.negated:
            return self.render_structure(spec, wording.negations)
        return self.render_structure(
            spec, wording.structures if is_outermost else wording.plain_structures
        )

    def render_structure(self, spec: ExpressionSpec, structures: Sequence[str]) -> Segments:
        wording, rng, name = self._wording, self._rng, self._sample_noun(spec)
        slots = {
            "the": self._article,
            "x": [Segment(name, spec)],
            "xs": [Segment(pluralize(name), spec)],
            "nth": [Segment(rng.choice(ORDINALS[spec.rank]))],
            "not": [Segment("not ")] if spec.negated else [],
        }
        anchors = [self.render_noun_phrase(anchor) for anchor in spec.anchors]
        slots |= dict(zip("ab", anchors, strict=False))
        slots["predicate"] = fill_template(wording.predicates[spec.relation], slots, rng)
        if phrase_templates := wording.phrases.get(spec.relation):
            slots["phrase"] = fill_template(phrase_templates, slots, rng)
        usable_structures = [
            structure for structure in structures if phrase_templates or "{phrase}" not in structure
        ]
        return fill_template(usable_structures, slots, rng)

    def _sample_noun(self, spec: ExpressionSpec) -> str:
        return sample_noun(spec.target.label, self._wording, self._rng)


def fill_template(
    templates: Sequence[str], slots: Mapping[str, Segments], rng: random.Random
) -> Segments:
    """Samples a template and one alternative of each (a|b) in it, then fills its {slots}."""
    template = rng.choice(templates)
    # Alternatives may nest, and inner ones are resolved first.
    while _ALTERNATIVES_PATTERN.search(template):
        template = _ALTERNATIVES_PATTERN.sub(
            lambda match: rng.choice(match[1].split("|")), template
        )
    segments: Segments = []
    for index, part in enumerate(re.split(r"\{(\w+)\}", template)):
        segments += slots[part] if index % 2 else [Segment(part)]
    return segments
