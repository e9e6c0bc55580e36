"""Renders an explanation's panels as one static figure, for use in a paper."""

import math
import re
from collections.abc import Sequence

from PIL import Image, ImageColor, ImageDraw, ImageOps

from grounding_jax.visualization import draw
from grounding_jax.visualization.panel import Panel, Table

_PANEL_WIDTH, _MAX_IMAGE_HEIGHT, _GAP, _LINE_HEIGHT, _BAR_WIDTH, _VALUE_WIDTH = (
    600,
    760,
    28,
    36,
    130,
    62,
)  # In pixels.
# Font sizes, in pixels.
_TITLE_FONT_SIZE, _QUERY_FONT_SIZE, _BODY_FONT_SIZE, _CAPTION_FONT_SIZE = 30, 26, 22, 18
_MAX_COLUMNS = 4  # With more, the text is too small once the figure is scaled to a page.
_MUTED_COLOUR, _ACCENT_COLOUR, _BAR_BACKGROUND_COLOUR = "#555", "#0072B2", "#E4E4E4"
_NEGATIVE_COLOUR = "#D55E00"


def render_figure(
    image: Image.Image,
    frame_size: tuple[int, int],
    text: str,
    sections: Sequence[Sequence[Panel]],
    model_name: str,
) -> Image.Image:
    """Lays out the panels in a grid, in which each of `sections` starts a new row."""
    image, rows = ImageOps.contain(image, (_PANEL_WIDTH, _MAX_IMAGE_HEIGHT)), []
    for panels in filter(None, sections):
        column_count = math.ceil(len(panels) / math.ceil(len(panels) / _MAX_COLUMNS))
        cells = [_render_panel(image, frame_size, text, panel) for panel in panels]
        rows += [
            cells[start : start + column_count] for start in range(0, len(cells), column_count)
        ]
    if model_name:
        rows.append(
            [_render_text(f"From the model {model_name}.", _CAPTION_FONT_SIZE, fill=_MUTED_COLOUR)]
        )
    heights = [max(cell.height for cell in row) + _GAP for row in rows]
    canvas = _create_canvas(sum(heights) + _GAP, max(map(len, rows)) * (_PANEL_WIDTH + _GAP) + _GAP)
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            canvas.paste(
                cell, (_GAP + column_index * (_PANEL_WIDTH + _GAP), _GAP + sum(heights[:row_index]))
            )
    return canvas


def _render_panel(
    image: Image.Image, frame_size: tuple[int, int], text: str, panel: Panel
) -> Image.Image:
    return _stack_vertically(
        _render_text(panel.title, _TITLE_FONT_SIZE),
        _render_highlighted_text(text, panel),
        draw.draw_boxes(
            image, panel.marks, panel.arrows, frame_size=frame_size, spotlight=panel.spotlight
        ),
        *(_render_text(paragraph, _BODY_FONT_SIZE) for paragraph in panel.summary.splitlines()),
        *(_render_table(table) for table in panel.tables if table.rows),
    )


def _create_canvas(height: int, width: int = _PANEL_WIDTH) -> Image.Image:
    return Image.new("RGB", (width, height), "white")


def _stack_vertically(*parts: Image.Image, gap: int = 12) -> Image.Image:
    canvas, y = _create_canvas(sum(part.height + gap for part in parts)), 0
    for part in parts:
        canvas.paste(part, (0, y))
        y += part.height + gap
    return canvas


def _render_text(
    text: str, font_size: int, max_width: int = _PANEL_WIDTH, fill: str = "black"
) -> Image.Image:
    lines, line_height = draw.wrap_text(text, font_size, max_width), round(1.35 * font_size)
    canvas = _create_canvas(len(lines) * line_height)
    for line_index, line in enumerate(lines):
        ImageDraw.Draw(canvas).text(
            (0, line_index * line_height), line, fill, draw.load_font(font_size)
        )
    return canvas


def _render_highlighted_text(text: str, panel: Panel) -> Image.Image:
    font, word_positions, x, y = draw.load_font(_QUERY_FONT_SIZE), [], 0.0, 0
    for word in re.finditer(r"[\w\u0300-\u036f]{1,20}\s*|\S\s*", text):
        display_text = draw.normalise_text(word[0])
        if x + font.getlength(display_text.strip()) > _PANEL_WIDTH:
            x, y = 0, y + _LINE_HEIGHT
        word_positions.append((x, y, display_text, word.span()))
        x += font.getlength(display_text)
    canvas = _create_canvas(y + _LINE_HEIGHT)
    drawer = ImageDraw.Draw(canvas, "RGBA")
    for x, y, display_text, (start, end) in word_positions:
        for highlight in (
            highlight for highlight in panel.lit if highlight.span[0] <= start < highlight.span[1]
        ):
            right = x + font.getlength(
                display_text if end < highlight.span[1] else display_text.strip()
            )
            fill = (
                *ImageColor.getrgb(draw.get_colour(highlight.colour_index)),
                round(255 * min(highlight.strength, 1)),
            )
            drawer.rectangle((x, y, right, y + _LINE_HEIGHT - 4), fill)
        drawer.text((x, y), display_text, "black", font)
    return canvas


def _render_table(table: Table) -> Image.Image:
    rows, left = (
        [_render_text(table.heading, _CAPTION_FONT_SIZE, fill=_MUTED_COLOUR)],
        _PANEL_WIDTH - _BAR_WIDTH,
    )
    for label, value in table.rows:
        rows.append(row := _render_text(label, _BODY_FONT_SIZE, max_width=left - _VALUE_WIDTH - 8))
        drawer = ImageDraw.Draw(row)
        drawer.text(
            (left - _VALUE_WIDTH, 0), f"{value:z.2f}", "black", draw.load_font(_BODY_FONT_SIZE)
        )
        drawer.rectangle((left, 6, _PANEL_WIDTH, 20), _BAR_BACKGROUND_COLOUR)
        width = _BAR_WIDTH * min(abs(value) / table.full_scale, 1)
        colour = _NEGATIVE_COLOUR if value < 0 else _ACCENT_COLOUR
        drawer.rectangle((left, 6, left + width, 20), colour)
    return _stack_vertically(*rows, gap=2)
