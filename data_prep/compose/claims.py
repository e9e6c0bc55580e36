"""Extracts claims about objects from captions, and tests which claims captions contradict.

Five captions do not mention everything. A claim is therefore contradicted only in an image with few
people, and only if the captions describe the same object differently, or omit an object that they
would normally mention.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence, Box, Record
from grounding_jax.text import spans
from grounding_jax.text.nouns import singularize

from .. import expressions
from .layout import COLOURS
from .sentences import GROUP_NOUNS
from .sets import SIMILAR_COLOURS

_MAX_PEOPLE = 4  # With more people, the captions omit some of them.
_MAX_PHRASE_WORDS = 4  # For a garment or a held object.
_PERSON_NOUNS = {"man", "woman", "boy", "girl", "child", "person", "lady", "guy", "baby", "worker"}
_CONNECTIVE_PATTERN = re.compile(
    r"(?:is )?(in|wearing|dressed in|with|holding|carrying|riding|playing)"
)
# These are often present without any caption mentioning them.
_OFTEN_UNMENTIONED_NOUNS = set(
    spans.split_words("""
    shirt tshirt top pant jean short trouser shoe sneaker boot sock clothe clothing outfit attire
    gear sweater sweatshirt jacket coat blouse sleeve object something item
    """)
)
# A caption that uses one noun of a group contradicts no other noun of that group.
_SIMILAR_NOUN_GROUPS = [
    set(spans.split_words(group))
    for group in (
        "hat cap helmet beanie hood hardhat bandanna turban scarf visor",
        "glass sunglass goggle eyeglass shade mask",
        "bag backpack purse handbag luggage suitcase pack",
        "bike bicycle motorcycle motorbike scooter cyclist biker bicyclist",
        "dress skirt gown robe costume uniform suit jersey apron vest",
        "swimsuit bikini trunk wetsuit suit",
        "guitar instrument banjo violin bass",
        "ball soccer football basketball baseball volleyball",
        "cup drink glass bottle beverage beer coffee",
        "phone cellphone camera",
    )
]
# Mutually exclusive actions, each with the words that indicate it.
_ACTIONS = {
    "sitting": "sit sits sitting seated riding rides ride",
    "standing": "stand stands standing walk walks walking",
    "running": "run runs running",
    "jumping": "jump jumps jumping leaps leaping air midair",
    "lying": "lie lies lying lay lays laying sleeping sleeps asleep",
    "swimming": "swim swims swimming water pool",
    "climbing": "climb climbs climbing",
}
ACTION_BY_WORD = {word: name for name, words in _ACTIONS.items() for word in words.split()}
COLOUR_BY_SHADE = {
    "grey": "gray",
    "silver": "gray",
    "dark": "black",
    "navy": "blue",
    "teal": "green",
    "tan": "brown",
    "beige": "brown",
    "gold": "yellow",
    "golden": "yellow",
    "maroon": "red",
}


class Claim(NamedTuple):
    phrase_type: str  # The category that `evaluate` reports.
    text: str
    box: Box
    subject: str  # The noun of the object in `box`.
    object_noun: str = ""  # The object that has the colour, or is worn or held.
    attribute: str = ""  # The colour, or the action.


class CaptionFacts(NamedTuple):
    """The words, colours and actions in all of an image's captions."""

    words: set[str]  # In the singular.
    colours: set[str]
    coloured_nouns: set[str]  # The nouns whose colour a caption states.
    actions: set[str]
    has_few_people: bool

    @classmethod
    def from_record(cls, record: Record) -> "CaptionFacts":
        caption_words = {
            word for caption in record.sentences for word in spans.split_words(caption.text)
        }
        phrases = [
            (phrase, _split_phrase_words(caption, phrase))
            for caption in record.sentences
            for phrase in caption.effective_phrases
        ]
        people = [(phrase, words) for phrase, words in phrases if "people" in phrase.types]
        is_crowd = any(
            len(phrase.boxes) < 1 + bool(GROUP_NOUNS & set(words)) for phrase, words in people
        )
        person_count = len({box for phrase, _ in people for box in phrase.boxes})
        return cls(
            words=set(map(singularize, caption_words)) | ({"person"} if people else set()),
            colours={COLOUR_BY_SHADE.get(word, word) for word in caption_words} & set(COLOURS),
            coloured_nouns={
                singularize(words[-1]) for _, words in phrases if set(words) & set(COLOURS)
            },
            actions={ACTION_BY_WORD[word] for word in caption_words & ACTION_BY_WORD.keys()},
            has_few_people=person_count <= _MAX_PEOPLE and not is_crowd,
        )

    def contradicts_claim(self, claim: Claim) -> bool:
        """Returns whether the captions contradict `claim`, and also mention its subject.

        Since the subject is present, only its appearance shows that the claim is false.
        """
        if not self.has_few_people or claim.subject not in self.words:
            return False
        if claim.phrase_type == "action":
            return bool(self.actions) and claim.attribute not in self.actions
        if claim.attribute:
            similar_colours = {claim.attribute}.union(
                *(group for group in SIMILAR_COLOURS if claim.attribute in group)
            )
            return claim.object_noun in self.coloured_nouns and not similar_colours & self.colours
        return not self.words & {claim.object_noun}.union(
            *(group for group in _SIMILAR_NOUN_GROUPS if claim.object_noun in group)
        )


def extract_claims(record: Record) -> Iterator[Claim]:
    for caption in record.sentences:
        phrases = caption.effective_phrases
        for phrase, following in zip(phrases, [*phrases[1:], None], strict=True):
            if len(phrase.boxes) == 1 and (words := _split_phrase_words(caption, phrase)):
                yield from _extract_phrase_claims(caption, phrase, words, following)


def extract_colour_claim(caption: AnnotatedSentence, phrase: AnnotatedPhrase) -> Claim | None:
    """Returns the colour claim of a phrase such as "a red car", or None."""
    words = _split_phrase_words(caption, phrase)
    is_object = len(phrase.boxes) == 1 and not {"people", "scene", "bodyparts"} & {*phrase.types}
    if not (is_object and (colour := _find_single_colour(words))):
        return None
    noun = singularize(words[-1])
    return Claim("colour", " ".join(words), phrase.boxes[0], noun, noun, colour)


def _extract_phrase_claims(
    caption: AnnotatedSentence,
    phrase: AnnotatedPhrase,
    words: list[str],
    following: AnnotatedPhrase | None,
) -> Iterator[Claim]:
    noun, box, phrase_types = singularize(words[-1]), phrase.boxes[0], set(phrase.types)
    if claim := extract_colour_claim(caption, phrase):
        yield claim
    if noun not in _PERSON_NOUNS and "animals" not in phrase_types:
        return
    following_text = spans.normalize_text(
        caption.text[phrase.span[1] : following.span[0] if following else None]
    )
    verb = "".join(following_text.removeprefix("is ").split()[:1])
    if verb in _ACTIONS:
        yield Claim("action", f"{noun} {verb}", box, noun, attribute=verb)
    connective = _CONNECTIVE_PATTERN.fullmatch(following_text)
    if not (connective and following and noun in _PERSON_NOUNS) or {
        "people",
        "scene",
        "bodyparts",
    } & {*following.types}:
        return
    object_words = _split_phrase_words(caption, following)
    if not 0 < len(object_words) <= _MAX_PHRASE_WORDS or object_words[-1] in (
        *COLOURS,
        *COLOUR_BY_SHADE,
    ):
        return
    text = f"{noun} {connective[1]} {spans.normalize_text(caption.text[slice(*following.span)])}"
    object_noun, is_worn = singularize(object_words[-1]), "clothing" in following.types
    if is_worn and (colour := _find_single_colour(object_words)):
        yield Claim("worn_colour", text, box, noun, object_noun, colour)
    if object_noun not in _OFTEN_UNMENTIONED_NOUNS and (is_worn or connective[1] != "in"):
        yield Claim("worn" if is_worn else "held", text, box, noun, object_noun)


def _split_phrase_words(caption: AnnotatedSentence, phrase: AnnotatedPhrase) -> list[str]:
    return spans.split_words(expressions.strip_determiner(caption, phrase))


def _find_single_colour(words: list[str]) -> str:
    """Returns the only colour of a short phrase, if it precedes the noun, or else ""."""
    colours = [word for word in words if word in COLOURS or word in COLOUR_BY_SHADE]
    is_unambiguous = (
        len(colours) == 1 and colours[0] != words[-1] and len(words) <= _MAX_PHRASE_WORDS
    )
    return colours[0] if is_unambiguous and colours[0] in COLOURS else ""
