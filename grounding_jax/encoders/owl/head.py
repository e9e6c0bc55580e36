"""OWL's detection head: a box, a linear query classifier and OWLv2's objectness per patch."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from grounding_jax.encoders.base import DetectionHead, Matcher, Proposals
from grounding_jax.encoders.owl.towers import l2_normalize
from grounding_jax.encoders.transformer import exact_gelu
from grounding_jax.ops import boxes as box_ops

# OWL-ViT's typical outputs for an object, from a linear fit on RefCOCO's training images.
# For OWLv2 they are a rougher approximation, which training on images compensates for.
_LABEL_SHIFT, _LABEL_SCALE, _LABEL_OBJECTNESS = -1.25, 5.0, -1.5
_BIAS_EPSILON = 1e-4  # As in the reference code. Keeps the logit of a box at the border finite.


class HeadMlp(nnx.Module):
    def __init__(self, width: int, output_width: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            nnx.Linear(width, layer_width, rngs=rngs)
            for layer_width in (width, width, output_width)
        )

    def __call__(self, x: Float[Array, "patches width"]) -> Float[Array, "patches outputs"]:
        first, second, third = self.layers
        return third(exact_gelu(second(exact_gelu(first(x)))))


class OwlHead(DetectionHead):
    def __init__(
        self, width: int, query_width: int, *, has_objectness: bool, rngs: nnx.Rngs
    ) -> None:
        self.width, self.key_width = width, query_width + 2
        self.box = HeadMlp(width, 4, rngs)
        self.objectness = HeadMlp(width, 1, rngs) if has_objectness else None
        self.embed = nnx.Linear(width, query_width, rngs=rngs)
        self.shift = nnx.Linear(width, 1, rngs=rngs)
        self.scale = nnx.Linear(width, 1, rngs=rngs)

    def __call__(
        self, feature_map: Float[Array, "rows columns width"], extent: Float[Array, "2"]
    ) -> Proposals:
        """Predicts a box per patch. A unit query q has logit (embedding . q + shift) * scale."""
        rows, columns, width = feature_map.shape
        patches = feature_map.reshape(-1, width)
        padded_boxes = nnx.sigmoid(self.box(patches) + _compute_box_bias(rows, columns))
        image_boxes = padded_boxes / jnp.tile(extent, 2)
        scale = nnx.elu(self.scale(patches)) + 1
        return Proposals(
            mask=(image_boxes[:, :2] <= 1).all(-1),  # False if the centre is in the padding.
            boxes=box_ops.cxcywh_to_xyxy(image_boxes).clip(0, 1),
            features=patches,
            keys=_pack_keys(l2_normalize(self.embed(patches)) * scale, self.shift(patches) * scale),
            objectness=None if self.objectness is None else self.objectness(patches)[:, 0],
        )

    def from_labels(
        self, boxes: Float[Array, "regions 4"], labels: Float[Array, "regions query_dim"]
    ) -> Proposals:
        """Uses each label's query embedding as the object's image embedding."""
        ones = jnp.ones(len(boxes))
        return Proposals(
            mask=ones > 0,
            boxes=boxes,
            features=jnp.zeros((len(boxes), self.width)),
            keys=_pack_keys(_LABEL_SCALE * labels, _LABEL_SHIFT * _LABEL_SCALE * ones[:, None]),
            objectness=_LABEL_OBJECTNESS * ones,
        )


class OwlMatcher(Matcher):
    def __call__(
        self,
        queries: Float[Array, "texts query_dim"],
        is_text: Bool[Array, " texts"],
        keys: Float[Array, "regions key_width"],
        is_region: Bool[Array, " regions"],
    ) -> Float[Array, "texts regions"]:
        return jnp.pad(queries, [(0, 0), (0, 2)], constant_values=1) @ keys.T

    def compute_exemplar_query(
        self, keys: Float[np.ndarray, "regions key_width"], weights: Float[np.ndarray, " regions"]
    ) -> Float[np.ndarray, " query_dim"]:
        """Averages the regions' unit embeddings, which are in the same space as the queries."""
        embeddings = keys[:, :-2].astype(np.float32)
        mean = weights @ (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True))
        return mean / np.linalg.norm(mean)


def _pack_keys(
    weights: Float[Array, "regions query_dim"], bias: Float[Array, "regions 1"]
) -> Float[Array, "regions key_width"]:
    """Appends `bias` as a rounded value and a residual: float16's three digits are too few."""
    rounded_bias = jax.lax.reduce_precision(bias, exponent_bits=5, mantissa_bits=10)
    return jnp.concatenate([weights, rounded_bias, bias - rounded_bias], -1)


def _compute_box_bias(rows: int, columns: int) -> Float[np.ndarray, "patches 4"]:
    """Returns the logits of a patch-sized box centred on each patch's bottom right corner."""
    x, y = np.meshgrid(np.arange(1, columns + 1) / columns, np.arange(1, rows + 1) / rows)
    box = np.stack(np.broadcast_arrays(x, y, 1 / columns, 1 / rows), axis=-1).astype(np.float32)
    return (np.log(box + _BIAS_EPSILON) - np.log1p(_BIAS_EPSILON - box)).reshape(-1, 4)
