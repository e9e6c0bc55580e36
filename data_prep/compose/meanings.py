"""Samples expression specs (target, relation and anchors), independently of their wording."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

from . import layout
from .layout import Selector, Thing, Things

_MAX_PEERS = 8  # People do not count through a larger group.
_MAX_ATTEMPTS = 12  # Per sentence. Most samples have no unambiguous target.
_ORDINAL_RANKS = (1, 1, 1, 2, 2, 3)  # The second, third and fourth.
_SIDES = ("left", "right") * 4 + ("top", "bottom")  # Left and right are far more frequent.
_NEGATED_TYPES = ("side",) * 5 + ("size", "nearest", "containment")
_HOP_TYPES = ("nearest", "nearest", "farthest", "beside", "containment")
# Most anchors have a unique label. An anchor described by its side reveals its position.
_ANCHOR_TYPES = ("name",) * 8 + ("side", "size")


class ExpressionSpec(NamedTuple):
    """A target object, and the relation that distinguishes it from its peers."""

    phrase_type: str  # The category that `evaluate` reports.
    target: Thing
    peers: Things  # All objects with the target's label, including the target.
    relation: str = ""  # A key of `Wording.predicates`. With none, the label is enough.
    anchors: tuple["ExpressionSpec", ...] = ()
    rank: int = 0  # For an ordinal, the number of objects before the target.
    negated: bool = False


class _Relation(NamedTuple):
    name: str
    selector: Selector
    anchors: tuple[ExpressionSpec, ...] = ()
    rank: int = 0
    negated: bool = False


def sample_specs(objects: Things, count: int, rng: random.Random) -> list[ExpressionSpec]:
    """Returns up to `count` distinct specs, each of which has exactly one target in `objects`."""
    sampler, specs = _SpecSampler(objects, rng), dict[ExpressionSpec, None]()
    phrase_types, weights = zip(
        *(_PHRASE_TYPE_WEIGHTS if sampler.peer_groups else {"name": 1}).items(), strict=True
    )
    for phrase_type in rng.choices(phrase_types, weights, k=2 * count):
        anchor_type = rng.choice(_ANCHOR_TYPES)
        for _ in range(_MAX_ATTEMPTS if sampler.peer_groups else 1):
            spec = sampler.sample_spec(phrase_type, anchor_type)
            if spec and spec not in specs:
                specs[spec] = None
                break
    return list(specs)[:count]


# Types whose layouts are rarer have higher sampling weights.
_PHRASE_TYPE_WEIGHTS = {
    "name": 1,
    "side": 3,
    "ordinal": 4,
    "size": 1,
    "depth": 1,
    "negation": 3,
    "nearest": 4,
    "farthest": 4,
    "beside": 2,
    "to_one_side": 2,
    "any_thing": 1,
    "between": 2,
    "containment": 2,
    "two_hops": 2,
}


class _SpecSampler:
    def __init__(self, objects: Things, rng: random.Random) -> None:
        groups = layout.group_by_label(objects)
        self._rng = rng
        self._unique_objects = [peers[0] for peers in groups.values() if len(peers) == 1]
        self._unique_objects = [obj for obj in self._unique_objects if obj.is_prominent]
        self.peer_groups = [peers for peers in groups.values() if 1 < len(peers) <= _MAX_PEERS]
        self._generic_objects = tuple(
            obj._replace(label="thing") for obj in objects if obj.label != "person"
        )

    def sample_spec(self, phrase_type: str, anchor_type: str = "name") -> ExpressionSpec | None:
        if phrase_type == "name":
            obj = self._rng.choice(self._unique_objects) if self._unique_objects else None
            return obj and ExpressionSpec(phrase_type, obj, (obj,))
        relation = self._sample_relation(phrase_type, anchor_type) if self.peer_groups else None
        if not relation:
            return None
        peers = (
            self._generic_objects
            if phrase_type == "any_thing"
            else self._rng.choice(self.peer_groups)
        )
        anchor_regions = [obj.region for obj in _collect_anchor_objects(relation.anchors)]
        candidates = [obj for obj in peers if obj.region not in anchor_regions]
        target = (
            layout.select_target(relation.selector, candidates)
            if len(set(anchor_regions)) == len(anchor_regions)
            else None
        )
        if not target:
            return None
        return ExpressionSpec(phrase_type, target, peers, relation.name, *relation[2:])

    def _sample_relation(self, phrase_type: str, anchor_type: str) -> _Relation | None:
        choice, side = self._rng.choice, self._rng.choice(_SIDES)
        is_first = choice((True, False))
        match phrase_type:
            case "side" if self._rng.random() < 1 / len(_SIDES):
                return _Relation("middle", layout.select_middle)
            case "side":
                return _Relation(side, functools.partial(layout.select_from_side, side=side))
            case "ordinal":
                rank = choice(_ORDINAL_RANKS)
                selector = functools.partial(_select_by_ordinal, side=side, rank=rank)
                return _Relation(f"counted_from_{side}", selector, rank=rank)
            case "size":
                selector = functools.partial(layout.select_by_size, largest=is_first)
                return _Relation("largest" if is_first else "smallest", selector)
            case "depth":
                selector = functools.partial(layout.select_by_depth, front=is_first)
                return _Relation("front" if is_first else "back", selector)
            case "negation":
                positive = self._sample_relation(choice(_NEGATED_TYPES), anchor_type)
                if not positive:
                    return None
                selector = functools.partial(layout.select_other, selector=positive.selector)
                return positive._replace(selector=selector, negated=True)
            case "between":
                first, second = self.sample_spec("name"), self.sample_spec(anchor_type)
                if not (first and second):
                    return None
                selector = functools.partial(
                    layout.select_between, first=first.target, second=second.target
                )
                return _Relation(phrase_type, selector, (first, second))
            case "any_thing":
                return self._sample_hop(
                    choice(("nearest", "to_one_side")), self.sample_spec("name")
                )
            case "two_hops":
                return self._sample_hop(choice(_HOP_TYPES), self.sample_spec(choice(_HOP_TYPES)))
        return self._sample_hop(phrase_type, self.sample_spec(anchor_type))

    def _sample_hop(self, phrase_type: str, anchor: ExpressionSpec | None) -> _Relation | None:
        if not anchor:
            return None
        selector: Callable[..., Thing | None]
        if phrase_type == "beside":
            side = self._rng.choice(_SIDES)
            name, selector = f"{side}_of", functools.partial(layout.select_adjacent, side=side)
        elif phrase_type == "to_one_side":
            side = self._rng.choice(_SIDES)
            name = f"anywhere_{side}_of"
            selector = functools.partial(layout.select_only_on_side, side=side)
        elif phrase_type == "containment":
            name, selector = self._rng.choice(
                [("inside", layout.select_contained), ("around", layout.select_container)]
            )
        else:
            name = phrase_type
            selector = functools.partial(
                layout.select_by_distance, nearest=phrase_type == "nearest"
            )
        return _Relation(name, functools.partial(selector, anchor=anchor.target), (anchor,))


def _select_by_ordinal(peers: Things, side: str, rank: int) -> Thing | None:
    """Excludes the last rank: that object is the outermost, and is found without counting."""
    return layout.select_from_side(peers, side, rank) if rank < len(peers) - 1 else None


def _collect_anchor_objects(anchors: tuple[ExpressionSpec, ...]) -> list[Thing]:
    return [
        obj
        for anchor in anchors
        for obj in (*_collect_anchor_objects(anchor.anchors), anchor.target)
    ]
