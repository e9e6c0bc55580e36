"""Counts a training step's matrix FLOPs, excluding padding and counting each image's work once.

A matrix product costs 2 FLOPs per multiplication, and twice as much again for its two gradients.
A product with frozen features needs only one gradient.
"""

from typing import Any

import numpy as np

from grounding_jax.data.index import RowIndex
from grounding_jax.layers.edges import RELATIONS
from grounding_jax.models.batch import InputSizes


def _get_region_counts(rows: RowIndex) -> np.ndarray:
    """Returns the region count of each distinct image."""
    return rows.regions[np.unique(rows.record, return_index=True)[1]].astype(float)


def count_dga_flops(model: dict[str, Any], widths: InputSizes, rows: RowIndex, edges: int) -> float:
    regions, words = rows.regions.astype(float), rows.words.astype(float)
    word, lstm, steps = model["word_width"], model["lstm_width"], model["steps"]
    hidden, memory, state = model["attention_width"], model["memory_width"], 2 * lstm
    edge_types = len(RELATIONS)

    per_region = model["box_width"] * (5 + hidden + memory)
    per_word = 2 * 4 * lstm * (word + lstm) + state * hidden + steps * (hidden + state)
    per_word += 3 * word * hidden + hidden * (1 + edge_types)
    per_sentence = steps * (3 * state * state + state * hidden) + state * memory
    per_sentence -= 2 * 4 * lstm * lstm  # Each direction's first state is zero.
    per_node = (word + memory + 1) * memory + (steps - 1) * memory * (
        3 * memory + edge_types + regions
    )
    per_row = per_sentence + words * per_word + regions * (per_node + words * (hidden + word))
    frozen_products = _get_region_counts(rows).sum() * widths.visual * (hidden + memory)
    return float(
        6 * (per_row.sum() + _get_region_counts(rows).sum() * per_region) + 4 * frozen_products
    )


def count_dign_flops(
    model: dict[str, Any], widths: InputSizes, rows: RowIndex, edges: int
) -> float:
    regions, phrases, region_counts = (
        rows.regions.astype(float),
        rows.phrases.astype(float),
        _get_region_counts(rows),
    )
    width, layers = model["width"], model["layers"]
    encode = 2 * width * width  # The encoder's second layer, and eq. 2.
    graph = layers * 2 * width * width / model["motifs"]
    heads, hidden, per_edge = model["heads"], model["feedforward"], layers * 2 * width

    # A region and its intervened twin share the encoder. The fusion's projections, and its MLP's
    # first layer, run in the order of `cross_attention.py`, which saves a third of the FLOPs.
    per_image = region_counts * (encode + 2 * graph + 2 * width * hidden) + 2 * edges * per_edge
    per_phrase = encode + graph + 8 * width * width + (2 + heads) * width * hidden
    per_pair = 2 * width + heads * (6 * width + 2 * hidden)
    per_row = phrases * (per_phrase + regions * per_pair) + 2 * (phrases - 1) * per_edge
    per_row += 2 * regions * width * hidden
    frozen_products = width * (region_counts.sum() * widths.visual + phrases.sum() * widths.text)
    return float(6 * (per_image.sum() + per_row.sum()) + 4 * frozen_products)
