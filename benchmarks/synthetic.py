"""Synthetic prepared datasets of random features, with the size distributions of real ones."""

from pathlib import Path

import numpy as np
from etils import epath

from grounding_jax.config.schema import Config
from grounding_jax.data import store
from grounding_jax.data.example import Example
from grounding_jax.features.scene import Phrase, Scene, Sentence, TextFeatures
from grounding_jax.models.batch import Phrases, Regions, Words

# Histograms of RefCOCO's train split: the frequency of each count, from 0.
_REFCOCO_OBJECTS = """
0 0 1343 1687 1774 1482 1310 1089 954 854 670 661 565 489 501 433 421 362 302 263 221 200 159 160
133 115 116 87 79 71 56 50 53 50 30 24 24 25 17 12 17 17 14 12 11 10 10 6 4 7 4 11 7 4 3 2 4 0 0 0
0 0 1 2 0 0 1 1 0 1 1 0 0 0 1 1"""
_REFCOCO_EXPRESSIONS = """
0 0 426 743 377 2013 7834 283 960 1891 205 609 719 116 208 232 60 116 83 25 33 21 4 11 6 2 7 4 2 0
2 1 0 0 0 1"""
_REFCOCO_WORDS = """
0 12316 32305 28609 19403 11335 6771 4124 2373 1395 825 436 291 166 103 58 41 27 13 12 6 3 1 3 0 2
0 2 1 0 0 0 1 0 0 1 0 0 0 1"""
# Phrases in a caption, over 36,295 training captions of Flickr30K Entities.
_FLICKR_PHRASES = "0 633 10711 14012 7391 2525 748 206 55 11 3"

_VISUAL_WIDTH, _BERT_WIDTH, _VOCABULARY_SIZE = 2048, 768, 2000


def _sample_histogram(rng: np.random.Generator, histogram: str, size: int) -> np.ndarray:
    weights = np.array(histogram.split(), float)
    return rng.choice(len(weights), size, p=weights / weights.sum())


def create_dataset(directory: Path, config: Config, image_count: int) -> store.Dataset:
    """Writes a dataset like Flickr30K if `config` has a text encoder, or else like RefCOCO."""
    rng = np.random.default_rng(0)
    widths = {f"regions.{config.features.visual}": _VISUAL_WIDTH}
    widths |= (
        {"phrases.encoder": _BERT_WIDTH, "words.encoder": _BERT_WIDTH}
        if config.features.text_encoder
        else {}
    )
    features = config.features.model_copy(update={"detector_queries": False})
    shard = store.Shard("train", 0, 1, image_count, "synthetic")
    writer = store.DatasetWriter(
        epath.Path(directory),
        store.Manifest(features=features, candidates="given", widths=widths, shards=[shard]),
    )
    writer.write_shard(shard, (_create_example(rng, config) for _ in range(image_count)))
    writer.finalize_dataset()
    return store.Dataset(epath.Path(directory))


def _create_example(rng: np.random.Generator, config: Config) -> Example:
    def sample_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(np.float16)

    has_encoder = bool(config.features.text_encoder)
    if has_encoder:
        region_count, lengths = 100, _sample_histogram(rng, _FLICKR_PHRASES, 5)
    else:
        region_count, expression_count = (
            _sample_histogram(rng, histogram, 1)[0]
            for histogram in (_REFCOCO_OBJECTS, _REFCOCO_EXPRESSIONS)
        )
        lengths = _sample_histogram(rng, _REFCOCO_WORDS, expression_count)
    top_left = rng.uniform(0, 0.6, (region_count, 2))
    boxes = np.concatenate(
        [top_left, top_left + rng.uniform(0.05, 0.4, (region_count, 2))], 1
    ).astype("f4")
    mask = np.ones(region_count, bool)
    regions = Regions.from_arrays(
        mask=mask,
        boxes=boxes,
        sets={config.features.visual: sample_normal(region_count, _VISUAL_WIDTH)},
    )
    scene = Scene(
        (100, 100), config.features, regions, is_detected=False, labels=[""] * region_count
    )

    def create_text_fields(count: int) -> dict[str, object]:
        return {
            "mask": np.ones(count, bool),
            "sets": {"encoder": sample_normal(count, _BERT_WIDTH)},
        }

    sentences, features = [], []
    for length in lengths.tolist():
        text = " ".join(f"{word:04d}" for word in rng.integers(_VOCABULARY_SIZE, size=length))
        spans = [(5 * i, 5 * i + 4) for i in range(length)] if has_encoder else [(0, len(text))]
        targets = zip(spans, rng.integers(region_count, size=len(spans)).tolist(), strict=True)
        phrases = [Phrase(span, [(100 * boxes[i]).tolist()], [], i) for span, i in targets]
        sentences.append(Sentence(text, phrases, None))
        features.append(
            TextFeatures(
                Phrases.from_arrays(**create_text_fields(len(spans))),
                Words.from_arrays(**create_text_fields(length)),
            )
        )
    return Example(None, scene, sentences, features)
