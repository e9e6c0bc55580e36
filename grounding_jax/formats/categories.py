"""A dataset's class list. A category's list index is its YOLO id, and `coco_id` its COCO id."""

from collections.abc import Iterable, Sequence

from grounding_jax.io import validation
from grounding_jax.text import spans


class Category(validation.StrictModel):
    name: str
    coco_id: int


def make_categories(names: Iterable[str]) -> list[Category]:
    """Assigns ids to `names` from 1, because several tools treat a COCO id of 0 as missing."""
    return [Category(name=name, coco_id=coco_id) for coco_id, name in enumerate(names, 1)]


def append_missing(
    categories: Sequence[Category], new_categories: Iterable[Category]
) -> list[Category]:
    """Returns `categories` followed by the `new_categories` whose names are not in it.

    A category whose `coco_id` is already in use gets the maximum id plus 1.
    """
    merged = list(categories)
    names, ids = {spans.normalize_text(x.name) for x in merged}, {x.coco_id for x in merged}
    for category in new_categories:
        if spans.normalize_text(category.name) not in names:
            coco_id = max(ids) + 1 if category.coco_id in ids else category.coco_id
            merged.append(Category(name=category.name, coco_id=coco_id))
            names.add(spans.normalize_text(category.name))
            ids.add(coco_id)
    return merged


def find_indices(categories: Sequence[Category], names: Iterable[str]) -> list[int]:
    """Returns the index in `categories` of each of `names`, with a case-insensitive fallback.

    A duplicate name resolves to its last index: Roboflow lists a supercategory first, often with
    the same name as a class.
    """
    index_by_name = {category.name: index for index, category in enumerate(categories)}
    index_by_normalised_name = {
        spans.normalize_text(name): index for name, index in index_by_name.items()
    }
    return [
        index_by_name[name]
        if name in index_by_name
        else index_by_normalised_name[spans.normalize_text(name)]
        for name in names
    ]
