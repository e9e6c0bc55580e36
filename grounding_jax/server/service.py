"""Request handlers and the scene cache. Queries hold no lock, so a slow one blocks no other."""

import secrets
import threading
from pathlib import Path
from typing import Any

import cachetools
import huggingface_hub
from starlette.exceptions import HTTPException

from grounding_jax.api.grounder import Grounder
from grounding_jax.encoders import loading
from grounding_jax.features.scene import Scene, Sentence
from grounding_jax.features.text import TextEncodingPlan, list_warnings
from grounding_jax.inference import segmentation
from grounding_jax.io.images import decode_image
from grounding_jax.ops import masks
from grounding_jax.results import Grounding, serialize_grounding
from grounding_jax.runtime import hub
from grounding_jax.server import queries
from grounding_jax.server.queries import FindRequest, GroundRequest, PhraseResult

MAX_SCENES = 64
_MAX_CONCURRENT_IMAGES = 4  # A decoded image can take 640 MB.
_SEGMENTER_MEGABYTES = 380  # The size of its published weights.


def get_segmenter_download_megabytes() -> int:
    """Returns the download size for the first mask request, without any network access."""
    if Path(name := segmentation.SEGMENTER).is_dir():
        return 0
    revision = hub._PINNED_REVISIONS.get(name)
    cached_path = huggingface_hub.try_to_load_from_cache(
        name, loading.WEIGHTS_FILE_NAME, revision=revision
    )
    return 0 if isinstance(cached_path, str) else _SEGMENTER_MEGABYTES


class GroundingService:
    """Handles API requests, and keeps up to `MAX_SCENES` encoded images in an LRU cache."""

    def __init__(self, grounder: Grounder) -> None:
        self._grounder = grounder
        self._scenes: cachetools.LRUCache[str, Scene] = cachetools.LRUCache(MAX_SCENES)
        self._scenes_lock = threading.Lock()
        self._encoding_semaphore = threading.BoundedSemaphore(_MAX_CONCURRENT_IMAGES)

    @property
    def threshold(self) -> float:
        return self._grounder._runner.object_detector.threshold

    def add_scene(self, content: bytes, name: str) -> dict[str, Any]:
        """Encodes and caches the image in `content`, and returns its scene key and size."""
        with self._encoding_semaphore:
            scene = self._grounder.encode(decode_image(content, name))
        with self._scenes_lock:
            self._scenes[key := secrets.token_urlsafe(16)] = scene
        return {"scene": key, "width": scene.size[0], "height": scene.size[1]}

    def get_scene(self, key: str) -> Scene:
        with self._scenes_lock:
            if key not in self._scenes:
                raise HTTPException(404, "no such scene; upload the image again")
            return self._scenes[key]

    def handle_ground_request(self, key: str, request: GroundRequest) -> dict[str, Any]:
        scene = self.get_scene(key)
        return self._build_response(
            scene, queries.run_ground_request(self._grounder, scene, request), request.masks
        )

    def handle_find_request(self, key: str, request: FindRequest) -> dict[str, Any]:
        scene = self.get_scene(key)
        exemplars = [
            (self.get_scene(exemplar.scene or key), exemplar.box) for exemplar in request.like
        ]
        phrases = queries.run_find_request(self._grounder, scene, request, exemplars)
        response = self._build_response(scene, phrases, request.masks)
        response["groundings"].sort(key=lambda box: -box["score"])  # As `find` orders them.
        return response

    def render_explanation(
        self,
        key: str,
        text: str,
        threshold: float | None,
        *,
        caption: bool,
        every: bool,
        top_k: int | None = None,
    ) -> str:
        """Returns the explanation as HTML. With `every`, it explains the results of `find`."""
        if caption and every:
            raise HTTPException(400, "every is for one expression, and not for a caption")
        grounder, scene, text = self._grounder, self.get_scene(key), queries.validate_text(text)
        if not every:
            return grounder.explain(scene, text, caption=caption, threshold=threshold).html()
        request = FindRequest(text=text, threshold=threshold, top_k=top_k)
        phrases = queries.run_find_request(grounder, scene, request)
        return queries.explain_find_results(grounder, scene, text, phrases, threshold).html()

    def _build_response(
        self, scene: Scene, phrases: list[PhraseResult], with_masks: bool
    ) -> dict[str, Any]:
        groundings = [box for phrase in phrases for box in phrase.groundings]
        if with_masks and groundings:
            groundings = self._grounder._runner.object_detector.mask_predictor(
                scene, None, groundings
            )
        sentences = {phrase.sentence.text: phrase.sentence for phrase in phrases}.values()
        warnings = (
            warning for sentence in sentences for warning in self._collect_warnings(sentence)
        )
        return {
            "groundings": [_serialize_grounding(box, scene) for box in groundings],
            "phrases": list(map(_serialize_phrase, phrases)),
            "warnings": list(dict.fromkeys(warnings)),
        }

    def _collect_warnings(self, sentence: Sentence) -> list[str]:
        engine = self._grounder._engine
        spec = engine.select_scorer(sentence).spec
        plan = TextEncodingPlan.from_sentence(
            sentence, spec.config.features, words=spec.embeds_words
        )
        return list_warnings(engine.encoders, sentence, plan)


def _serialize_phrase(phrase: PhraseResult) -> dict[str, Any]:
    alternatives = [
        {"box": alternative.box, "score": alternative.score} for alternative in phrase.alternatives
    ]
    count = {} if phrase.match_count is None else {"count": phrase.match_count}
    return {"label": phrase.label, "span": phrase.span, "others": alternatives} | count


def _serialize_grounding(grounding: Grounding, scene: Scene) -> dict[str, Any]:
    if grounding.mask is None:
        return serialize_grounding(grounding)
    return serialize_grounding(grounding) | {
        "polygon": (masks.mask_to_polygon(grounding.mask) * scene.size).round(1).tolist()
    }
