"""The inference engine: loads models, routes queries, and converts predictions to groundings."""

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, Self

import numpy as np
from etils import epath
from jaxtyping import Float

from grounding_jax.data.collation import Row
from grounding_jax.errors import GroundingError
from grounding_jax.features import placeholder
from grounding_jax.features import text as text_features
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.image import SceneBatch
from grounding_jax.features.scene import Query, Sentence
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot.custom_detector import CustomDetector
from grounding_jax.few_shot.placeholder_classes import RewrittenQuery, rewrite_query
from grounding_jax.formats.annotations import MAX_REGIONS
from grounding_jax.inference.external.loading import DetectorLike, load_detector
from grounding_jax.inference.external.regions import insert_detections
from grounding_jax.inference.scorer import Prediction, Scorer
from grounding_jax.inference.scoring import RankedRegions
from grounding_jax.io.files import PathLike
from grounding_jax.io.images import Size
from grounding_jax.models import storage
from grounding_jax.models.base import RowLengths
from grounding_jax.models.custom_classes import CustomClasses
from grounding_jax.results import Grounding, Reasoning, Trace
from grounding_jax.runtime import weights
from grounding_jax.runtime.compilation import enable_compilation_cache
from grounding_jax.runtime.precision import is_bfloat16
from grounding_jax.text import spans

_DEFAULT_CAPTION_MODEL, _DEFAULT_EXPRESSION_MODEL = "dign", "dga"


def check_top_k(top_k: int) -> None:
    if not isinstance(top_k, numbers.Integral) or top_k < 1:
        raise GroundingError(f"top_k must be a whole number from 1, not {top_k!r}")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1):
        raise GroundingError(f"threshold must lie between 0 and 1, not {threshold!r}")


def scale_to_pixels(boxes: Float[Any, "*boxes 4"], size: Size) -> Float[np.ndarray, "*boxes 4"]:
    """Converts normalised host `boxes` to pixels of a frame of `size`, rounded to 0.01."""
    return (boxes.astype(float) * (size * 2)).round(2)


class Engine:
    """The models, scorers and encoders of a `Grounder` or of a batch job."""

    def __init__(
        self,
        model: PathLike | None,
        *,
        captions: bool = True,
        precision: str = "auto",
        batch_size: int | None = None,
        detector: DetectorLike | None = None,
    ) -> None:
        """Loads the models and their encoders.

        Args:
            model: The model to load. None loads the default caption and expression models.
            captions: If False, no separate caption model is loaded.
            precision: "float32", "bfloat16" or "auto".
            batch_size: The encoders' batch size, or None for the default.
            detector: An external detector, whose boxes become the candidates of a query's nouns.
        """
        enable_compilation_cache()
        names = [_DEFAULT_CAPTION_MODEL, _DEFAULT_EXPRESSION_MODEL] if model is None else [model]
        stored_models = [
            storage.load_trained_model(name) for name in names[0 if captions else -1 :]
        ]
        if captions and (caption_model := stored_models[0].caption_model):
            stored_models, names = [caption_model, *stored_models], names * 2
        trained_models = [
            _override_precision(stored_model, precision) for stored_model in stored_models
        ]
        self.config = trained_models[0].spec.config
        # The shipped models use the same image features, and the last has all their encoders.
        features = trained_models[-1].spec.config.features
        features = features.model_copy(update={"bfloat16": is_bfloat16(precision)})
        self.models, self.encoders = trained_models, EncoderSet(features, batch_size=batch_size)
        self.scorers = [Scorer(model.spec, model.weights, self.encoders) for model in self.models]
        # Saved pages may be shared, so they show a directory's name and not its full path.
        named_scorers = zip(self.scorers, names[-len(stored_models) :], strict=True)
        self.model_names = {scorer: Path(name).absolute().name for scorer, name in named_scorers}
        self.custom_detector = CustomDetector(stored_models[-1].custom_classes, self.encoders)
        self.external_detector = None if detector is None else load_detector(detector, features)
        self._stored_models, self._precompiled_scorers = stored_models, set[Scorer]()

    def with_custom_classes(self, custom_classes: CustomClasses) -> Self:
        """Returns a shallow copy of this engine that uses `custom_classes`."""
        engine = copy.copy(self)
        engine.custom_detector = CustomDetector(custom_classes, self.encoders)
        return engine

    def export_model(self, output_directory: epath.Path) -> None:
        *other_models, last_model = self._stored_models
        caption_model = other_models[0] if other_models else last_model.caption_model
        dataclasses.replace(
            last_model,
            custom_classes=self.custom_detector.custom_classes,
            caption_model=caption_model,
        ).export_model(output_directory)

    def compute_fingerprint(self) -> bytes:
        """Returns a hash of the models and custom classes that is stable across processes."""
        model_digests = [
            (model.spec.digest, weights.compute_checksum(model.weights)) for model in self.models
        ]
        custom_class_state = (
            self.custom_detector.custom_classes.classes,
            weights.compute_checksum(self.custom_detector.custom_classes.heads),
        )
        state = self.encoders.config, model_digests, custom_class_state
        detector = self.external_detector
        return hashlib.sha256(
            repr((state, detector.version) if detector else state).encode()
        ).digest()

    def validate_source(self, source: SceneSource) -> SceneSource:
        source = source._replace(
            keeps_intermediates=source.keeps_intermediates
            or bool(self.custom_detector.custom_classes.heads),
            keeps_image=self.external_detector is not None,
        )
        return source.validate_features(
            self.config.features, self.models[0].spec.metadata.widths.visual
        )

    def validate_sentence(self, sentence: Sentence) -> None:
        """Raises the errors that inference would, so that one sentence cannot fail a batch."""
        text_features.validate_sentence(
            self.encoders, self.select_scorer(sentence).spec.config.features, sentence
        )

    def select_scorer(self, sentence: Sentence) -> Scorer:
        return self.scorers[-1 if _is_expression(sentence) else 0]

    @contextlib.contextmanager
    def precompile_in_background(self, sentence: Sentence) -> Iterator[None]:
        """Runs a scorer's first `sentence` on a placeholder scene, in a background thread.

        This loads or compiles the scorer's programs concurrently with those of the image encoder.
        Errors in the thread are ignored, since the real query raises them again.
        """
        scorer = self.select_scorer(sentence)

        def precompile() -> None:
            scorer.precompile(Query(placeholder.create_scene(self.encoders), sentence))

        with futures.ThreadPoolExecutor(max_workers=1) as executor:
            if scorer not in self._precompiled_scorers:
                self._precompiled_scorers.add(scorer)
                executor.submit(precompile)
            yield

    def ground_queries(self, queries: Sequence[Query], top_k: int) -> list[list[Grounding]]:
        """Returns each query's groundings, ordered by phrase and then by descending score."""
        groundings: list[list[Grounding]] = [[] for _ in queries]
        for scorer in self.scorers:
            query_indices = [
                index
                for index, query in enumerate(queries)
                if self.select_scorer(query.sentence) is scorer
            ]
            for prediction, _ in self._run_queries(
                scorer, [queries[index] for index in query_indices], top_k
            ):
                groundings[query_indices[prediction.query_index]] += _iter_groundings(prediction)
        return groundings

    def encode_sentences(self, sentences: Sequence[Sentence]) -> list[Query]:
        """Returns a query for each of `sentences`, with text features and an empty scene.

        A sentence gets no features if each image rewrites its query: with an external detector, or
        if it mentions a custom class.
        """
        scorers = list(map(self.select_scorer, sentences))
        queries = [
            Query(scorer.empty_scene, x) for scorer, x in zip(scorers, sentences, strict=True)
        ]
        for scorer in self.scorers:
            indices = [
                index
                for index, sentence in enumerate(sentences)
                if scorers[index] is scorer
                and not (self.external_detector or self._mentions_custom_class(sentence))
            ]
            encoded_queries = scorer.batcher.encode_queries([queries[index] for index in indices])
            for index, query in zip(indices, encoded_queries, strict=True):
                queries[index] = query
        return queries

    def ground_batch(
        self, batch: SceneBatch, queries: Sequence[Query], image_indices: Sequence[int], top_k: int
    ) -> list[list[Grounding]]:
        """Like `ground_queries`, for images whose features stay on the devices.

        Args:
            batch: Images with detected regions.
            queries: Results of `encode_sentences`.
            image_indices: Each query's index into `batch.sources`.
            top_k: The maximum number of boxes per phrase.
        """
        groundings: list[list[Grounding]] = [[] for _ in queries]
        for scorer in self.scorers:
            indices = [
                index
                for index, query in enumerate(queries)
                if query.scene is scorer.empty_scene and query.features
            ]
            row_queries, rows = scorer.split_queries([queries[index] for index in indices])
            row_images = [image_indices[indices[index]] for index in row_queries]
            results = scorer.ground_batch(batch, rows, row_images, top_k) if rows else []
            for index, row, image_index, top_boxes in zip(
                row_queries, rows, row_images, results, strict=True
            ):
                size = batch.sources[image_index].size
                groundings[indices[index]] += _iter_top_groundings(row, top_boxes, size)
        indices = [index for index, query in enumerate(queries) if not query.features]
        host_queries = [Query(batch.scenes[image_indices[x]], queries[x].sentence) for x in indices]
        for index, result in zip(indices, self.ground_queries(host_queries, top_k), strict=True):
            groundings[index] = result
        return groundings

    def find_objects(self, queries: Sequence[Query], threshold: float) -> list[list[Grounding]]:
        """Returns, for each query, all distinct objects whose score reaches `threshold`."""
        results = self._run_queries(self.scorers[-1], queries, MAX_REGIONS, sets=True)
        return [list(_iter_groundings(prediction, threshold)) for prediction, _ in results]

    def trace_query(self, query: Query, top_k: int) -> tuple[list[Grounding], list[Trace]]:
        """Returns the groundings, and the traces of the same forward passes that produced them."""
        scorer, traces = self.select_scorer(query.sentence), []
        results = list(self._run_queries(scorer, [query], top_k, traced=True))
        for (_, row, predictions), rewritten in results:
            (scene, rewritten_sentence, _), phrases = (
                rewritten.query,
                query.sentence.phrases[row.phrases],
            )
            region_count = scorer.batcher.count_regions(
                len(scene.labels), detected=scene.is_detected
            )
            words, pixel_scale = (
                spans.find_word_spans(rewritten_sentence.text)[row.words],
                np.tile(scene.size, 2),
            )
            lengths = RowLengths(region_count, len(words), len(phrases))
            reasoning = scorer.spec.model_class.reasoning(predictions.attention, lengths)
            if rewritten.fixed_scores is not None:  # The forward pass did not decide the scores.
                reasoning = Reasoning(kind=range(len(words)))
            trace = Trace(
                phrases=[phrase.span for phrase in phrases],
                words=list(map(rewritten.map_to_original_span, words)),
                regions=np.asarray(scene.regions.boxes[:region_count]) * pixel_scale,
                boxes=predictions.boxes[: len(phrases), :region_count] * pixel_scale,
                scores=predictions.scores[: len(phrases), :region_count],
                proposers=tuple(rewritten.proposers),
                **reasoning._asdict(),
            )
            traces.append(trace)
        return [
            grounding for prediction, _ in results for grounding in _iter_groundings(prediction)
        ], traces

    def reject_host_detectors(self, sentences: Iterable[Sentence], consumer_name: str) -> None:
        """Raises GroundingError if `sentences` need a custom class or an external detector.

        Those run on the host, so `consumer_name` would predict without them.
        """
        if self.external_detector:
            raise GroundingError(
                f"{consumer_name} cannot use the detector {self.external_detector.name}; "
                f"use `ground` or `find`, or a Grounder without `detector`"
            )
        for sentence in sentences:
            for mention in self.custom_detector.find_mentions(sentence.text):
                raise GroundingError(
                    f"{consumer_name} cannot use the custom class {mention.custom_class.name!r}; "
                    f"use `ground` or `find` for {sentence.text!r:.60}"
                )

    def _mentions_custom_class(self, sentence: Sentence) -> bool:
        detector = self.custom_detector
        return bool(detector.custom_classes.classes) and any(detector.find_mentions(sentence.text))

    def _rewrite_query(self, query: Query) -> RewrittenQuery:
        if self.external_detector and not self._mentions_custom_class(query.sentence):
            return insert_detections(query, self.external_detector, self.encoders)
        return rewrite_query(query, self.custom_detector, self.encoders)

    def _run_queries(
        self,
        scorer: Scorer,
        queries: Sequence[Query],
        top_k: int,
        **mode: bool,
    ) -> Iterator[tuple[Prediction, RewrittenQuery]]:
        """Yields each row's prediction for the original query, with the rewritten query."""
        rewritten_queries = list(map(self._rewrite_query, queries))
        # The top regions may not be of the queried class, so rank all of them before rescaling.
        is_rescaled = [
            x.score_weights is not None or x.fixed_scores is not None for x in rewritten_queries
        ]
        rank_count = MAX_REGIONS if any(is_rescaled) else top_k
        for query_index, row, predictions in scorer(
            [rewritten.query for rewritten in rewritten_queries], rank_count, **mode
        ):
            if is_rescaled[query_index]:
                predictions = _rescale_scores(predictions, rewritten_queries[query_index], row)
            predictions = predictions._replace(ranking=predictions.ranking[:, :top_k])
            row = row._replace(query=queries[query_index])
            yield Prediction(query_index, row, predictions), rewritten_queries[query_index]


def _rescale_scores(predictions: Any, rewritten: RewrittenQuery, row: Row) -> RankedRegions:
    """Applies the weights or the fixed scores of `rewritten`, and sorts the ranking again."""
    scores, ranking = np.array(predictions.scores), np.array(predictions.ranking)
    score_weights: Any = rewritten.score_weights
    if rewritten.fixed_scores is not None:
        scores, score_weights = np.ones_like(scores), rewritten.fixed_scores
    for phrase_index, region_weights in enumerate(score_weights[row.phrases]):
        region_count = min(len(region_weights), scores.shape[1])
        scores[phrase_index, :region_count] *= region_weights[:region_count]
        scores[phrase_index, region_count:] = 0
        ranked_indices = predictions.get_ranked_indices(phrase_index)
        ranking[phrase_index, : len(ranked_indices)] = ranked_indices[
            np.argsort(-scores[phrase_index, ranked_indices], kind="stable")
        ]
    return predictions._replace(scores=scores, ranking=ranking)


def _iter_groundings(prediction: Prediction, threshold: float = 0) -> Iterator[Grounding]:
    (scene, sentence, _), predictions = prediction.row.query, prediction.predictions
    for phrase_index, phrase in enumerate(sentence.phrases[prediction.row.phrases]):
        label, ranked_indices = (
            sentence.text[slice(*phrase.span)],
            predictions.get_ranked_indices(phrase_index),
        )
        for index in ranked_indices[predictions.scores[phrase_index, ranked_indices] >= threshold]:
            pixel_box = scale_to_pixels(predictions.boxes[phrase_index, index], scene.size)
            score = float(predictions.scores[phrase_index, index])
            yield Grounding(label, phrase.span, tuple(pixel_box.tolist()), score)


def _iter_top_groundings(row: Row, top_boxes: Any, size: Size) -> Iterator[Grounding]:
    sentence, boxes = row.query.sentence, scale_to_pixels(top_boxes.boxes, size).tolist()
    scores, masks = top_boxes.scores.tolist(), top_boxes.mask.tolist()
    for index, phrase in enumerate(sentence.phrases[row.phrases]):
        label = sentence.text[slice(*phrase.span)]
        for box, score in itertools.compress(
            zip(boxes[index], scores[index], strict=True), masks[index]
        ):
            yield Grounding(label, phrase.span, tuple(box), score)


def _override_precision(trained: storage.TrainedModel, precision: str) -> storage.TrainedModel:
    if precision == "auto":  # Keep the precision of the model's config.
        return trained
    config = trained.spec.config.model_copy(update={"precision": precision})
    return dataclasses.replace(trained, spec=dataclasses.replace(trained.spec, config=config))


def _is_expression(sentence: Sentence) -> bool:
    """Returns whether `sentence` has a single phrase that spans all its words."""
    if len(sentence.phrases) != 1:
        return False
    words = spans.find_word_spans(sentence.text)
    return spans.find_word_range(words, sentence.phrases[0].span) == (0, len(words))
