"""Loads an external detector: a function, a built-in architecture, or a transformers model."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import special

from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders import hf_configs, loading
from grounding_jax.encoders.base import Detector
from grounding_jax.encoders.registry import ENCODERS
from grounding_jax.errors import GroundingError
from grounding_jax.features import image as image_features
from grounding_jax.features import text
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot.detections import MIN_SCORE
from grounding_jax.inference.external.detector import DetectFunction, ExternalDetector
from grounding_jax.io import files
from grounding_jax.models.batch import DETECTOR_KEYS
from grounding_jax.text import query_nouns
from grounding_jax.text.class_names import make_query

DetectorLike = files.PathLike | DetectFunction

# The score at which a detector is usually thresholded. It is shifted to 0.5.
_OWL_THRESHOLD, _OPEN_VOCABULARY_THRESHOLD, _FIXED_VOCABULARY_THRESHOLD = 0.15, 0.3, 0.5
_SOFTMAX_DETR_THRESHOLD = 0.8  # DETR's softmax is overconfident, unlike its successors' sigmoids.
_SOFTMAX_MODEL_TYPES = {"detr", "table-transformer", "yolos"}
_MAX_OWL_PROPOSALS = 1_024


def load_detector(detector: DetectorLike, features: FeatureConfig) -> ExternalDetector:
    """Loads `detector`, for a model with the encoders `features`.

    Args:
        detector: A detection function, or the Hugging Face repo or directory of a detector.
        features: Supplies the precision of a detector that runs in JAX.

    Raises:
        GroundingError: If `detector` cannot be loaded, or needs a package that is not installed.
    """
    if callable(detector):
        return ExternalDetector(getattr(detector, "__name__", type(detector).__name__), detector)
    if not isinstance(detector, str | os.PathLike):
        raise GroundingError(
            f"detector must be a repo, a directory or a function: {detector!r:.60}"
        )
    name = os.fspath(detector)
    try:
        config_path = loading.fetch_file(name, "config.json")
        config = files.read_json(config_path)
    except GroundingError as error:
        raise GroundingError(
            f"the detector {name} must be a Hugging Face repo, such as facebook/detr-resnet-50, or "
            f"a directory with a config.json; attach any other as a Python function ({error})"
        ) from None
    model_type = str(config.get("model_type"))
    # Saved pages may be shared, so they show a directory's name and not its full path.
    display_name = Path(name).resolve().name if Path(name).is_dir() else name
    vocabulary = None
    if ENCODERS.get_class(model_type, Detector):
        detect = _load_jax_detector(name, features)
    else:
        detect, vocabulary = _load_transformers_detector(name, model_type)
    return ExternalDetector(
        display_name, detect, vocabulary, loading.stat_directory(config_path.parent)
    )


def _shift_scores(scores: Any, threshold: float) -> Any:
    """Shifts the log odds of `scores`, so that `threshold` becomes 0.5."""
    return special.expit(special.logit(np.asarray(scores, float)) - special.logit(threshold))


def _load_jax_detector(name: str, features: FeatureConfig) -> DetectFunction:
    changes = {
        "detector": name,
        "image_size": hf_configs.load_config(name).vision_config.image_size,
        "regions": _MAX_OWL_PROPOSALS,
        "detector_queries": True,
        "visual": "none",
        "text_encoder": "",
        "encoders": {},
        "patches": "",
        "from_labels": False,
    }
    encoders = EncoderSet(features.model_copy(update=changes))
    encoders.load_all()

    def detect(image: Image.Image, names: list[str]) -> tuple[Any, Any, Any]:
        [scene] = image_features.encode_scenes(encoders, [SceneSource(image.size, image)])
        queries = text.embed_strings(encoders, DETECTOR, list(map(text.format_prompt, names)))
        regions: Any = scene.regions
        logits = text.match_queries(encoders, queries, regions.sets[DETECTOR_KEYS])
        scores = _shift_scores(special.expit(logits), _OWL_THRESHOLD)
        name_indices, region_indices = np.nonzero(scores >= MIN_SCORE)
        boxes = regions.boxes[region_indices] * (image.size * 2)
        return boxes, scores[name_indices, region_indices], name_indices

    return detect


def _load_transformers_detector(
    name: str, model_type: str
) -> tuple[DetectFunction, list[str] | None]:
    """Returns the function, and the class names unless the detector is open-vocabulary."""
    if not importlib.util.find_spec("torch"):
        raise GroundingError(f"the detector {name} needs: pip install 'grounding-jax[torch]'")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It reports each unused buffer.
    import transformers

    open_vocabulary_types = {
        config_class.model_type
        for config_class in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
    }
    is_open = model_type in open_vocabulary_types
    repo, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    try:
        pipeline = transformers.pipeline(
            "zero-shot-object-detection" if is_open else "object-detection",
            model=repo,
            revision=revision or None,
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},
        )
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise GroundingError(
            f"the detector {name} cannot be loaded ({' '.join(str(error).split()):.300})"
        ) from None
    threshold = _OPEN_VOCABULARY_THRESHOLD if is_open else _FIXED_VOCABULARY_THRESHOLD
    threshold = _SOFTMAX_DETR_THRESHOLD if model_type in _SOFTMAX_MODEL_TYPES else threshold
    min_score = float(_shift_scores(MIN_SCORE, 1 - threshold))
    labels = () if is_open else pipeline.model.config.id2label.values()
    nouns_by_label = {label: query_nouns.normalize_noun(make_query(label)) for label in labels}

    def detect(image: Image.Image, names: list[str]) -> tuple[Any, Any, Any]:
        if is_open:  # Grounding DINO was trained on names that each end in a full stop.
            indices_by_label = {f"{noun}.": index for index, noun in enumerate(names)}
            results = pipeline(image, candidate_labels=list(indices_by_label), threshold=min_score)
        else:
            indices_by_label = {
                label: names.index(noun) for label, noun in nouns_by_label.items() if noun in names
            }
            results = pipeline(image, threshold=min_score)
        results = [result for result in results if result["label"] in indices_by_label]
        return (
            [[x["box"][side] for side in ("xmin", "ymin", "xmax", "ymax")] for x in results],
            _shift_scores([x["score"] for x in results], threshold),
            [indices_by_label[x["label"]] for x in results],
        )

    return detect, None if is_open else list(nouns_by_label.values())
