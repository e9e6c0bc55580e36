"""Draws the figures of the README, docs/ground.md and docs/label.md, with the shipped models.

python -m benchmarks.pictures
"""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from grounding_jax import Grounder
from grounding_jax.io.images import load_image
from grounding_jax.visualization import draw, groundings

_ROOT = Path(__file__).parents[1]
_QUERIES = {
    "citrus.jpg": "the second lime from the left",
    "astronaut.jpg": "the helmet next to the woman",
    "coins.jpg": "coins",
    "coffee.jpg": "a fork",
}
_CAPTION = "A woman sits between a flag and a model rocket"
_CELL_SIZE, _HEADING_HEIGHT, _GAP, _MAX_SIDE = (560, 400), 50, 16, 1600  # In pixels.

_SPLIT_X = 414  # `teach` gets the citrus image left of this column, and `find` the rest.
# Model-labelled, from looking at the image.
_CLASS_BOXES = {
    "core": [
        (20, 145, 80, 205),
        (227, 97, 253, 116),
        (245, 286, 305, 346),
        (150, 495, 167, 513),
        (308, 535, 332, 565),
    ],
    "seed": [
        *((60, 352, 78, 372), (62, 379, 80, 391), (59, 395, 75, 413), (305, 503, 330, 532)),
        *((286, 549, 309, 569), (330, 556, 363, 570), (326, 570, 346, 593), (115, 19, 127, 40)),
        *((160, 0, 174, 14), (400, 100, 413, 118), (70, 0, 100, 13)),
    ],
}
_COLOUR_GROUPS = {"core": 1, "seed": 2}  # Their colours stand out from the fruit.


def _draw_grounding_figure(grounder: Grounder) -> Image.Image:
    astronaut, coins = (
        load_image(_ROOT / f"examples/{name}.jpg") for name in ("astronaut", "coins")
    )
    panels = (
        groundings.draw_groundings(astronaut, grounder.ground(astronaut, _CAPTION, caption=True)),
        groundings.draw_groundings(coins, grounder.find(coins, "coins")),
    )
    left, right = (ImageOps.contain(panel, _CELL_SIZE) for panel in panels)
    canvas = Image.new("RGB", (left.width + _GAP + right.width, left.height), "white")
    canvas.paste(left)
    canvas.paste(right, (left.width + _GAP, 0))
    return canvas


def _draw_teaching_figure(grounder: Grounder) -> Image.Image:
    image, names = load_image(_ROOT / "examples/citrus.jpg"), list(_CLASS_BOXES)
    left, right = image.crop((0, 0, _SPLIT_X, image.height)), image.crop((_SPLIT_X, 0, *image.size))
    examples = [(box, name) for name, boxes in _CLASS_BOXES.items() for box in boxes]
    boxes, labels = zip(*examples, strict=True)
    custom_grounder = grounder.teach([left], [boxes], [labels])
    panels = {
        "1. By names alone": (
            right,
            [(grounding.box, grounding.label) for grounding in grounder.find(right, classes=names)],
        ),
        f"2. Teach from {len(examples)} boxes": (left, examples),
        "3. After teaching": (
            right,
            [(grounding.box, grounding.label) for grounding in custom_grounder.find(right)],
        ),
    }
    width = sum(panel.width + _GAP for panel, _ in panels.values()) - _GAP
    canvas, x = Image.new("RGB", (width, image.height + _HEADING_HEIGHT), "white"), 0
    for heading, (panel, labelled_boxes) in panels.items():
        marks = [draw.Mark(box, name, _COLOUR_GROUPS[name]) for box, name in labelled_boxes]
        ImageDraw.Draw(canvas).text((x, 10), heading, "black", ImageFont.load_default(26))
        canvas.paste(draw.draw_boxes(panel, marks), (x, _HEADING_HEIGHT))
        x += panel.width + _GAP
    return canvas


def main() -> None:
    grounder, (width, height) = Grounder.from_pretrained(), _CELL_SIZE
    canvas = Image.new("RGB", (2 * width + _GAP, 2 * (height + _HEADING_HEIGHT)), "white")
    for index, (name, text) in enumerate(_QUERIES.items()):
        image = load_image(_ROOT / "examples" / name)
        predictions = grounder.find(image, text)
        marks = [
            draw.Mark(prediction.box, f"{prediction.score:.2f}", 1) for prediction in predictions
        ]
        x, y = index % 2 * (width + _GAP), index // 2 * (height + _HEADING_HEIGHT)
        heading = f'"{text}": {len(predictions) or "not"} found'
        ImageDraw.Draw(canvas).text((x, y + 14), heading, "black", ImageFont.load_default(26))
        panel = draw.draw_boxes(ImageOps.contain(image, _CELL_SIZE), marks, frame_size=image.size)
        canvas.paste(panel, (x, y + _HEADING_HEIGHT))
    draw.save_image(canvas, _ROOT / "docs/demo.jpg")
    explanation = grounder.explain(_ROOT / "examples/astronaut.jpg", _QUERIES["astronaut.jpg"])
    figure = ImageOps.contain(explanation.figure(with_weights=False), (_MAX_SIDE, _MAX_SIDE))
    draw.save_image(figure, _ROOT / "docs/why.jpg")
    draw.save_image(_draw_grounding_figure(grounder), _ROOT / "docs/ground.jpg")
    draw.save_image(_draw_teaching_figure(grounder), _ROOT / "docs/teach.jpg")


if __name__ == "__main__":
    main()
