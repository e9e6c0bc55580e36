"""Flax encoders: parity with PyTorch transformers."""

import numpy as np
import pytest
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import (
    TextEncoder,
    loading,
    registry,
)
from grounding_jax.encoders.tokens import TokenRow, join_rows, pad_rows
from grounding_jax.ops import boxes
from grounding_jax.runtime.compilation import jit_frozen
from tests import tiny
from tests.encoders.helpers import assert_close, load_encoder

TRANSFORMERS_CLASS_NAMES = {
    "owlvit": "OwlViTForObjectDetection",
    "owlv2": "Owlv2ForObjectDetection",
    "bert": "BertModel",
    "roberta": "RobertaModel",
    "resnet": "ResNetModel",
    "dinov2": "Dinov2Model",
    "siglip": "SiglipModel",
}


def make_real_weights_param(*values):
    return pytest.param(*values, marks=pytest.mark.real_weights)


def make_random_pixels(height, width):
    return np.random.default_rng(0).integers(0, 256, (1, height, width, 3), np.uint8)


def normalise_pixels(torch, pixels, statistics_prefix):
    from transformers import image_utils

    mean, std = (getattr(image_utils, f"{statistics_prefix}_{name}") for name in ("MEAN", "STD"))
    return torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield torch


@pytest.fixture
def load_model_pair(torch, tmp_path):
    """Returns a loader of a (transformers model, Flax encoder) pair with the same weights.

    Its `source` is a Hub name, or config fields for a model with random weights.
    """
    import transformers

    def load_pair(model_type, source, size=96):
        reference_class = getattr(transformers, TRANSFORMERS_CLASS_NAMES[model_type])
        if isinstance(source, str):
            return reference_class.from_pretrained(
                loading.resolve_directory(source)
            ).eval(), load_encoder(source, model_type, size)
        torch.manual_seed(0)
        reference = reference_class(transformers.AutoConfig.for_model(**source)).eval()
        for name, tensor in reference.state_dict().items():
            if tensor.is_floating_point():
                is_scale = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
                tensor.copy_(0.2 * torch.randn_like(tensor) + is_scale)
        reference.save_pretrained(tmp_path)
        tiny.write_tokenizer(tmp_path)
        return reference, load_encoder(tmp_path, model_type, size)

    return load_pair


@pytest.mark.parametrize(
    ("model_type", "source", "height", "width"),
    [
        ("owlvit", tiny.OWLVIT, 96, 96),
        ("owlvit", tiny.OWLVIT, 48, 128),
        ("owlv2", tiny.OWLV2, 96, 96),
        ("owlv2", tiny.OWLV2, 64, 64),
        make_real_weights_param("owlvit", "google/owlvit-base-patch32", 576, 576),
    ],
)
def test_detectors_match_transformers(torch, load_model_pair, model_type, source, height, width):
    reference, model = load_model_pair(model_type, source)
    pixels, end_id = make_random_pixels(height, width), reference.config.text_config.vocab_size - 1
    ids = torch.tensor([[end_id - 1, 5, 7, end_id], [end_id - 1, 9, end_id, 0]])
    expected = reference(
        ids, normalise_pixels(torch, pixels, "OPENAI_CLIP"), ids > 0, interpolate_pos_encoding=True
    )

    feature_map = jit_frozen(model.image)(pixels)
    actual = jit_frozen(model.head)(feature_map[0], np.ones(2, np.float32))
    texts = [[end_id - 1, 5, 7, end_id], [end_id - 1, 9, end_id]]
    row = join_rows(
        TokenRow(token_ids, list(range(len(token_ids))), [(0, len(token_ids))])
        for token_ids in texts
    )
    queries = jit_frozen(model.text)(pad_rows([row], 1))[0, :2]
    assert_close(feature_map, expected.image_embeds)
    assert_close(queries, expected.text_embeds[0])
    assert_close(actual.boxes, boxes.cxcywh_to_xyxy(expected.pred_boxes[0].numpy()).clip(0, 1))
    assert_close(model.matcher(None)(queries, None, actual.keys, None).T, expected.logits[0])
    if model_type == "owlv2":
        assert_close(actual.objectness, expected.objectness_logits[0])
    else:
        assert actual.objectness is None


@pytest.mark.parametrize("size", [(96, 48), (72, 96)])
def test_owlv2_pads_the_image_and_returns_boxes_in_image_coordinates(torch, load_model_pair, size):
    import transformers

    reference, model = load_model_pair("owlv2", tiny.OWLV2)
    pil_image = Image.fromarray(make_random_pixels(*size[::-1])[0])
    processor = transformers.Owlv2ImageProcessor(size={"height": 96, "width": 96})
    reference_pixels = processor(pil_image, return_tensors="pt").pixel_values
    pixels = model.image.preprocess(pil_image)[None]
    assert_close(normalise_pixels(torch, pixels, "OPENAI_CLIP"), reference_pixels)

    output = reference(torch.tensor([[18, 5, 19]]), reference_pixels, torch.ones(1, 3, dtype=int))
    [expected] = processor.post_process_object_detection(output, -1, target_sizes=[size[::-1]])
    extent = np.array(model.image.compute_extent(pil_image), np.float32)
    actual = jit_frozen(model.head)(jit_frozen(model.image)(pixels)[0], extent)
    expected, frame = expected["boxes"].numpy(), np.tile(size, 2)
    assert_close(actual.boxes, (expected / frame).clip(0, 1))
    is_inside_image = (boxes.xyxy_to_cxcywh(expected)[:, :2] <= size).all(1)
    assert actual.mask.tolist() == is_inside_image.tolist() and 0 < actual.mask.mean() < 1


@pytest.mark.parametrize(
    ("model_type", "source"),
    [
        ("bert", tiny.BERT),
        ("roberta", tiny.ROBERTA),
        make_real_weights_param("bert", "google-bert/bert-base-uncased"),
        make_real_weights_param("bert", "sentence-transformers/all-MiniLM-L6-v2"),
        make_real_weights_param("roberta", "FacebookAI/roberta-base"),
    ],
)
def test_bert_and_roberta_match_transformers(torch, load_model_pair, model_type, source):
    reference, model = load_model_pair(model_type, source)
    ids = np.array([[3, 5, 7, 9, 4], [3, 8, 4, 0, 0]])
    expected = reference(torch.tensor(ids), torch.tensor(ids > 0)).last_hidden_state.numpy()
    rows = [
        TokenRow(token_ids[:count], list(range(count)), [(i, i + 1) for i in range(count)])
        for token_ids, count in zip(ids.tolist(), (5, 3), strict=True)
    ]
    assert_close(jit_frozen(model)(pad_rows(rows, 2))[:, :5][ids > 0], expected[ids > 0])


@pytest.mark.parametrize(
    "source",
    [
        tiny.RESNET,
        tiny.RESNET | {"layer_type": "basic", "hidden_sizes": [4, 12]},
        tiny.RESNET | {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
        make_real_weights_param("microsoft/resnet-50"),
    ],
)
def test_resnet_matches_transformers(torch, load_model_pair, source):
    reference, model = load_model_pair("resnet", source)
    pixels = make_random_pixels(96, 70)
    expected = reference(normalise_pixels(torch, pixels, "IMAGENET_DEFAULT")).last_hidden_state
    assert_close(jit_frozen(model)(pixels), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("source", "size"),
    [(tiny.DINOV2, 48), (tiny.DINOV2, 32), make_real_weights_param("facebook/dinov2-small", 224)],
)
def test_dinov2_matches_transformers(torch, load_model_pair, source, size):
    (reference, model), pixels = (
        load_model_pair("dinov2", source, size),
        make_random_pixels(size, size),
    )
    expected = reference(normalise_pixels(torch, pixels, "IMAGENET_DEFAULT"))
    assert_close(
        jit_frozen(model)(pixels).reshape(1, -1, model.width), expected.last_hidden_state[:, 1:]
    )
    assert_close(jit_frozen(model, type(model).pooled)(pixels), expected.pooler_output)


@pytest.mark.parametrize(
    ("source", "size"),
    [
        (tiny.SIGLIP, 48),
        (tiny.SIGLIP, 32),
        make_real_weights_param("google/siglip2-base-patch16-224", 224),
    ],
)
def test_siglip_matches_transformers(torch, load_model_pair, source, size, tmp_path):
    import transformers

    (reference, image_tower), pixels = (
        load_model_pair("siglip", source, size),
        make_random_pixels(size, size),
    )
    name = source if isinstance(source, str) else str(tmp_path)
    text_tower = registry.resolve_encoder_class(name, TextEncoder).load(EncoderConfig(name=name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(loading.resolve_directory(name))
    tokenizer.pad_token = tokenizer.pad_token or "[END]"
    length = reference.config.text_config.max_position_embeddings
    ids = tokenizer(["a red dog", "man"], padding="max_length", max_length=length).input_ids
    reference_pixels = normalise_pixels(torch, pixels, "IMAGENET_STANDARD")
    expected = reference(torch.tensor(ids), reference_pixels, interpolate_pos_encoding=True)

    patches = jit_frozen(image_tower)(pixels).reshape(1, -1, image_tower.width)
    assert_close(patches, expected.vision_model_output.last_hidden_state, atol=5e-3)
    assert_close(jit_frozen(image_tower, type(image_tower).pooled)(pixels), expected.image_embeds)
    row = text_tower.tokenize("A red dog, man", [(0, 9), (11, 14)])
    assert_close(jit_frozen(text_tower)(pad_rows([row], 1))[0, :2], expected.text_embeds)
