"""Loads and caches an encoder's Hugging Face config and tokenizer.

transformers handles the published formats and their defaults, but takes seconds to import, and
imports PyTorch if it is installed. So it parses each encoder once, and the result is cached.
"""

import importlib.metadata
import json
import os
import types
from collections.abc import Callable
from typing import Any

import tokenizers

from grounding_jax.encoders import loading
from grounding_jax.errors import GroundingError
from grounding_jax.io import files
from grounding_jax.runtime import cache


def load_config(name: str) -> Any:
    """Returns config.json, with transformers' defaults filled in, as nested attributes."""
    text = _load_json_cached(
        name, "AutoConfig", lambda loaded: loaded.to_json_string(use_diff=False)
    )
    return json.loads(text, object_hook=lambda fields: types.SimpleNamespace(**fields))


def load_tokenizer(name: str, *, from_json: bool = False) -> tokenizers.Tokenizer:
    """Returns a tokenizer with no padding or truncation, which encodes "[SEP]" as plain text.

    `from_json` reads tokenizer.json directly, for a class that transformers runs on sentencepiece.
    """
    if missing := loading.list_missing_tokenizer_files(loading.resolve_directory(name)):
        raise GroundingError(f"{name}: the tokenizer lacks {', '.join(missing)}")
    if from_json:
        text = files.read_text(loading.resolve_directory(name) / "tokenizer.json")
    else:
        text = _load_json_cached(
            name, "AutoTokenizer", lambda loaded: loaded.backend_tokenizer.to_str()
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower type.
        raise GroundingError(f"{name}: cannot read tokenizer.json ({error})") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _load_json_cached(name: str, class_name: str, to_json: Callable[[Any], str]) -> str:
    directory = loading.resolve_directory(name)
    config_paths = sorted(
        {path for pattern in loading.CONFIG_FILE_PATTERNS for path in directory.glob(pattern)}
    )
    key = (
        class_name,
        importlib.metadata.version("transformers"),
        list(map(files.compute_digest, config_paths)),
    )
    return cache.get_or_compute(
        "encoders", key, lambda: _load_json_uncached(name, class_name, to_json)
    )


def _load_json_uncached(name: str, class_name: str, to_json: Callable[[Any], str]) -> str:
    directory = loading.resolve_directory(name)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns about its defaults.
    import transformers

    try:
        auto_class = getattr(transformers, class_name)
        return to_json(auto_class.from_pretrained(directory, trust_remote_code=False))
    except (OSError, ValueError, AttributeError, ImportError) as error:
        raise GroundingError(f"{name}: cannot read the encoder ({error})") from None
