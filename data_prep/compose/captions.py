"""Generates captions about objects of one category, which only context distinguishes."""

import functools
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence

from . import layout, sentences
from .layout import Selector, Thing, Things
from .sentences import Segment, Segments
from .wording import HORIZONTAL_SIDES, Templates, Wording, expand_sides, format_alternatives

_SELECTORS: dict[str, Selector] = {
    **{side: functools.partial(layout.select_from_side, side=side) for side in layout.DIRECTIONS},
    "largest": functools.partial(layout.select_by_size, largest=True),
    "smallest": functools.partial(layout.select_by_size, largest=False),
    "front": functools.partial(layout.select_by_depth, front=True),
    "back": functools.partial(layout.select_by_depth, front=False),
}
_OPPOSITES = {"left": "right", "top": "bottom", "largest": "smallest", "front": "back"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_SAMPLED_RELATIONS = (*_SELECTORS, *["left", "right"] * 3)  # Far more frequent in real text.
_MAX_PEERS = 5
_MAX_ATTEMPTS = 4  # Per caption. Many samples have no unambiguous target.


class _CaptionTemplates(NamedTuple):
    """Caption templates. {a} and {b} are noun phrases, and {p} and {q} their predicates."""

    compared: Mapping[str, Templates]  # Keyed by the relation of {a} to {b}.
    both_located: Templates
    one_located: Templates  # {b} is the other of two.
    single: Templates


_POSE = format_alternatives("""
    is, is, stands, sits, is standing, is sitting, standing, sitting, walks, waits, rests, stays,
    lies, is seen, is shown, appears, poses, is placed, is located, that is, who is, plays, smiles
""")
_INTERACTION = format_alternatives("""
    and, and, with, next to, beside, near, looks at, is looking at, watches, faces, follows, meets,
    talks to, plays with, stands by, sits with, waits for, turns to, ignores, points at, chases
""")
_CONJUNCTION = "(and|and|, and|, while|while|with|,|but|as)"
_SUFFIX = "(||| .|.| outside| in the sun| in the picture| today| as well)"
_TRAINING_TEMPLATES = _CaptionTemplates(
    compared={
        **expand_sides(
            "SIDE",
            HORIZONTAL_SIDES,
            *[f"{{a}} ({_POSE} |)(to|to|on|at) the SIDE of {{b}}{_SUFFIX}"] * 2,
            f"{{a}} ({_POSE} |)(just |directly |further |a little |far |||)SIDE of {{b}}{_SUFFIX}",
            f"{{a}} ({_POSE} |)(on|to) the SIDE (side|hand side|-hand side) of {{b}}{_SUFFIX}",
            f"{{a}} ({_POSE} |)(more to the|farther|further to the) SIDE than {{b}}{_SUFFIX}",
            f"{{a}} (with|has|and) {{b}} (on|to|at) (its|their|the) OTHER{_SUFFIX}",
            # The side word between two nouns does not always describe the first.
            f"{{a}} (has|with|, with|who has) (on|to|at) (its|their) OTHER (side ||){{b}}{_SUFFIX}",
            f"{{a}} (, and|, while|and) (on|to|at) (its|their) OTHER {_POSE} {{b}}{_SUFFIX}",
            f"{{a}} , (on|to|at) whose OTHER {_POSE} {{b}}{_SUFFIX}",
            f"(to|on|To|On) the OTHER of {{a}} {_POSE} {{b}}{_SUFFIX}",
        ),
        "top": [f"{{a}} ({_POSE} |)(above|over|higher than|on top of) {{b}}{_SUFFIX}"],
        "bottom": [f"{{a}} ({_POSE} |)(below|under|beneath|lower than|underneath) {{b}}{_SUFFIX}"],
        "largest": [f"{{a}} (is |looks |that is |)(bigger|larger) than {{b}}{_SUFFIX}"],
        "smallest": [f"{{a}} (is |looks |that is |)(smaller|tinier) than {{b}}{_SUFFIX}"],
        "front": [f"{{a}} ({_POSE} |)(in front of|before|closer than|nearer than) {{b}}{_SUFFIX}"],
        "back": [f"{{a}} ({_POSE} |)(behind|in back of|farther away than|beyond) {{b}}{_SUFFIX}"],
    },
    both_located=[
        f"{{a}} ({_POSE} |){{p}} {_CONJUNCTION} {{b}} ({_POSE} |){{q}}{_SUFFIX}",
        f"{{a}} {{p}} {_INTERACTION} {{b}} {{q}}{_SUFFIX}",
    ],
    one_located=[
        f"{{a}} {{p}} {_INTERACTION} {{b}}{_SUFFIX}",
        f"{{b}} {_INTERACTION} {{a}} (that is |||){{p}}{_SUFFIX}",
    ],
    single=[
        f"{{a}} {{p}} {_POSE}{_SUFFIX}",
        f"{{a}} ({_POSE} |){{p}}{_SUFFIX}",
        "{p} , there is {a}",
    ],
)
_HOLDOUT_TEMPLATES = _CaptionTemplates(
    compared={
        **expand_sides(
            "SIDE",
            HORIZONTAL_SIDES,
            "{a} (positioned|situated|lingers) (off to|over on|toward) the SIDE of {b}",
            "{a} (can be found|remains) (one step|somewhat) to the SIDE of {b}",
            "{a} , flanked (over on|towards) its OTHER by {b}",
        ),
        "top": ["{a} (positioned|situated) (up above|further up than) {b}"],
        "bottom": ["{a} (positioned|situated) (down below|further down than) {b}"],
        "largest": ["{a} (seems|turns out) much (bigger|larger) in size than {b}"],
        "smallest": ["{a} (seems|turns out) much smaller in size than {b}"],
        "front": ["{a} (positioned|situated) (out in front of|nearer the lens than) {b}"],
        "back": ["{a} (positioned|situated) (some way behind|further back than) {b}"],
    },
    both_located=["{a} {p} , (whereas|together with) {b} {q}"],
    one_located=["{a} {p} (keeps company with|shares the scene with) {b}"],
    single=["{a} (lingers|can be found) {p}"],
)


def generate_captions(
    objects: Things, count: int, wording: Wording, is_training: bool, rng: random.Random
) -> Iterator[AnnotatedSentence]:
    """Yields up to `count` captions.

    A caption that mentions the only two objects of a category has the phrase type "two_alike".
    """
    peer_groups = [
        peers for peers in layout.group_by_label(objects).values() if 1 < len(peers) <= _MAX_PEERS
    ]
    templates = _TRAINING_TEMPLATES if is_training else _HOLDOUT_TEMPLATES
    for _ in range(count if peer_groups else 0):
        for _ in range(_MAX_ATTEMPTS):
            if caption := _sample_caption(rng.choice(peer_groups), wording, templates, rng):
                yield caption
                break


def _sample_caption(
    peers: Things, wording: Wording, templates: _CaptionTemplates, rng: random.Random
) -> AnnotatedSentence | None:
    relation = rng.choice(_SAMPLED_RELATIONS)
    first, second = (
        layout.select_target(_SELECTORS[name], peers) for name in (relation, _OPPOSITES[relation])
    )
    if not (first and second):
        return None
    # "On top of" and "under" do not apply to objects that are far apart horizontally.
    is_comparable = relation not in ("top", "bottom") or layout.is_vertically_aligned(first, second)
    forms = [templates.both_located, templates.single]
    if is_pair := len(peers) == 2:
        forms += [templates.one_located, *[templates.compared[relation]] * 4 * is_comparable]
    noun = sentences.sample_noun(first.label, wording, rng)
    article_slot = {"the": [Segment("the ")]}
    slots = {
        "a": [Segment(noun, first)],
        "b": [Segment(noun, second)],
        "p": sentences.fill_template(wording.predicates[relation], article_slot, rng),
        "q": sentences.fill_template(wording.predicates[_OPPOSITES[relation]], article_slot, rng),
    }
    form = rng.choice(forms)
    segments = _add_determiners(sentences.fill_template(form, slots, rng), rng)
    text, spans = sentences.join_segments(segments)
    mentioned = [segment.referent for segment in segments if isinstance(segment.referent, Thing)]
    phrase_types = ["two_alike" if is_pair and len(mentioned) == 2 else "placed"]
    phrase_types += ["compared"] if form is templates.compared[relation] else []
    phrases = [
        AnnotatedPhrase(span=spans[obj], boxes=[obj.pixels], region=obj.region, types=phrase_types)
        for obj in mentioned
    ]
    return AnnotatedSentence(text=text, phrases=phrases)


def _add_determiners(segments: Segments, rng: random.Random) -> Segments:
    """Prefixes each noun with a determiner that does not reveal which object it refers to."""
    determiners, updated = ["a", "a", "the", "the", "one"], []
    for segment in segments:
        if segment.referent:
            determiner, determiners = rng.choice(determiners), ["a", "the", "another"]
            noun_phrase = (
                sentences.add_article(segment.text)
                if determiner == "a"
                else f"{determiner} {segment.text}"
            )
            segment = segment._replace(text=noun_phrase)
        updated.append(segment)
    return updated
