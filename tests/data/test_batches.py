"""Batch planning, loading and collation of records into padded batches."""

from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

from grounding_jax.data import tables
from grounding_jax.data.collation import Batcher
from grounding_jax.data.index import RowIndex
from grounding_jax.data.loader import DataLoader
from grounding_jax.data.padding import PADDING, BatchShape
from grounding_jax.data.plan import BatchPlan, PlannedBatch
from grounding_jax.data.store import Dataset, Split
from grounding_jax.data.vocabulary import Vocabulary, load_glove_embeddings
from grounding_jax.errors import GroundingError
from grounding_jax.layers.edges import build_nearest_neighbour_edges
from grounding_jax.models import storage
from grounding_jax.runtime.devices import DeviceGroup
from grounding_jax.training.start import resolve_spec
from tests import tiny
from tests.conftest import run_cli, run_cli_checked, to_config_flags, write_jsonl


def make_random_rows(image_count, seed=0):
    """Returns a `RowIndex` with long-tailed region and word counts, like RefCOCO's."""
    rng = np.random.default_rng(seed)
    record_indices = np.repeat(np.arange(image_count), rng.integers(1, 14, image_count))
    region_counts = (
        np.rint(rng.lognormal(2.1, 0.65, image_count)).clip(2, 75).astype(int)[record_indices]
    )
    word_counts = np.rint(rng.lognormal(1.1, 0.6, len(record_indices))).clip(1).astype(int)
    zeros = np.zeros_like(record_indices)
    return RowIndex(record_indices, zeros, zeros, zeros, region_counts, word_counts, zeros + 1)


def make_plan(rows, **overrides):
    return BatchPlan(
        rows,
        **{"seed": 0, "batch_size": 64, "shard_count": 1, "max_group_size": 4, "max_buckets": 12}
        | overrides,
    )


@pytest.mark.parametrize(("image_count", "shard_count"), [(1, 1), (30, 4), (700, 2)])
def test_each_epoch_contains_each_row_once_in_a_large_enough_shape(image_count, shard_count):
    rows = make_random_rows(image_count)
    plan = make_plan(rows, shard_count=shard_count, max_buckets=5)
    assert len(plan.shapes) <= 5
    for epoch in range(3):
        steps = [plan[epoch * plan.steps_per_epoch + i] for i in range(plan.steps_per_epoch)]
        row_indices = np.concatenate([step.rows.ravel() for step in steps])
        assert sorted(row_indices[row_indices != PADDING]) == list(range(len(rows.record)))
        for step in steps:
            assert step.shape in plan.shapes
            for shard_rows in (shard[shard != PADDING] for shard in step.rows):
                assert len(set(rows.record[shard_rows])) <= step.shape.images
                assert (rows.sizes[shard_rows] <= step.shape[1:4]).all()


def test_a_batch_depends_only_on_seed_and_step():
    rows = make_random_rows(200)
    one_shard, four_shards, other_seed = (
        make_plan(rows),
        make_plan(rows, shard_count=4),
        make_plan(rows, seed=1),
    )
    steps = [3, 70, 4, 0]
    expected = [one_shard[step].rows.ravel().tolist() for step in steps]
    assert [four_shards[step].rows.ravel().tolist() for step in steps[::-1]] == expected[::-1]
    assert other_seed[3].rows.ravel().tolist() != expected[0]
    assert one_shard[3 + one_shard.steps_per_epoch].rows.ravel().tolist() != expected[0]


def test_most_region_slots_are_not_padding():
    rows = make_random_rows(17_000)
    plan = make_plan(rows)
    slot_count = sum(64 * plan[step].shape.regions for step in range(plan.steps_per_epoch))
    assert rows.regions.sum() / slot_count >= 0.8


def test_device_resident_on_disk_and_streamed_batches_are_equal(
    dign_run, detector_data, monkeypatch
):
    batcher, split = (
        Batcher(storage.load_trained_model(dign_run).spec),
        Split([Dataset(epath.Path(detector_data))], "train"),
    )
    rows, devices = (
        RowIndex.from_split(split, batcher),
        DeviceGroup("jit", jax.devices()),
    )
    plan = make_plan(rows, batch_size=16, shard_count=2, max_buckets=2)
    resident, on_disk, streamed = (
        DataLoader(split, rows, batcher, plan, devices, *loader_arguments)
        for loader_arguments in [(1, 2), (0, 2), (0, 1)]
    )
    expected = [batch for _, batch in streamed.iter_batches(2, 20)]
    monkeypatch.delattr(Split, "__getitem__")  # The other loaders must read no more records.
    for loader in (resident, on_disk):
        actual = [batch for _, batch in loader.iter_batches(2, 20)]
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_a_streamed_batch_with_padding_is_smaller_than_the_first_row(labels_data, tmp_path):
    datasets = [Dataset(epath.Path(labels_data))]
    batcher = Batcher(resolve_spec(tmp_path / "run", tiny.make_config("dga_labels"), datasets))
    rows = RowIndex.from_split(split := Split(datasets, "train"), batcher)
    rows = RowIndex(*(column[[rows.regions.argmax(), rows.regions.argmin()]] for column in rows))
    planned = PlannedBatch(BatchShape(1, *rows.sizes[1].tolist()), np.array([[1, PADDING]]))
    assert rows.regions[0] > planned.shape.regions
    plan = mock.MagicMock(shapes=[BatchShape(1, *rows.sizes.max(0).tolist())])
    plan.__getitem__.return_value = planned
    loader = DataLoader(split, rows, batcher, plan, DeviceGroup("jit", jax.devices()[:1]), 0)
    _, batch = loader.load_host_batch(0)
    assert batch.regions.mask.sum() == rows.regions[1]
    assert batch.phrases.mask.ravel().tolist() == [True, False]


@pytest.mark.slow
def test_worker_processes_build_the_same_tables(dign_run, detector_data, monkeypatch):
    batcher = Batcher(storage.load_trained_model(dign_run).spec)
    split = Split([Dataset(epath.Path(detector_data))], "train")
    rows = RowIndex.from_split(split, batcher)
    builder = tables.TableBuilder(split, rows, batcher, BatchShape(1, *rows.sizes.max(0).tolist()))
    expected = builder.load_tables(np.zeros)
    monkeypatch.setattr(tables, "_IMAGES_PER_CHUNK", 5)
    monkeypatch.setattr(tables, "_MIN_ROWS_PER_PROCESS", 1)
    monkeypatch.setattr(tables.joblib, "cpu_count", lambda: 2)
    monkeypatch.delattr(tables, "_build_chunk")  # Only in this process.
    jax.tree.map(np.testing.assert_array_equal, builder.load_tables(np.zeros), expected)


RECORD = {
    "width": 100,
    "height": 200,
    "regions": [
        {"box": [0, 0, 50, 100], "label": "Man"},
        {"box": [50, 0, 100, 200]},
        {"box": [0, 0, 50, 90]},
    ],
    "relations": [[2, 0], [2, 0], [1, 1], [0, 1], [1, 2]],
    "sentences": [
        {"text": "no phrases", "phrases": []},
        {
            "text": "a man and a man in red",
            "phrases": [
                {"span": [10, 15], "boxes": [[0, 0, 50, 40], [0, 60, 50, 100]]},
                {"span": [19, 22]},
                {"span": [0, 5], "boxes": [[0, 0, 50, 100]], "region": 2},
            ],
        },
    ],
}


def collate_first_batch(tmp_path, config, record=RECORD):
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    run_cli_checked("prepare", path, "--config", "dga_labels", "--out", tmp_path / "data")
    datasets = [Dataset(epath.Path(tmp_path / "data"))]
    batcher, split = (
        Batcher(resolve_spec(epath.Path(tmp_path / "run"), config, datasets)),
        Split(datasets, "train"),
    )
    rows = RowIndex.from_split(split, batcher)
    row_indices = np.array([[*range(len(rows.record)), PADDING]])
    batch = batcher.collate_rows(
        rows.read_rows(row_indices[0, :-1], split, batcher), row_indices, BatchShape(2, 4, 8, 4)
    )
    return batcher, jax.tree.map(lambda x: x[0], batch)


def test_tables_keep_each_images_own_relations(tmp_path):
    records = [RECORD | {"relations": [pair]} for pair in ([2, 0], [0, 1], [1, 2])]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    run_cli_checked("prepare", path, "--config", "dga_labels", "--out", tmp_path / "data")
    datasets = [Dataset(epath.Path(tmp_path / "data"))]
    inputs = {"inputs.region_edges": 4, "inputs.min_word_count": 1}
    config = tiny.make_config("dga_labels", **inputs)
    batcher = Batcher(resolve_spec(epath.Path(tmp_path / "run"), config, datasets))
    split, shape = Split(datasets, "train"), BatchShape(3, 4, 8, 4, edges=4)
    builder = tables.TableBuilder(split, RowIndex.from_split(split, batcher), batcher, shape)
    edges = builder.load_tables(np.zeros)["edges"].gather_padded(np.arange(3), shape)
    assert edges.mask.sum(1).tolist() == [1, 1, 1] and edges.source[:, 0].tolist() == [2, 0, 1]


def test_a_sentence_is_collated_as_a_phrase_graph(tmp_path):
    no_encoder_overrides = {
        "features__visual": "none",
        "features__text_encoder": "",
        "inputs__text": "vocabulary",
    }
    config = tiny.make_config(
        "dign_paper", **no_encoder_overrides, inputs__labels=True, inputs__region_edges=2
    )
    batcher, batch = collate_first_batch(tmp_path, config)
    assert (
        batcher.word_vocabulary.entries == ["", "a", "man"]
        and batcher.truncated_relation_count == 1
    )
    assert batch.words.ids[0].tolist() == [1, 2, 0, 1, 2, 0, 0, 0]
    assert batch.phrases.word_range[0, :3].tolist() == [[3, 5], [6, 7], [0, 2]]
    assert batch.phrases.related[0, 0, 1] and not batch.phrases.related[0, 1].any()  # "man in red"
    assert batch.targets.is_group[0].tolist() == [True, False, False, False]
    assert (batch.edges.source[0].tolist(), batch.edges.target[0].tolist()) == ([2, 0], [0, 1])
    assert batch.regions.labels[0].tolist() == [1, 0, 0, 0]
    assert batch.targets.mask.tolist() == [[True, False, True, False], [False] * 4]
    assert batch.targets.box[0, 0].tolist() == [0, 0, 0.5, 0.5]
    assert np.argwhere(batch.targets.hits[0]).tolist() == [[0, 0], [0, 2], [2, 2]]


def test_a_word_level_model_gets_one_row_per_scored_phrase(tmp_path):
    _, batch = collate_first_batch(tmp_path, tiny.make_config("dga_labels"))
    assert batch.words.mask.sum(1).tolist() == [2, 2, 0]
    assert batch.targets.best[:, 0].tolist() == [0, 2, 0]
    assert batch.regions.mask.sum(1).tolist() == [3, 0]


def test_edges_to_nearest_neighbours_are_listed_first():
    boxes = np.array([[0, 0, 0.4, 0.9], [0.6, 0, 1, 0.9], [0.1, 0, 0.3, 0.2], [0.7, 0.7, 0.8, 0.8]])
    _, *endpoints = build_nearest_neighbour_edges(boxes, np.ones(4, bool), 5)
    assert np.transpose(endpoints).tolist() == [[0, 2], [1, 3], [2, 0], [3, 1], [0, 1]]
    assert build_nearest_neighbour_edges(boxes, np.ones(4, bool), 500)[0].tolist() == [True] * 12

    padded = jax.numpy.array([*boxes, [0, 0, 0.4, 0.9]]), jax.numpy.arange(5) < 4
    edge_mask, *padded_endpoints = jax.jit(build_nearest_neighbour_edges, static_argnums=2)(
        *padded, 20
    )
    assert edge_mask.tolist() == [True] * 12 + [False] * 8
    np.testing.assert_array_equal(np.array(padded_endpoints)[:, :5], endpoints)


@pytest.mark.parametrize(
    "content",
    [
        "dog 1 2\nthe 3 4\n",
        "\ufeffDog 1 2\r\n\r\ndog 9 9\r\nthe . x 8 8\r\nthe\t3 4",
        "2 2\ndog 1 2\nthe 3 4",
    ],
)
def test_glove_files_are_parsed_in_each_format(tmp_path, content):
    (tmp_path / "glove.txt").write_bytes(content.encode())
    embeddings = load_glove_embeddings(
        tmp_path / "glove.txt", Vocabulary(["", "the", "cat", "dog"]), np.zeros((4, 2))
    )
    assert embeddings.tolist() == [[0, 0], [3, 4], [0, 0], [1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x 1\ndog 1 2 3", ":2: has 3 numbers"),
        ("dog 1,5 2,5", ":1: not a word and"),
        ("x 1 2", "none of the 1 words"),
    ],
)
def test_a_malformed_glove_file_is_rejected(tmp_path, content, message):
    (tmp_path / "glove.txt").write_text(content)
    with pytest.raises(GroundingError, match=message):
        load_glove_embeddings(tmp_path / "glove.txt", Vocabulary(["", "dog"]), np.zeros((2, 2)))


def test_mentions_fill_the_last_slots(tmp_path):
    man_box, wall_box, _ = (region["box"] for region in RECORD["regions"])
    mentions = [
        {"span": [9, 13], "box": wall_box},
        {"span": [0, 3], "box": man_box, "peers": [wall_box, man_box]},
    ]
    phrase = {"span": [0, 13], "boxes": [man_box], "mentions": mentions}
    record = RECORD | {"sentences": [{"text": "man by a wall", "phrases": [phrase]}]}
    _, batch = collate_first_batch(
        tmp_path, tiny.make_config("dga_labels", inputs__mentions=True), record
    )
    targets = batch.targets.take((0, 0))
    assert targets.is_mention.tolist() == [False, True, True]
    assert targets.mention_words[1:].tolist() == [[3, 4], [0, 1]]
    assert targets.mention_boxes[1].tolist() == [0.5, 0, 1, 1]
    assert targets.peer.tolist() == [[0] * 4, [0] * 4, [2, 1, 0, 0]]


def test_missing_text_features_are_computed_on_load(dga_run, shapes, encoders, tmp_path):
    composed_directory, scores = dga_run.parent / "composed", []
    options = "--config", "dign", "--out", tmp_path / "data", *to_config_flags(encoders)
    run_cli_checked("prepare", composed_directory.with_suffix(".jsonl"), *options)
    for data in (composed_directory, tmp_path / "data"):
        result = run_cli("evaluate", "--model", dga_run, "--data", data, "--split", "val", "--json")
        scores.append((result.json["accuracy"], result.json["calibration_error"]))
        assert ("lacks this model's text features" in result.stderr) == (data != composed_directory)
    assert scores[0] == pytest.approx(scores[1], abs=2e-3)
