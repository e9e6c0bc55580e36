"""Writes the default encoders with random weights of the published shapes, for offline timing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx

from benchmarks import workloads
from grounding_jax.encoders import hf_configs, loading
from grounding_jax.encoders.bert import modeling as bert
from grounding_jax.encoders.owl import modeling as owl
from grounding_jax.encoders.siglip import modeling as siglip

_WEIGHT_STD = 0.02
# The means of the weights that are not centred on 0, by the end of their path. Without a negative
# shift, the detector would find every class in every region.
_WEIGHT_MEANS = {("scale",): 1, ("shift", "bias"): -8}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
# By name: the fields of config.json that differ from transformers' defaults, a function that builds
# the towers in use, and the names of their tensors.
_ENCODERS: dict[str, tuple[dict[str, Any], Callable[..., nnx.Module], loading.WeightNameMap]] = {
    "google/owlvit-base-patch32": (
        {"model_type": "owlvit"},
        lambda config, rngs: owl.Owl(config, config.vision_config.image_size, None, rngs),
        owl.build_weight_name_map("owlvit"),
    ),
    "sentence-transformers/all-MiniLM-L6-v2": (
        {"model_type": "bert", **_MINILM},
        lambda config, rngs: bert.Bert(config, None, rngs),
        bert.WEIGHT_NAME_MAP,
    ),
    "google/siglip2-base-patch16-224": (
        {"model_type": "siglip"},
        lambda config, rngs: siglip.SiglipImage(config.vision_config, 224, rngs),
        siglip.IMAGE_WEIGHT_NAME_MAP,
    ),
}


def write_encoders(directory: Path) -> None:
    """Writes each missing encoder to `directory`/NAME.

    An encoder's name resolves to a local directory first, so a process whose working directory is
    `directory` loads these.
    """
    for name, (fields, build, name_map) in _ENCODERS.items():
        if (weights_path := directory / name / loading.WEIGHTS_FILE_NAME).exists():
            continue
        weights_path.parent.mkdir(parents=True, exist_ok=True)
        weights_path.with_name("config.json").write_text(json.dumps(fields))
        weights_path.with_name("preprocessor_config.json").write_text('{"resample": 2}')
        _write_tokenizer(weights_path.parent)
        config = hf_configs.load_config(str(weights_path.parent))
        module = nnx.eval_shape(lambda build=build, config=config: build(config, nnx.Rngs(0)))
        partial_path = weights_path.with_suffix(".partial")
        safetensors.numpy.save_file(
            _sample_tensors(module, name_map), partial_path, {"format": "pt"}
        )
        partial_path.rename(weights_path)


def _sample_tensors(module: nnx.Module, name_map: loading.WeightNameMap) -> dict[str, np.ndarray]:
    rng, tensors = np.random.default_rng(0), {}
    for path, variable in nnx.to_flat_state(nnx.state(module)):
        shape = variable.shape
        if path[-1] == "kernel":  # To PyTorch's layout.
            shape = [shape[axis] for axis in {2: (1, 0), 4: (3, 2, 0, 1)}[len(shape)]]
        mean = _WEIGHT_MEANS.get(path[-1:]) or _WEIGHT_MEANS.get(path[-2:], 0)
        values = _WEIGHT_STD * rng.standard_normal(shape, np.float32) + mean
        tensors[name_map.get_checkpoint_name(".".join(map(str, path)))] = values
    return tensors


def _write_tokenizer(directory: Path) -> None:
    """Writes a tokenizer with one token per word, as the published ones have for common words."""
    tokens = ["[PAD]", "[UNK]", *sorted({*workloads.WORDS, "a", "photo", "of"}), "[START]", "[END]"]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[START] $A [END]", special_tokens=[(name, ids[name]) for name in ("[START]", "[END]")]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
