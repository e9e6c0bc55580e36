"""Throughput optimisations (batching, bfloat16, prefetch, caching) against reference results."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder, GroundingError
from grounding_jax.features import image, resizing
from grounding_jax.features.encoder_set import estimate_batch_size
from grounding_jax.inference.engine import Engine
from grounding_jax.io.images import load_image
from grounding_jax.layers import attention
from grounding_jax.runtime import prefetch, programs
from grounding_jax.runtime.compilation import jit_frozen
from grounding_jax.runtime.precision import cast_linear_layers_to_bfloat16
from tests.conftest import ROOT, read_jsonl, run_cli, run_cli_checked, to_config_flags, write_jsonl

assert_allclose = np.testing.assert_allclose
COFFEE = ROOT / "examples/coffee.jpg"


@pytest.mark.parametrize("kernel", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
def test_device_resizing_matches_pillow(kernel):
    images = [load_image(COFFEE).resize(size) for size in [(640, 427), (31, 50), (1300, 9), (1, 1)]]
    target_sizes = [(96, 96), (60, 96), (96, 1), (96, 96)]
    actual = np.asarray(
        resizing.resize_canvases(resizing.pad_to_canvases(images, target_sizes, kernel), 96, kernel)
    )
    for canvas, source_image, target_size in zip(actual, images, target_sizes, strict=True):
        expected = Image.new("RGB", (96, 96))
        expected.paste(source_image.resize(target_size, kernel))
        differences = np.abs(canvas.astype(int) - np.asarray(expected))
        assert differences.max() <= 1 and differences.mean() < 0.02


def test_accelerator_preprocessing_and_bfloat16_approximate_cpu_features(dga_run):
    images = [load_image(COFFEE), load_image(ROOT / "examples/astronaut.jpg")]
    encoder = Engine(dga_run).encoders.get_image_encoder("detector")
    expected = np.float32(
        jit_frozen(encoder, image.compute_feature_map)(
            image.Pixels.from_images(images, encoder)
        ).values
    )
    cast_linear_layers_to_bfloat16(encoder, activations=True)
    canvases = resizing.pad_to_canvases(
        images, [*map(encoder.get_resized_size, images)], encoder.resampling
    )
    actual = np.float32(jit_frozen(encoder, image.compute_feature_map)(canvases).values)
    assert 0 < np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_cpu_attention_matches_dot_product_attention():
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 5, 3, 4)).astype("f4")
    arguments = query, key, value, jnp.ones((2, 3, 5, 5)).cumsum(-1), jnp.tri(5)[None, None] > 0
    with jax.default_matmul_precision("float32"):
        assert_allclose(
            attention._compute_attention_on_cpu(*arguments),
            jax.nn.dot_product_attention(*arguments),
            atol=1e-5,
        )


def test_batch_size_increases_with_memory_and_decreases_with_image_size():
    assert [estimate_batch_size(576, memory) for memory in (None, 10**9, 11 * 10**9, 10**11)] == [
        1,
        1,
        8,
        64,
    ]
    assert estimate_batch_size(960, 11 * 10**9) == 2


def test_large_jpeg_is_decoded_at_reduced_size_and_boxes_use_original_coordinates(
    dga_run, tmp_path
):
    exif = Image.Exif()
    exif[274] = 6
    load_image(COFFEE).resize((1200, 800)).save(path := tmp_path / "large.jpg", exif=exif)
    assert load_image(path, min_side=150).size == (200, 300)
    annotations_path = write_jsonl(
        tmp_path / "a.jsonl", [{"image": path.name, "sentences": [{"text": "a"}]}]
    )
    run_cli_checked(
        "predict", annotations_path, "--model", dga_run, "--out", tmp_path / "out.jsonl"
    )
    [prediction] = read_jsonl(tmp_path / "out.jsonl")[0]["sentences"][0]["groundings"]
    boxes = np.array([grounding.box for grounding in Grounder(dga_run).ground(path, "a", top_k=50)])
    assert np.abs(boxes - prediction["box"]).max(1).min() < 20


def test_scores_are_invariant_to_batch_size_and_close_in_bfloat16(dga_run, shapes, tmp_path):
    records = [{"image": str(shapes.parent / record["image"])} for record in read_jsonl(shapes)[:5]]
    records.insert(2, {"image": "lost.jpg"})
    annotations_path = write_jsonl(
        tmp_path / "a.jsonl", [record | {"sentences": [{"text": "a"}]} for record in records]
    )

    def predict_scores(name, *options):
        assert run_cli(
            "predict", annotations_path, "--model", dga_run, "--out", tmp_path / name, *options
        ).exit_code
        results = read_jsonl(tmp_path / name)
        assert [record["image"] for record in results] == [record["image"] for record in records]
        assert "no such image" in results.pop(2)["error"]
        return [record["sentences"][0]["groundings"][0]["score"] for record in results]

    float32_scores = predict_scores("plain", "--batch-size", 1, "--precision", "float32")
    assert_allclose(
        predict_scores("batched", "--batch-size", 4, "--precision", "float32"),
        float32_scores,
        rtol=2e-3,
    )
    assert_allclose(
        bfloat16_scores := predict_scores("rounded", "--precision", "BFloat16"),
        float32_scores,
        rtol=0.3,
    )
    assert bfloat16_scores != float32_scores and len(set(float32_scores)) == 5
    with pytest.raises(GroundingError, match="precision must be"):
        Grounder(dga_run, precision="half")


def test_prepare_records_its_precision(shapes, encoders, tmp_path):
    options = "--config", "dign", *to_config_flags(encoders), "--precision", "bfloat16"
    run_cli_checked("prepare", shapes, *options, "--batch-size", 3, "--out", tmp_path / "data")
    assert '"bfloat16": true' in (tmp_path / "data/prepared.json").read_text()


def test_map_in_threads_preserves_order_and_bounds_prefetching():
    started_items, barrier = [], threading.Barrier(2, timeout=60)

    def negate_item(item):
        started_items.append(item)
        if item in (1, 2):
            barrier.wait()  # Blocks unless items 1 and 2 run concurrently.
        return -item

    results = prefetch.map_in_threads(negate_item, range(600), threads=2)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4] and len(started_items) < 12
    assert list(results) == list(range(-5, -600, -1))


def test_missing_image_in_a_list_raises_the_single_image_error(dga_run, image_file):
    grounder = Grounder(dga_run)
    with pytest.raises(GroundingError) as raised:
        grounder.encode([image_file, image_file, image_file, "lost.jpg", image_file])
    assert str(raised.value) == "lost.jpg: no such image"


@pytest.mark.skipif(jax.device_count() > 1, reason="programs are cached only on a single device")
def test_cached_program_is_retraced_only_if_corrupted(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_JAX_CACHE", str(tmp_path))
    traces = []

    def call_cached_program(name, size=2):
        function = jax.jit(lambda w, x: traces.append(name) or {"sum": w + x})
        return programs.cache_program(function, name)(np.float32(1), np.ones(size))["sum"].tolist()

    assert [
        call_cached_program("a"),
        call_cached_program("a"),
        call_cached_program("b"),
        call_cached_program("a", 1),
    ] == [[2, 2]] * 3 + [[2]]
    assert traces == ["a", "b", "a"]
    for path in tmp_path.glob("programs/*/*"):
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    assert call_cached_program("b") == call_cached_program("b") == [2, 2] and traces[3:] == ["b"]
