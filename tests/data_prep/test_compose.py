"""Generated referring expressions, checked against independently computed box geometry."""

import collections
import itertools
import json
import math
import re

import numpy as np
import pytest

from data_prep.compose import captions
from data_prep.compose.held_out_wording import HOLDOUT_WORDING
from data_prep.compose.training_wording import TRAINING_WORDING
from tests.conftest import read_jsonl, run_cli, run_cli_checked, run_converter, write_jsonl

LABELS = ["cup", "cup", "cup", "cup", "dog", "bus", "lamp", "plate", "plate"]


def make_random_record(seed, split="train", labels=LABELS):
    rng = np.random.default_rng(seed)
    low = rng.uniform(0, [500, 200], (len(labels), 2))
    boxes = np.c_[low, low + rng.uniform(30, 200, low.shape)].round().tolist()
    regions = [{"box": box, "label": label} for box, label in zip(boxes, labels, strict=True)]
    frame = {"id": seed, "split": split, "width": 700, "height": 400}
    return frame | {"regions": regions, "sentences": [{"text": "my own"}]}


def run_compose(tmp_path, records, *options):
    path, output_path = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
    options = options if "--sets" in options else ("--sets", 0, *options)
    result = run_converter("compose", "--annotations", path, "--out", output_path, *options)
    assert result.exit_code == 0, result.stderr
    return read_jsonl(output_path)


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    records = [make_random_record(seed, "val" if seed % 3 else "train") for seed in range(300)]
    output_records = run_compose(tmp_path_factory.mktemp("composed"), records)
    return [
        (record, s["text"], *s["phrases"]) for record in output_records for s in record["sentences"]
    ]


def compute_centre(box):
    return np.add(box[:2], box[2:]) / 2


def iter_expressions(sentences, category, mention_count):
    """Yields the text, the mentions, and the target's peers excluding the anchors."""
    count = 0
    for _, text, phrase in sentences:
        if phrase["types"][0] == category and len(mentions := phrase["mentions"]) == mention_count:
            anchors, count = [mention["box"] for mention in mentions[:-1]], count + 1
            yield (
                text.lower(),
                mentions,
                [box for box in mentions[-1]["peers"] if box not in anchors],
            )
    assert count > 20


def test_every_category_has_every_form_with_ordered_mentions(sentences):
    categories = collections.defaultdict(set)
    for record, text, phrase in sentences:
        categories[phrase["types"][0]].add(phrase["types"][1])
        label_by_box = {tuple(region["box"]): region["label"] for region in record["regions"]}
        *anchors, target = phrase["mentions"]
        assert phrase["boxes"] == [target["box"]] == [record["regions"][phrase["region"]]["box"]]
        assert target["box"] not in [anchor["box"] for anchor in anchors]
        for mention in phrase["mentions"]:
            label, mention_text = label_by_box[tuple(mention["box"])], text[slice(*mention["span"])]
            if mention is target and phrase["types"][0] == "any_thing":
                assert mention_text.startswith(("thing", "object", "item"))
                continue
            names = [label, *TRAINING_WORDING.synonyms.get(label, ())]
            assert mention_text.startswith(tuple(name[:3] for name in names))
            assert {label_by_box[tuple(box)] for box in mention["peers"]} == {label}
    assert len(categories) == 14 and {len(forms) for forms in categories.values()} == {5}


def test_sides_and_ordinals_match_boxes(sentences):
    ordinal_indices = {"second": 1, "2nd": 1, "third": 2, "3rd": 2, "fourth": 3, "4th": 3}
    for category in ("side", "ordinal"):
        for text, [target], peers in iter_expressions(sentences, category, 1):
            if (side := re.search("left|right", text)) and "neither" not in text:
                order = sorted(
                    peers, key=lambda box: compute_centre(box)[0], reverse=side[0] == "right"
                )
                index = sum(index for word, index in ordinal_indices.items() if word in text)
                assert order[index] == target["box"], text
                assert (index > 0) == (category == "ordinal") and index < len(peers) - 1


def test_negated_sides_match_boxes(sentences):
    for text, [target], peers in iter_expressions(sentences, "negation", 1):
        if side := re.search("left|right", text):
            outermost = (min if side[0] == "left" else max)(
                peers, key=lambda box: compute_centre(box)[0]
            )
            assert len(peers) == 2 and outermost != target["box"], text


@pytest.mark.parametrize(("category", "select_extreme"), [("nearest", min), ("farthest", max)])
def test_nearest_and_farthest_match_boxes(sentences, category, select_extreme):
    for text, (anchor, target), peers in iter_expressions(sentences, category, 2):
        distances = [math.dist(compute_centre(box), compute_centre(anchor["box"])) for box in peers]
        assert (
            len(peers) > 1 and peers[distances.index(select_extreme(distances))] == target["box"]
        ), text


def test_beside_target_has_more_distant_distractor(sentences):
    for text, (anchor, target), peers in iter_expressions(sentences, "beside", 2):
        if len(anchor["peers"]) == 1 and (side := re.search("left|right", text)):
            sign = 1 if side[0] == "right" else -1
            offsets = [
                sign * (compute_centre(box)[0] - compute_centre(anchor["box"])[0]) for box in peers
            ]
            first, _, *_ = sorted(offset for offset in offsets if offset > 0)
            assert peers[offsets.index(first)] == target["box"], text


def test_to_one_side_target_is_unique_on_that_side(sentences):
    for text, (anchor, target), peers in iter_expressions(sentences, "to_one_side", 2):
        if len(anchor["peers"]) == 1 and (side := re.search("left|right", text)):
            sign, x = 1 if side[0] == "right" else -1, compute_centre(anchor["box"])[0]
            assert [box for box in peers if sign * (compute_centre(box)[0] - x) > 0] == [
                target["box"]
            ], text


def test_between_matches_boxes(sentences):
    for text, (*anchors, target), peers in iter_expressions(sentences, "between", 3):
        low, high = sorted(compute_centre(anchor["box"])[0] for anchor in anchors)
        assert [box for box in peers if low < compute_centre(box)[0] < high] == [target["box"]], (
            text
        )


def expand_templates(templates):
    for template in templates:
        parts = re.split(r"\(([^()]*)\)", template.replace("{the}", ""))
        choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
        yield from ("".join(choice).lower() for choice in itertools.product(*choices))


def test_training_and_holdout_wording_are_disjoint(sentences):
    def expand_wording(words):
        grouped = words.predicates, words.phrases, words.frames, words.clauses
        return set(
            expand_templates(
                [*words.negations, *(t for g in grouped for o in g.values() for t in o)]
            )
        )

    assert not expand_wording(TRAINING_WORDING) & expand_wording(HOLDOUT_WORDING)
    seen, unseen = (
        {*expand_templates(itertools.chain(*templates.compared.values(), *templates[1:]))}
        for templates in (captions._TRAINING_TEMPLATES, captions._HOLDOUT_TEMPLATES)
    )
    assert not seen & unseen
    assert TRAINING_WORDING.predicates.keys() == HOLDOUT_WORDING.predicates.keys()
    for word, split in [("whichever", "val"), ("highlight", "val"), ("point to", "train")]:
        assert {record["split"] for record, text, _ in sentences if word in text} == {split}


def test_seed_determines_output_and_keep_preserves_sentences(tmp_path):
    records = [make_random_record(seed) for seed in range(3)]
    first = run_compose(tmp_path, records)
    assert run_compose(tmp_path, records[1:]) == first[1:]
    assert run_compose(tmp_path, records, "--seed", 1) != first
    [kept, *_] = run_compose(tmp_path, records, "--keep", "--count", 2)
    assert kept["sentences"][0] == {"text": "my own"} and len(kept["sentences"]) == 3
    run_cli_checked("check", tmp_path / "out.jsonl")


def test_labels_are_literal_and_image_paths_resolve_from_output(image_file, tmp_path):
    label = "{the} [a|b] (\\1"
    record = make_random_record(0, labels=[label, label.upper(), "", "?"])
    record |= {"image": str(image_file), "width": None, "height": None}
    record["regions"][:2] = [{"box": [9 + x, 9, 60 + x, 90], "label": label} for x in (0, 150)]
    record["regions"][2:] = [{"box": [1, 1, 90, 90]}]
    [output_record] = run_compose(tmp_path, [record])
    assert output_record["sentences"] and all(
        label in s["text"] for s in output_record["sentences"]
    )
    assert (tmp_path / output_record["image"]).samefile(image_file) and output_record[
        "width"
    ] == 256


def test_file_without_labelled_regions_is_rejected(tmp_path):
    path, output_path = write_jsonl(tmp_path / "a.jsonl", [{"sentences": []}]), tmp_path / "b.jsonl"
    error = run_converter("compose", "--annotations", path, "--out", output_path).error
    assert "no record has `regions` with a `label`" in error and not output_path.exists()
    path.write_text("")
    assert (
        "has no records"
        in run_converter("compose", "--annotations", path, "--out", output_path).error
    )


def test_mention_outside_phrase_is_reported(tmp_path):
    phrase = {"span": [0, 5], "mentions": [{"span": [6, 9], "box": [1, 1, 9, 9]}]}
    record = make_random_record(0) | {"sentences": [{"text": "a cup ran", "phrases": [phrase]}]}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert "mentions: the span [6, 9] must lie in" in run_cli("check", path).stdout


def test_synonym_never_matches_two_objects(tmp_path):
    records = [make_random_record(seed, labels=["laptop", "computer"]) for seed in range(30)]
    for record in run_compose(tmp_path, records):
        names = [
            s["text"][slice(*s["phrases"][0]["mentions"][0]["span"])] for s in record["sentences"]
        ]
        assert names and names.count("computer") <= 1
        for sentence, name in zip(record["sentences"], names, strict=True):
            assert (name == "computer") == (sentence["phrases"][0]["region"] == 1)


def test_nearest_is_skipped_when_two_objects_overlap_anchor(tmp_path):
    boxes = [("table", [0, 0, 700, 400]), ("cup", [330, 180, 390, 240]), ("cup", [9, 9, 70, 70])]
    record = make_random_record(0) | {
        "regions": [{"label": label, "box": box} for label, box in boxes]
    }
    [output_record] = run_compose(tmp_path, [record], "--count", 99)
    categories = {sentence["phrases"][0]["types"][0] for sentence in output_record["sentences"]}
    assert "side" in categories and not categories & {"nearest", "farthest"}
