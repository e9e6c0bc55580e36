"""Pearson and distance correlation between a node's chunks, for DIGN's independence loss."""

import itertools

import jax.numpy as jnp
from jaxtyping import Array, Float

from grounding_jax.layers import masking
from grounding_jax.models.dign.graph import Chunks


def compute_dependence(chunks: Chunks, measure: str) -> Float[Array, "pairs batch nodes"]:
    """Computes eq. 14 for each pair of chunks, with a chunk's coordinates as the samples.

    `measure` is "pearson", "squared_pearson" or "distance".
    """
    if measure == "distance":
        centred = _compute_centred_distances(chunks)
    else:
        centred = chunks - chunks.mean(-1, keepdims=True)
    pairs = itertools.combinations(masking.l2_normalize(centred), 2)
    correlation = jnp.stack([(a * b).sum(-1) for a, b in pairs])
    if measure == "distance":
        return jnp.sqrt(correlation.clip(0) + 1e-8)
    return jnp.square(correlation) if measure == "squared_pearson" else correlation


def _compute_centred_distances(chunks: Chunks) -> Float[Array, "motifs batch nodes chunk*chunk"]:
    """Returns the double-centred distance matrix of each chunk's coordinates, flattened.

    The squared distance correlation (Szekely et al., 2007) is the cosine of two of these.
    """
    distances = jnp.abs(chunks[..., :, None] - chunks[..., None, :])
    distances -= distances.mean(-1, keepdims=True)
    distances -= distances.mean(-2, keepdims=True)
    return distances.reshape(*chunks.shape[:-1], -1)
