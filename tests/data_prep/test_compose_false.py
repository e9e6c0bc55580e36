"""Generated negatives: each text matches another image and cannot match its assigned image."""

import collections
import re

import pytest

from tests.data_prep.test_compose import make_random_record, run_compose

ATTRIBUTES = [
    ("red", "sitting", "guitar"),
    ("pink", "standing", "banjo"),
    ("green", "jumping", "kite"),
    ("white", "sitting", "shovel"),
]


def build_caption(text, *phrases):
    spans = [re.search(words, text).span() for words, *_ in phrases]
    annotated_phrases = [
        {"span": span, "types": [category], "boxes": [box]}
        for span, (_, category, box) in zip(spans, phrases, strict=True)
    ]
    return {"text": text, "phrases": annotated_phrases}


def build_captioned_record(record_id, person_count=1):
    colour, action, object_name = ATTRIBUTES[record_id % len(ATTRIBUTES)]
    man_box, shirt_box, object_box = [10, 10, 50, 90], [15, 20, 45, 50], [50, 40, 70, 60]
    others = [
        build_caption("A boy", ("A boy", "people", [n, 0, 9 + n, 9]))
        for n in range(person_count - 1)
    ]
    sentences = [
        build_caption(
            f"A man in a {colour} shirt",
            ("A man", "people", man_box),
            (f"a {colour} shirt", "clothing", shirt_box),
        ),
        build_caption(f"A man is {action}", ("A man", "people", man_box)),
        build_caption(
            f"A man holding a {object_name}",
            ("A man", "people", man_box),
            (f"a {object_name}", "other", object_box),
        ),
    ]
    return {
        "id": record_id,
        "split": "train",
        "width": 99,
        "height": 99,
        "sentences": sentences + others,
    }


def select_texts(records, *, absent):
    return [
        (record, sentence["text"])
        for record in records
        for sentence in record["sentences"]
        if sentence["phrases"][0].get("absent", False) == absent
    ]


@pytest.fixture(scope="module")
def description_records(tmp_path_factory):
    records = [*map(build_captioned_record, range(40)), build_captioned_record(40, person_count=6)]
    options = "--count", 0, "--sets", 0, "--descriptions", 9
    return run_compose(tmp_path_factory.mktemp("described"), records, *options)


def test_positive_and_negative_texts_have_same_distribution(description_records):
    positives, negatives = (
        collections.Counter(text for _, text in select_texts(description_records, absent=absent))
        for absent in (False, True)
    )
    assert positives == negatives and positives.total() == 40 * 4 * 4  # Images, claims and rounds.


def test_plausible_description_is_never_negative(description_records):
    similar_words = {"red": "pink", "pink": "red", "guitar": "banjo", "banjo": "guitar"}
    for record, text in select_texts(description_records, absent=True):
        attributes = ATTRIBUTES[record["id"] % len(ATTRIBUTES)]
        assert not {*attributes, *map(similar_words.get, attributes)} & set(
            re.findall(r"\w+", text)
        ), text
        assert record["id"] != 40  # Some of its six people have no description.


def test_borrowed_sentence_names_category_absent_from_image(tmp_path):
    categories = ["cat", "bus"]
    records = [make_random_record(n, "train", [categories[n % 2]]) for n in range(30)]
    output_records = run_compose(tmp_path, records, "--count", 6, "--sets", 0, "--borrowed", 3)
    positives, negatives = (
        {text for _, text in select_texts(output_records, absent=False)},
        select_texts(output_records, absent=True),
    )
    assert len(negatives) > 20
    for record, text in negatives:
        assert text in positives and record["regions"][0]["label"] not in re.findall(r"\w+", text)
