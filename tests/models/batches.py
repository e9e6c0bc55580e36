"""Random batches for the models' tests."""

import jax
import numpy as np

from grounding_jax.encoders.owl.head import OwlMatcher
from grounding_jax.models.batch import (
    DETECTOR_PAIR_PROMPTS,
    DETECTOR_PROMPTS,
    Batch,
    Edges,
    Patches,
    Phrases,
    Regions,
    Targets,
    Words,
)
from grounding_jax.ops.nms import NO_BOX
from tests.tiny import get_input_sizes


def make_batch(
    config,
    regions=(5, 3, 0),
    edges=(7, 2, 0),
    words=(4, 1, 3, 0),
    phrases=(3, 1, 2, 0),
    input_sizes=None,
):
    """Returns a batch of three sentences about two images.

    The last image and the last row are padding. All padding holds arbitrary values.
    """
    input_sizes, rng = input_sizes or get_input_sizes(config), np.random.default_rng(2)
    image, padded_sizes = (
        np.array([0, 1, 0, 2], np.int32),
        (6, 8, 5, 4 if config.model["name"].startswith("dign") else 1),
    )
    max_regions, max_edges, max_words, max_phrases = padded_sizes
    region_mask, edge_mask, word_mask, phrase_mask = (
        np.arange(size) < np.array(counts)[:, None]
        for size, counts in zip(padded_sizes, (regions, edges, words, phrases), strict=True)
    )

    def sample_normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def sample_indices(limit, *shape):
        return (rng.random(shape) * np.maximum(limit, 1)).astype(np.int32)

    top_left = rng.uniform(0, 0.6, (3, max_regions, 2))
    boxes = np.concatenate(
        [top_left, top_left + rng.uniform(0.1, 0.4, (3, max_regions, 2))], -1
    ).astype(np.float32)
    counts = np.array(regions)[:, None]
    target_regions, is_target = (
        sample_indices(counts[image], 4, max_phrases),
        phrase_mask & (counts[image] > 0),
    )
    first_word = sample_indices(np.array(words)[:, None], 4, max_phrases)
    end_word = np.clip(np.array(words, np.int32)[:, None], first_word + 1, first_word + 2)

    # The first sentence mentions two other objects, the second none; the third is not annotated.
    is_mention = is_target[..., None] & (np.arange(3) >= np.array([0, 2, 3, 3])[:, None, None])
    mention_regions = (target_regions[..., None] + [2, 1, 0]) % counts[image, None].clip(1)
    query_width = input_sizes.text if config.inputs.text == "detector" else input_sizes.query or 9

    def sample_text_sets(*shape):
        return {
            "detector": sample_normal(*shape, query_width) / 3,
            "encoder": sample_normal(*shape, input_sizes.text),
        }

    def sample_independent_normal(*shape):
        return np.random.default_rng(shape).normal(size=shape).astype(np.float32) / 3

    prompts = dict(
        zip(
            (DETECTOR_PROMPTS, DETECTOR_PAIR_PROMPTS),
            sample_independent_normal(2, 4, max_words, query_width),
            strict=True,
        )
    )
    reranking_fields = {}
    if config.features.get_encoder_configs("crops"):
        # The first sentence has two reranked regions, the second none.
        rerank_indices = np.array([[3, 0], [NO_BOX] * 2, [2, NO_BOX], [1, 1]], np.int32)[:, None]
        rerank_indices = np.where(rerank_indices < counts[image, None], rerank_indices, NO_BOX)
        reranking_fields = {
            "finalists": rerank_indices,
            "crops": {
                "crops": sample_independent_normal(4, max_phrases, 2, input_sizes.width("crops"))
                / 3
            },
        }

    return Batch(
        image,
        Regions(
            mask=region_mask,
            boxes=boxes,
            sets={
                config.features.visual: sample_normal(3, max_regions, input_sizes.visual),
                "detector.keys": sample_normal(3, max_regions, query_width + 2),
            }
            if input_sizes.visual
            else {"detector.keys": sample_normal(3, max_regions, query_width + 2)},
            labels=sample_indices(input_sizes.labels, 3, max_regions),
            is_detected=np.ones((3, max_regions), bool),
            objectness=sample_normal(3, max_regions),
        ).select_fields(config),
        Edges(
            edge_mask, sample_indices(counts, 3, max_edges), sample_indices(counts, 3, max_edges)
        ),
        Words(
            mask=word_mask,
            ids=sample_indices(input_sizes.words, 4, max_words),
            is_plural=np.tile(np.arange(4)[:, None] == 2, (1, max_words)),
            constituent=np.tile(np.arange(max_words, dtype=np.int32) // 2, (4, 1)),
            sets=sample_text_sets(4, max_words)
            | {"detector.pairs": sample_normal(4, max_words, query_width) / 3}
            | prompts,
        ).select_fields(config),
        Phrases(
            mask=phrase_mask,
            word_range=np.stack([first_word, end_word], -1),
            related=(rng.random((4, max_phrases, max_phrases)) < 0.4)
            & ~np.eye(max_phrases, dtype=bool),
            sets=sample_text_sets(4, max_phrases)
            | {"detector.prompts": np.full((4, max_phrases, query_width), 0.1, np.float32)},
            **reranking_fields,
        ).select_fields(config),
        Targets(
            is_target,
            boxes[image[:, None], target_regions],
            target_regions,
            is_target[..., None] & (target_regions[..., None] == np.arange(max_regions)),
            target_regions % 2 == 0,
            is_absent=np.zeros_like(is_target),
            is_plain=is_target & (np.arange(4) == 1)[:, None],
            is_bare=is_target & (np.arange(4) > 0)[:, None],
            member=is_target[..., None] * sample_indices(3, 4, max_phrases, max_regions),
            is_mention=is_mention,
            has_peers=is_mention[..., -1],
            mention_words=is_mention[..., None]
            * np.stack([first_word, first_word + 1], -1)[:, :, None],
            mention_boxes=is_mention[..., None] * boxes[image[:, None, None], mention_regions],
            peer=is_mention[..., None] * sample_indices(3, 4, max_phrases, 3, max_regions),
        ).select_fields(config),
        OwlMatcher(),
        make_patches(input_sizes.width(config.features.patches))
        if config.features.patches
        else None,
    )


def make_patches(width):
    """Returns a 3 x 3 feature map for each of two images, and for one of padding."""
    corners = [[x, y, x + 1, y + 1] for y in range(3) for x in range(3)]
    return Patches(
        np.array([[True], [True], [False]]),
        np.tile(np.float32(corners) / 3, (3, 1, 1, 1)),
        np.random.default_rng(3).normal(size=(3, 1, 9, width)).astype(np.float32),
    )


def corrupt_padding(batch):
    """Returns `batch` with NaN, True or an out-of-range index in every masked element."""

    def corrupt_array(x, mask):
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return np.where(mask, x, {"f": np.nan, "b": True, "i": 999}[x.dtype.kind]).astype(x.dtype)

    def corrupt_group(group, **column_masks):
        corrupted = jax.tree.map(lambda x: corrupt_array(x, group.mask), group.replace(mask=None))
        for name, mask in column_masks.items():
            if getattr(corrupted, name) is not None:
                corrupted = corrupted.replace(
                    **{name: corrupt_array(getattr(corrupted, name), mask[:, None])}
                )
        return corrupted.replace(mask=group.mask)

    region_mask = batch.regions.mask[batch.image]
    return Batch(
        corrupt_array(batch.image, batch.phrases.mask.any(1)),
        corrupt_group(batch.regions),
        corrupt_group(batch.edges),
        corrupt_group(batch.words),
        corrupt_group(batch.phrases, related=batch.phrases.mask),
        corrupt_group(
            batch.targets, hits=region_mask, member=region_mask, peer=region_mask[:, None]
        ).replace(
            is_absent=corrupt_array(batch.targets.is_absent, batch.phrases.mask),
            is_plain=corrupt_array(batch.targets.is_plain, batch.phrases.mask),
            is_bare=corrupt_array(batch.targets.is_bare, batch.phrases.mask),
        ),
        batch.matcher,
        batch.patches and corrupt_group(batch.patches),
    )
