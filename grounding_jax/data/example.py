"""Serialises an example, one image with its sentences, to and from a TFDS record.

docs/reference/formats.md lists the record's fields.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grounding_jax.config import migrations
from grounding_jax.config.schema import FeatureConfig
from grounding_jax.features.scene import Mention, Phrase, Query, Scene, Sentence, TextFeatures
from grounding_jax.models.batch import Patches, Phrases, Regions, Words
from grounding_jax.ops.nms import NO_BOX
from grounding_jax.text import spans

# The width of each feature set, keyed by group name and set name, as in "words.encoder".
FeatureWidths = dict[str, int]


class Outline(NamedTuple):
    """An example's metadata, without arrays: enough for batch plans, vocabularies and scoring."""

    id: str | int | None
    size: tuple[int, int]
    detected: bool
    labels: list[str]
    sentences: list[Sentence]
    photo: str | None = None  # The image's path when the dataset was prepared.
    photo_digest: str | None = None  # The image file's digest at that time.


class Example(NamedTuple):
    """One encoded image, with its sentences and their text features."""

    id: str | int | None
    scene: Scene
    sentences: list[Sentence]
    text_features: list[TextFeatures]

    def build_queries(self, config: FeatureConfig) -> list[Query]:
        """Returns one query per sentence, without text features if `config` cannot reuse them."""
        is_reusable = config.can_reuse_text_features(self.scene.feature_config)
        pairs = zip(self.sentences, self.text_features, strict=True)
        return [
            Query(self.scene, sentence, features if is_reusable else None)
            for sentence, features in pairs
        ]


def build_feature_spec(feature_config: FeatureConfig, widths: FeatureWidths) -> Any:
    """Returns the `tfds.features.FeaturesDict` of a record."""
    import tensorflow_datasets as tfds

    arrays: dict[str, Any] = {name: ((width,), np.float16) for name, width in widths.items()}
    arrays |= {"boxes": ((4,), np.float32), "objectness": ((), np.float32)}
    arrays |= {"patch_boxes": ((4,), np.float32)} if feature_config.patches else {}
    arrays |= (
        {"finalists": ((feature_config.finalists,), np.int32)}
        if feature_config.get_encoder_configs("crops")
        else {}
    )
    return tfds.features.FeaturesDict(
        {name: tfds.features.Text() for name in ("outline", "relations")}
        | {
            name: tfds.features.Tensor(shape=(None, *shape), dtype=dtype, encoding="bytes")
            for name, (shape, dtype) in arrays.items()
        }
    )


def encode_example(example: Example, widths: FeatureWidths) -> dict[str, Any]:
    """Returns the TFDS record of `example`. Word and phrase arrays concatenate all sentences."""
    scene, regions = example.scene, example.scene.regions
    outline = Outline(
        example.id,
        scene.size,
        scene.is_detected,
        scene.labels,
        example.sentences,
        *scene.image_reference or (),
    )
    record: dict[str, Any] = {
        "outline": _serialize_outline(outline),
        "relations": json.dumps(None if scene.relations is None else scene.relations.tolist()),
        "boxes": regions.boxes,
        "objectness": np.zeros(len(scene.labels), "f4")
        if regions.objectness is None
        else regions.objectness,
    }
    phrases: list[Any] = [features.phrases for features in example.text_features]
    words = [features.words for features in example.text_features]
    if scene.feature_config.get_encoder_configs("crops"):
        rows = [row for group in phrases for row in group.finalists]
        record["finalists"] = np.array(rows, np.int32).reshape(-1, scene.feature_config.finalists)
    for record_key, width in widths.items():
        group, name = record_key.split(".", 1)
        if group == "crops":
            parts = [
                scene.crops[name, region][None]
                for region in _list_cropped_regions(record["finalists"])
            ]
        elif group == "patches":
            patches: Any = scene.patches
            parts, record["patch_boxes"] = [patches.features[0]], patches.boxes[0]
        else:
            groups: Any = {"regions": [regions], "phrases": phrases, "words": words}[group]
            parts = [field_group.sets[name] for field_group in groups]
        record[record_key] = np.concatenate([np.zeros((0, width), np.float16), *parts])
    return record


def decode_example(record: dict[str, Any], feature_config: FeatureConfig) -> Example:
    """Returns the example in `record`, which was prepared with `feature_config`."""
    record = migrations.upgrade_record(record, feature_config.visual)
    outline, relations = parse_outline(record["outline"]), json.loads(record["relations"])

    def get_feature_sets(group: str) -> dict[str, np.ndarray]:
        prefix = f"{group}."
        return {
            name.removeprefix(prefix): array
            for name, array in record.items()
            if name.startswith(prefix)
        }

    def split_by_sentence(group: Any, counts: list[int]) -> list[Any]:
        group = group.replace(mask=np.ones(sum(counts), bool))
        starts = itertools.accumulate(counts, initial=0)
        return [group.take(slice(*bounds)) for bounds in itertools.pairwise(starts)]

    is_region = np.ones(len(outline.labels), bool)
    scene = Scene(
        size=outline.size,
        feature_config=feature_config,
        regions=Regions.from_arrays(
            mask=is_region,
            boxes=record["boxes"],
            sets=get_feature_sets("regions"),
            objectness=record["objectness"],
        ),
        is_detected=outline.detected,
        labels=outline.labels,
        relations=None if relations is None else np.array(relations, np.int32).reshape(-1, 2),
        patches=Patches.from_arrays(
            mask=np.ones(1, bool),
            boxes=record["patch_boxes"][None],
            features=record[f"patches.{feature_config.patches}"][None],
        )
        if feature_config.patches
        else None,
        image_reference=(outline.photo, outline.photo_digest) if outline.photo else None,
        crops={
            (name, region): vector
            for name, vectors in get_feature_sets("crops").items()
            for region, vector in zip(
                _list_cropped_regions(record["finalists"]), vectors, strict=True
            )
        },
    )
    phrases = split_by_sentence(
        Phrases.from_arrays(sets=get_feature_sets("phrases"), finalists=record.get("finalists")),
        [len(sentence.phrases) for sentence in outline.sentences],
    )
    words = split_by_sentence(
        Words.from_arrays(sets=get_feature_sets("words")),
        [len(spans.find_word_spans(sentence.text)) for sentence in outline.sentences],
    )
    return Example(outline.id, scene, outline.sentences, list(map(TextFeatures, phrases, words)))


def _list_cropped_regions(rerank_indices: np.ndarray) -> list[int]:
    """Returns the indices of the regions whose crop features a record stores, in stored order."""
    return np.unique(rerank_indices[rerank_indices != NO_BOX]).tolist()


def _serialize_outline(outline: Outline) -> str:
    sentences = [
        sentence._asdict() | {"phrases": list(map(_serialize_phrase, sentence.phrases))}
        for sentence in outline.sentences
    ]
    return json.dumps(outline._asdict() | {"sentences": sentences}, separators=(",", ":"))


def parse_outline(content: str | bytes) -> Outline:
    fields = json.loads(content)
    sentences = [
        Sentence(
            sentence["text"],
            [_parse_phrase(**phrase) for phrase in sentence["phrases"]],
            sentence["relations"],
        )
        for sentence in fields["sentences"]
    ]
    return Outline(**fields | {"size": tuple(fields["size"]), "sentences": sentences})


def _serialize_phrase(phrase: Phrase) -> dict[str, Any]:
    fields = phrase._asdict()
    fields = {name: value for name, value in fields.items() if value is not False and value != ""}
    if mentions := fields.pop("mentions"):
        fields["mentions"] = [mention._asdict() for mention in mentions]
    return fields


def _parse_phrase(
    span: list[int], mentions: Sequence[dict[str, Any]] = (), **fields: Any
) -> Phrase:
    parsed_mentions = [
        Mention(tuple(mention["span"]), mention["box"], mention["peers"]) for mention in mentions
    ]
    return Phrase((span[0], span[1]), **fields, mentions=parsed_mentions or None)
