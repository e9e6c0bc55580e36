"""Format migrations: upgrades files from earlier releases to `FORMAT_VERSION` on load.

No other module handles an earlier format. Versions 2 and 3 only added fields, which have defaults.
Version 4 names the feature sets, and gives each model only the fields that it reads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from grounding_jax.errors import GroundingError
from grounding_jax.io import files, validation
from grounding_jax.text import spans

FORMAT_VERSION = 4

JsonObject = dict[str, Any]

# Until version 3, two models shared a config, and each had the other's fields.
_REMOVED_FIELDS = {
    "dga": "members members_see",
    "dign": "box_voting",
    "dga_beliefs": "control_gain groups guide loss margin message_gain negatives nonlinear "
    "temperature",
    "dign_matching": "feedforward fusion graph heads independence independence_weight reduction "
    "similarity skip_unreachable symmetric_edges temperature",
}
_LEGACY_DETECTOR = "owlvit"  # Or OWLv2, which has the same class.
_LEGACY_INPUT_SIZE_NAMES = "visual", "text", "words", "labels", "alignment", "classifiers", "parses"
_FEATURE_SET_RENAMES = {
    "phrase_queries": "phrases.detector",
    "name_queries": "phrases.detector.prompts",
    "phrase_features": "phrases.encoder",
    "word_queries": "words.detector",
    "pair_queries": "words.detector.pairs",
    "word_features": "words.encoder",
}
# In version 3, `find` scored a short phrase that has none of these words with the detector, and
# added a constant to its logit. Such a model's weights depend on that, so its config stores both
# the filter and the constant.
_LEGACY_NAME_PROMPTS = {
    "most_words": 3,
    "without": spans.split_words("""
        left right leftmost rightmost top bottom middle center centre front back rear foreground
        background distance on in at to from toward towards near into first second third fourth
        fifth last 1st 2nd 3rd 4th 5th not no without with behind above below under over next
        beside between by closest nearest closer nearer farthest furthest biggest bigger largest
        larger smallest smaller tallest taller shortest shorter far upper lower other wearing
    """),
}
_LEGACY_NAME_SHIFT = 2.8
_WEIGHT_PREFIXES = {"heads.refinement.": "ending.look.", "heads.presence.": "ending.presence."}


def read_and_upgrade[Schema: validation.StrictModel](
    schema: type[Schema], path: files.AnyPath, upgrade: Callable[[JsonObject], JsonObject]
) -> Schema:
    """Reads a versioned JSON file, upgrades it if it is older, and validates it.

    Args:
        schema: The model class of the current format.
        path: The JSON file.
        upgrade: `upgrade_config`, `upgrade_metadata` or `upgrade_manifest`.

    Raises:
        GroundingError: The file is unreadable, invalid, or from a later release.
    """
    version, fields = files.read_versioned_json(path, FORMAT_VERSION)
    try:
        fields = fields if version == FORMAT_VERSION else upgrade(fields)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise GroundingError(f"{path}: is damaged: it lacks fields of version {version}") from None
    return validation.parse_value(schema, fields, str(path))


def list_removed_fields(model_name: object) -> list[str]:
    """Returns the fields that earlier configs of `model_name` accepted, but that had no effect."""
    names = _REMOVED_FIELDS.get(str(model_name), "").split()
    return ["inputs.classifiers", *(f"model.{name}" for name in names)]


def upgrade_config(fields: JsonObject) -> JsonObject:
    for group, name in (field.split(".") for field in list_removed_fields(fields["model"]["name"])):
        fields[group].pop(name, None)
    features = _upgrade_feature_config(fields["features"])
    if features.get("name_prompts") and fields["model"]["name"] == "dga_beliefs":
        fields["model"]["name_shift"] = _LEGACY_NAME_SHIFT
    return fields | {"features": features}


def _upgrade_feature_config(fields: JsonObject) -> JsonObject:
    return fields | {"name_prompts": _LEGACY_NAME_PROMPTS} if fields.get("name_prompts") else fields


def upgrade_metadata(fields: JsonObject) -> JsonObject:
    sizes = dict(zip(_LEGACY_INPUT_SIZE_NAMES, fields["widths"], strict=False))
    sizes.pop("classifiers", None)
    return fields | {"widths": sizes, "detector": _LEGACY_DETECTOR}


def upgrade_manifest(fields: JsonObject) -> JsonObject:
    features, (visual_width, query_width, encoder_width) = fields["features"], fields["widths"]
    has_pairs = features.get("word_pairs", False)
    widths = {
        f"regions.{features['visual']}": visual_width,
        "regions.detector.keys": query_width and query_width + 2,
        "phrases.detector": query_width * (not has_pairs),
        "phrases.detector.prompts": query_width * features.get("name_prompts", False),
        "phrases.encoder": encoder_width,
        "words.detector": query_width,
        "words.detector.pairs": query_width * has_pairs,
        "words.encoder": encoder_width,
    }
    widths = {name: width for name, width in widths.items() if width}
    detector = _LEGACY_DETECTOR if query_width else ""
    return fields | {
        "features": _upgrade_feature_config(features),
        "widths": widths,
        "detector": detector,
    }


def upgrade_record(arrays: JsonObject, visual: str) -> JsonObject:
    """Upgrades one record of prepared data, whose `features.visual` was `visual`."""
    if "scale" not in arrays:
        return arrays
    renames = _FEATURE_SET_RENAMES | {"features": f"regions.{visual}"}
    arrays = {renames.get(name, name): x for name, x in arrays.items()}
    scale, shift, class_embedding = (
        arrays.pop(name, None) for name in ("scale", "shift", "class_embedding")
    )
    if class_embedding is not None:  # Matches the key layout of `encoders/owl/head.py`.
        bias = (shift * scale)[:, None]
        columns = class_embedding * scale[:, None], bias, bias - bias.astype(np.float16)
        arrays["regions.detector.keys"] = np.concatenate(columns, 1).astype(np.float16)
    return arrays


def get_stored_weight_name(path: str) -> str:
    """Maps a weight's module path to its original name in checkpoints and optimizer states."""
    for prefix, stored_prefix in _WEIGHT_PREFIXES.items():
        if path.startswith(prefix):
            return stored_prefix + path.removeprefix(prefix)
    return path
