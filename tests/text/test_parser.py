"""The phrase and relation parser: inference, training and the FACTUAL converter."""

import json

import numpy as np
import pytest

from grounding_jax.text.parser import parser as parsers
from tests.conftest import read_jsonl, run_cli, run_cli_checked, run_converter, write_jsonl


@pytest.fixture(scope="module")
def parser():
    return parsers.load_parser(parsers.SHIPPED)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A man holds a dog.", "A man|a dog"),
        ("A MAN HOLDS A DOG", "A MAN|A DOG"),
        ("A large family eats dinner", "A large family|dinner"),
        ("a blue butterfly at a fruit stand", "a blue butterfly|a fruit stand"),
        (
            "Two smiling girls in red and white t-shirts are running on the grass",
            "Two smiling girls|red and white t-shirts|the grass",
        ),
        ("?!", ""),
    ],
)
def test_the_bundled_parser_extracts_phrases(parser, caption, expected):
    [parse] = parser([caption])
    assert "|".join(caption[start:end] for start, end in parse.decode_phrases()) == expected


def test_relations_are_decoded_for_arbitrary_phrase_spans(parser):
    [parse] = parser(["[a cat] on [the table] [!]"])
    assert parse.decode_relations([(12, 21), (24, 25), (1, 6)]) == [(2, 0)]


def test_constituents_start_at_phrases(parser):
    [parse] = parser(["the cup on the plate near the table"])
    assert parse.assign_constituents((0, 35)).tolist() == [0, 0, 0, 1, 1, 1, 2, 2]
    assert parse.assign_constituents((11, 35)).tolist() == [0, 0, 0, 1, 1]


def test_batched_parses_match_single_parses(parser):
    sentences = ["a dog", "a man in a hat and " * 9 + "a cat", "", "two birds on a wire"]
    for sentence, batched in zip(sentences, parser(sentences), strict=True):
        [expected], word_slice = parser([sentence]), slice(len(batched.words))
        assert expected.decode_phrases() == batched.decode_phrases()
        np.testing.assert_allclose(
            expected.links[word_slice, word_slice], batched.links[word_slice, word_slice], atol=1e-3
        )


def generate_sentences(count):
    """Yields synthetic records whose second phrase is the subject, unlike in English."""
    rng = np.random.default_rng(0)
    for index in range(count):
        first, second = rng.choice(["bok", "zim", "tal", "vex"], 2)
        phrases = [{"span": [0, 6]}, {"span": [10, 13]}]
        sentence = {"text": f"{first} ul ne {second}", "phrases": phrases, "relations": [[1, 0]]}
        yield {"split": "train" if index % 8 else "val", "sentences": [sentence]}


@pytest.mark.slow
def test_a_trained_parser_fits_synthetic_data(tmp_path):
    path, output_directory = (
        write_jsonl(tmp_path / "a.jsonl", generate_sentences(320)),
        tmp_path / "parser",
    )
    run_cli_checked("train-parser", path, "--out", output_directory, "--epochs", 8)
    evaluate_command = "evaluate-parser", path, "--split", "val"
    report = run_cli(*evaluate_command, "--parser", output_directory, "--json").json
    assert [(metrics["f1"], metrics["count"]) for metrics in report.values()] == [(1, 80), (1, 40)]
    assert run_cli(*evaluate_command, "--json").json["phrases"]["f1"] < 1
    [parse] = parsers.load_parser(str(output_directory))(["bok ul ne zim"])
    assert parse.decode_relations(parse.decode_phrases()) == [(1, 0)]
    assert "already exists" in run_cli("train-parser", path, "--out", output_directory).error
    assert "is not a parser" in run_cli(*evaluate_command, "--parser", tmp_path).error
    assert "no sentence of the split 'test'" in run_cli(*evaluate_command[:-1], "test").error


FACTUAL_CSV = """image_id,region_id,caption,scene_graph
7,1,two wooden boxes lie on a red and white rug,"( box , lie on , rug ) , ( box , is , wood ) , \
( rug , is , red ) , ( rug , is , white ) , ( rug , on , floor )"
8,2,sky,( sky )
"""


@pytest.mark.parametrize(
    "content",
    [FACTUAL_CSV, "\ufeff" + FACTUAL_CSV.replace("caption", "Caption").replace("\n", "\r\n\r\n")],
)
def test_factual_csv_converts_to_phrases_and_relations(tmp_path, content):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.csv").write_bytes(content.encode())
    result = run_converter("factual", "--source", tmp_path, "--out", tmp_path / "a.jsonl")
    assert "left out 1 pairs" in result.stderr
    records = read_jsonl(tmp_path / "a.jsonl")
    assert [record["split"] for record in records[::2]] == ["train", "val", "test"]
    [boxes_sentence], [sky_sentence] = (record["sentences"] for record in records[:2])
    phrase_texts = [
        boxes_sentence["text"][slice(*phrase["span"])] for phrase in boxes_sentence["phrases"]
    ]
    assert (phrase_texts, boxes_sentence["relations"]) == (
        ["two wooden boxes", "a red and white rug"],
        [[0, 1]],
    )
    assert json.dumps(sky_sentence["phrases"]) == '[{"span": [0, 3]}]'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FACTUAL_CSV.replace(",", ";"), "train.csv: needs the columns"),
        (FACTUAL_CSV + "9,3,a dog", "train.csv:4: not CSV"),
        (FACTUAL_CSV + '9,3,a dog,"( dog', "train.csv:4: not CSV"),
    ],
)
def test_an_invalid_factual_csv_is_rejected(tmp_path, content, message):
    (tmp_path / "train.csv").write_text(content)
    assert message in run_converter("factual", "--source", tmp_path, "--out", tmp_path / "a").error
