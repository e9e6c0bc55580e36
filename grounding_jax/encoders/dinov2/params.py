"""Maps the weights of DINOv2 to their checkpoint keys in transformers."""

from grounding_jax.encoders.loading import WeightNameMap

WEIGHT_NAME_MAP = WeightNameMap(
    rewrites=(
        (r"^patches", "embeddings.patch_embeddings.projection"),
        (r"^class_token", "embeddings.cls_token"),
        (r"^positions", "embeddings.position_embeddings"),
        (r"^last_norm", "layernorm"),
        (r"^attention_gains\.(\d+)", r"layers.\1.layer_scale1.lambda1"),
        (r"^mlp_gains\.(\d+)", r"layers.\1.layer_scale2.lambda1"),
        (r"^layers", "encoder.layer"),
        (r"\.attention\.(query|key|value)", r".attention.attention.\1"),
        (r"\.attention\.out\.", ".attention.output.dense."),
        (r"\.attention_norm", ".norm1"),
        (r"\.mlp_norm", ".norm2"),
        (r"\.mlp_in", ".mlp.fc1"),
        (r"\.mlp_out", ".mlp.fc2"),
    ),
    unused_pattern=r"mask_token$|^classifier\.",
    aliases=((r"^dinov2\.", ""),),
)
