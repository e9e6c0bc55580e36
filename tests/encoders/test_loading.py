"""Loading and caching of the encoders' weights, configs and tokenizers."""

import json
import os
import shutil
import sys

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from grounding_jax.encoders import (
    hf_configs,
    loading,
)
from grounding_jax.errors import GroundingError
from grounding_jax.features import image, text
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.runtime.weights import split_weights
from tests import tiny
from tests.encoders.helpers import load_encoder


@pytest.mark.parametrize(
    ("mutate_tensors", "message"),
    [
        (lambda tensors: tensors.pop("box_head.dense0.bias"), "box_head.dense0.bias is missing"),
        (lambda tensors: tensors.update(stray=np.zeros(1)), "unknown tensors, such as stray"),
    ],
)
def test_missing_or_unknown_tensors_are_rejected(encoders, tmp_path, mutate_tensors, message):
    directory = shutil.copytree(encoders["features.detector"], tmp_path / "copy")
    tensors = safetensors.numpy.load_file(directory / loading.WEIGHTS_FILE_NAME)
    mutate_tensors(tensors)
    safetensors.numpy.save_file(tensors, directory / loading.WEIGHTS_FILE_NAME)
    with pytest.raises(GroundingError, match=message):
        load_encoder(directory, "owlvit")


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_weights_load_as_float32(encoders, tmp_path, dtype):
    directory = shutil.copytree(encoders["features.detector"], tmp_path / "copy")
    tensors = safetensors.numpy.load_file(directory / loading.WEIGHTS_FILE_NAME)
    tensors = {name: x.astype(dtype) for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, directory / loading.WEIGHTS_FILE_NAME)
    actual = load_encoder(directory, "owlvit").text.projection.kernel[...]
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual.T, tensors["owlvit.text_projection.weight"])


def test_config_and_tokenizer_are_cached_until_the_files_change(encoders, tmp_path, monkeypatch):
    directory = shutil.copytree(encoders["features.detector"], tmp_path / "copy")
    expected = (
        hf_configs.load_config(str(directory)),
        hf_configs.load_tokenizer(str(directory)).to_str(),
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)  # Importing it now fails.
        actual = (
            hf_configs.load_config(str(directory)),
            hf_configs.load_tokenizer(str(directory)).to_str(),
        )
    assert actual == expected

    (directory / "config.json").write_text(json.dumps(tiny.OWLVIT | {"projection_dim": 5}))
    assert hf_configs.load_config(str(directory)).projection_dim == 5


def test_encoder_loads_with_an_unwritable_cache(encoders, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GROUNDING_JAX_CACHE", str(tmp_path / "file/cache"))
    detector = load_encoder(encoders["features.detector"], "owlvit")
    assert detector.text.projection.kernel.shape[1] == tiny.OWLVIT["projection_dim"]


def test_weight_cache_is_invalidated_by_truncation_or_a_changed_checkpoint(
    encoders, tmp_path, monkeypatch
):
    directory = shutil.copytree(encoders["features.detector"], tmp_path / "copy")
    monkeypatch.setenv("GROUNDING_JAX_CACHE", str(tmp_path / "cache"))
    reads, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *args: reads.append(1) or safe_open(*args))

    def load_weights():
        return {
            name: np.array(x)
            for name, x in split_weights(load_encoder(directory, "owlvit"))[0].items()
        }

    expected = load_weights()
    np.testing.assert_equal(load_weights(), expected)
    assert len(reads) == 1

    [cache_path] = tmp_path.glob("cache/weights/*/*/*")
    os.truncate(cache_path, cache_path.stat().st_size // 2)
    np.testing.assert_equal([load_weights(), load_weights()], [expected, expected])
    assert len(reads) == 2

    tensors = safetensors.numpy.load_file(directory / loading.WEIGHTS_FILE_NAME)
    original_stat = (directory / loading.WEIGHTS_FILE_NAME).stat()
    safetensors.numpy.save_file(
        {name: 2 * x for name, x in tensors.items()}, directory / loading.WEIGHTS_FILE_NAME
    )
    os.utime(
        directory / loading.WEIGHTS_FILE_NAME,
        ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns),
    )
    np.testing.assert_equal(load_weights(), {name: 2 * x for name, x in expected.items()})
    assert len(list(tmp_path.glob("cache/weights/*/*/*"))) == 1


def test_noun_embeddings_are_cached_until_the_detector_changes(encoders, tmp_path, monkeypatch):
    directory = shutil.copytree(encoders["features.detector"], tmp_path / "copy")
    features = tiny.make_config("dign", **encoders | {"features.detector": str(directory)}).features

    def load_noun_queries():
        return image.ImageModules(EncoderSet(features), (), with_proposer=True).proposer.nouns

    expected = load_noun_queries()
    monkeypatch.setattr(text, "embed_strings", lambda *_: 1 / 0)
    np.testing.assert_array_equal(load_noun_queries(), expected)

    os.utime(directory / loading.WEIGHTS_FILE_NAME, (0, 0))
    with pytest.raises(ZeroDivisionError):
        load_noun_queries()


def test_wrong_encoder_type_error_lists_the_registered_types(encoders):
    with pytest.raises(GroundingError, match=r"no Detector 'resnet' is registered.*owlv2, owlvit"):
        load_encoder(encoders["features.resnet"], "owlvit")


def test_missing_encoder_error_gives_the_download_command(monkeypatch):
    def raise_os_error(*_, **__):
        raise OSError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_os_error)
    with pytest.raises(GroundingError, match="hf download some/encoder"):
        loading.resolve_directory("some/encoder")
