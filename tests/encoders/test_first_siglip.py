"""The first SigLIP against transformers, on random weights in the published layout."""

import json

import numpy as np
import pytest
import tokenizers
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import ImageEncoder, TextEncoder, registry
from grounding_jax.encoders.tokens import pad_rows
from grounding_jax.runtime.compilation import jit_frozen
from tests import tiny

torch = pytest.importorskip("torch")

PIECES = ["<pad>", "</s>", "<unk>", "▁a", "▁red", "▁dog", "▁andor", "▁and", "/", "or"]
# transformers' SiglipTokenizer lower-cases, strips ASCII punctuation, and pads with </s>.
EXPECTED_IDS = {"A red dog!": [3, 4, 5] + [1] * 9, "and/or": [6] + [1] * 11}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Returns the directory and the PyTorch model."""
    import transformers

    directory = tmp_path_factory.mktemp("siglip")
    torch.manual_seed(0)
    model = transformers.SiglipModel(transformers.AutoConfig.for_model(**tiny.SIGLIP))
    model.eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        is_scale = tensor.ndim == 1 and name.endswith("weight")
        tensor.copy_(0.2 * torch.randn_like(tensor) + is_scale)
    model.save_pretrained(directory)

    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in PIECES], 2))
    tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("[!,.]"), "")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "SiglipTokenizer", "pad_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return directory, model


def test_text_embeddings_match_transformers(checkpoint):
    directory, model = checkpoint
    encoder_config = EncoderConfig(name=str(directory), reads="words")
    encoder = registry.resolve_encoder_class(encoder_config.name, TextEncoder).load(encoder_config)
    rows = [encoder.tokenize(text, [(0, len(text))]) for text in EXPECTED_IDS]
    assert [row.ids for row in rows] == list(EXPECTED_IDS.values())
    expected = model.text_model(torch.tensor(list(EXPECTED_IDS.values()))).pooler_output
    actual = jit_frozen(encoder)(pad_rows(rows, len(rows)))[:, 0]
    np.testing.assert_allclose(actual, torch.nn.functional.normalize(expected), atol=1e-3)


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
def test_image_features_match_transformers(checkpoint, resample):
    import transformers

    directory, model = checkpoint
    size = {"height": 48, "width": 48}
    processor = transformers.SiglipImageProcessorPil(size=size, resample=resample)
    processor.save_pretrained(directory)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8))
    expected = model.vision_model(**processor(image, return_tensors="pt")).last_hidden_state

    encoder_config = EncoderConfig(name=str(directory), image_size=48)
    encoder = registry.resolve_encoder_class(encoder_config.name, ImageEncoder).load(encoder_config)
    actual = jit_frozen(encoder)(encoder.preprocess(image)[None])
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=5e-3)
