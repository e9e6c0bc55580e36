"""The pretrained few-shot weights: the exemplar similarity and the bank of background proposals.

Both are in one detector's feature space, so a model with another detector has neither.
"""

import functools
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.few_shot.similarity import SimilarityWeights
from grounding_jax.io import files, validation
from grounding_jax.runtime import weights as weight_files

DIRECTORY = Path(__file__).parents[1] / "pretrained/few_shot"
_CONFIG_FILE = "few_shot.json"


class FewShotConfig(validation.StrictModel):
    detector: str
    # The image encoder whose features are added to the detector's, for each proposal.
    auxiliary_encoder: EncoderConfig


class BackgroundBank(NamedTuple):
    """Proposals from everyday images, with the fields of `ImageProposals` that describe them."""

    features: Float[np.ndarray, "rows dim"]
    keys: Float[np.ndarray, "rows key_width"]
    objectness: Float[np.ndarray, " rows"]


class FewShotWeights(NamedTuple):
    config: FewShotConfig
    similarity: SimilarityWeights
    background: BackgroundBank

    def save(self, directory: Path) -> None:
        """Stores the similarity in float16, and each column of the bank in 8 bits."""
        arrays = {
            f"similarity.{name}": x.astype(np.float16)
            for name, x in self.similarity._asdict().items()
        }
        for name, x in self.background._asdict().items():
            offset, scale = x.min(0).astype(np.float32), np.ptp(x.astype(np.float32), 0) / 255
            arrays |= {
                f"background.{name}": np.rint((x - offset) / (scale + (scale == 0))).astype("u1"),
                f"background.{name}.offset": offset,
                f"background.{name}.scale": scale,
            }
        weight_files.save_weights(directory, arrays)
        files.write_json(directory / _CONFIG_FILE, self.config.model_dump())

    @classmethod
    def load(cls, directory: Path) -> Self:
        arrays = weight_files.load_weights(directory)
        similarity = (arrays[f"similarity.{name}"] for name in SimilarityWeights._fields)
        background = (
            arrays[key] * arrays[f"{key}.scale"] + arrays[f"{key}.offset"]
            for key in (f"background.{name}" for name in BackgroundBank._fields)
        )
        return cls(
            FewShotConfig.model_validate_json((directory / _CONFIG_FILE).read_bytes()),
            SimilarityWeights(*(x.astype(np.float32) for x in similarity)),
            BackgroundBank(*background),
        )


def get_weights(encoders: EncoderSet) -> FewShotWeights | None:
    """Returns the pretrained weights, or None if they are not for the detector of `encoders`."""
    weights = _load_weights(DIRECTORY)
    return weights if weights.config.detector == encoders.config.detector else None


def get_auxiliary_encoder(encoders: EncoderSet) -> EncoderConfig | None:
    """Returns the auxiliary encoder that the pretrained weights need, or None without them."""
    weights = get_weights(encoders)
    return weights.config.auxiliary_encoder if weights else None


_load_weights = functools.cache(FewShotWeights.load)
