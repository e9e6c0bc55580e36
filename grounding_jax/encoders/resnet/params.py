"""Maps the weights of ResNet to their checkpoint keys in transformers."""

from grounding_jax.encoders.loading import WeightNameMap

WEIGHT_NAME_MAP = WeightNameMap(
    rewrites=(
        (r"^stem", "embedder.embedder"),
        (r"^stages\.(\d+)\.", r"encoder.stages.\1.layers."),
        (r"\.branch\.", ".layer."),
        (r"\.conv\.", ".convolution."),
        (r"\.norm\.", ".normalization."),
        (r"\.(mean|var)$", r".running_\1"),
    ),
    unused_pattern=r"num_batches_tracked$|^classifier\.",
    aliases=((r"^resnet\.", ""),),
)
