"""Collation: converts queries and their encoder features into one model's padded batches."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from grounding_jax.config.schema import Config
from grounding_jax.data import targets
from grounding_jax.data.padding import BatchShape, RaggedTable, Selection, pad_batch
from grounding_jax.data.vocabulary import Vocabulary
from grounding_jax.features import text as text_features
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Phrase, Query, Scene, Sentence, TextFeatures
from grounding_jax.layers.edges import build_nearest_neighbour_edges, count_edges
from grounding_jax.models.batch import Batch, Edges, Patches, Phrases, Regions, Words
from grounding_jax.models.spec import ModelSpec
from grounding_jax.ops.nms import NO_BOX
from grounding_jax.text import nouns, spans
from grounding_jax.text.parser import parser

FieldGroups = dict[str, Any]  # Unpadded groups, keyed by their field names in `Batch`.

log = logging.getLogger(__name__)


class Row(NamedTuple):
    """One row of a batch: a sentence, or one phrase if the model reads words."""

    query: Query
    phrases: slice
    words: slice


def build_image_groups(config: Config, regions: Regions, patches: Patches | None) -> FieldGroups:
    """Returns one image's regions, edges and patches, as the model reads them. Supports jit."""
    max_edges, prefer_disjoint = config.inputs.region_edges, config.inputs.edges_apart
    edges = (
        build_nearest_neighbour_edges(
            regions.boxes, regions.mask, max_edges, prefer_disjoint=prefer_disjoint
        )
        if max_edges
        else _build_edge_arrays([])
    )
    groups = {"regions": regions.select_fields(config), "edges": Edges(*edges)}
    return groups | {"patches": patches} if config.features.patches else groups


class Batcher:
    """Builds the input batches of the model that `spec` describes."""

    def __init__(self, spec: ModelSpec, encoders: EncoderSet | None = None) -> None:
        self.spec, self.config = spec, spec.config
        self.encoders = encoders or EncoderSet(spec.config.features)
        self.word_vocabulary, self.label_vocabulary = (
            Vocabulary(spec.metadata.words),
            Vocabulary(spec.metadata.labels),
        )
        self.reads_words = spec.model_class.reads == "words"
        self.truncated_relation_count = 0
        self._empty_targets: dict[int, Any] = {}

    def count_regions(self, region_count: int, *, detected: bool) -> int:
        """Caps detected regions at `inputs.regions`. User-supplied regions are never truncated."""
        return min(region_count, self.config.inputs.regions) if detected else region_count

    def split_sentence(self, sentence: Sentence, *, scored_only: bool) -> list[tuple[slice, slice]]:
        """Returns the phrase slice and the word slice of each row of `sentence`."""
        phrases, inputs, words = (
            sentence.phrases,
            self.config.inputs,
            spans.find_word_spans(sentence.text),
        )
        phrase_indices = [
            i for i, phrase in enumerate(phrases) if phrase.is_scored or not scored_only
        ]
        if self.reads_words:
            return [
                (slice(i, i + 1), slice(*spans.find_word_range(words, phrases[i].span)))
                for i in phrase_indices
            ]
        has_words = inputs.caption_words or inputs.text == "vocabulary"
        return (
            [(slice(0, len(phrases)), slice(0, len(words) * has_words))] if phrase_indices else []
        )

    def encode_queries(self, queries: Sequence[Query]) -> list[Query]:
        """Returns `queries` with text features, encoding only the sentences that have none."""
        config, words = self.config.features, self.spec.embeds_words
        unencoded_sentences = [query.sentence for query in queries if query.features is None]
        new_features = iter(
            text_features.encode_sentences(self.encoders, config, unencoded_sentences, words=words)
        )
        return [
            query
            if query.features
            else query._replace(features=self.reset_finalists(next(new_features)))
            for query in queries
        ]

    def reset_finalists(self, features: TextFeatures) -> TextFeatures:
        """Returns `features` as they are before reranking, with `finalists` set to `NO_BOX`."""
        config, phrases = self.config.features, features.phrases
        if not config.get_encoder_configs("crops"):
            return features
        empty_indices = np.full((len(phrases.mask), config.finalists), NO_BOX, np.int32)
        return features._replace(phrases=phrases.replace(finalists=empty_indices))

    def collate_rows(
        self,
        rows: Sequence[Row],
        row_indices: Int[np.ndarray, "shards sentences"],
        shape: BatchShape,
    ) -> Batch:
        """Collates `rows` into a padded batch.

        Args:
            rows: Rows whose queries have text features.
            row_indices: For each slot of each shard, an index into `rows`, or `PADDING`.
            shape: The sizes to pad to.

        Returns:
            A batch whose leading axis is the shards.
        """
        scenes = {
            scene: i for i, scene in enumerate(dict.fromkeys(row.query.scene for row in rows))
        }
        image_of_row = np.array([scenes[row.query.scene] for row in rows])
        selection = self.build_selection(row_indices, image_of_row, shape)
        tables = RaggedTable.build_tables(
            list(map(self.build_scene_groups, scenes)), selection.shape
        )
        return pad_batch(
            tables | RaggedTable.build_tables(list(self.iter_row_groups(rows)), selection.shape),
            selection,
        )

    def collate_texts(
        self, rows: Sequence[Row], row_indices: np.ndarray, shape: BatchShape
    ) -> FieldGroups:
        """Like `collate_rows`, but returns only the `words`, `phrases` and `targets` groups."""
        tables = RaggedTable.build_tables(list(self.iter_row_groups(rows)), shape)
        return {name: table.gather_padded(row_indices, shape) for name, table in tables.items()}

    def build_selection(
        self, row_indices: np.ndarray, image_of_row: np.ndarray, shape: BatchShape
    ) -> Selection:
        """Returns the selection of `row_indices`, with the edge count for `shape.regions`."""
        edge_count = max(1, int(count_edges(shape.regions, self.config.inputs.region_edges)))
        return Selection.from_row_indices(
            row_indices, image_of_row, shape._replace(edges=edge_count)
        )

    def build_scene_groups(self, scene: Scene) -> FieldGroups:
        """Returns the unpadded `regions`, `edges` and `patches` groups of `scene`."""
        region_count = self.count_regions(len(scene.labels), detected=scene.is_detected)
        regions = scene.regions.take(slice(region_count)).replace(
            labels=np.array(self.label_vocabulary.get_ids(scene.labels[:region_count]), np.int32),
            is_detected=np.full(region_count, scene.is_detected),
        )
        groups, max_edges = (
            build_image_groups(self.config, regions, scene.patches),
            self.config.inputs.region_edges,
        )
        if max_edges and scene.relations is not None:
            pairs = list(dict.fromkeys((i, j) for i, j in scene.relations.tolist() if i != j))
            if len(pairs) > max_edges and not self.truncated_relation_count:
                log.warning(
                    "only an image's first %d relations are used (inputs.region_edges)", max_edges
                )
            self.truncated_relation_count += len(pairs[max_edges:])
            groups["edges"] = Edges(*_build_edge_arrays(pairs[:max_edges]))
        return groups

    def iter_row_groups(
        self, rows: Sequence[Row], *, keep_all_sets: bool = False
    ) -> Iterator[FieldGroups]:
        """Yields the unpadded `words`, `phrases` and `targets` groups of each row.

        With `keep_all_sets`, the feature sets are left unchanged, and are not yet assigned to the
        fields that the model reads.
        """
        texts, parser_name = (
            list({row.query.sentence.text: 0 for row in rows}),
            self.config.inputs.parser,
        )
        parses = (
            dict(zip(texts, parser.load_parser(parser_name)(texts), strict=True))
            if parser_name
            else {}
        )
        for row in rows:
            parse = parses.get(row.query.sentence.text)
            groups = {
                "words": self._build_words(row, parse),
                "phrases": self._build_phrases(row, parse),
            }
            yield {
                **{
                    name: group if keep_all_sets else group.select_fields(self.config)
                    for name, group in groups.items()
                },
                "targets": self._get_targets(row),
            }

    def _build_words(self, row: Row, parse: parser.Parse | None) -> Words:
        sentence = row.query.sentence
        word_strings = spans.split_words(sentence.text)[row.words]
        ids = np.array(self.word_vocabulary.get_ids(word_strings), np.int32)
        bigrams = map(" ".join, itertools.pairwise(["", *word_strings]))
        is_plural = np.array([nouns.is_plural(bigram) for bigram in bigrams], bool)
        constituent = np.zeros(len(ids), np.int32)
        if parse and self.reads_words:
            constituent = parse.assign_constituents(sentence.phrases[row.phrases.start].span)
        stored_words = row.query.text_features.words
        words = (
            stored_words.take(row.words) if self.spec.embeds_words else Words.from_arrays(sets={})
        )
        return words.replace(
            mask=np.ones(len(ids), bool), ids=ids, is_plural=is_plural, constituent=constituent
        )

    def _build_phrases(self, row: Row, parse: parser.Parse | None) -> Phrases:
        (scene, sentence, _), phrases = (
            row.query,
            row.query.text_features.phrases.take(row.phrases),
        )
        word_spans, row_phrases = (
            spans.find_word_spans(sentence.text)[row.words],
            sentence.phrases[row.phrases],
        )
        crops = {}
        has_finalists = phrases.finalists is not None
        for name in self.config.features.get_encoder_configs("crops") if has_finalists else ():
            zero_vector = np.zeros(self.spec.metadata.widths.width(name), np.float16)
            crop_vectors = [
                [
                    scene.crops.get((name, region_index), zero_vector)
                    for region_index in rerank_indices
                ]
                for rerank_indices in np.asarray(phrases.finalists)
            ]
            crops[name] = np.array(crop_vectors)
        return phrases.replace(
            word_range=np.array(
                [spans.find_word_range(word_spans, phrase.span) for phrase in row_phrases]
            ),
            related=np.zeros((1, 1), bool)
            if self.reads_words
            else _build_phrase_adjacency(sentence, parse),
            crops=crops,
        )

    def _get_targets(self, row: Row) -> Any:
        """Rows with no regions and no annotations share one group for each number of phrases."""
        phrases = row.query.sentence.phrases[row.phrases]
        if row.query.scene.labels or any(x != Phrase(x.span, [], [], None) for x in phrases):
            return self._build_targets(row)
        if len(phrases) not in self._empty_targets:
            self._empty_targets[len(phrases)] = self._build_targets(row)
        return self._empty_targets[len(phrases)]

    def _build_targets(self, row: Row) -> Any:
        (scene, sentence, _), inputs = row.query, self.config.inputs
        row_phrases, region_count = (
            sentence.phrases[row.phrases],
            self.count_regions(len(scene.labels), detected=scene.is_detected),
        )
        row_targets = targets.build_targets(row_phrases, scene, region_count)
        if inputs.mentions:
            word_spans = spans.find_word_spans(sentence.text)[row.words]
            row_targets = targets.add_mention_targets(
                row_targets, row_phrases, scene, region_count, word_spans
            )
        return (
            targets.add_member_targets(row_targets, row_phrases, scene, region_count)
            if inputs.sets
            else row_targets
        )


def _build_edge_arrays(pairs: Sequence[tuple[int, int]]) -> tuple[Any, Any, Any]:
    source, target = np.array(pairs, np.int32).reshape(-1, 2).T
    return np.ones(len(pairs), bool), source, target


def _build_phrase_adjacency(
    sentence: Sentence, parse: parser.Parse | None
) -> Bool[np.ndarray, "phrases phrases"]:
    adjacency, pairs = np.zeros((len(sentence.phrases),) * 2, bool), sentence.relations
    if pairs is None and parse:
        pairs = parse.decode_relations([phrase.span for phrase in sentence.phrases])
    for i, j in pairs or ():
        adjacency[i, j] = i != j
    return adjacency
