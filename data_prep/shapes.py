"""Generates a synthetic dataset: shapes on a grid, with expressions of zero, one or two hops.

"Above" and "below" mean in the same column, and "left of" and "right of" in the same row, at any
distance. An expression matches one shape, and more than one if its last hop or both are dropped.
Skipping the first hop does not give the same target either, and with two hops a distractor lies at
least as far in the direction of the relations.
"""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from grounding_jax.formats.annotations import Record
from grounding_jax.io.ownership import OutputDirectory

_IMAGE_SIZE = 256
_GRID_SIZE, _CELL_SIZE = 4, 56
_MARGIN = (_IMAGE_SIZE - (_GRID_SIZE - 1) * _CELL_SIZE) // 2
_SHAPE_CATEGORIES = ("circle", "square", "triangle")
_COLOURS = {"red": "#D62728", "green": "#2CA02C", "blue": "#1F5FD4", "yellow": "#F2C200"}
_DIRECTIONS = {"above": (0, -1), "below": (0, 1), "left of": (-1, 0), "right of": (1, 0)}
_PHRASE_TYPES = ("no_hop", "one_hop", "two_hops")
_MAX_EXPRESSIONS_BY_HOPS = (2, 3, 5)  # Per image, indexed by hop count.
_SPLITS = ("train",) * 8 + ("val", "test")


class Shape(NamedTuple):
    category: str
    colour: str
    column: int
    row: int
    radius: int

    @property
    def name(self) -> str:
        return f"{self.colour} {self.category}"

    @property
    def box(self) -> list[int]:
        x, y = _MARGIN + self.column * _CELL_SIZE, _MARGIN + self.row * _CELL_SIZE
        return [x - self.radius, y - self.radius, x + self.radius, y + self.radius]


# Alternating names and relations, such as ("circle", "above", "red square").
Expression = tuple[str, ...]
GroundedExpression = tuple[Expression, Shape]  # An expression and its target.


def generate_dataset(count: int, seed: int, images_path: Path) -> Iterator[Record]:
    """Generates images of shapes, and their records.

    Args:
        count: The number of images.
        seed: With an image's index, determines its shapes and expressions.
        images_path: The output directory for the PNG files.

    Yields:
        One record per image. Of every ten, eight are in train, one in val and one in test.
    """
    output_directory = OutputDirectory(images_path, "convert")
    for image_index in range(count):
        rng = random.Random(f"{seed}/{image_index}")
        shapes, name = _sample_shapes(rng), f"{seed}-{image_index:06d}"
        with output_directory.stage_file(f"{name}.png") as staged_path:
            _render_shapes(shapes).save(staged_path, "PNG", compress_level=1)
        sentences = []
        for hop_count, (expression, target) in _sample_expressions(shapes, rng):
            text = _format_expression(expression)
            phrase = {
                "span": (0, len(text)),
                "boxes": [target.box],
                "types": [_PHRASE_TYPES[hop_count]],
            }
            sentences.append({"text": text, "phrases": [phrase | {"region": shapes.index(target)}]})
        fields = {
            "id": f"shapes/{name}",
            "image": f"{name}.png",
            "split": _SPLITS[image_index % len(_SPLITS)],
        }
        regions = [{"box": shape.box, "label": shape.name} for shape in shapes]
        yield Record.model_validate(
            fields
            | {
                "width": _IMAGE_SIZE,
                "height": _IMAGE_SIZE,
                "sentences": sentences,
                "regions": regions,
            }
        )


def _sample_shapes(rng: random.Random) -> list[Shape]:
    cells = rng.sample(list(itertools.product(range(_GRID_SIZE), repeat=2)), rng.randint(9, 12))
    return [
        Shape(rng.choice(_SHAPE_CATEGORIES), rng.choice(list(_COLOURS)), x, y, rng.randint(16, 24))
        for x, y in cells
    ]


def _sample_expressions(
    shapes: Sequence[Shape], rng: random.Random
) -> Iterator[tuple[int, GroundedExpression]]:
    """Yields (hop count, (expression, target)).

    Each chain of relations starts at a shape whose colour and category are unique in `shapes`.
    """
    names = [shape.name for shape in shapes]
    candidates: list[GroundedExpression] = [
        ((shape.name,), shape) for shape in shapes if names.count(shape.name) == 1
    ]
    for hop_count, max_count in enumerate(_MAX_EXPRESSIONS_BY_HOPS):
        eligible = [
            candidate
            for candidate in candidates
            if _needs_every_hop(candidate[0], shapes) and _has_distractor(candidate, shapes)
        ]
        for candidate in rng.sample(eligible, min(max_count, len(eligible))):
            yield hop_count, candidate
        extended = [
            ((shape.category, relation, *expression), shape)
            for expression, anchor in (
                candidates if hop_count + 1 < len(_MAX_EXPRESSIONS_BY_HOPS) else ()
            )
            for shape, relation in itertools.product(shapes, _DIRECTIONS)
            if _compute_angle(shape, relation, anchor) == 0 and shape.name != expression[-1]
        ]
        # The target must stay the same with a tolerance of 22.5 degrees on each relation.
        candidates = [
            candidate
            for candidate in extended
            if _resolve_expression(candidate[0], shapes, 22.5) == [candidate[1]]
        ]


def _needs_every_hop(expression: Expression, shapes: Sequence[Shape]) -> bool:
    prefixes = (expression[:end] for end in range(1, len(expression), 2))
    # Two hops without the intermediate shape, using either relation.
    shortcuts = [
        (expression[0], relation, expression[4]) for relation in expression[1::2] if expression[4:]
    ]
    targets = _resolve_expression(expression, shapes, 0)
    return all(len(_resolve_expression(prefix, shapes, 0)) > 1 for prefix in prefixes) and all(
        _resolve_expression(shortcut, shapes, 0) != targets for shortcut in shortcuts
    )


def _has_distractor(candidate: GroundedExpression, shapes: Sequence[Shape]) -> bool:
    """Returns whether a two-hop target has a distractor at least as far along the relations.

    Without one, most "above the square that is left of" would be the circle at the top left. Always
    true for fewer than two hops.
    """
    expression, target = candidate
    directions = [_DIRECTIONS[relation] for relation in expression[1::2]]

    def project_position(shape: Shape) -> int:
        return sum(x * shape.column + y * shape.row for x, y in directions)

    distractors = (
        shape for shape in shapes if shape.category == target.category and shape != target
    )
    return len(directions) < 2 or any(
        project_position(distractor) >= project_position(target) for distractor in distractors
    )


def _resolve_expression(
    expression: Expression, shapes: Sequence[Shape], tolerance_degrees: float
) -> list[Shape]:
    name, *rest = expression
    matches = [shape for shape in shapes if name in (shape.category, shape.name)]
    if not rest:
        return matches
    anchors = _resolve_expression(tuple(rest[1:]), shapes, tolerance_degrees)
    return [
        shape
        for shape in matches
        if any(_compute_angle(shape, rest[0], anchor) <= tolerance_degrees for anchor in anchors)
    ]


def _compute_angle(shape: Shape, relation: str, anchor: Shape) -> float:
    """Returns the degrees between the direction of `relation` and that from `anchor` to `shape`."""
    (x, y), dx, dy = _DIRECTIONS[relation], shape.column - anchor.column, shape.row - anchor.row
    return math.degrees(math.atan2(abs(dx * y - dy * x), dx * x + dy * y)) if dx or dy else 180


def _format_expression(expression: Expression) -> str:
    connectives = ("the", "", "the", "that is", "the")
    return " ".join(filter(None, itertools.chain(*zip(connectives, expression, strict=False))))


def get_mentioned_regions(record: Record, sentence_index: int) -> list[list[int]]:
    """Returns the region indices for each name in an expression, from its last to its target."""
    shapes = [_parse_shape(region.label, region.box) for region in record.regions or ()]
    text = record.sentences[sentence_index].text.replace(" that is", "").removeprefix("the ")
    expression = tuple(re.split(f" ({'|'.join(_DIRECTIONS)}) the ", text))
    chain = [_resolve_expression(expression, shapes, 0)]
    for name_index in range(2, len(expression), 2):
        matches = _resolve_expression(expression[name_index:], shapes, 0)
        relation = expression[name_index - 1]
        chain.append(
            [
                shape
                for shape in matches
                if any(not _compute_angle(previous, relation, shape) for previous in chain[-1])
            ]
        )
    return [[shapes.index(shape) for shape in matches] for matches in reversed(chain)]


def _parse_shape(label: str, box: Sequence[float]) -> Shape:
    colour, category = label.split()
    column, row = (int((box[i] + box[i + 2]) / 2 - _MARGIN) // _CELL_SIZE for i in (0, 1))
    return Shape(category, colour, column, row, int(box[2] - box[0]) // 2)


def _render_shapes(shapes: Sequence[Shape]) -> Image.Image:
    image = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), "white")
    draw = ImageDraw.Draw(image)
    for shape in shapes:
        x1, y1, x2, y2 = shape.box
        x2, y2, colour = x2 - 1, y2 - 1, _COLOURS[shape.colour]  # Pillow's x2, y2 are inclusive.
        if shape.category == "triangle":
            draw.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], colour)
        else:
            (draw.ellipse if shape.category == "circle" else draw.rectangle)(
                (x1, y1, x2, y2), colour
            )
    return image
