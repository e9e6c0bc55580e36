"""Generates negatives by copying a sentence to another image, for which it is false.

Each description occurs as a negative as often as a positive, so its text does not leak the label.
"""

import collections
import functools
import random
from collections.abc import Callable, Iterator, Sequence

from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence, Box, Record
from grounding_jax.text import spans
from grounding_jax.text.nouns import pluralize

from . import claims, layout, sentences
from .claims import CaptionFacts, Claim
from .held_out_wording import HOLDOUT_WORDING
from .sentences import Segment
from .training_wording import TRAINING_WORDING

_MAX_ATTEMPTS = 200  # Images sampled per text. A rare text may suit none of them.
# Most other training texts are positives. With one round, a model learns that a description is
# always true.
_TRAINING_ROUNDS = 4
_GENERIC_PERSON_PROBABILITY = 0.3  # Captions say "man" or "woman"; users often say "person".
_FORM_WEIGHTS = {"bare": 5, "article": 3, "request": 1, "question": 1}
_PERSON_NOUNS = spans.split_words("person man woman guy lady boy girl kid child player dude baby")

Sentences = list[AnnotatedSentence]


def generate_descriptions(records: Sequence[Record], count: int, seed: int) -> list[Sentences]:
    """Samples up to `count` claims per record, and copies each to other records as a negative.

    Returns the new sentences of each of `records`. A claim is kept only if a negative was added.
    """
    facts, generated = list(map(CaptionFacts.from_record, records)), [Sentences() for _ in records]
    add_negative, rng = _make_negative_adder(records, generated, seed), random.Random(seed)

    def is_contradicted(claim: Claim, index: int) -> bool:
        return facts[index].contradicts_claim(claim)

    for index, record in enumerate(records):
        claim_groups = collections.defaultdict[tuple[str, ...], dict[Box, Claim]](dict)
        for claim in claims.extract_claims(record) if facts[index].has_few_people else ():
            claim_groups[claim.phrase_type, claim.subject, claim.object_noun, claim.attribute][
                claim.box
            ] = claim
        for claims_by_box in rng.sample([*claim_groups.values()], min(count, len(claim_groups))):
            claim = _generalise_subject(next(iter(claims_by_box.values())), rng)
            sentence = _render_claim(claim, record.split == "train", rng)
            sentence.effective_phrases[0].boxes = list(claims_by_box)
            for _ in range(_TRAINING_ROUNDS if record.split == "train" else 1):
                if add_negative(
                    index, sentence, functools.partial(is_contradicted, claim), "false"
                ):
                    generated[index].append(sentence)
    return generated


def generate_category_negatives(
    records: Sequence[Record], count: int, seed: int
) -> list[Sentences]:
    """Returns, per record, sentences of other records about a category that its regions lack."""
    labels = [{obj.label for obj in layout.extract_objects(record)} for record in records]
    generated, rng = [Sentences() for _ in records], random.Random(seed)
    add_negative = _make_negative_adder(records, generated, seed)

    def is_absent(label: str, index: int) -> bool:
        return bool(labels[index]) and label not in labels[index]

    for index, record in enumerate(records):
        candidates = list(_iter_category_sentences(record))
        for sentence, label in rng.sample(candidates, min(count, len(candidates))):
            add_negative(index, sentence, functools.partial(is_absent, label), "absent")
    return generated


def _make_negative_adder(
    records: Sequence[Record], generated: list[Sentences], seed: int
) -> Callable[[int, AnnotatedSentence, Callable[[int], bool], str], bool]:
    """Returns a function that copies a sentence, marked absent, to a record where it `is_false`.

    That function samples records of the same split, appends to `generated`, and returns whether it
    found one.
    """
    rng, indices_by_split = random.Random(f"{seed} lending"), collections.defaultdict(list)
    for index, record in enumerate(records):
        indices_by_split[record.split].append(index)

    def add_negative(
        source_index: int, sentence: AnnotatedSentence, is_false: Callable[[int], bool], prefix: str
    ) -> bool:
        for target_index in rng.choices(
            indices_by_split[records[source_index].split], k=_MAX_ATTEMPTS
        ):
            if target_index != source_index and is_false(target_index):
                phrases = [
                    AnnotatedPhrase(
                        span=phrase.span,
                        types=[f"{prefix}_{[*phrase.types, 'written'][0]}"],
                        absent=True,
                        plain=phrase.plain,
                        bare_name=phrase.bare_name,
                    )
                    for phrase in sentence.effective_phrases
                ]
                generated[target_index].append(
                    AnnotatedSentence(text=sentence.text, phrases=phrases)
                )
                return True
        return False

    return add_negative


def _generalise_subject(claim: Claim, rng: random.Random) -> Claim:
    if claim.subject not in _PERSON_NOUNS or rng.random() > _GENERIC_PERSON_PROBABILITY:
        return claim
    return claim._replace(text=claim.text.replace(claim.subject, "person", 1), subject="person")


def _render_claim(claim: Claim, is_training: bool, rng: random.Random) -> AnnotatedSentence:
    [form], text = rng.choices(list(_FORM_WEIGHTS), list(_FORM_WEIGHTS.values())), claim.text
    if form == "article":
        text = rng.choice([f"the {text}", sentences.add_article(text)])
    elif form != "bare":
        wording = TRAINING_WORDING if is_training else HOLDOUT_WORDING
        text, _ = sentences.join_segments(
            sentences.wrap_noun_phrase([Segment(f"the {text}")], form, wording, rng)
        )
    phrase = AnnotatedPhrase(span=(0, len(text)), types=[claim.phrase_type])
    return AnnotatedSentence(text=text, phrases=[phrase])


def _iter_category_sentences(record: Record) -> Iterator[tuple[AnnotatedSentence, str]]:
    """Yields (sentence, label) where all targets have that label and the text names it.

    A sentence without the category, such as "left one", is never false for another image.
    """
    label_by_box = {obj.pixels: obj.label for obj in layout.extract_objects(record)}
    for sentence in record.sentences:
        labels = {
            label_by_box.get(box) for phrase in sentence.effective_phrases for box in phrase.boxes
        }
        if (
            len(labels) == 1
            and (label := labels.pop())
            and all(phrase.boxes for phrase in sentence.effective_phrases)
        ):
            names = [
                label,
                *TRAINING_WORDING.synonyms.get(label, ()),
                *_PERSON_NOUNS * (label == "person"),
            ]
            padded_text = f" {' '.join(spans.split_words(sentence.text))} "
            if any(
                f" {form} " in padded_text for name in names for form in (name, pluralize(name))
            ):
                yield sentence, label
