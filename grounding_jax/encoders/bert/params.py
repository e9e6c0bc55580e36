"""Maps the weights of BERT and RoBERTa to their checkpoint keys in transformers."""

from grounding_jax.encoders.loading import WeightNameMap

WEIGHT_NAME_MAP = WeightNameMap(
    rewrites=(
        (r"^tokens", "embeddings.word_embeddings"),
        (r"^positions", "embeddings.position_embeddings"),
        (r"^segments", "embeddings.token_type_embeddings"),
        (r"^first_norm", "embeddings.LayerNorm"),
        (r"^layers", "encoder.layer"),
        (r"\.attention\.(query|key|value)", r".attention.self.\1"),
        (r"\.attention\.out\.", ".attention.output.dense."),
        (r"\.attention_norm", ".attention.output.LayerNorm"),
        (r"\.mlp_in", ".intermediate.dense"),
        (r"\.mlp_out", ".output.dense"),
        (r"\.mlp_norm", ".output.LayerNorm"),
    ),
    unused_pattern=r"position_ids$|^(pooler|cls|lm_head)\.",
    aliases=((r"^(bert|roberta)\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias")),
)
