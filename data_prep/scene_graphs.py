"""Converters for Visual Genome (Krishna et al., 2017) and GQA (Hudson and Manning, 2019).

An image's scene graph supplies its regions from the objects, and from the relationships both its
region graph and short sentences such as "man wears sneakers".
"""

import collections
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
from pydantic import AliasChoices, AliasPath, Field

from grounding_jax.errors import GroundingError
from grounding_jax.formats import image_directory, json_streams
from grounding_jax.formats.annotations import MAX_REGIONS, Record
from grounding_jax.io import validation
from grounding_jax.io.images import read_image_size
from grounding_jax.text import spans

_MAX_SENTENCES = 32  # GQA has hundreds of "to the left of" in each image.

log = logging.getLogger("grounding_jax.data_prep")


class _GqaRelation(pydantic.BaseModel, coerce_numbers_to_str=True):
    name: str
    object: str


class _SceneObject(pydantic.BaseModel, coerce_numbers_to_str=True):
    x: float
    y: float
    w: float
    h: float
    name: str = Field("", validation_alias=AliasChoices("name", AliasPath("names", 0)))
    object_id: str = ""
    merged_object_ids: list[str] = []
    relations: list[_GqaRelation] = []


class _Image(pydantic.BaseModel):
    image_id: int = Field(validation_alias=AliasChoices("image_id", "id"))
    coco_id: int | None = None
    width: int
    height: int


class _Objects(pydantic.BaseModel):
    image_id: int
    objects: list[_SceneObject]


class _Relationship(pydantic.BaseModel):
    subject: _SceneObject
    predicate: str
    object: _SceneObject


class _Relationships(pydantic.BaseModel):
    image_id: int
    relationships: list[_Relationship]


class _GqaImage(pydantic.BaseModel):
    width: int
    height: int
    objects: dict[str, _SceneObject]


class _SceneGraph(NamedTuple):
    image_id: int | str
    split: str
    size: tuple[int, int]
    objects: dict[str, _SceneObject]
    triples: list[tuple[str, str, str]]  # (subject key, predicate, object key)
    coco_id: int | None = None  # Identifies the same image in the RefCOCO datasets.


def convert_visual_genome(
    source: Path, split: str, images_path: Path | None = None
) -> Iterator[Record]:
    """Converts Visual Genome into one record per image.

    Args:
        source: The directory of image_data.json, objects.json and relationships.json.
        split: The split of every record.
        images_path: The image directory. If given, wrong sizes in image_data.json are corrected.

    Returns:
        An iterator over the records.

    Raises:
        GroundingError: During iteration, if a file is invalid or the files' images differ.
    """
    graphs = _iter_visual_genome_graphs(source, split)
    if images_path:
        graphs = map(
            functools.partial(_correct_image_size, image_directory.ImageDirectory(images_path)),
            graphs,
        )
    return _build_records(graphs, source)


def convert_gqa(source: Path) -> Iterator[Record]:
    """Yields one record per image of each <split>_sceneGraphs.json in `source`."""
    return _build_records(_iter_gqa_graphs(source), source)


def _iter_visual_genome_graphs(source: Path, split: str) -> Iterator[_SceneGraph]:
    images = {
        image.image_id: image
        for image in json_streams.iter_array_items(source / "image_data.json", _Image)
    }
    for object_entry, relation_entry in itertools.zip_longest(
        json_streams.iter_array_items(source / "objects.json", _Objects),
        json_streams.iter_array_items(source / "relationships.json", _Relationships),
    ):
        if (
            not object_entry
            or not relation_entry
            or object_entry.image_id != relation_entry.image_id
        ):
            raise GroundingError(
                f"{source}: objects.json and relationships.json must list the same images in the "
                f"same order, and differ at image {(object_entry or relation_entry).image_id}"
            )
        if object_entry.image_id not in images:
            raise GroundingError(
                f"{source}: image {object_entry.image_id} is not in image_data.json"
            )
        objects = {obj.object_id: obj for obj in object_entry.objects}
        merged_ids = {
            merged_id: key for key, obj in objects.items() for merged_id in obj.merged_object_ids
        }
        triples = []
        for relation in relation_entry.relationships:  # May refer to an object not in objects.json.
            endpoints = [
                (merged_ids.get(obj.object_id, obj.object_id), obj)
                for obj in (relation.subject, relation.object)
            ]
            objects |= {key: obj for key, obj in endpoints if key not in objects}
            triples.append((endpoints[0][0], relation.predicate, endpoints[1][0]))
        image = images[object_entry.image_id]
        size = image.width, image.height
        yield _SceneGraph(image.image_id, split, size, objects, triples, image.coco_id)


def _correct_image_size(
    directory: image_directory.ImageDirectory, graph: _SceneGraph
) -> _SceneGraph:
    """Replaces `graph.size` with the image file's size where image_data.json is wrong.

    An image that the user has resized keeps the coordinate frame of image_data.json.
    """
    if not (path := directory.find_image(f"{graph.image_id}.jpg")):
        return graph
    size, objects = read_image_size(path), graph.objects.values()

    def count_outside_objects(frame_size: tuple[int, int]) -> int:
        return sum(
            obj.x + obj.w > frame_size[0] + 1 or obj.y + obj.h > frame_size[1] + 1
            for obj in objects
        )

    is_wrong = size == graph.size[::-1] or (
        not count_outside_objects(size) and count_outside_objects(graph.size)
    )
    return graph._replace(size=size) if is_wrong else graph


def _iter_gqa_graphs(source: Path) -> Iterator[_SceneGraph]:
    paths = sorted(
        path for path in source.iterdir() if path.name.lower().endswith("_scenegraphs.json")
    )
    if not paths:
        raise GroundingError(f"{source}: has no <split>_sceneGraphs.json")
    for path in paths:
        for image_id, image in json_streams.iter_object_entries(path, _GqaImage):
            objects = image.objects
            triples = [
                (key, relation.name, relation.object)
                for key in objects
                for relation in objects[key].relations
            ]
            split = path.name.rpartition("_")[0]
            yield _SceneGraph(image_id, split, (image.width, image.height), objects, triples)


def _build_records(graphs: Iterable[_SceneGraph], source: Path) -> Iterator[Record]:
    skipped_counts: collections.Counter[str] = collections.Counter()
    for graph in graphs:
        yield validation.parse_value(
            Record, _build_record_fields(graph, skipped_counts), f"{source}: image {graph.image_id}"
        )
    for reason, count in (+skipped_counts).items():
        log.warning("left out %d %s", count, reason)


def _build_record_fields(
    graph: _SceneGraph, skipped_counts: collections.Counter[str]
) -> dict[str, Any]:
    width, height = graph.size
    regions: dict[str, dict[str, Any]] = {}
    for key, obj in graph.objects.items():
        box = [max(obj.x, 0), max(obj.y, 0), min(obj.x + obj.w, width), min(obj.y + obj.h, height)]
        if (
            box[0] < box[2]
            and box[1] < box[3]
            and max(box) > 1.5
            and spans.normalize_text(obj.name)
        ):
            regions[key] = {"box": box, "label": spans.normalize_text(obj.name)}
    index_by_key = {key: index for index, key in enumerate(itertools.islice(regions, MAX_REGIONS))}
    skipped_counts["objects with no name or no area in the image"] += len(graph.objects) - len(
        index_by_key
    )
    kept_regions = [regions[key] for key in index_by_key]

    triples = [
        (index_by_key.get(a), spans.normalize_text(predicate), index_by_key.get(b))
        for a, predicate, b in graph.triples
    ]
    valid_triples = [
        (i, predicate, j)
        for i, predicate, j in triples
        if i is not None and j is not None and i != j
    ]
    valid_triples = sorted(
        dict.fromkeys(valid_triples), key=lambda triple: triple[1].startswith("to the ")
    )
    sentences = [_build_sentence(triple, kept_regions) for triple in valid_triples]
    text_counts = collections.Counter(sentence["text"] for sentence in sentences)
    unique_sentences = [sentence for sentence in sentences if text_counts[sentence["text"]] == 1]
    skipped_counts["sentences that fit several pairs of objects"] += len(sentences) - len(
        unique_sentences
    )
    skipped_counts[f"sentences past an image's first {_MAX_SENTENCES}"] += len(
        unique_sentences[_MAX_SENTENCES:]
    )
    return {
        "id": f"coco/{graph.coco_id}" if graph.coco_id else f"visual_genome/{graph.image_id}",
        "image": f"{graph.image_id}.jpg",
        "split": graph.split,
        "width": width,
        "height": height,
        "sentences": unique_sentences[:_MAX_SENTENCES],
        "regions": kept_regions,
        "relations": list(dict.fromkeys((i, j) for i, _, j in valid_triples)),
    }


def _build_sentence(triple: tuple[int, str, int], regions: list[dict[str, Any]]) -> dict[str, Any]:
    subject_index, predicate, object_index = triple
    subject_label, object_label = regions[subject_index]["label"], regions[object_index]["label"]
    text = " ".join(filter(None, [subject_label, predicate, object_label]))
    phrase_spans = [(0, len(subject_label)), (len(text) - len(object_label), len(text))]
    phrases = [
        {"span": span, "boxes": [regions[region_index]["box"]], "region": region_index}
        for span, region_index in zip(phrase_spans, (subject_index, object_index), strict=True)
    ]
    return {"text": text, "phrases": phrases, "relations": [(0, 1)]}
