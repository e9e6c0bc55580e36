"""Spatial relations: selectors that return the object that satisfies one, or None if ambiguous."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from grounding_jax.formats.annotations import Box, Record
from grounding_jax.text import spans
from grounding_jax.text.class_names import make_query

# The minimum differences at which the order of two objects is unambiguous.
_POSITION_MARGIN = 0.06  # A fraction of the image's width or height.
_SIZE_MARGIN = math.log(1.4)  # A ratio of areas.
_DISTANCE_MARGIN = math.log(1.35)  # A ratio of distances.
_GAP_MARGIN = 0.01  # Makes two objects that both touch the anchor a tie.
_DEPTH_MARGIN = 0.05  # Between bottom edges, as a fraction of the image's height.

_DISTANCE_OFFSET = 0.02  # Added to distances, so that two near 0 do not have a large ratio.
_MIN_PROMINENT_AREA = 0.005  # A fraction of the image. A viewer may miss a smaller object.
# Fractions of a box's area that lie in another box.
_MIN_INSIDE_FRACTION, _MAX_OUTSIDE_FRACTION = 0.85, 0.3
_MIN_CONTAINER_RATIO = 2  # A container's area over that of the object it contains.
COLOURS = (
    "black",
    "white",
    "red",
    "blue",
    "green",
    "yellow",
    "orange",
    "pink",
    "purple",
    "brown",
    "gray",
)


class Thing(NamedTuple):
    """A labelled object.

    Its repr is part of each record's random seed, so renaming the class or a field changes the
    generated sentences.
    """

    label: str
    region: int
    pixels: Box
    box: Box  # Normalised to [0, 1].
    aspect: float  # The image's width over its height.
    colour: str = ""  # Of the object, or of a person's clothes. Empty if unknown.

    def get_centre(self, axis: int) -> float:
        return (self.box[axis] + self.box[axis + 2]) / 2

    @property
    def area(self) -> float:
        return (self.box[2] - self.box[0]) * (self.box[3] - self.box[1])

    @property
    def is_prominent(self) -> bool:
        return self.area >= _MIN_PROMINENT_AREA


Things = Sequence[Thing]
Selector = Callable[[Things], Thing | None]

# Each direction's axis, and its sign along that axis.
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}


def extract_objects(record: Record) -> list[Thing]:
    """Returns the labelled regions of `record`, except crowds."""
    width, height = record.size or (1, 1)
    objects = []
    for index, region in enumerate(record.regions or ()):
        x1, y1, x2, y2 = region.box
        label, colour = parse_label(region.label)
        if spans.split_words(label) and not region.crowd:
            box = x1 / width, y1 / height, x2 / width, y2 / height
            objects.append(Thing(label, index, region.box, box, width / height, colour))
    return objects


def group_by_label(objects: Things) -> dict[str, tuple[Thing, ...]]:
    labels = dict.fromkeys(obj.label for obj in objects)
    return {label: tuple(obj for obj in objects if obj.label == label) for label in labels}


def parse_label(label: str) -> tuple[str, str]:
    """Returns (category, colour): ("car", "red") for "red car".

    "Person in red" gives ("person", "red"). The colour is "" if `label` has none.
    """
    label = spans.normalize_text(make_query(label))
    words = label.split()
    if len(words) > 1 and words[0] in COLOURS:
        return " ".join(words[1:]), words[0]
    if len(words) > 2 and words[-2] == "in" and words[-1] in COLOURS:
        return " ".join(words[:-2]), words[-1]
    return label, ""


def select_target(selector: Selector, peers: Things) -> Thing | None:
    """Returns the selected object, if it is the same with and without the non-prominent `peers`."""
    prominent = [obj for obj in peers if obj.is_prominent]
    selected = selector(prominent) if len(prominent) > 1 else None
    return selected if len(prominent) == len(peers) or selected == selector(peers) else None


def select_from_side(peers: Things, side: str, rank: int = 0) -> Thing | None:
    """Returns the object with `rank` others between it and that `side` of the image."""
    axis, sign = DIRECTIONS[side]
    return _select_by_rank(peers, lambda obj: -sign * obj.get_centre(axis), _POSITION_MARGIN, rank)


def select_middle(peers: Things) -> Thing | None:
    return select_from_side(peers, "left", len(peers) // 2) if len(peers) in (3, 5) else None


def select_by_size(peers: Things, *, largest: bool) -> Thing | None:
    sign = -1 if largest else 1
    return _select_by_rank(peers, lambda obj: sign * math.log(obj.area), _SIZE_MARGIN)


def select_by_depth(peers: Things, *, front: bool) -> Thing | None:
    """Selects the front or back object: of one category, a nearer one is larger and ends lower."""
    sign = -1 if front else 1
    lowest = _select_by_rank(peers, lambda obj: sign * obj.box[3], _DEPTH_MARGIN)
    return lowest if lowest == select_by_size(peers, largest=front) else None


def select_by_distance(peers: Things, anchor: Thing, *, nearest: bool) -> Thing | None:
    """Selects the nearest or farthest object, if centre distance and box gap agree on it."""
    sign = 1 if nearest else -1
    selected = _select_by_rank(
        peers,
        lambda obj: sign * math.log(_compute_distance(obj, anchor) + _DISTANCE_OFFSET),
        _DISTANCE_MARGIN,
    )
    selected_by_gap = _select_by_rank(
        peers, lambda obj: sign * _compute_gap(obj, anchor), _GAP_MARGIN
    )
    return selected if selected == selected_by_gap else None


def select_adjacent(peers: Things, anchor: Thing, side: str) -> Thing | None:
    """Returns the first object on that `side` of `anchor`, if it is aligned with `anchor`.

    A distractor must lie beyond it. Otherwise the target is the outermost object for any anchor.
    """
    axis, sign = DIRECTIONS[side]

    def compute_offset(obj: Thing) -> float:
        return sign * (obj.get_centre(axis) - anchor.get_centre(axis))

    candidates = [obj for obj in peers if compute_offset(obj) > 0]
    first = (
        _select_by_rank(candidates, compute_offset, _POSITION_MARGIN)
        if len(candidates) > 1
        else None
    )
    if (
        not first
        or compute_offset(first) < _POSITION_MARGIN
        or _compute_overlap(first, anchor, 1 - axis) <= 0
    ):
        return None
    return first if _is_separate(first, anchor) else None


def select_all_on_side(peers: Things, anchor: Thing, side: str) -> list[Thing] | None:
    """Returns all `peers` on that `side` of `anchor` (possibly []), or None if any is ambiguous."""
    axis, sign = DIRECTIONS[side]
    offsets = {obj: sign * (obj.get_centre(axis) - anchor.get_centre(axis)) for obj in peers}
    if any(abs(offsets[obj]) < _POSITION_MARGIN or not _is_separate(obj, anchor) for obj in peers):
        return None
    return [obj for obj in peers if offsets[obj] > 0]


def select_only_on_side(peers: Things, anchor: Thing, side: str) -> Thing | None:
    candidates = select_all_on_side(peers, anchor, side)
    return candidates[0] if candidates and len(candidates) == 1 else None


def select_between(peers: Things, first: Thing, second: Thing) -> Thing | None:
    low, high = sorted(anchor.get_centre(0) for anchor in (first, second))
    candidates = [obj for obj in peers if low < obj.get_centre(0) < high]
    if (
        len(candidates) != 1
        or not low + _POSITION_MARGIN < candidates[0].get_centre(0) < high - _POSITION_MARGIN
    ):
        return None
    return (
        candidates[0]
        if min(_compute_overlap(candidates[0], anchor, 1) for anchor in (first, second)) > 0
        else None
    )


def select_contained(peers: Things, anchor: Thing) -> Thing | None:
    selected = _select_by_containment(peers, lambda obj: _compute_contained_fraction(obj, anchor))
    return selected if selected and anchor.area > _MIN_CONTAINER_RATIO * selected.area else None


def select_container(peers: Things, anchor: Thing) -> Thing | None:
    selected = _select_by_containment(peers, lambda obj: _compute_contained_fraction(anchor, obj))
    return selected if selected and selected.area > _MIN_CONTAINER_RATIO * anchor.area else None


def select_other(peers: Things, selector: Selector) -> Thing | None:
    """Of exactly two `peers`, returns the one that `selector` does not select."""
    selected = selector(peers) if len(peers) == 2 else None
    return selected and next(obj for obj in peers if obj != selected)


def is_vertically_aligned(a: Thing, b: Thing) -> bool:
    """Returns whether a vertical line passes through both boxes."""
    return _compute_overlap(a, b, 0) > 0


def _select_by_rank(
    peers: Things, key: Callable[[Thing], float], margin: float, rank: int = 0
) -> Thing | None:
    """Returns the object at `rank` in order of `key`, if its neighbours differ by `margin`."""
    ranked = sorted(peers, key=key)
    if rank >= len(ranked):
        return None
    neighbours = ranked[max(rank - 1, 0) : rank] + ranked[rank + 1 : rank + 2]
    is_unambiguous = all(
        abs(key(neighbour) - key(ranked[rank])) >= margin for neighbour in neighbours
    )
    return ranked[rank] if is_unambiguous else None


def _select_by_containment(peers: Things, get_fraction: Callable[[Thing], float]) -> Thing | None:
    overlapping = [obj for obj in peers if get_fraction(obj) > _MAX_OUTSIDE_FRACTION]
    return (
        overlapping[0]
        if len(overlapping) == 1 and get_fraction(overlapping[0]) >= _MIN_INSIDE_FRACTION
        else None
    )


def _is_separate(a: Thing, b: Thing) -> bool:
    return (
        max(_compute_contained_fraction(a, b), _compute_contained_fraction(b, a))
        <= _MAX_OUTSIDE_FRACTION
    )


def _compute_overlap(a: Thing, b: Thing, axis: int) -> float:
    """Returns the length of the boxes' intersection along `axis`, which is negative for a gap."""
    return min(a.box[axis + 2], b.box[axis + 2]) - max(a.box[axis], b.box[axis])


def _compute_contained_fraction(part: Thing, whole: Thing) -> float:
    return (
        max(_compute_overlap(part, whole, 0), 0)
        * max(_compute_overlap(part, whole, 1), 0)
        / part.area
    )


def _compute_distance(a: Thing, b: Thing) -> float:
    return math.hypot(
        a.aspect * (a.get_centre(0) - b.get_centre(0)), a.get_centre(1) - b.get_centre(1)
    )


def _compute_gap(a: Thing, b: Thing) -> float:
    return math.hypot(
        a.aspect * min(_compute_overlap(a, b, 0), 0), min(_compute_overlap(a, b, 1), 0)
    )
