"""The batched pipeline, as an accelerator runs it, against one scene at a time."""

import shutil

import numpy as np
import pytest

from grounding_jax import Grounder
from grounding_jax.features.image import SceneBatch
from grounding_jax.inference import scorer, shapes
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.class_queries import ClassQuery
from grounding_jax.inference.labelling import candidates as stored_candidates
from grounding_jax.inference.phrases import parse_sentence
from grounding_jax.ops import boxes as box_ops
from grounding_jax.text.class_lists import parse_semantics
from tests.conftest import read_jsonl, run_cli_checked, write_jsonl

TEXTS = ["the red circle", "a square", "blue triangle left of a dog"]
IMAGE_COUNT, BATCH_SIZE = 6, 4  # The last batch is padded.


@pytest.fixture(scope="module")
def grounder(thorough_dga):
    return Grounder(thorough_dga)


@pytest.fixture
def image_paths(shapes, tmp_path):
    (tmp_path / "images").mkdir()
    return [
        shutil.copy(shapes.parent / record["image"], tmp_path / f"images/{index}.png")
        for index, record in enumerate(read_jsonl(shapes)[:IMAGE_COUNT])
    ]


def run_on_device(monkeypatch, *arguments):
    """Runs a command in batches, and fails if it copies the images' features to the host."""
    with monkeypatch.context() as patch:
        patch.setattr(SceneBatch, "scenes", property(lambda _: pytest.fail("copied to the host")))
        run_cli_checked(*arguments, "--batch-size", BATCH_SIZE)


def test_batched_predict_reranks_as_ground_does(
    thorough_dga, grounder, image_paths, tmp_path, monkeypatch
):
    text_lists = [TEXTS[: index % 4] for index in range(IMAGE_COUNT)]  # Some have no text.
    records = [
        {"image": str(path), "sentences": [{"text": text} for text in texts]}
        for path, texts in zip(image_paths, text_lists, strict=True)
    ]
    command = "predict", write_jsonl(tmp_path / "a.jsonl", records), "--model", thorough_dga
    run_on_device(monkeypatch, *command, "--top-k", 2, "--out", tmp_path / "out.jsonl")
    results = read_jsonl(tmp_path / "out.jsonl")
    for path, texts, result in zip(image_paths, text_lists, results, strict=True):
        scene = grounder.encode(path)
        for text, sentence in zip(texts, result["sentences"], strict=True):
            expected = grounder.ground(scene, text, top_k=2)
            assert scene.crops and len(expected) == 2
            for actual, grounding in zip(sentence["groundings"], expected, strict=True):
                np.testing.assert_allclose(actual["box"], grounding.box, atol=0.2)
                assert actual["score"] == pytest.approx(grounding.score, abs=2e-3)


def test_batched_label_keeps_every_candidate_of_every_class(
    thorough_dga, grounder, image_paths, tmp_path, monkeypatch
):
    monkeypatch.setattr(shapes, "_CLASSES_PER_CALL", 1)
    monkeypatch.setattr(scorer, "_MIN_CANDIDATES", 2)  # The first capacity overflows.
    flags = [flag for text in TEXTS for flag in ("--class", text)]
    command = "label", tmp_path / "images", "--model", thorough_dga, *flags, "--threshold", 0
    run_on_device(monkeypatch, *command, "--format", "coco", "--out", tmp_path / "out")
    results = stored_candidates.read_results(tmp_path / "out", len(TEXTS))
    for path, result in zip(image_paths, results, strict=True):
        actual, scene = Candidates.from_rows(result["candidates"]), grounder.encode(path)
        for index, text in enumerate(TEXTS):
            expected = grounder.ground(scene, text, top_k=100)
            np.testing.assert_allclose(
                actual.scores[actual.query_indices == index], [x.score for x in expected], atol=2e-3
            )


def suppress_on_host(candidates, names):
    """A plain implementation of class-aware NMS, without the removal of group boxes."""
    boxes = candidates.boxes
    semantics = [parse_semantics(names[index]) for index in candidates.query_indices]
    remaining, kept = np.argsort(-candidates.scores).tolist(), []
    while remaining:
        refinements, suppressed = remaining, set()
        while refinements:
            best = refinements[0]
            duplicates = [
                index
                for index in remaining
                if box_ops.iou(boxes[best], boxes[index])
                > (0.5 if semantics[index].shares_category(semantics[best]) else 0.8)
            ]
            suppressed.update(duplicates)
            refinements = [x for x in duplicates if semantics[x].is_more_specific(semantics[best])]
        kept.append(best)
        remaining = [index for index in remaining if index not in suppressed]
    return sorted(candidates.scores[kept], reverse=True)


def test_class_nms_matches_a_plain_implementation_for_each_image_of_a_batch():
    rng, names = np.random.default_rng(0), ["cup", "red cup", "small red cup", "blue cup", "dog"]
    queries = [ClassQuery(name, (0, 0), parse_sentence(name, caption=False), 0) for name in names]
    candidate_lists = []
    for count in (0, 7, 100):
        corners = rng.uniform(0, 60, (count, 2))  # Equal sizes, so that no box contains others.
        boxes = np.concatenate([corners, corners + 40], 1)
        candidate_lists.append(Candidates(rng.integers(5, size=count), boxes, rng.random(count)))
    results = CandidateSelector(queries).select_objects(candidate_lists)
    for candidates, actual in zip(candidate_lists, results, strict=True):
        assert actual.scores.tolist() == suppress_on_host(candidates, names)
    assert 1 < len(results[-1].scores) < 100
