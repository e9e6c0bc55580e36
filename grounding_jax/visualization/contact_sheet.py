"""Contact sheet: a grid of images, each with its boxes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from grounding_jax.io.images import load_image
from grounding_jax.visualization import draw

MAX_CELLS = 24  # About as many as a user will review.
_COLUMN_COUNT = 4
_CELL_SIZE, _GAP, _HEADING_HEIGHT, _FONT_SIZE = 420, 8, 26, 16  # In pixels.
_MAX_HEADING_LENGTH = 44  # The number of characters that fit above a cell.


class Cell(NamedTuple):
    heading: str
    image_path: Path | None
    size: tuple[int, int]  # The width and height of the marks' coordinate frame.
    marks: Sequence[draw.Mark]
    masks: Iterable[draw.MaskOverlay] = ()


def render_contact_sheet(cells: Sequence[Cell]) -> Image.Image:
    column_count, width, height = (
        min(len(cells), _COLUMN_COUNT),
        _CELL_SIZE + _GAP,
        _CELL_SIZE + _HEADING_HEIGHT,
    )
    sheet = Image.new(
        "RGB", (column_count * width, -(-len(cells) // column_count) * height), "white"
    )
    drawer, font = ImageDraw.Draw(sheet), draw.load_font(_FONT_SIZE)
    for index, cell in enumerate(cells):
        row, column = divmod(index, column_count)
        x, y = column * width + _GAP // 2, row * height
        sheet.paste(_render_cell(cell), (x, y + _HEADING_HEIGHT))
        heading = draw.normalise_text(cell.heading)[-_MAX_HEADING_LENGTH:]
        drawer.text((x, y + _HEADING_HEIGHT // 2), heading, "black", font, anchor="lm")
    return sheet


def _render_cell(cell: Cell) -> Image.Image:
    width, height = (max(1, round(side * _CELL_SIZE / max(cell.size))) for side in cell.size)
    image = load_image(cell.image_path) if cell.image_path else Image.new("RGB", (1, 1), "#DDD")
    return draw.draw_boxes(
        image.resize((width, height)), cell.marks, frame_size=cell.size, masks=cell.masks
    )
