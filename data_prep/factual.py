"""Converter for FACTUAL (Li et al., 2023): captions and scene graphs, without images.

The source is three CSV files, one per split.
"""

import collections
import csv
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grounding_jax.errors import GroundingError
from grounding_jax.formats.annotations import Record
from grounding_jax.io import files, validation
from grounding_jax.text import spans

_SPLITS = {"train": "train", "dev": "val", "test": "test"}
_COLUMNS = ("image_id", "caption", "scene_graph")
# Words that may start a phrase, in addition to the attributes that its scene graph lists.
_PHRASE_PREFIX_WORDS = """\
a an the this that these those some several many his her its their other another of
one two three four five six seven eight nine ten very"""

log = logging.getLogger("grounding_jax.data_prep")


def convert_dataset(source: Path) -> Iterator[Record]:
    """Yields one record per row of train.csv, dev.csv and test.csv in `source`."""
    for name, split in _SPLITS.items():
        path, dropped_pair_count = source / f"{name}.csv", 0
        for line_number, row in _iter_csv_rows(path):
            sentence, unaligned_count = _build_sentence(row["caption"], row["scene_graph"])
            dropped_pair_count += unaligned_count
            fields = {"id": f"visual_genome/{row['image_id']}", "split": split}
            yield validation.parse_value(
                Record, fields | {"sentences": [sentence]}, f"{path}:{line_number}"
            )
        if dropped_pair_count:
            log.warning(
                "%s: left out %d pairs whose words are not in the caption", path, dropped_pair_count
            )


def _iter_csv_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(io.StringIO(files.read_text(path)), strict=True)
    try:
        rows = (row for row in reader if "".join(row).strip())
        header = [spans.normalize_text(name) for name in next(rows, [])]
        if not set(_COLUMNS) <= set(header):
            raise GroundingError(f"{path}: needs the columns {', '.join(_COLUMNS)}, with commas")
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} fields, where the header has {len(header)}")
            yield reader.line_num, dict(zip(header, map(str.strip, row), strict=True))
    except csv.Error as error:
        raise GroundingError(f"{path}:{reader.line_num}: not CSV ({error})") from None


def _build_sentence(caption: str, graph: str) -> tuple[dict[str, Any], int]:
    """Returns a sentence with a phrase per object of `graph`, and the count of dropped pairs."""
    attributes: dict[str, set[str]] = collections.defaultdict(set)
    pairs = []
    for graph_tuple in re.findall(r"\(([^()]*)\)", graph):
        subject, *arguments = map(spans.normalize_text, graph_tuple.split(","))
        is_relation = len(arguments) > 1 and arguments[0] != "is"
        attributes[subject].update(() if is_relation else _stem_words(" ".join(arguments[1:])))
        if is_relation:
            attributes[arguments[-1]].update()
            pairs.append((subject, arguments[-1]))

    word_spans = spans.find_word_spans(caption)
    word_ranges = _align_objects(attributes, _stem_words(caption))
    object_names = sorted(word_ranges, key=word_ranges.__getitem__)
    phrases = [
        {"span": (word_spans[word_ranges[name][0]][0], word_spans[word_ranges[name][1]][1])}
        for name in object_names
    ]
    aligned_pairs = [pair for pair in dict.fromkeys(pairs) if set(pair) <= word_ranges.keys()]
    relations = [(object_names.index(a), object_names.index(b)) for a, b in aligned_pairs if a != b]
    dropped_pairs = set(map(frozenset, pairs)) - {
        frozenset(pair) for pair in aligned_pairs if len(set(pair)) > 1
    }
    return {"text": caption, "phrases": phrases, "relations": relations}, len(dropped_pairs)


def _align_objects(attributes: dict[str, set[str]], stems: list[str]) -> dict[str, tuple[int, int]]:
    """Returns the indices in `stems` of each object's first and last word.

    A range includes the article and the adjectives, as Flickr30K's phrases do.
    """
    unmatched: list[str | None] = list(stems)
    word_ranges = {}
    for object_name in sorted(attributes, key=len, reverse=True):
        name_stems = _stem_words(object_name.partition(":")[0])
        matches = (
            (start, start + len(part) - 1)
            for part in (name_stems, name_stems[-1:], ["".join(name_stems)])
            for start in range(len(unmatched))
            if part and unmatched[start : start + len(part)] == part
        )
        if match := next(matches, None):
            word_ranges[object_name] = match
            unmatched[match[0] : match[1] + 1] = [None] * (match[1] + 1 - match[0])
    for object_name, (first, last) in word_ranges.items():
        allowed_prefixes = attributes[object_name] | {
            *_stem_words(object_name),
            *_stem_words(_PHRASE_PREFIX_WORDS),
        }
        while first and (
            unmatched[first - 1] in allowed_prefixes
            or (
                unmatched[first - 1] == "and"
                and first > 1
                and unmatched[first - 2] in attributes[object_name]
            )
        ):
            first -= 1
        word_ranges[object_name] = first + (unmatched[first] in ("of", "that")), last
    return word_ranges


def _stem_words(phrase: str) -> list[str]:
    """Returns approximate stems, which match "boxes" with "box", and "wooden" with "wood"."""
    return [
        re.sub(r"(?<=...)(ies|es|en|ed|[esy])$", "", word) for word in spans.split_words(phrase)
    ]
