"""Parses split names (train, val, test) from words, directory names and file names."""

import re
from collections.abc import Iterable

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "minival"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **{"testa": "testA", "testb": "testB"},
}
# Words that tools add to a split name, as in obj_val_data, autosplit_val and test-dev2017.
_FILLER_WORDS = {
    *("annotation", "annotations", "autosplit", "coco", "data", "dev", "images", "instances"),
    *("labels", "list", "obj", "set", "split", "voc"),
}


def parse_split(name: str) -> str:
    """Returns the split if `name` has no other significant word, as in val2017, or else ""."""
    words = _extract_words(name)
    return _SPLIT_ALIASES.get(words[0], "") if len(words) == 1 else ""


def parse_directory_split(directories: Iterable[str]) -> str:
    """Returns the split of the deepest of `directories` that is named after one, or ""."""
    return next(filter(None, map(parse_split, reversed([*directories]))), "")


def parse_file_split(stem: str) -> str:
    """Returns the split that ends `stem`, as in refcoco_testA, or "". train_val gives ""."""
    *_, previous_word, last_word = ["", "", *_extract_words(stem)]
    return "" if previous_word in _SPLIT_ALIASES else _SPLIT_ALIASES.get(last_word, "")


def find_mentioned_splits(stem: str) -> set[str]:
    return {_SPLIT_ALIASES[word] for word in _extract_words(stem) if word in _SPLIT_ALIASES}


def _extract_words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLER_WORDS]
