"""Fits `dga`'s translator to its crop encoder's text tower by ridge regression, with no images.

python recipes/translate.py TEXTS.jsonl... --init-from MODEL --out DIR

DIR receives MODEL with the translator, and with an untrained checker.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import Float

from grounding_jax.config import loading as configs
from grounding_jax.config.schema import Config, EncoderConfig, FeatureConfig
from grounding_jax.features import text
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.scene import Sentence
from grounding_jax.formats import annotations
from grounding_jax.io import console, files
from grounding_jax.models import storage
from grounding_jax.models.batch import DETECTOR_PAIRS
from grounding_jax.models.legacy.dga_beliefs.heads.translator import CROPS, queries
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.text.spans import normalize_text, split_words
from grounding_jax.training import start

_MAX_PHRASES_PER_FILE = 5000  # Three files then take minutes on a CPU, and not hours.
_RIDGE_PENALTY = 3.0  # A query has unit norm, so this weighs about as much as a few phrases.
_TEACHER = "teacher"


def _sample_phrases(path: Path) -> Iterator[str]:
    """Yields a sample of the distinct phrases of a file's train split."""
    records = (line.parse_record() for line in annotations.iter_lines(path))
    sentences = (
        sentence for record in records if record.split == "train" for sentence in record.sentences
    )
    distinct = sorted(
        {
            normalize_text(sentence.text[slice(*phrase.span)])
            for sentence in sentences
            for phrase in sentence.effective_phrases
        }
    )
    random.Random(0).shuffle(distinct)
    yield from filter(split_words, distinct[:_MAX_PHRASES_PER_FILE])


def _embed_phrases(
    config: FeatureConfig, phrases: Sequence[str]
) -> tuple[list[Float[np.ndarray, "words in"]], Float[np.ndarray, "phrases dim"]]:
    """Returns the translator's inputs for each phrase, and the text tower's embedding of it."""
    teacher = {_TEACHER: EncoderConfig(name=config.encoders[CROPS].name, reads="words")}
    encoders = EncoderSet(config.model_copy(update={"encoders": teacher}))
    query_config = config.model_copy(update={"text_encoder": "", "word_prompts": False})
    text_features = text.encode_sentences(
        encoders, query_config, [Sentence(phrase, [], None) for phrase in phrases], words=True
    )
    word_inputs = [
        np.asarray(queries(features.words.sets[DETECTOR], features.words.sets[DETECTOR_PAIRS]))
        for features in text_features
    ]
    return word_inputs, text.embed_strings(encoders, _TEACHER, phrases)


def fit_translator(
    word_inputs: Sequence[Float[np.ndarray, "words in"]], targets: Float[np.ndarray, "phrases dim"]
) -> tuple[Float[np.ndarray, "in dim"], Float[np.ndarray, " dim"]]:
    """Returns the kernel and the bias, by ridge regression.

    The sum of a phrase's projected `word_inputs`, divided by the square root of their count,
    predicts the difference of its row of `targets` from the mean. The mean word projects to zero.
    """
    mean_input = np.concatenate(word_inputs).mean(0, dtype=float)
    sums = np.array([(inputs - mean_input).sum(0) / len(inputs) ** 0.5 for inputs in word_inputs])
    sums -= sums.mean(0)
    kernel = np.linalg.solve(
        sums.T @ sums + _RIDGE_PENALTY * np.eye(len(mean_input)), sums.T @ targets
    )
    return kernel.astype(np.float32), (-mean_input @ kernel).astype(np.float32)


def export_with_translator(
    config: Config, texts: Sequence[Path], output_directory: epath.Path
) -> None:
    """Exports the model that `config` starts from, with the translator fitted."""
    assert config.init_from
    metadata = storage.load_trained_model(config.init_from).spec.metadata
    phrases = list(dict.fromkeys(phrase for path in texts for phrase in _sample_phrases(path)))
    kernel, bias = fit_translator(*_embed_phrases(config.features, phrases))
    widths = metadata.widths._replace(sets=((CROPS, len(bias)),))
    spec = ModelSpec(config, metadata.model_copy(update={"widths": widths}))
    fitted = {"translator.kernel": kernel, "translator.bias": bias}
    spec.export_model(start.initialize_weights(spec) | fitted, output_directory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--config", default="dga:checker")
    parser.add_argument("--init-from", required=True)
    parser.add_argument("--out", type=epath.Path, required=True)
    parser.add_argument("--bfloat16", action="store_true", help="for the encoders")
    args = parser.parse_args()
    overrides = {"init_from": args.init_from, "optimizer.only": "checker."}
    files.check_empty_directory(args.out)
    enable_compilation_cache()
    config = configs.resolve_config(args.config, overrides | {"features.bfloat16": args.bfloat16})
    export_with_translator(config, args.texts, args.out)
    return 0


if __name__ == "__main__":
    raise SystemExit(console.run_command(main))
