"""The tokenizer and the resampling filter, in which SigLIP and SigLIP 2 differ."""

import re
import string

from PIL import Image
from tokenizers import Regex, Tokenizer, normalizers

from grounding_jax.encoders import hf_configs, loading
from grounding_jax.errors import GroundingError
from grounding_jax.io import files


def read_resampling(name: str) -> Image.Resampling:
    """Returns `resample` of preprocessor_config.json, or bilinear if a directory has none."""
    path = loading.fetch_file(name, "preprocessor_config.json")
    if not path.exists():
        return Image.Resampling.BILINEAR
    resample = files.read_json(path).get("resample", Image.Resampling.BICUBIC)
    if resample not in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        raise GroundingError(
            f"{path}: resample is {resample!r}; expected 2 (bilinear) or 3 (bicubic)"
        )
    return Image.Resampling(resample)


def load_tokenizer(name: str) -> tuple[Tokenizer, int | None]:
    """Returns the tokenizer and its padding id, which is None if it pads with its end token."""
    path = loading.resolve_directory(name) / "tokenizer_config.json"
    if not path.exists() or files.read_json(path).get("tokenizer_class") != "SiglipTokenizer":
        tokenizer = hf_configs.load_tokenizer(name)
        return tokenizer, tokenizer.token_to_id("<pad>")
    # The first SigLIP has an unused <pad>. Its class strips all ASCII punctuation, and the
    # normalizer in its tokenizer.json keeps "/", "<" and ">".
    tokenizer = hf_configs.load_tokenizer(name, from_json=True)
    strip_punctuation = normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")
    tokenizer.normalizer = normalizers.Sequence([strip_punctuation, tokenizer.normalizer])
    return tokenizer, None
