"""ResNet (He et al., 2016) of any depth, up to its last feature map."""

from typing import Any, Self

from flax import nnx
from jaxtyping import Array, Float, UInt8

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading, vit
from grounding_jax.encoders.base import ImageEncoder
from grounding_jax.encoders.registry import register
from grounding_jax.encoders.resnet.params import WEIGHT_NAME_MAP
from grounding_jax.errors import GroundingError

Activations = Float[Array, "images rows columns channels"]


class ConvNorm(nnx.Module):
    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: int,
        stride: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = nnx.Conv(
            input_channels,
            output_channels,
            (kernel_size, kernel_size),
            stride,
            padding=kernel_size // 2,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(output_channels, use_running_average=True, rngs=rngs)

    def __call__(self, x: Activations) -> Activations:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(
        self, config: Any, input_channels: int, output_channels: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        if config.layer_type == "basic":
            layers = [
                (input_channels, output_channels, 3, stride),
                (output_channels, output_channels, 3, 1),
            ]
        else:
            bottleneck = output_channels // 4
            first_stride, second_stride = (
                (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            )
            layers = [
                (input_channels, bottleneck, 1, first_stride),
                (bottleneck, bottleneck, 3, second_stride),
                (bottleneck, output_channels, 1, 1),
            ]
        self.branch = nnx.List(ConvNorm(*layer, rngs) for layer in layers)
        changes_shape = input_channels != output_channels or stride != 1
        self.shortcut = (
            ConvNorm(input_channels, output_channels, 1, stride, rngs) if changes_shape else None
        )

    def __call__(self, x: Activations) -> Activations:
        y = self.branch[0](x)
        for layer in self.branch[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


@register("resnet")
class ResNet(ImageEncoder):
    def __init__(self, config: Any, size: int, rngs: nnx.Rngs) -> None:
        if config.hidden_act != "relu":
            raise GroundingError(f"the ResNet's hidden_act is {config.hidden_act!r}, not 'relu'")
        super().__init__(size)
        self.width = config.hidden_sizes[-1]
        self.stem = ConvNorm(3, config.embedding_size, 7, 2, rngs)
        self.stages: nnx.List[nnx.List[Block]] = nnx.List()
        input_channels = config.embedding_size
        for output_channels, depth in zip(config.hidden_sizes, config.depths, strict=True):
            stride = 2 if self.stages or config.downsample_in_first_stage else 1
            first_block = Block(config, input_channels, output_channels, stride, rngs)
            other_blocks = [
                Block(config, output_channels, output_channels, 1, rngs) for _ in range(depth - 1)
            ]
            self.stages.append(nnx.List([first_block, *other_blocks]))
            input_channels = output_channels

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        config = hf_configs.load_config(settings.name)
        return loading.load_weights(
            settings.name, lambda rngs: cls(config, settings.image_size, rngs), WEIGHT_NAME_MAP
        )

    def __call__(self, pixels: UInt8[Array, "images height width 3"]) -> Activations:
        x = self.stem(vit.IMAGENET_STATISTICS.standardize(pixels))
        x = nnx.max_pool(nnx.relu(x), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return x
