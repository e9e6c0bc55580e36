"""The `compose` command: generates sentences with provable targets from labelled regions.

`layout.py` resolves spatial relations to objects, `meanings.py` samples expression specs from those
relations, `training_wording.py` and `held_out_wording.py` hold the templates, and `sentences.py`
renders them. `sets.py` generates queries with several targets or none, `captions.py` generates
captions, and `swaps.py` generates negative captions. `claims.py` extracts descriptions from
captions, and `borrowing.py` adds them, and other sentences, as negatives to images for which they
are false. `contradictions.py` does so for images that have the sentence's category.
"""

import logging
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.formats import annotations, detections, image_directory
from grounding_jax.formats.annotations import AnnotatedSentence, Record
from grounding_jax.text import spans
from grounding_jax.text.nouns import pluralize

from . import (
    borrowing,
    captions,
    contradictions,
    layout,
    meanings,
    sentences,
    sets,
    swaps,
    wrong_sides,
)
from .held_out_wording import HOLDOUT_WORDING
from .training_wording import TRAINING_WORDING

log = logging.getLogger("grounding_jax.data_prep")


class Options(NamedTuple):
    """The flags of `compose`. Each count is the maximum of that sentence type per record."""

    expressions: int
    sets: int = 0
    captions: int = 0
    swaps: int = 0
    recoloured: int = 0
    descriptions: int = 0
    borrowed: int = 0
    contradicted: int = 0
    seed: int = 0
    keep: bool = False
    without: Sequence[str] = ()


def compose_records(path: Path, output_path: Path, options: Options) -> Iterator[Record]:
    """Generates sentences for each record of an annotation file.

    Only the train split uses the training templates, so a score on another split measures
    generalisation to unseen wording.

    Args:
        path: The input annotation file.
        output_path: The output annotation file, for which image and feature paths are rewritten.
        options: The sentence counts, the seed and the filters.

    Returns:
        An iterator over the records. With `options.keep`, a record's original sentences precede the
        generated ones.

    Raises:
        GroundingError: A record is invalid, or no record has a labelled region or a new sentence.
    """
    records = _iter_composed_records(path, output_path, options)
    if not (options.borrowed or options.contradicted):
        return records
    record_list = list(records)
    for generate_negatives, count in [
        (borrowing.generate_category_negatives, options.borrowed),
        (contradictions.generate_negatives, options.contradicted),
    ]:
        negatives_by_record = generate_negatives(record_list, count, options.seed) if count else ()
        for record, negatives in zip(record_list, negatives_by_record, strict=False):
            record.sentences += _exclude_sentences(negatives, _list_crowd_categories(record))
    for record in record_list if options.contradicted else ():
        if not _list_crowd_categories(record):
            record.sentences += list(wrong_sides.generate_negatives(record))
    return iter(record_list)


def _iter_composed_records(path: Path, output_path: Path, options: Options) -> Iterator[Record]:
    generator, labelled_count, empty_count = _SentenceGenerator(path, options), 0, 0
    for index, line in enumerate(annotations.iter_lines(path)):
        record = line.parse_record()
        if record.regions:
            with prefix_errors(line.location):
                record.clip_to_frame(line.read_frame_size(record))
        objects = layout.extract_objects(record)
        generated = generator.generate_sentences(record, objects) + generator.descriptions.get(
            index, []
        )
        record.sentences = [*record.sentences, *generated] if options.keep else generated
        if record.split == "train":
            record.sentences = _exclude_sentences(record.sentences, options.without)
        for name in ("image", "features"):
            if resolved_path := line.resolve_path(getattr(record, name)):
                setattr(record, name, image_directory.format_image_path(output_path, resolved_path))
        labelled_count += bool(objects or generated)
        empty_count += not generated
        yield record
    if empty_count and not labelled_count:
        raise GroundingError(
            f"{path}: no record has `regions` with a `label`, to generate sentences from"
        )
    if empty_count:
        log.info("%d records have no object that a sentence can identify uniquely", empty_count)


class _SentenceGenerator:
    def __init__(self, path: Path, options: Options) -> None:
        def iter_records() -> Iterator[Record]:
            return (line.parse_record() for line in annotations.iter_lines(path))

        self._options = options
        self._categories = sets.collect_categories(iter_records()) if options.sets else []
        self._replacement_phrases = (
            swaps.collect_replacement_phrases(iter_records()) if options.swaps else {}
        )
        self._colour_claims = (
            swaps.collect_colour_claims(iter_records()) if options.recoloured else {}
        )
        self.descriptions = {}  # Keyed by the record's index in the file.
        if options.descriptions:
            descriptions = borrowing.generate_descriptions(
                list(iter_records()), options.descriptions, options.seed
            )
            self.descriptions = dict(enumerate(descriptions))

    def generate_sentences(self, record: Record, objects: layout.Things) -> list[AnnotatedSentence]:
        options, is_training = self._options, record.split == "train"
        rng = random.Random(f"{options.seed} {record.id} {record.size} {objects}")
        wording = TRAINING_WORDING if is_training else HOLDOUT_WORDING
        wording = wording.exclude_synonyms({obj.label for obj in objects})
        specs = meanings.sample_specs(objects, options.expressions, rng)
        crowd_categories = _list_crowd_categories(record)
        categories = [category for category in self._categories if category not in crowd_categories]
        set_queries = sets.sample_queries(
            objects, categories, options.sets * (record.regions is not None), rng
        )
        generated = [
            *(sentences.render_expression(spec, wording, rng) for spec in specs),
            *(sets.render_query(query, wording, is_training, rng) for query in set_queries),
            *captions.generate_captions(objects, options.captions, wording, is_training, rng),
            *swaps.generate_swapped_captions(record, self._replacement_phrases, options.swaps, rng),
            *swaps.generate_recoloured_captions(
                record, self._colour_claims, options.recoloured, rng
            ),
        ]
        return _exclude_sentences(generated, crowd_categories)


def _list_crowd_categories(record: Record) -> list[str]:
    """Returns the categories of which the image shows more instances than it has boxes.

    Nothing is provable about them: not absence, not the full set, and not the leftmost instance.
    """
    return [
        layout.parse_label(sentence.text[slice(*phrase.span)])[0]
        for sentence in record.sentences
        for phrase in sentence.effective_phrases
        if detections.CROWD in phrase.types
    ] + [layout.parse_label(region.label)[0] for region in record.regions or () if region.crowd]


def _exclude_sentences(
    unfiltered: list[AnnotatedSentence], labels: Sequence[str]
) -> list[AnnotatedSentence]:
    """Drops the sentences that contain any of `labels`, or a synonym or a plural of one."""
    normalised_labels = list(map(spans.normalize_text, labels))
    names = [
        name
        for label in normalised_labels
        for name in (label, *TRAINING_WORDING.synonyms.get(label, ()))
    ]
    alternatives = "|".join(re.escape(form) for name in names for form in (name, pluralize(name)))
    pattern = re.compile(rf"\b({alternatives})\b")
    return [
        sentence
        for sentence in unfiltered
        if not (labels and pattern.search(spans.normalize_text(sentence.text)))
    ]
