"""Maps the weights of SigLIP to their checkpoint keys in transformers."""

from grounding_jax.encoders.loading import WeightNameMap

_TOWER_REWRITES = (
    (r"^patches", "embeddings.patch_embedding"),
    (r"^(position|token)s\.", r"embeddings.\1_embedding."),
    (r"^layers", "encoder.layers"),
    (r"\.attention\.(q|k|v|out)\w*", r".self_attn.\1_proj"),
    (r"\.attention_norm", ".layer_norm1"),
    (r"\.mlp_norm", ".layer_norm2"),
    (r"\.mlp_in", ".mlp.fc1"),
    (r"\.mlp_out", ".mlp.fc2"),
)
IMAGE_WEIGHT_NAME_MAP = WeightNameMap(
    rewrites=(
        *_TOWER_REWRITES,
        (r"^last_norm", "post_layernorm"),
        (r"^pool\.projections\.", "pool.attention.in_proj_"),
        (r"^pool\.out", "pool.attention.out_proj"),
        (r"^pool\.norm", "pool.layernorm"),
        (r"^pool", "head"),
        (r"^", "vision_model."),
    ),
    unused_pattern=r"^(text_model|logit_)",
)
TEXT_WEIGHT_NAME_MAP = WeightNameMap(
    rewrites=(
        *_TOWER_REWRITES,
        (r"^last_norm", "final_layer_norm"),
        (r"^projection", "head"),
        (r"^", "text_model."),
    ),
    unused_pattern=r"^(vision_model|logit_)",
)
