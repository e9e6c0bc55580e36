"""A tiny custom detector that scores text and regions together, as Grounding DINO does.

Its weights are random, so it shows the interface, and finds nothing. It needs no download:

grounding-jax prepare photos.jsonl --config examples/my_detector.py --out data/joint
grounding-jax train --config examples/my_detector.py --data data/joint --workdir runs/joint
grounding-jax ground photo.jpg "a cup" --model runs/joint --config examples/my_detector.py
"""

import zlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from grounding_jax import encoders, load_config

WIDTH, PATCH, VOCABULARY = 16, 16, 512


class Backbone(encoders.ImageEncoder):
    width = WIDTH

    def __init__(self, size: int, rngs: nnx.Rngs) -> None:
        super().__init__(size)
        self.patches = nnx.Conv(3, WIDTH, (PATCH, PATCH), PATCH, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        return self.patches(pixels / 255)


class Cells(encoders.DetectionHead):
    """Proposes each cell of the map. Its key is the matcher's input for that cell."""

    width = key_width = WIDTH

    def __call__(self, feature_map: jax.Array, extent: jax.Array) -> encoders.Proposals:
        side, states = len(feature_map), feature_map.reshape(-1, WIDTH)
        corners = jnp.stack(jnp.divmod(jnp.arange(side**2), side)[::-1], -1)
        boxes = jnp.concatenate([corners, corners + 1], -1) / side
        return encoders.Proposals(jnp.ones(side**2, bool), boxes, features=states, keys=states)


class HashedWords(encoders.TextEncoder):
    width, max_tokens = WIDTH, 2_000

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.table = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)

    def tokenize(self, text: str, spans: Sequence[tuple[int, int]]) -> encoders.TokenRow:
        """Each span is one token."""
        ids = [zlib.crc32(text[start:end].lower().encode()) % VOCABULARY for start, end in spans]
        indices = list(range(len(ids)))
        return encoders.TokenRow(ids, indices, [(index, index + 1) for index in indices])

    def __call__(self, tokens: encoders.Tokens) -> jax.Array:
        return self.table(jnp.take_along_axis(tokens.ids, tokens.spans[..., 0], axis=1))


class Fusion(encoders.Matcher):
    """The texts attend to the regions, the regions to the texts, and only then are they scored."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.score = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(
        self, queries: jax.Array, is_text: jax.Array, keys: jax.Array, is_region: jax.Array
    ) -> jax.Array:
        logits = queries @ keys.T
        texts = queries + jax.nn.softmax(logits, where=is_region) @ keys
        regions = keys + jax.nn.softmax(logits.T, where=is_text) @ queries
        return self.score(jnp.tanh(texts[:, None] + regions))[..., 0]


@encoders.register("joint")
class Joint(encoders.Detector):
    def __init__(self, size: int, rngs: nnx.Rngs) -> None:
        self.image, self.head, self.text = Backbone(size, rngs), Cells(), HashedWords(rngs)

    @classmethod
    def load(cls, settings: Any) -> Self:
        return cls(settings.image_size, nnx.Rngs(0))

    @classmethod
    def matcher(cls, settings: Any) -> Fusion:
        return Fusion(nnx.Rngs(1))


def get_config() -> ConfigDict:
    config = load_config("dign")
    config.features.update(detector="joint", image_size=64, text_encoder="")
    config.inputs.text = "detector"
    return config
