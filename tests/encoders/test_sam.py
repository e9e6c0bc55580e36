"""Parity of the Flax SAM with PyTorch transformers."""

import numpy as np
import pytest
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import loading
from grounding_jax.encoders.sam import modeling as sam
from grounding_jax.features.scene import Scene
from grounding_jax.inference import segmentation
from grounding_jax.results import Grounding
from grounding_jax.runtime.compilation import jit_frozen
from tests import tiny
from tests.conftest import ROOT

torch = pytest.importorskip("torch")


def test_logits_match_transformers_on_random_weights(tmp_path):
    import transformers

    torch.manual_seed(0)
    reference = transformers.SamModel(transformers.AutoConfig.for_model(**tiny.SAM)).eval()
    pixels, box = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8), [3.0, 5, 20, 17]
    normalised = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    normalised[24:] = 0
    with torch.no_grad():
        for weight in reference.parameters():
            weight.normal_(0, 0.3)
        inputs = torch.tensor(normalised).float().permute(2, 0, 1)[None]
        expected = reference(
            inputs, input_boxes=torch.tensor([[box]]), multimask_output=False
        ).pred_masks
    reference.save_pretrained(tmp_path)
    model = sam.Sam.load(EncoderConfig(name=str(tmp_path)))
    feature_map = jit_frozen(model.image, shard_inputs=False)(pixels, np.float32([1, 0.75]))
    actual = jit_frozen(model.decoder, shard_inputs=False)(feature_map, np.float32(box) / 32)
    assert expected.std() > 0.01
    np.testing.assert_allclose(actual, expected[0, 0, 0], atol=1e-4)


@pytest.mark.real_weights
def test_masks_match_transformers_on_pretrained_weights():
    import transformers

    image = Image.open(ROOT / "examples/coffee.jpg").convert("RGB")
    boxes, directory = (
        [[170.0, 15, 412, 300], [320.0, 65, 425, 330]],
        loading.resolve_directory(segmentation.SEGMENTER),
    )
    processor = transformers.SamProcessor(transformers.SamImageProcessor())
    inputs = processor(image, input_boxes=[boxes], return_tensors="pt")
    with torch.no_grad():
        logits = transformers.SamModel.from_pretrained(directory)(
            **inputs, multimask_output=False
        ).pred_masks
    [expected] = processor.post_process_masks(
        logits, inputs["original_sizes"], inputs["reshaped_input_sizes"]
    )
    scene = Scene(image.size, None, None, True, [])
    actual = segmentation.MaskPredictor()(
        scene, image, [Grounding("", (0, 0), box, 1) for box in boxes]
    )
    for grounding, expected_mask in zip(actual, expected[:, 0].numpy(), strict=True):
        print(
            mask_iou := (grounding.mask & expected_mask).sum()
            / (grounding.mask | expected_mask).sum()
        )
        assert mask_iou > 0.99
