"""Open-vocabulary object detection for `find`, from text, linear probes, exemplars and tiles."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from grounding_jax.features import image as image_features
from grounding_jax.features.image import SceneBatch
from grounding_jax.features.scene import Query, Scene
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot import exemplars
from grounding_jax.few_shot.detections import MIN_SCORE, Detections
from grounding_jax.few_shot.exemplars import Exemplar
from grounding_jax.inference import phrases
from grounding_jax.inference.candidates import Candidates, CandidateSelector
from grounding_jax.inference.class_queries import ClassQuery
from grounding_jax.inference.engine import Engine, scale_to_pixels
from grounding_jax.inference.scorer import ClassTexts
from grounding_jax.inference.segmentation import MaskPredictor
from grounding_jax.io.images import Size, decode_image
from grounding_jax.ops import tiling
from grounding_jax.runtime import prefetch
from grounding_jax.text import class_lists

# The placeholder query of a request that has exemplars and no text.
EXEMPLAR_QUERY = ClassQuery(
    exemplars.LABEL, (0, 0), phrases.parse_sentence(exemplars.LABEL, caption=False)
)

Scenes = SceneBatch | Scene
Cutoffs = Float[np.ndarray, " queries"]  # The minimum score of each query's candidates.


class DetectionPlan(NamedTuple):
    """Class queries, encoded once for any number of images. The lists hold query indices."""

    selector: CandidateSelector
    exemplars: Sequence[Exemplar]  # If there are any, an object must also be similar to one.
    texts: ClassTexts
    text_indices: list[int]  # The queries in `texts`.
    # Each image rewrites these, for a custom class or an external detector.
    mention_indices: list[int]
    probe_indices: list[int]
    external_names: dict[int, str]  # The class names that the external detector finds, by index.
    # Only these are tiled by default. A modifier such as "leftmost" may need the whole image.
    is_bare_noun: Bool[np.ndarray, " queries"]


class _TileRequest(NamedTuple):
    image_index: int
    image: Image.Image
    size: Size  # The coordinate frame of the returned boxes. `image` may be smaller.
    level_count: int
    is_tiled: Bool[np.ndarray, " queries"]


class ObjectDetector:
    """Collects the candidate boxes of class queries, in batches of images."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.encoders = engine, engine.encoders
        self._mask_predictor: MaskPredictor | None = None
        self._mask_predictor_lock = threading.Lock()

    @property
    def mask_predictor(self) -> MaskPredictor:
        """The segmenter, loaded once on first use. Thread-safe."""
        with self._mask_predictor_lock:
            self._mask_predictor = self._mask_predictor or MaskPredictor()
            return self._mask_predictor

    @property
    def threshold(self) -> float:
        return self._engine.scorers[-1].spec.threshold

    @property
    def has_external_detector(self) -> bool:
        return self._engine.external_detector is not None

    def fill_default_thresholds(self, queries: Sequence[ClassQuery]) -> list[ClassQuery]:
        """Returns `queries` with the default threshold set wherever it is None."""
        return [query._replace(threshold=self._get_threshold(query)) for query in queries]

    def needs_pixels(self, *, tile: bool | None) -> bool:
        engine = self._engine
        return tile or bool(
            engine.external_detector or engine.custom_detector.custom_classes.tile_levels
        )

    def encode_images(
        self,
        images: Sequence[Image.Image],
        sizes: Sequence[Size],
        *,
        keeps_intermediates: bool = False,
    ) -> SceneBatch:
        """Encodes one batch. Boxes are scaled to `sizes`, which may exceed the images' sizes."""
        sources = [
            self._engine.validate_source(
                SceneSource(*pair, keeps_intermediates=keeps_intermediates)
            )
            for pair in zip(sizes, images, strict=True)
        ]
        return image_features.encode_scene_batch(self.encoders, sources)

    def build_plan(
        self,
        queries: Sequence[ClassQuery],
        image_exemplars: Sequence[Exemplar] = (),
        *,
        use_custom_classes: bool = True,
    ) -> DetectionPlan:
        """Encodes `queries`. Without `use_custom_classes`, a class's name is ordinary text."""
        text_indices, mention_indices, probe_indices = list[int](), list[int](), list[int]()
        find_mentions = self._engine.custom_detector.find_mentions
        external, external_names = self._engine.external_detector, {}
        for index, query in enumerate(queries):
            if query.has_probe:
                probe_indices.append(index)
            elif not _is_exemplar_query(query):
                may_mention = use_custom_classes and query.custom_class is None
                has_mention = may_mention and any(find_mentions(query.sentence.text))
                text = query.sentence.text
                if external and not has_mention and (name := external.resolve_class_name(text)):
                    external_names[index] = name
                elif has_mention or (external and external.knows_any_noun(text)):
                    mention_indices.append(index)
                else:
                    text_indices.append(index)
        texts = self._engine.scorers[-1].encode_classes([queries[x].sentence for x in text_indices])
        selector = CandidateSelector(self.fill_default_thresholds(queries))
        is_bare_noun = np.zeros(len(queries), bool)
        is_bare_noun[text_indices] = [
            class_lists.parse_semantics(queries[x].sentence.text).is_bare_noun for x in text_indices
        ]
        return DetectionPlan(
            selector,
            image_exemplars,
            texts,
            text_indices,
            mention_indices,
            probe_indices,
            external_names,
            is_bare_noun,
        )

    def collect_candidates(
        self,
        plan: DetectionPlan,
        scenes: Scenes,
        images: Sequence[Image.Image | None],
        *,
        tile: bool | None,
        min_score: float = 1,
    ) -> list[Candidates]:
        """Returns each image's candidates, for `plan.selector` to deduplicate.

        Args:
            plan: The result of `build_plan`.
            scenes: A batch of encoded images, or one scene.
            images: Each one's pixels at full resolution. They may be None without `tile`.
            tile: Whether to also run the text queries and the exemplars on tiles. If None, a bare
                noun or an exemplar gets one level of tiles in an image with many small boxes of it.
            min_score: A candidate must reach this score or its query's threshold.
        """
        cutoffs = plan.selector.thresholds.clip(max=min_score)
        is_tileable = plan.is_bare_noun & (tile is None)
        first_cutoffs = np.where(is_tileable, cutoffs.clip(max=tiling.MIN_CROWD_SCORE), cutoffs)
        first_pass = self._detect_with_text(plan, scenes, first_cutoffs)
        parts = [[x.take(x.scores >= cutoffs[x.query_indices])] for x in first_pass]
        requests = []
        has_texts = plan.text_indices or plan.mention_indices or plan.external_names
        for index, (size, image) in enumerate(zip(_list_sizes(scenes), images, strict=True)):
            is_tiled = is_tileable & _find_crowded_queries(plan, first_pass[index], size)
            if tile and image and has_texts:
                level_count = tiling.count_levels(image.size, self.encoders.config.image_size)
                all_queries = np.ones_like(is_tiled)
                requests.append(_TileRequest(index, image, size, level_count, all_queries))
            elif is_tiled.any() and (source := _get_tile_source(scenes, image)):
                requests.append(_TileRequest(index, source, size, 1, is_tiled))
        for index, candidates in self._detect_in_tiles(plan, requests, cutoffs):
            parts[index].append(candidates)
        if not (plan.probe_indices or plan.exemplars):
            return list(map(Candidates.concatenate, parts))
        results = []
        for scene, image, image_parts in zip(_list_scenes(scenes), images, parts, strict=True):
            candidates = Candidates.concatenate(
                [*image_parts, *self._detect_with_probes(plan, scene, image, cutoffs)]
            )
            if plan.exemplars:
                candidates = self._detect_with_exemplars(plan, scene, image, candidates, tile=tile)
            results.append(candidates)
        return results

    def detect_phrase(self, scenes: Sequence[Scene], phrase: str) -> list[Detections]:
        """Returns the zero-shot detections of `phrase` in each scene, ignoring custom classes."""
        query = ClassQuery(phrase, (0, 0), phrases.parse_sentence(phrase, caption=False), MIN_SCORE)
        plan, detections = self.build_plan([query], use_custom_classes=False), []
        for scene in scenes:
            [objects] = plan.selector.select_objects(
                self.collect_candidates(plan, scene, [None], tile=False)
            )
            detections.append(Detections(objects.boxes / (scene.size * 2), objects.scores))
        return detections

    def _get_threshold(self, query: ClassQuery) -> float:
        default_threshold = exemplars.THRESHOLD if _is_exemplar_query(query) else self.threshold
        return default_threshold if query.threshold is None else query.threshold

    def _detect_with_text(
        self, plan: DetectionPlan, scenes: Scenes, cutoffs: Cutoffs
    ) -> list[Candidates]:
        sizes = _list_sizes(scenes)
        results = [Candidates.from_rows([])] * len(sizes)
        if plan.text_indices:
            text_indices = np.array(plan.text_indices)
            class_indices, boxes, scores, counts = self._engine.scorers[-1].find_classes(
                scenes, plan.texts, cutoffs[text_indices]
            )
            for index, (size, count) in enumerate(zip(sizes, counts.tolist(), strict=True)):
                results[index] = Candidates(
                    text_indices[class_indices[index, :count]],
                    scale_to_pixels(boxes[index, :count], size),
                    np.asarray(scores[index, :count], float),
                )
        for index, scene in enumerate(_list_scenes(scenes) if plan.external_names else ()):
            results[index] = Candidates.concatenate(
                [results[index], *self._detect_external_names(plan, scene)]
            )
        for index, scene in enumerate(_list_scenes(scenes) if plan.mention_indices else ()):
            queries = [
                Query(scene, plan.selector.queries[x].sentence) for x in plan.mention_indices
            ]
            grounding_lists = self._engine.find_objects(queries, cutoffs.min())
            rows = [
                (query_index, grounding.box, grounding.score)
                for query_index, groundings in zip(
                    plan.mention_indices, grounding_lists, strict=True
                )
                for grounding in groundings
            ]
            results[index] = Candidates.concatenate([results[index], Candidates.from_rows(rows)])
        return [x.take(x.scores >= cutoffs[x.query_indices]) for x in results]

    def _detect_external_names(self, plan: DetectionPlan, scene: Scene) -> Iterator[Candidates]:
        assert self._engine.external_detector
        detections = self._engine.external_detector(scene, list(plan.external_names.values()))
        for index, name in plan.external_names.items():
            yield _to_candidates(index, detections[name].restrict_to_user_boxes(scene), scene)

    def _detect_with_probes(
        self, plan: DetectionPlan, scene: Scene, image: Image.Image | None, cutoffs: Cutoffs
    ) -> Iterator[Candidates]:
        for index in plan.probe_indices:
            custom_class = plan.selector.queries[index].custom_class
            assert custom_class
            detections = self._engine.custom_detector(scene, image)[custom_class.name]
            yield _to_candidates(index, detections.filter_by_score(float(cutoffs[index])), scene)

    def _detect_in_tiles(
        self, plan: DetectionPlan, requests: Sequence[_TileRequest], cutoffs: Cutoffs
    ) -> Iterator[tuple[int, Candidates]]:
        """Runs text queries on the tiles of all `requests`, and yields each one's image index.

        Linear probes that were fitted on tiles do their tiling separately.
        """
        tiles = (
            (x, tile)
            for x in requests
            for tile in tiling.generate_tiles(x.image.size, x.level_count)
        )
        for tile_batch in prefetch.iter_chunks(tiles, self.encoders.batch_size):
            crops = [request.image.crop(tile) for request, tile in tile_batch]
            scenes = self.encode_images(crops, [crop.size for crop in crops])
            results = self._detect_with_text(plan, scenes, cutoffs)
            for (request, tile), candidates in zip(tile_batch, results, strict=True):
                boxes = tile.to_image_coordinates(candidates.boxes)
                is_kept = ~tile.touches_inner_edge(boxes, request.image.size)
                is_kept &= request.is_tiled[candidates.query_indices]
                boxes = boxes * np.divide(request.size * 2, request.image.size * 2)
                yield request.image_index, candidates._replace(boxes=boxes.round(2)).take(is_kept)

    def _detect_with_exemplars(
        self,
        plan: DetectionPlan,
        scene: Scene,
        image: Image.Image | None,
        text_candidates: Candidates,
        *,
        tile: bool | None,
    ) -> Candidates:
        """With a text query too, a box scores the minimum of its text and exemplar scores."""

        def detect_objects(tile_levels: int) -> Detections:
            target = exemplars.SearchImage.from_scene(self.encoders, scene, tile_levels, image)
            return exemplars.detect_similar_objects(self.encoders, target, plan.exemplars)

        input_size = self.encoders.config.image_size
        detections = detect_objects(tiling.count_levels(scene.size, input_size) if tile else 0)
        class_indices = np.zeros(len(detections.scores), int)
        if tile is None and tiling.find_crowded_classes(class_indices, *detections, 1).any():
            detections = detect_objects(1)
        detections = detections.restrict_to_user_boxes(scene)
        if _is_exemplar_query(plan.selector.queries[0]):
            return _to_candidates(0, detections, scene)
        similarities = detections.score_boxes(text_candidates.boxes / (scene.size * 2))
        return text_candidates._replace(scores=np.minimum(text_candidates.scores, similarities))


def _list_scenes(scenes: Scenes) -> list[Scene]:
    return [scenes] if isinstance(scenes, Scene) else scenes.scenes


def _list_sizes(scenes: Scenes) -> list[Size]:
    return [scenes.size] if isinstance(scenes, Scene) else [x.size for x in scenes.sources]


def _find_crowded_queries(
    plan: DetectionPlan, candidates: Candidates, size: Size
) -> Bool[np.ndarray, " queries"]:
    query_indices, boxes, scores = candidates
    query_count = len(plan.selector.queries)
    return tiling.find_crowded_classes(query_indices, boxes / (size * 2), scores, query_count)


def _get_tile_source(scenes: Scenes, image: Image.Image | None) -> Image.Image | None:
    """Returns `image`, or else a scene's preview. A scene of user-supplied boxes is not tiled."""
    if not isinstance(scenes, Scene):
        return image
    if not (scenes.is_detected and scenes.has_pixels):
        return None
    return image or decode_image(scenes.get_preview_jpeg(), "the scene")


def _is_exemplar_query(query: ClassQuery) -> bool:
    return query.sentence is EXEMPLAR_QUERY.sentence


def _to_candidates(query_index: int, detections: Detections, scene: Scene) -> Candidates:
    boxes, scores = scale_to_pixels(detections.boxes, scene.size), detections.scores.astype(float)
    return Candidates(np.full(len(scores), query_index), boxes, scores)
