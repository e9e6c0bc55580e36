"""Test doubles that need no download: random encoders and small configs."""

import json

import jax
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx

from grounding_jax.config import loading as configs
from grounding_jax.encoders import hf_configs, loading
from grounding_jax.encoders.bert import modeling as bert
from grounding_jax.encoders.dinov2 import modeling as dinov2
from grounding_jax.encoders.owl import modeling as owl
from grounding_jax.encoders.resnet import modeling as resnet
from grounding_jax.encoders.sam import modeling as sam
from grounding_jax.encoders.siglip import modeling as siglip
from grounding_jax.models.batch import (
    InputSizes,
)
from grounding_jax.models.spec import ModelMetadata, ModelSpec

WORDS = "the a man dog red green blue yellow circle square triangle above below left right of"
TOKENS = ["[PAD]", "[UNK]", *WORDS.split(), "##s", "[START]", "[END]"]
_TOWER_CONFIG = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
OWLVIT = {
    "model_type": "owlvit",
    "projection_dim": 8,
    "text_config": {**_TOWER_CONFIG, "hidden_size": 8, "vocab_size": len(TOKENS)},
    "vision_config": {**_TOWER_CONFIG, "hidden_size": 16, "image_size": 96, "patch_size": 16},
}
OWLV2 = OWLVIT | {"model_type": "owlv2"}
BERT = {
    **_TOWER_CONFIG,
    "model_type": "bert",
    "hidden_size": 12,
    "vocab_size": len(TOKENS),
    "max_position_embeddings": 96,
}
ROBERTA = BERT | {"model_type": "roberta", "hidden_size": 10, "pad_token_id": 1}
DINOV2 = {
    **_TOWER_CONFIG,
    "model_type": "dinov2",
    "hidden_size": 6,
    "image_size": 48,
    "patch_size": 8,
}
SIGLIP = {
    "model_type": "siglip",
    "text_config": {
        **_TOWER_CONFIG,
        "hidden_size": 8,
        "vocab_size": len(TOKENS),
        "max_position_embeddings": 12,
    },
    "vision_config": {**_TOWER_CONFIG, "hidden_size": 8, "image_size": 48, "patch_size": 8},
}
RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 2]}

SAM = {
    "model_type": "sam",
    "vision_config": {
        **{"hidden_size": 8, "output_channels": 16, "mlp_dim": 12, "num_pos_feats": 8},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "global_attn_indexes": [1]},
        **{"image_size": 32, "patch_size": 4, "window_size": 3},
    },
    "prompt_encoder_config": {"hidden_size": 16, "image_size": 32, "patch_size": 4},
    "mask_decoder_config": {"hidden_size": 16, "mlp_dim": 12, "num_attention_heads": 2},
}

MODEL_OVERRIDES = {
    "dign": {"model.width": 16},
    "dign_paper": {"model.width": 16, "model.feedforward": 24, "model.heads": 2},
    "dga_joint": {
        "model.width": 8,
        "model.heads": 2,
        "model.text_layers": 1,
        "model.node_layers": 1,
        "model.anchor_nodes": 3,
        "model.target_nodes": 4,
    },
    "dga": {
        "model.word_width": 6,
        "model.lstm_width": 4,
        "model.attention_width": 5,
        "model.box_width": 3,
        "model.memory_width": 7,
        "features.finalists": 2,
    },
}


def write_encoders(root):
    """Writes a tiny random checkpoint of each encoder under `root`, in Hugging Face's layout."""

    def build_detector(config, rngs):
        return owl.Owl(config, 64, None, rngs)

    def build_image_tower(config, rngs):
        return siglip.SiglipImage(config.vision_config, 32, rngs)

    def build_text_tower(config, rngs):
        return siglip.SiglipText(config.text_config, None, rngs)

    for fields, *modules in [
        (OWLVIT, (build_detector, owl.build_weight_name_map("owlvit"))),
        (OWLV2, (build_detector, owl.build_weight_name_map("owlv2"))),
        (BERT, (lambda config, rngs: bert.Bert(config, None, rngs), bert.WEIGHT_NAME_MAP)),
        (ROBERTA, (lambda config, rngs: bert.Bert(config, None, rngs), bert.WEIGHT_NAME_MAP)),
        (RESNET, (lambda config, rngs: resnet.ResNet(config, 32, rngs), resnet.WEIGHT_NAME_MAP)),
        (DINOV2, (lambda config, rngs: dinov2.Dinov2(config, 32, rngs), dinov2.WEIGHT_NAME_MAP)),
        (
            SIGLIP,
            (build_image_tower, siglip.IMAGE_WEIGHT_NAME_MAP),
            (build_text_tower, siglip.TEXT_WEIGHT_NAME_MAP),
        ),
        (SAM, (sam.Sam, sam.WEIGHT_NAME_MAP)),
    ]:
        directory = root / fields["model_type"]
        directory.mkdir(parents=True)
        (directory / "config.json").write_text(json.dumps(fields))
        write_tokenizer(directory)
        tensors = {}
        for build, name_map in modules:
            tensors |= _make_random_tensors(build, hf_configs.load_config(str(directory)), name_map)
        safetensors.numpy.save_file(tensors, directory / loading.WEIGHTS_FILE_NAME)


def get_encoder_overrides(root):
    return {
        "features.detector": str(root / "owlvit"),
        "features.resnet": str(root / "resnet"),
        "features.text_encoder": str(root / "bert"),
        "features.image_size": 64,
        "features.resnet_image_size": 32,
    }


def get_reranking_overrides(encoders):
    """Returns the crop encoder overrides for a config with reranking, such as `dga`."""
    directory = encoders["features.detector"].replace("owlvit", "siglip")
    fields = {"crops.name": directory, "crops.image_size": 32}
    return {f"features.encoders.{name}": value for name, value in fields.items()}


def _make_random_tensors(build, config, name_map):
    rng, tensors = np.random.default_rng(0), {}
    for path, variable in nnx.to_flat_state(
        nnx.state(nnx.eval_shape(lambda: build(config, nnx.Rngs(0))))
    ):
        value = 0.2 * rng.normal(size=variable.shape) + (path[-1] in ("scale", "var"))
        if path[-1] == "kernel":
            value = value.transpose({2: (1, 0), 4: (3, 2, 0, 1)}[value.ndim])
        tensors[name_map.get_checkpoint_name(".".join(map(str, path)))] = np.ascontiguousarray(
            value, np.float32
        )
    return tensors


def write_tokenizer(directory):
    ids = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[START] $A [END]", special_tokens=[(name, ids[name]) for name in ("[START]", "[END]")]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )


def get_model_overrides(name):
    if name.startswith("dga_joint"):
        return MODEL_OVERRIDES["dga_joint"]
    return MODEL_OVERRIDES[
        "dga" if name.startswith("dga") else "dign_paper" if name.startswith("dign_") else "dign"
    ]


def make_config(name, **overrides):
    """Returns a built-in config at a small size. In `overrides`, `__` stands for a dot."""
    overrides = {field.replace("__", "."): value for field, value in overrides.items()}
    return configs.resolve_config(name, get_model_overrides(name) | overrides)


def get_input_sizes(config):
    has_vocabulary = config.inputs.text == "vocabulary"
    return InputSizes(
        visual=0 if config.features.visual == "none" else 10,
        text=0 if has_vocabulary else 9,
        words=11 * has_vocabulary,
        labels=4 * config.inputs.labels,
        alignment=config.inputs.detector_logits,
        parses=bool(config.inputs.parser),
        sets=tuple((name, 7) for name in config.features.encoders),
        query=9 * config.features.detector_queries,
    )


def make_spec(config):
    return ModelSpec(config, ModelMetadata(widths=get_input_sizes(config), detector="owlvit"))


def make_module_and_weights(config):
    """Returns a module and random weights. None is 0 or 1, so a missing term changes outputs."""
    module, rng = make_spec(config).module, np.random.default_rng(1)
    weights = {}
    for name, shape in jax.tree.map(np.shape, module.create_zero_weights()).items():
        is_positive = name.endswith(("variance", "scale"))
        value = rng.uniform(0.5, 1.5, shape) if is_positive else 0.4 * rng.normal(size=shape)
        weights[name] = np.asarray(value, np.float32)
    return module, weights
