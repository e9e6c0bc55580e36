"""Batched calls, user-supplied boxes, the Hub, and adapters tested against their libraries."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import grounding_jax
from grounding_jax import Grounder, GroundingError
from grounding_jax.formats.coco_results import CocoIds
from tests.conftest import read_jsonl, run_cli, run_cli_checked, write_jsonl


@pytest.fixture(scope="module")
def grounder(dign_run):
    return Grounder(dign_run)


@pytest.fixture(scope="module")
def image_paths(shapes):
    return [shapes.parent / line["image"] for line in read_jsonl(shapes)[:2]]


def stack_boxes_and_scores(results):
    return np.array(
        [[*grounding.box, grounding.score] for groundings in results for grounding in groundings]
    )


def test_batched_calls_match_single_calls(grounder, image_paths):
    texts, scenes = (
        ["a circle", "the red square left of the blue circle"],
        grounder.encode(image_paths),
    )
    for arguments, index_pairs in [
        ((image_paths, texts), [(0, 0), (1, 1)]),
        ((scenes, texts[0]), [(0, 0), (1, 0)]),
        ((image_paths[1], tuple(texts)), [(1, 0), (1, 1)]),
    ]:
        expected = [grounder.ground(scenes[i], texts[j]) for i, j in index_pairs]
        np.testing.assert_allclose(
            stack_boxes_and_scores(grounder.ground(*arguments)),
            stack_boxes_and_scores(expected),
            atol=0.011,
        )
    assert grounder.ground([], "a") == grounder.ground(scenes[0], []) == []
    with pytest.raises(GroundingError, match="2 images, but 1 texts"):
        grounder.ground(image_paths, texts[:1])


def test_predictions_are_selected_from_user_supplied_boxes(grounder, image_file):
    scene = grounder.encode(image_file, boxes=np.array([[10, 20, 90, 100], [100, -5, 200, 60]]))
    groundings = grounder.ground(scene, "a circle", top_k=5)
    assert {grounding.box for grounding in groundings} == {(10, 20, 90, 100), (100, 0, 200, 60)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": [[90, 90, 20, 20]]}, "xywh"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "normalised"),
        ({"boxes": [1, 2, 30, 40]}, "boxes"),
        ({"boxes": []}, "boxes is empty"),
        ({"boxes": [[1, 2, 30, 40]], "labels": []}, "1 boxes, but 0 labels"),
    ],
)
def test_encode_rejects_invalid_boxes_and_labels(grounder, image_file, options, message):
    with pytest.raises(GroundingError, match=message):
        grounder.encode(image_file, **options)


def test_a_cached_hub_repository_loads_offline(
    dign_run, grounder, image_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--someone--tuned", "0" * 40
    run_cli_checked("export", "--model", dign_run, "--out", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    actual = Grounder.from_pretrained("someone/tuned").ground(image_file, "a circle")
    assert actual == grounder.ground(image_file, "a circle")
    error = run_cli("ground", image_file, "a", "--model", "someone/other").error
    assert "no such directory" in error and "hf download someone/other" in error


def test_groundings_convert_to_supervision_detections(grounder, image_file):
    supervision = pytest.importorskip("supervision")
    groundings = grounder.ground(image_file, "[a circle] by [a square]", caption=True, top_k=2)
    detections = groundings.to_supervision()
    np.testing.assert_allclose(
        np.c_[detections.xyxy, detections.confidence], stack_boxes_and_scores([groundings]), 1e-6
    )
    assert detections[detections.class_id == 1]["class_name"].tolist() == ["a square"] * 2
    image = Image.open(image_file)
    assert (
        supervision.BoxAnnotator().annotate(image.copy(), detections).tobytes() != image.tobytes()
    )
    assert grounder.ground(image_file, "a", threshold=1).to_supervision().is_empty()


def test_pycocotools_evaluates_exported_coco_results(dign_run, image_file, tmp_path):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    shutil.copy(image_file, tmp_path / "000000000007.png")
    lines = [
        {
            **id_fields,
            "regions": [{"box": [10, 20, 90, 120]}],
            "sentences": [{"text": "Red circle"}, {"text": "it"}],
        }
        for id_fields in (
            {"id": "coco/3", "image": str(image_file)},
            {"image": "000000000007.png"},
            {"id": 9},
        )
    ]
    annotation = {"category_id": 5, "bbox": [10, 20, 80, 100], "area": 8000, "iscrowd": 0}
    instances = {
        "info": {},
        "images": [{"id": 3}, {"id": 7}],
        "categories": [{"id": 5, "name": "red circle"}],
        "annotations": [annotation | {"id": i, "image_id": i} for i in (3, 7)],
    }
    (path := tmp_path / "instances.json").write_text(json.dumps(instances))
    output_flags = (
        "--out",
        tmp_path / "r.jsonl",
        "--coco",
        tmp_path / "r.json",
        "--categories",
        path,
    )
    result = run_cli(
        "predict", write_jsonl(tmp_path / "a.jsonl", lines), "--model", dign_run, *output_flags
    )
    assert "skipped 2 boxes whose phrase is no category's name" in result.stderr
    ground_truth = coco.COCO(str(path))
    evaluation = cocoeval.COCOeval(
        ground_truth, ground_truth.loadRes(str(tmp_path / "r.json")), "bbox"
    )
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_pipeline_inputs_and_output_structure_match_transformers(dign_run, encoders, image_paths):
    pytest.importorskip("torch")
    import transformers

    directory, task = encoders["features.detector"], "zero-shot-object-detection"
    reference_pipeline = transformers.pipeline(
        task,
        transformers.OwlViTForObjectDetection(transformers.AutoConfig.from_pretrained(directory)),
        tokenizer=transformers.AutoTokenizer.from_pretrained(directory),
        image_processor=transformers.OwlViTImageProcessor(size={"height": 96, "width": 96}),
        device="cpu",
    )
    pipeline_under_test, (first_path, second_path), labels = (
        grounding_jax.pipeline(task, dign_run),
        map(str, image_paths),
        ["man", "dog"],
    )

    def get_structure(node):
        if isinstance(node, dict):
            return [(key, get_structure(value)) for key, value in node.items()]
        return list(map(get_structure, node)) if isinstance(node, list) else type(node)

    for arguments in [
        (first_path, labels),
        (Image.open(first_path), "man,dog"),
        ([Image.open(first_path), Image.open(second_path)], labels),
        ([Image.open(first_path), Image.open(second_path)], [labels, ["dog"]]),
        ({"image": first_path, "candidate_labels": labels},),
        ([{"image": image, "candidate_labels": labels} for image in (first_path, second_path)],),
    ]:
        actual, expected = (
            pipeline(*arguments, threshold=0, top_k=3)
            for pipeline in (pipeline_under_test, reference_pipeline)
        )
        assert get_structure(actual) == get_structure(expected)


def test_pipeline_scores_each_object_independently(dga_run, image_file):
    """`ground` divides its score among similar objects, so each of many would score too low."""
    actual = grounding_jax.pipeline(model=dga_run)(image_file, ["circle"], threshold=0)
    expected = Grounder(dga_run).find(image_file, "circle", threshold=0)
    assert [detection["score"] for detection in actual] == [
        detection.score for detection in expected
    ]


def test_pipeline_sorts_detections_of_all_labels_by_score(dign_run, grounder, image_file):
    detections = grounding_jax.pipeline(model=dign_run)(image_file, ["man", "dog"], threshold=0)
    top_detection = max(
        (grounder.find(image_file, label, threshold=0)[0] for label in ("man", "dog")),
        key=lambda detection: detection.score,
    )
    assert (detections[0]["label"], detections[0]["score"]) == (
        top_detection.label,
        pytest.approx(top_detection.score, 1e-4),
    )
    assert list(detections[0]["box"].values()) == pytest.approx(top_detection.box, abs=1.1)
    assert [detection["score"] for detection in detections] == sorted(
        (detection["score"] for detection in detections), reverse=True
    )


def test_coco_results_resolve_image_ids_by_file_name_and_warn_if_empty(
    dign_run, image_file, tmp_path
):
    images = [
        {"id": 1, "file_name": "other/" + image_file.name},
        {"id": 42, "file_name": f"{image_file.parent.name}/{image_file.name}"},
    ]
    records = write_jsonl(
        tmp_path / "a.jsonl", [{"id": 1, "image": str(image_file), "sentences": [{"text": "cup"}]}]
    )

    def predict_coco_ids(category):
        instances = write_jsonl(
            tmp_path / "instances.json",
            [{"images": images, "categories": [{"id": 7, "name": category}]}],
        )
        options = (
            "--out",
            tmp_path / "out.jsonl",
            "--coco",
            tmp_path / "coco.json",
            "--categories",
            instances,
        )
        stderr = run_cli_checked("predict", records, "--model", dign_run, *options).stderr
        return stderr, [
            (detection["image_id"], detection["category_id"])
            for detection in json.loads((tmp_path / "coco.json").read_text())
        ]

    assert predict_coco_ids("cup")[1] == [(42, 7)]
    stderr, id_pairs = predict_coco_ids("dog")
    assert not id_pairs and "has no detections" in stderr


def test_coco_results_assign_category_ids_and_are_written_despite_a_failed_line(
    dign_run, image_file, tmp_path
):
    sentences = [{"text": text} for text in ("dog", "a cup", "Dog")]
    lines = [
        {"id": 1, "image": name, "sentences": sentences} for name in (str(image_file), "gone.png")
    ]
    output_flags = "--out", tmp_path / "r.jsonl", "--coco", tmp_path / "r.json"
    result = run_cli(
        "predict", write_jsonl(tmp_path / "a.jsonl", lines), "--model", dign_run, *output_flags
    )
    assert "1 line(s) failed" in result.error
    assert [detection["category_id"] for detection in json.loads(output_flags[-1].read_text())] == [
        2,
        1,
        2,
    ]
    assert CocoIds(tmp_path / "r.categories.json").categories == {"a cup": 1, "dog": 2}


def test_an_ambiguous_file_name_resolves_to_no_image_id(tmp_path):
    images = [{"id": n, "file_name": f"day{n}/a.jpg"} for n in (1, 2)]
    (path := tmp_path / "i.json").write_text(json.dumps({"categories": [], "images": images}))
    assert [CocoIds(path).get_image_id({"image": name}) for name in ("x/day2/a.jpg", "a.jpg")] == [
        2,
        None,
    ]


def test_pipeline_accepts_a_timeout(dign_run, image_file):
    assert grounding_jax.pipeline(model=dign_run)(
        image_file, candidate_labels=["cup"], threshold=0, timeout=5
    )


def test_an_image_does_not_get_the_id_of_a_same_named_file_in_another_directory(tmp_path):
    images = [{"id": 1, "file_name": "day1/b.jpg"}, {"id": 2, "file_name": "day2/a.jpg"}]
    (path := tmp_path / "a.json").write_text(json.dumps({"images": images, "categories": []}))
    image_ids = [
        CocoIds(path).get_image_id({"image": f"{directory}/a.jpg"})
        for directory in ("day1", "day2", "moved")
    ]
    assert image_ids == [None, 2, 2]
