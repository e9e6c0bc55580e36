"""Tests of label rendering and placement in `draw_boxes`."""

import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageColor
from scipy import ndimage

from grounding_jax.visualization import draw

BLANK_IMAGE = Image.new("RGB", (300, 200), "white")


def render_marks(*marks):
    return np.asarray(draw.draw_boxes(BLANK_IMAGE, marks))


@pytest.mark.parametrize(
    ("word", "other_word"), [("café", "cafe"), ("café", "cafè"), ("кот", "кит")]
)
def test_label_renders_non_ascii_letters_distinctly(word, other_word):
    def render_label(text):
        return render_marks(draw.Mark((50, 50, 250, 150), text, 0))

    assert (render_label(word) != render_label(other_word)).any()
    assert (render_label(word) == render_label(unicodedata.normalize("NFD", word))).all()


def test_no_label_covers_a_small_box():
    corners = [(0, 0), (140, 100), (152, 100), (164, 100), (146, 112), (158, 112)]
    pixels = render_marks(*(draw.Mark((x, y, x + 6, y + 6), "screw 0.90", 0) for x, y in corners))
    for x, y in corners:
        assert (pixels[y : y + 7, x : x + 7] == 255).all(-1).mean() > 0.5


def test_offset_label_has_a_leader_line_to_its_box():
    neighbour_corners = [
        (x, y) for x in range(100, 200, 10) for y in range(80, 121, 10) if (x, y) != (150, 100)
    ]
    neighbour_marks = [draw.Mark((x, y, x + 4, y + 4), "", 1) for x, y in neighbour_corners]
    pixels = render_marks(*neighbour_marks, draw.Mark((150, 100, 154, 104), "screw", 0))
    is_coloured = (pixels == ImageColor.getrgb(draw.get_colour(0))).all(-1)
    components, _ = ndimage.label(is_coloured, np.ones((3, 3)))
    row_indices, _ = np.nonzero(components == components[99, 152])
    assert np.ptp(row_indices) > 30
