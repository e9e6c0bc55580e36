"""Maps the weights of OWL-ViT and OWLv2 to their checkpoint keys in transformers."""

from grounding_jax.encoders.loading import WeightNameMap


def build_weight_name_map(model_type: str) -> WeightNameMap:
    return WeightNameMap(
        rewrites=(
            (r"^image\.merge_norm", "layer_norm"),
            (r"^image\.", f"{model_type}.vision_model."),
            (r"^text\.projection", f"{model_type}.text_projection"),
            (r"^text\.", f"{model_type}.text_model."),
            (r"^head\.(box|objectness)\.layers\.", r"\1_head.dense"),
            (r"^head\.embed", "class_head.dense0"),
            (r"^head\.(shift|scale)", r"class_head.logit_\1"),
            (r"\.patches", ".embeddings.patch_embedding"),
            (r"\.class_token", ".embeddings.class_embedding"),
            (r"\.(position|token)s\.", r".embeddings.\1_embedding."),
            (r"\.first_norm", ".pre_layernorm"),
            (r"vision_model\.last_norm", "vision_model.post_layernorm"),
            (r"text_model\.last_norm", "text_model.final_layer_norm"),
            (r"\.layers\.", ".encoder.layers."),
            (r"\.attention\.(q|k|v|out)\w*", r".self_attn.\1_proj"),
            (r"\.attention_norm", ".layer_norm1"),
            (r"\.mlp_norm", ".layer_norm2"),
            (r"\.mlp_in", ".mlp.fc1"),
            (r"\.mlp_out", ".mlp.fc2"),
        ),
        unused_pattern=rf"position_ids$|^{model_type}\.(logit_scale|visual_projection)",
    )
