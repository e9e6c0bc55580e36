"""The `prepare` command: sharding, resuming, feature caching and mirroring."""

import os
import shutil
import threading

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath

from grounding_jax.data.store import Dataset, Split
from grounding_jax.encoders.base import Proposals
from grounding_jax.features import image, regions, sources
from grounding_jax.features.regions import FeatureMap
from grounding_jax.ops.nms import NO_BOX
from grounding_jax.training import prepare
from tests.conftest import read_jsonl, run_cli, run_cli_checked, to_config_flags, write_jsonl


@pytest.fixture
def prepare_command(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "RECORDS_PER_SHARD", 5)
    return "prepare", shapes, "--config", "dga_labels", "--out", tmp_path / "data"


def load_train_split(directory):
    return Split([Dataset(epath.Path(directory))], "train")


def test_tfds_reads_the_dataset(detector_data):
    source = tfds.builder_from_directory(detector_data).as_data_source("val")
    region_count = len(source[0]["boxes"])
    assert len(source) == 2
    assert source[0]["regions.detector"].shape == (region_count, 16)
    assert source[0]["regions.detector.keys"].shape == (region_count, 10)


def test_an_interrupted_prepare_resumes_after_the_last_complete_shard(
    prepare_command, shapes, monkeypatch
):
    records, load_source = read_jsonl(shapes), sources.load_source
    expected_ids = [record["id"] for record in records if record["split"] == "train"]
    # Threads prefetch in any order, so the test tracks record ids instead of a call count.
    interrupting_ids, loaded_ids = {expected_ids[12]}, set()

    def load_or_interrupt(line, record, config, *, pixels=True):
        loaded_ids.update([record.id] * pixels)  # The validation pass loads no image.
        if pixels and record.id in interrupting_ids:
            raise KeyboardInterrupt
        return load_source(line, record, config, pixels=pixels)

    monkeypatch.setattr(sources, "load_source", load_or_interrupt)
    assert run_cli(*prepare_command).exit_code == 130
    assert (
        "is unfinished"
        in run_cli(
            "evaluate", "--model", "zero-shot", "--data", prepare_command[-1], "--split", "val"
        ).error
    )
    interrupting_ids.clear()
    loaded_ids.clear()
    assert "resumed: 10 of 20" in run_cli_checked(*prepare_command).stderr
    assert loaded_ids == {record["id"] for record in records} - set(expected_ids[:10])
    assert [load_train_split(prepare_command[-1])[i].id for i in range(16)] == expected_ids
    assert "already prepared" in run_cli_checked(*prepare_command).stderr


def test_separately_prepared_shards_form_the_same_dataset(prepare_command, tmp_path):
    assert "still to come" in run_cli_checked(*prepare_command, "--shard", "1/2").stderr
    assert "prepared 20 records" in run_cli_checked(*prepare_command, "--shard", "0/2").stderr
    run_cli_checked(*prepare_command[:-1], tmp_path / "whole")
    for path in (tmp_path / "whole").glob("grounding-*"):
        assert path.read_bytes() == (tmp_path / "data" / path.name).read_bytes()
    assert len(list(load_train_split(tmp_path / "data").iter_outlines())) == 16


def test_batches_span_shards_and_are_encoded_in_multiple_threads(prepare_command, monkeypatch):
    encode_scenes, batch_sizes, barrier = image.encode_scenes, [], threading.Barrier(2, timeout=60)

    def record_batch_size(encoders, scene_sources):
        batch_sizes.append(len(scene_sources))
        if len(batch_sizes) > 1:  # After the first batch, two threads must run concurrently.
            barrier.wait()
        return encode_scenes(encoders, scene_sources)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(image, "encode_scenes", record_batch_size)
    run_cli_checked(*prepare_command, "--batch-size", 8)
    assert sorted(batch_sizes) == [4, 8, 8]
    expected_ids = [
        record["id"] for record in read_jsonl(prepare_command[1]) if record["split"] == "train"
    ]
    assert [load_train_split(prepare_command[-1])[i].id for i in range(16)] == expected_ids


def test_an_existing_output_directory_is_not_overwritten(prepare_command, shapes, tmp_path):
    run_cli_checked(*prepare_command)
    subset_path = write_jsonl(tmp_path / "fewer.jsonl", read_jsonl(shapes)[:3])
    assert "other annotations" in run_cli("prepare", subset_path, *prepare_command[2:]).error
    assert "in use for something else" in run_cli(*prepare_command[:-1], tmp_path).error


def test_a_missing_shard_is_reported_and_can_be_regenerated(prepare_command, tmp_path):
    run_cli_checked(*prepare_command)
    next(prepare_command[-1].glob("grounding-train*00001-of*")).unlink()
    train_command = (
        "train",
        "--config",
        "dga_labels",
        "--data",
        prepare_command[-1],
        "--workdir",
        tmp_path / "run",
    )
    assert "missing or damaged" in run_cli(*train_command).error
    assert "resumed: 15 of 20" in run_cli_checked(*prepare_command).stderr


def test_cached_detector_features_are_not_recomputed(
    detector_data, shapes, encoders, tmp_path, monkeypatch
):
    monkeypatch.setattr(image.Pixels, "from_images", lambda *_: pytest.fail("extracted again"))
    copy_directory = shutil.copytree(
        shapes.parent / "shapes_images", tmp_path / "shapes_images"
    ).parent
    shutil.copy(shapes, copy_directory)
    options = to_config_flags(encoders, {"features.regions": 3, "candidates": "detected"})
    run_cli_checked(
        "prepare",
        copy_directory / shapes.name,
        "--config",
        "dign",
        "--out",
        copy_directory / "data",
        *options,
    )
    example = load_train_split(copy_directory / "data")[0]
    assert example.scene.is_detected and len(example.scene.regions.boxes) == 3
    assert example.sentences[0].phrases[0].region is None


def test_bfloat16_features_are_close_to_float32_and_cached_separately(
    detector_data, shapes, encoders, tmp_path
):
    options = to_config_flags(encoders, {"features.bfloat16": True})
    run_cli_checked("prepare", shapes, "--config", "dign", "--out", tmp_path / "data", *options)
    exact, rounded = (
        load_train_split(data)[0].scene.regions.sets["detector"].astype(float)
        for data in (detector_data, tmp_path / "data")
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)


def test_records_with_no_regions_and_no_sentences_round_trip(image_file, encoders, tmp_path):
    records = [
        {"image": str(image_file), "regions": [], "sentences": sentences}
        for sentences in ([], [{"text": "?"}])
    ]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    run_cli_checked(
        "prepare", path, "--config", "dign", "--out", tmp_path / "data", *to_config_flags(encoders)
    )
    empty, wordless = (load_train_split(tmp_path / "data")[i] for i in range(2))
    assert empty.scene.regions.sets["detector"].shape == (0, 16) and empty.text_features == []
    phrases, words = wordless.text_features[0]
    assert (phrases.sets["detector"].shape, words.sets["encoder"].shape) == ((1, 8), (0, 12))


def test_pooling_weights_cells_by_their_overlap_with_the_box():
    grid = np.array([[[1.0], [3.0]], [[5.0], [7.0]]])
    boxes = np.array([[0, 0, 1, 1], [0.6, 0.1, 0.7, 0.2], [0.25, 0, 1, 0.5]])
    np.testing.assert_allclose(
        regions.pool_features(FeatureMap(grid, np.ones(2)), boxes)[:, 0],
        [4, 3, 1 / 3 + 2],
        rtol=1e-6,
    )


def test_selected_proposals_are_distinct_and_given_boxes_match_the_best_proposal():
    boxes = np.array([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.48], [0.6, 0.6, 1, 1], [0.2, 0.2, 0.2, 0.9]])
    proposals = Proposals(np.ones(4, bool), boxes, None, None, np.array([-3.0, -1, -2, 9]))
    selected_indices = jax.jit(regions.select_top_proposals, static_argnums=1)(proposals, 9)
    assert selected_indices.tolist() == [1, 2, NO_BOX, NO_BOX]
    given_boxes = np.array([[0.65, 0.6, 1, 1], [0, 0, 0.5, 0.5]])
    assert jax.jit(regions.match_proposals_to_boxes)(proposals, given_boxes).tolist() == [2, 1]


def test_given_regions_keep_their_boxes(detector_data, shapes):
    expected_boxes = np.array([region["box"] for region in read_jsonl(shapes)[0]["regions"]]) / 256
    np.testing.assert_allclose(
        load_train_split(detector_data)[0].scene.regions.boxes, expected_boxes
    )


@pytest.mark.parametrize(
    "truncate_text", [lambda text: text[:-9], lambda text: text.rpartition("\n")[0]]
)
def test_truncated_outlines_are_reported_and_can_be_regenerated(
    prepare_command, tmp_path, truncate_text
):
    run_cli_checked(*prepare_command)
    path = prepare_command[-1] / "outlines/train-00001.jsonl"
    path.write_text(truncate_text(path.read_text()))
    train_command = (
        "train",
        "--config",
        "dga_labels",
        "--data",
        prepare_command[-1],
        "--workdir",
        tmp_path / "run",
    )
    assert "train-00001.jsonl is missing or damaged" in run_cli(*train_command).error
    assert "train-00001.jsonl: was modified" in run_cli(*prepare_command).error
    path.unlink()
    assert "resumed: 15 of 20" in run_cli_checked(*prepare_command).stderr
    (prepare_command[-1] / "features.json").unlink()
    assert "has no features.json" in run_cli(*train_command).error
    assert "prepared 20 records" in run_cli_checked(*prepare_command).stderr


def test_labels_replace_pixels_and_mirroring_swaps_left_and_right(encoders, tmp_path):
    box = [10, 20, 40, 60]
    mention = {"span": [9, 12], "box": box, "peers": [box]}
    phrases = [
        {"span": [0, 12], "boxes": [box], "mentions": [mention]},
        {"span": [16, 21]},
        {"span": [22, 32]},
    ]
    sentences = [
        {"text": "Leftmost dog on right bright red", "phrases": phrases},
        {"text": "3 o'clock"},
    ]
    record = {"width": 100, "height": 100, "regions": [{"box": box, "label": "dog"}]}
    records = [record | {"sentences": sentences, "split": split} for split in ("train", "val")]
    options = {"features.from_labels": True, "features.mirror": True}
    path, output_directory = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "data"
    result = run_cli_checked(
        "prepare",
        path,
        "--config",
        "dign",
        "--out",
        output_directory,
        *to_config_flags(encoders, options),
    )
    assert "prepared 3 records" in result.stderr
    original, mirrored = (load_train_split(output_directory)[i] for i in range(2))
    [sentence] = mirrored.sentences
    phrase_texts = [sentence.text[slice(*phrase.span)] for phrase in sentence.phrases]
    assert phrase_texts == ["rightmost dog", "left", "bright red"]
    assert sentence.phrases[0].boxes == [[60, 20, 90, 60]]
    assert sentence.phrases[0].mentions == [((10, 13), [60, 20, 90, 60], [[60, 20, 90, 60]])]
    np.testing.assert_allclose(mirrored.scene.regions.boxes, [[0.6, 0.2, 0.9, 0.6]], atol=1e-6)
    dog_embedding = original.text_features[0].words.sets["detector"][1]
    classifier = original.scene.regions.sets["detector.keys"][0, :-2]
    np.testing.assert_allclose(classifier / np.linalg.norm(classifier), dog_embedding, atol=1e-2)
