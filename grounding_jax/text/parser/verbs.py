"""Trims a trailing verb that the parser has tagged as a noun, as in "a lion stand".

The parser was trained on captions in which "a fruit stand" is common, and "a lion" is rare.
"""

from grounding_jax.text import spans
from grounding_jax.text.spans import Span


def _make_word_set(text: str) -> set[str]:
    return set(spans.split_words(text))


# After any noun, these are verbs.
_VERBS = _make_word_set("""
    lie lay sit sleep graze eat look wait lean hang carry stare gaze roar sniff chew crouch
    kneel pose smile laugh talk relax wander roam
""")
# These also end compound nouns ("music stand", "bus stop"). After an animate noun they are verbs.
_AMBIGUOUS_VERBS = _make_word_set(
    "stand walk run rest play fly swim ride jump watch drink stop perch hold wear bark"
)
_ANIMATE_NOUNS = _make_word_set("""
    person people man men woman women boy girl child children kid baby lady guy animal dog puppy cat
    kitten horse pony donkey cow bull calf sheep lamb goat pig deer camel elephant giraffe zebra
    lion tiger leopard cheetah bear panda wolf fox monkey gorilla rabbit squirrel kangaroo rhino
    hippo bird duck goose geese swan chicken hen owl eagle parrot pigeon seagull penguin
""")
_INANIMATE_COMPOUNDS = {("hot", "dog")}
_DETERMINERS = _make_word_set("a an the his her its their this that one")
# A phrase after one of these is not a subject: "at a dog run" is a location.
_PREPOSITIONS = _make_word_set("at in on of to by near with from under behind beside into through")
# These adjectives precede "look", "smile" and "pose" when those are nouns.
_ADJECTIVES = _make_word_set(
    "big broad wide small happy sad funny silly serious warm angry puzzled yoga"
)


def trim_trailing_verb(caption: str, span: Span) -> Span:
    """Returns `span` without its last word, if that is a verb whose subject is the other words."""
    phrase, preceding_words = caption[slice(*span)], spans.split_words(caption[: span[0]])[-1:]
    words = spans.split_words(phrase)
    if (
        len(words) < 2
        or words[-2] in _DETERMINERS | _ADJECTIVES
        or _PREPOSITIONS & {*preceding_words}
    ):
        return span
    subject_forms, verb_forms = ({word, word.removesuffix("s")} for word in words[-2:])
    is_animate = subject_forms & _ANIMATE_NOUNS and tuple(words[-3:-1]) not in _INANIMATE_COMPOUNDS
    if verb_forms & _VERBS or (is_animate and verb_forms & _AMBIGUOUS_VERBS):
        return span[0], span[0] + spans.find_word_spans(phrase)[-2][1]
    return span
