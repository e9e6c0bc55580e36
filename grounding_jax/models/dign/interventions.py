"""DIGN's interventions, which perturb the region graph so that its nodes are hard negatives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from grounding_jax.layers import masking
from grounding_jax.models.batch import Edges
from grounding_jax.models.dign.config import DignConfig
from grounding_jax.models.dign.graph import Chunks, Neighbours

# An intervened region this close to its original differs only by rounding error.
UNCHANGED_TOLERANCE = 1e-5


def apply_intervention(
    key: PRNGKeyArray, config: DignConfig, chunks: Chunks, edges: Edges, neighbours: Neighbours
) -> tuple[Chunks, Edges]:
    """Perturbs either the features or the structure of each image's graph."""
    choice_key, feature_key, structure_key = jax.random.split(key, 3)
    if config.interventions == "feature":
        return replace_chunk(feature_key, chunks, neighbours), edges
    if config.interventions == "structure":
        return chunks, permute_targets(structure_key, edges)
    is_feature_intervention = jax.random.bernoulli(
        choice_key, config.feature_odds, (len(neighbours), 1)
    )
    replaced = replace_chunk(feature_key, chunks, neighbours)
    target = jnp.where(
        is_feature_intervention, edges.target, permute_targets(structure_key, edges).target
    )
    return jnp.where(is_feature_intervention[..., None], replaced, chunks), edges.replace(
        target=target
    )


def permute_targets(key: PRNGKeyArray, edges: Edges) -> Edges:
    """The structure intervention: permutes the valid edges' targets, and keeps their sources."""
    return edges.replace(
        target=jnp.take_along_axis(edges.target, sample_permutation(key, edges.mask), 1)
    )


def sample_permutation(
    key: PRNGKeyArray, mask: Bool[Array, "images slots"]
) -> Int[Array, "images slots"]:
    """Returns indices that randomly permute the valid slots of each row of `mask`."""
    order = jnp.argsort(jnp.where(mask, jax.random.uniform(key, mask.shape), 2))
    return jnp.take_along_axis(order, (mask.cumsum(1) - 1).clip(0), axis=1)


def replace_chunk(
    key: PRNGKeyArray, chunks: Chunks, neighbours: Neighbours, *, signed: bool = False
) -> Chunks:
    """The feature intervention: replaces each node's chunk in one random motif per image.

    The replacement is a random neighbour's chunk, or unit-norm noise, which is non-negative unless
    `signed`.
    """
    motif_key, mode_key, neighbour_key, noise_key = jax.random.split(key, 4)
    motif_count, image_count, node_count, width = chunks.shape
    image_index, motif_index = (
        jnp.arange(image_count),
        jax.random.randint(motif_key, (image_count,), 0, motif_count),
    )
    # Sample one neighbour uniformly, by its rank among the node's neighbours.
    neighbour_rank = jax.random.uniform(
        neighbour_key, (image_count, node_count, 1)
    ) * neighbours.sum(-1, keepdims=True)
    neighbour_index = jnp.argmax(neighbours.cumsum(-1) > neighbour_rank, axis=-1)
    uses_neighbour: Bool[Array, "images nodes"] = neighbours.any(-1) & jax.random.bernoulli(
        mode_key, 0.5, (image_count, 1)
    )
    # If the chunks come from a ReLU, so must the noise, or its signs would reveal the intervention.
    noise = jax.random.normal(noise_key, (image_count, node_count, width))
    noise = masking.l2_normalize(noise if signed else jax.nn.relu(noise))
    replacement = jnp.where(
        uses_neighbour[..., None],
        chunks[motif_index[:, None], image_index[:, None], neighbour_index],
        noise,
    )
    return jnp.where(
        (jnp.arange(motif_count)[:, None] == motif_index)[..., None, None], replacement, chunks
    )
