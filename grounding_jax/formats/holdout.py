"""Selects a deterministic holdout set for validation (a grouped train/val split)."""

import collections
import hashlib
from collections.abc import Iterable

from grounding_jax.errors import GroundingError


def check_fraction(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise GroundingError("--val must be a fraction from 0 to 1, such as 0.2")


def select_validation_groups(group_keys: Iterable[str], fraction: float) -> set[str]:
    """Returns the keys of the groups that hold about `fraction` of the images.

    `group_keys` has one key per image. Groups are considered in the order of their key's hash. With
    two or more groups, train and val each get at least one.
    """
    group_sizes, selected_keys, selected_count = collections.Counter(group_keys), set[str](), 0
    image_count = group_sizes.total()
    target_count = max(1, round(fraction * image_count))
    for key in sorted(group_sizes, key=lambda name: hashlib.sha256(name.encode()).digest()):
        is_closer = abs(selected_count + group_sizes[key] - target_count) < abs(
            selected_count - target_count
        )
        if selected_count + group_sizes[key] < image_count and (is_closer or not selected_count):
            selected_keys.add(key)
            selected_count += group_sizes[key]
    return selected_keys
