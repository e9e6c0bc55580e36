"""Maps the weights of SAM to their checkpoint keys in transformers."""

from grounding_jax.encoders.loading import WeightNameMap

WEIGHT_NAME_MAP = WeightNameMap(
    rewrites=(
        (r"^image\.tower", "vision_encoder"),
        (r"\.patches", ".patch_embed.projection"),
        (r"\.positions", ".pos_embed"),
        (r"\.attention\.project", ".attn.qkv"),
        (r"\.attention\.out", ".attn.proj"),
        (r"\.attention\.down", ".attn.rel_pos_h"),
        (r"\.attention\.across", ".attn.rel_pos_w"),
        (r"\.attention_norm", ".layer_norm1"),
        (r"\.mlp_norm", ".layer_norm2"),
        (r"\.mlp_in", ".mlp.lin1"),
        (r"\.mlp_out", ".mlp.lin2"),
        (r"neck\.layers\.0", "neck.conv1"),
        (r"neck\.layers\.1", "neck.layer_norm1"),
        (r"neck\.layers\.2", "neck.conv2"),
        (r"neck\.layers\.3", "neck.layer_norm2"),
        (r"^decoder\.frequencies", "shared_image_embedding.positional_embedding"),
        (r"^decoder\.top_left", "prompt_encoder.point_embed.2"),
        (r"^decoder\.bottom_right", "prompt_encoder.point_embed.3"),
        (r"^decoder\.no_mask", "prompt_encoder.no_mask_embed"),
        (r"^decoder\.(layers|last_)", r"mask_decoder.transformer.\1"),
        (r"^decoder\.", "mask_decoder."),
        (r"\.quality_token", ".iou_token"),
        (r"\.among_tokens", ".self_attn"),
        (r"\.to_cells", ".cross_attn_token_to_image"),
        (r"\.to_tokens", ".cross_attn_image_to_token"),
        (r"\.last_attention", ".final_attn_token_to_image"),
        (r"\.last_norm", ".layer_norm_final_attn"),
        (r"\.norms\.", ".layer_norm"),
        (r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.|\.(out)\.", r".\1\2\3\4_proj."),
        (r"\.upscale\.", ".upscale_conv1."),
        (r"\.upscale_norm", ".upscale_layer_norm"),
        (r"\.upscale_again", ".upscale_conv2"),
        (r"\.classify\.0", ".output_hypernetworks_mlps.0.proj_in"),
        (r"\.classify\.1", ".output_hypernetworks_mlps.0.layers.0"),
        (r"\.classify\.2", ".output_hypernetworks_mlps.0.proj_out"),
    ),
    # The weights for point and mask prompts, the three alternative masks, and their ranking.
    unused_pattern=(
        r"^prompt_encoder\.(mask_embed|not_a_point|point_embed\.[01]|shared_embedding)"
        r"|output_hypernetworks_mlps\.[1-9]|iou_prediction_head"
    ),
)
