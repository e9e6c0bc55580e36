"""The width of each feature set of a config, keyed by its name in a prepared dataset."""

from grounding_jax.config.schema import FeatureConfig
from grounding_jax.data.example import FeatureWidths
from grounding_jax.encoders import registry
from grounding_jax.encoders.base import Detector
from grounding_jax.features import placeholder, text
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Sentence


def get_detector_name(config: FeatureConfig) -> str:
    """Returns the registered name of the detector that computes keys and queries, or "" if none."""
    if not config.detector_queries:
        return ""
    return registry.ENCODERS.get_name(registry.resolve_encoder_class(config.detector, Detector))


def get_image_widths(encoders: EncoderSet, file_width: int) -> FeatureWidths:
    widths = placeholder.get_region_widths(encoders, file_width)
    patch_names = filter(None, [encoders.config.patches])
    return {f"regions.{name}": width for name, width in widths.items()} | {
        f"patches.{name}": encoders.get_image_encoder(name).width for name in patch_names
    }


def get_text_widths(encoders: EncoderSet) -> FeatureWidths:
    """Returns the widths of the phrase, word and reranking crop feature sets.

    These sets can also be computed while a dataset is read.
    """
    config = encoders.config
    phrases, words = text.TextEncodingPlan.from_sentence(
        Sentence("", [], None), config, words=True
    ).span_indices
    groups = {"phrases": phrases.sets, "words": words.sets}
    return {
        f"{group}.{name}": encoders.get_text_encoder(text.get_encoder_name(name)).width
        for group, names in groups.items()
        for name in names
    } | {
        f"crops.{name}": encoders.get_image_encoder(name).width
        for name in config.get_encoder_configs("crops")
    }
