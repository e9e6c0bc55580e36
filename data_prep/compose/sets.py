"""Generates set queries: plurals and negatives, whose targets are all the matching objects.

The targets are correct only if a record's regions include every instance of each category that the
file labels.
"""

import collections
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from grounding_jax.formats.annotations import (
    AnnotatedMention,
    AnnotatedPhrase,
    AnnotatedSentence,
    Record,
)
from grounding_jax.text.nouns import pluralize

from . import layout, sentences
from .layout import Thing, Things
from .sentences import Segment
from .training_wording import REQUEST_PREFIX, VERB
from .wording import ORDINALS, Wording

_MIN_RECORDS_PER_LABEL = 3  # A rarer label may be a typo, so it is not queried.
# A plural is a fair test if its objects are few and large enough for a viewer to see at once.
_MAX_PLURAL_COUNT, _MIN_PLURAL_AREA = 6, 0.015
SIMILAR_CATEGORIES = [
    {*group.split(", ")}
    for group in (
        "cat, dog, bear, teddy bear",
        "horse, cow, sheep, dog",
        "horse, zebra, giraffe",
        "elephant, cow, bear",
        "car, truck, bus, train",
        "bicycle, motorcycle",
        "airplane, bird, kite",
        "fork, knife, spoon, scissors, toothbrush",
        "cup, bowl, wine glass, bottle, vase",
        "apple, orange, banana",
        "sandwich, hot dog, pizza, donut, cake",
        "chair, couch, bench, bed",
        "tv, laptop, microwave, oven",
        "cell phone, remote, mouse, keyboard",
        "backpack, handbag, suitcase",
        "skis, snowboard, skateboard, surfboard",
        "baseball bat, tennis racket",
        "frisbee, sports ball",
        "fire hydrant, parking meter, traffic light, stop sign",
        "toilet, sink",
    )
]
SIMILAR_COLOURS = [
    {"red", "orange", "pink", "brown"},
    {"blue", "purple"},
    {"yellow", "orange"},
    {"black", "gray", "brown"},
    {"white", "gray"},
    {"pink", "purple"},
]
# The sampling weight of each query type, among those that the image supports.
_QUERY_TYPE_WEIGHTS = {
    "all": 8,
    "absent": 6,
    "look_alike": 4,
    "colour": 3,
    "relation": 3,
    "too_few": 1,
}
_TOO_FEW_PROBABILITY = 0.15

# {x} and {xs} are the noun with its modifiers, and {a_x} also has an article.
_TRAINING_TEMPLATES = [
    *["{x}", "{xs}"] * 4,
    *["(the|all|all the|all of the|any|some) {xs}", "(every|each|any|the) {x}", "{a_x}"],
    f"(|{REQUEST_PREFIX} ){VERB} (the|all|all the|any) {{xs}}",
    f"{VERB} (every|each|the) {{x}}",
    "(where are the|are there any|which are the|can you find the|do you see any) {xs}(?|)",
    "(is there|do you see|find) {a_x}(?|)",
    "(a photo|a picture|an image) of {a_x}",  # The conventional prompt for a detector.
]
_HOLDOUT_TEMPLATES = [
    *["{x}", "{xs}"] * 2,  # The most common user queries, with no wording to hold out.
    "(every single|every last|each and every) {x}",
    "(whatever|the whole set of) {xs}",
    "(highlight|outline|track down) (all the|all visible) {xs}",
    "whereabouts are the {xs}?",
]


class SetQuery(NamedTuple):
    phrase_type: str  # The category that `evaluate` reports.
    label: str
    targets: Things
    peers: Things = ()  # All objects with this label.
    colour: str = ""
    relation: str = ""  # A key of `Wording.predicates`.
    anchor: Thing | None = None
    rank: int = 0


def collect_categories(records: Iterable[Record]) -> list[str]:
    """Returns the sufficiently frequent labels of `records`, any of which an image may lack."""
    labels_by_record = [
        layout.group_by_label(layout.extract_objects(record)).keys() for record in records
    ]
    counts = collections.Counter(label for labels in labels_by_record for label in labels)
    min_count = min(_MIN_RECORDS_PER_LABEL, max(counts.values(), default=0))
    return sorted(label for label, count in counts.items() if count >= min_count)


def sample_queries(
    objects: Things, categories: Sequence[str], count: int, rng: random.Random
) -> list[SetQuery]:
    """Returns up to `count` distinct queries about `objects` and the absent `categories`."""
    if not count:
        return []
    groups = layout.group_by_label(objects)
    absent = [label for label in categories if label not in groups]
    similar = {label for group in SIMILAR_CATEGORIES if group & groups.keys() for label in group}
    candidates = {
        "all": [
            SetQuery(_classify_plural(peers), label, peers, peers)
            for label, peers in groups.items()
        ],
        "absent": [SetQuery("absent", label, ()) for label in absent if label not in similar],
        "look_alike": [
            SetQuery("absent_look_alike", label, ()) for label in absent if label in similar
        ],
        "colour": [
            query for peers in groups.values() for query in _generate_colour_queries(peers, rng)
        ],
        "relation": list(_generate_relation_queries(groups, rng)),
        "too_few": [
            SetQuery("too_few", label, (), relation=f"counted_from_{side}", rank=len(peers) + 1)
            for label, peers in groups.items()
            for side in ("left", "right")
            if len(peers) + 1 < len(ORDINALS)
        ],
    }
    # Few images have a third instance. With more of these, "third" alone would imply "absent".
    candidates["too_few"] = [
        query for query in candidates["too_few"] if rng.random() < _TOO_FEW_PROBABILITY
    ]
    sampled: list[SetQuery] = []
    while len(sampled) < count and (
        available_types := [query_type for query_type, queries in candidates.items() if queries]
    ):
        [query_type] = rng.choices(
            available_types, [_QUERY_TYPE_WEIGHTS[query_type] for query_type in available_types]
        )
        sampled.append(candidates[query_type].pop(rng.randrange(len(candidates[query_type]))))
    return sampled


def render_query(
    query: SetQuery, wording: Wording, is_training: bool, rng: random.Random
) -> AnnotatedSentence:
    """Renders `query` as a sentence with one phrase, which is absent if there are no targets."""
    noun, prefix, suffix = sentences.sample_noun(query.label, wording, rng), "", []
    if query.colour and query.label == "person":
        suffix = [Segment(f" {rng.choice(('in', 'in', 'wearing'))} {query.colour}")]
    elif query.colour:
        prefix = f"{query.colour} "
    if query.relation:
        slots = {"the": [Segment("the ")], "nth": [Segment(rng.choice(ORDINALS[query.rank]))]}
        if query.anchor:
            slots["a"] = [Segment("the "), Segment(query.anchor.label, query.anchor)]
        suffix = [
            Segment(" "),
            *sentences.fill_template(wording.predicates[query.relation], slots, rng),
        ]
    article = sentences.add_article(prefix + noun).removesuffix(noun)
    slots = {
        "x": [Segment(prefix), Segment(noun, query), *suffix],
        "xs": [Segment(prefix), Segment(pluralize(noun), query), *suffix],
        "a_x": [Segment(article), Segment(noun, query), *suffix],
    }
    templates = (
        ["(the |){x}"] if query.rank else _TRAINING_TEMPLATES if is_training else _HOLDOUT_TEMPLATES
    )
    text, spans = sentences.join_segments(sentences.fill_template(templates, slots, rng))
    phrase = AnnotatedPhrase(span=(0, len(text)), types=[query.phrase_type], plain=not query.colour)
    phrase.bare_name = "" if query.colour or query.relation else query.label
    if not query.targets:
        phrase.absent = True
        return AnnotatedSentence(text=text, phrases=[phrase])
    phrase.boxes = [obj.pixels for obj in query.targets]
    largest = max(query.targets, key=lambda obj: obj.area)
    anchor_mentions = [(query.anchor, query.anchor, [query.anchor])] if query.anchor else []
    phrase.mentions = [
        AnnotatedMention(
            span=spans[referent], box=obj.pixels, peers=[peer.pixels for peer in peers]
        )
        for referent, obj, peers in [*anchor_mentions, (query, largest, query.peers)]
    ]
    return AnnotatedSentence(text=text, phrases=[phrase])


def _classify_plural(objects: Things) -> str:
    if len(objects) > _MAX_PLURAL_COUNT or min(obj.area for obj in objects) < _MIN_PLURAL_AREA:
        return "small_or_many"
    return "plural" if len(objects) > 1 else "only_one"


def _generate_colour_queries(peers: Things, rng: random.Random) -> Iterator[SetQuery]:
    """Yields a query for each colour of `peers`, and a negative with a dissimilar colour."""
    label, colours = peers[0].label, {obj.colour for obj in peers}
    if "" in colours:
        return
    for colour in sorted(colours):
        targets = tuple(obj for obj in peers if obj.colour == colour)
        yield SetQuery("by_colour", label, targets, peers, colour)
    similar_colours = colours.union(*(group for group in SIMILAR_COLOURS if group & colours))
    if wrong_colours := [colour for colour in layout.COLOURS if colour not in similar_colours]:
        yield SetQuery("wrong_colour", label, (), colour=rng.choice(wrong_colours))


def _generate_relation_queries(
    groups: dict[str, tuple[Thing, ...]], rng: random.Random
) -> Iterator[SetQuery]:
    """Yields a query for each category on one side of each anchor whose label is unique."""
    prominent_groups = [
        group for group in groups.values() if all(obj.is_prominent for obj in group)
    ]
    for anchor in (group[0] for group in prominent_groups if len(group) == 1):
        for peers in (group for group in prominent_groups if group[0] != anchor):
            side = rng.choice(("left", "right"))
            if (targets := layout.select_all_on_side(peers, anchor, side)) is not None:
                phrase_type = "by_relation" if targets else "false_relation"
                relation = f"anywhere_{side}_of"
                yield SetQuery(
                    phrase_type, peers[0].label, tuple(targets), peers, "", relation, anchor
                )
