"""Converter for Flickr30K Entities (Plummer et al., 2015).

The source has Sentences/, Annotations/ and three split lists.
"""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.formats import xml_files
from grounding_jax.formats.annotations import Record
from grounding_jax.io import files, validation

_PHRASE_PATTERN = re.compile(
    r"\[/EN#(?P<chain>\d+)/(?P<types>\S+)\s(?P<words>[^\[\]]+)\]", re.IGNORECASE
)
_NON_VISUAL_CHAIN = "0"

Chains = dict[str, list[list[float]]]


def convert_dataset(source: Path) -> Iterator[Record]:
    """Yields one record per image that train.txt, val.txt or test.txt lists."""
    if not ((source / "Sentences").is_dir() and (source / "Annotations").is_dir()):
        raise GroundingError(
            f"{source}: has no Sentences/ and Annotations/. Plain Flickr30K has no boxes: "
            f"Flickr30K Entities is needed, with its annotations.zip unpacked"
        )
    for split in ("train", "val", "test"):
        for name in files.read_text(_find_split_list(source, split)).split():
            yield _load_record(source, name.removesuffix(".jpg"), split)


def _find_split_list(source: Path, split: str) -> Path:
    """Returns <split>.txt in `source`, or in its parent, where the official repository has it."""
    inner_path, outer_path = source / f"{split}.txt", source.resolve().parent / f"{split}.txt"
    return outer_path if outer_path.exists() and not inner_path.exists() else inner_path


def _load_record(source: Path, name: str, split: str) -> Record:
    boxes_path = source / "Annotations" / f"{name}.xml"
    sentences_path = source / "Sentences" / f"{name}.txt"
    width, height, chains = _read_boxes(boxes_path)
    sentences = []
    for line_number, line in enumerate(files.read_text(sentences_path).split("\n"), start=1):
        if line.strip():
            with prefix_errors(f"{sentences_path}:{line_number}"):
                sentences.append(_parse_sentence(line.strip(), chains))
    fields: dict[str, Any] = {"id": f"flickr30k/{name}", "image": f"{name}.jpg", "split": split}
    fields |= {"width": width, "height": height, "sentences": sentences}
    return validation.parse_value(Record, fields, f"{sentences_path} with {boxes_path.name}")


def _read_boxes(path: Path) -> tuple[float, float, Chains]:
    root = xml_files.read_xml(path)
    chains: Chains = collections.defaultdict(list)
    for element in root.iter("object"):
        for box in element.iter("bndbox"):
            x1, y1, x2, y2 = (
                xml_files.read_number(box, tag, path) for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            for chain in element.iter("name"):
                # The file's coordinates are 1-based and inclusive.
                chains[(chain.text or "").strip()].append([x1 - 1, y1 - 1, x2, y2])
    chains.pop(_NON_VISUAL_CHAIN, None)
    width, height = (
        xml_files.read_number(root, f"size/{tag}", path) for tag in ("width", "height")
    )
    return width, height, chains


def _parse_sentence(line: str, chains: Chains) -> dict[str, Any]:
    text, phrases, position = "", [], 0
    for match in _PHRASE_PATTERN.finditer(line):
        text += line[position : match.start()]
        phrase_text, position = match["words"].strip(), match.end()
        phrase = {
            "span": (len(text), len(text) + len(phrase_text)),
            "types": match["types"].split("/"),
        }
        if match["chain"] in chains:
            phrase["boxes"] = chains[match["chain"]]
        phrases.append(phrase)
        text += phrase_text
    text += line[position:]
    if "/EN#" in text:
        raise GroundingError("a phrase is not of the form [/EN#chain/type words]")
    return {"text": text, "phrases": phrases}
