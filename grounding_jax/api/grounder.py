"""`Grounder`, the public API for visual grounding, detection and few-shot custom classes."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, overload

import jax
import numpy as np
from etils import epath
from numpy.typing import ArrayLike

from grounding_jax.api import arguments
from grounding_jax.api.arguments import broadcast_texts, is_list, wrap_results
from grounding_jax.api.runner import FindOptions, ImageOrScene, ImageRunner
from grounding_jax.errors import GroundingError
from grounding_jax.features import image as image_features
from grounding_jax.features.scene import Query, Scene, Sentence
from grounding_jax.few_shot import fitting, labelled_images
from grounding_jax.few_shot.plan import FitPlan
from grounding_jax.inference import class_queries, detection, end_to_end, engine, phrases
from grounding_jax.inference.end_to_end import Found, PaddedInputs
from grounding_jax.inference.external.loading import DetectorLike
from grounding_jax.io import files
from grounding_jax.io.files import PathLike
from grounding_jax.io.images import ImageLike, load_image
from grounding_jax.models.batch import Batch
from grounding_jax.visualization.explanation import Explanation
from grounding_jax.visualization.groundings import Groundings, GroundingsBatch

ImageList = list[Any] | tuple[ImageOrScene, ...]
TextList = list[str] | tuple[str, ...]

log = logging.getLogger(__name__)


class Grounder:
    """Grounds text in images, as scored bounding boxes. Create one with `from_pretrained`.

    Every method that takes an image array expects height x width x channels, in RGB order.
    For OpenCV's BGR, pass `cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)`.

    Attributes:
        held_out_scores: On the result of `teach`, the metrics that it measured on held-out
            images. Otherwise None.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        precision: str = "auto",
        detector: DetectorLike | None = None,
    ) -> None:
        """Loads `model`. The arguments and errors are those of `from_pretrained`."""
        self._engine = engine.Engine(model, precision=precision, detector=detector)
        self._runner = ImageRunner(self._engine)
        self.held_out_scores: dict[str, Any] | None = None  # Set by `teach`.

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike | None = None,
        *,
        precision: str = "auto",
        detector: DetectorLike | None = None,
    ) -> Self:
        """Loads a trained model and its encoders.

        Args:
            model: A run directory, an exported model directory, a Hugging Face repo, "dign",
                "dga" or "zero-shot". If None, referring expressions use "dga" and captions "dign".
            precision: "float32", "bfloat16", or "auto" for bfloat16 where the hardware has it.
            detector: An external detector, whose boxes become the candidates for a query's nouns:
                a Hugging Face repo or directory, or a function `detect(image, names)`. That gets a
                PIL image and nouns in the singular, and returns pixel boxes as x1, y1, x2, y2,
                scores and indices into `names`, or `supervision.Detections`.

        Returns:
            A `Grounder` for the model.

        Raises:
            GroundingError: If `model` or `detector` cannot be loaded, or `precision` is invalid.
        """
        return cls(model, precision=precision, detector=detector)

    @overload
    def encode(self, image: ImageList) -> list[Scene]: ...
    @overload
    def encode(
        self,
        image: ImageLike,
        *,
        boxes: ArrayLike | None = None,
        labels: Sequence[str] | None = None,
        features: ArrayLike | None = None,
    ) -> Scene: ...
    def encode(
        self, image: Any, *, boxes: Any = None, labels: Any = None, features: Any = None
    ) -> Any:
        """Runs the image encoders, the expensive step, so that many queries can share the result.

        Args:
            image: A path, a PIL image or an array, or a list of them to encode in batches. Arrays
                must be in RGB order. For OpenCV's BGR, pass
                `cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)`.
            boxes: Candidate regions as pixel x1, y1, x2, y2, in place of the detector's proposals.
            labels: A label for each of `boxes`, for a model that uses region labels.
            features: A feature vector for each of `boxes`, for a model that uses precomputed
                region features.

        Returns:
            A `Scene`, or a list of scenes if `image` is a list.

        Raises:
            GroundingError: If an image cannot be loaded; if `boxes`, `labels` or `features` are
                invalid, differ in length or come with a list of images; or if the model requires
                `features` and there are none.
        """
        if is_list(image):
            if any(item is not None for item in (boxes, labels, features)):
                raise GroundingError(
                    "boxes, labels and features apply to one image; encode each image separately"
                )
            if all(isinstance(item, Scene) for item in image):
                return self._runner.encode_scenes(list(image))
            return self._runner.map_image_batches(self._runner.encode_scenes, image)
        return image_features.encode_scenes(
            self._engine.encoders, [self._runner.build_source(image, boxes, labels, features)]
        )[0]

    @overload
    def ground(self, scene: ImageList, text: str | TextList, **options: Any) -> GroundingsBatch: ...
    @overload
    def ground(self, scene: ImageOrScene, text: TextList, **options: Any) -> GroundingsBatch: ...
    @overload
    def ground(self, scene: ImageOrScene, text: str, **options: Any) -> Groundings: ...
    def ground(  # type: ignore[misc]
        self,
        scene: ImageOrScene | ImageList,
        text: str | TextList,
        *,
        caption: bool = False,
        top_k: int = 1,
        threshold: float | None = None,
    ) -> Groundings | GroundingsBatch:
        """Returns the `top_k` highest-scoring boxes for each phrase of `text`.

        Args:
            scene: A `Scene` or an image, or a list of them.
                Arrays must be in RGB order: see `encode`.
            text: A text, or a list of texts. Two lists are paired by index, and a single scene
                or text is broadcast against a list.
            caption: If False, `text` is one referring expression. If True, its phrases are those
                in square brackets or, if it has none, those that the parser extracts.
            top_k: The maximum number of boxes per phrase.
            threshold: The minimum score, from 0 to 1. None applies no minimum.

        Returns:
            A list of `Grounding`, ordered by phrase and then by descending score. If `scene` or
            `text` is a list, one such list per pair.

        Raises:
            GroundingError: If an image or a text is invalid, a scene is incompatible with the
                model, the lists differ in length, or `top_k` or `threshold` is out of range.
        """
        engine.check_threshold(threshold)
        engine.check_top_k(top_k)
        if is_list(scene) and not any(isinstance(item, Scene) for item in scene):
            sentences = [self._parse_sentence(x, caption) for x in broadcast_texts(scene, text)]
            pairs = self._runner.map_image_batches(
                functools.partial(self._runner.ground_images, top_k=top_k), scene, sentences
            )
        else:
            if is_list(scene) or is_list(text) or isinstance(scene, Scene):
                queries = self._build_queries(scene, text, caption)
            else:
                sentence, image = self._parse_sentence(text, caption), load_image(scene)  # type: ignore[arg-type]
                with self._engine.precompile_in_background(sentence):
                    queries = [Query(self._runner.encode_scene(image), sentence)]
            scenes = [query.scene for query in queries]
            pairs = list(zip(self._engine.ground_queries(queries, top_k), scenes, strict=True))
        results = [
            Groundings([x for x in groundings if x.score >= (threshold or 0)], result_scene)
            for groundings, result_scene in pairs
        ]
        return wrap_results(results, scene, text)

    def find(
        self,
        scene: ImageOrScene | ImageList,
        text: str | TextList | None = None,
        *,
        classes: Iterable[str] | Mapping[str, str] | None = None,
        like: Sequence[tuple[ImageOrScene, ArrayLike]] | None = None,
        threshold: class_queries.Thresholds = None,
        tile: bool | None = None,
        masks: bool = False,
    ) -> Any:
        """Detects every object that matches a text, a list of classes or image exemplars.

        With no `text`, `classes` or `like`, it detects the model's custom classes.

        Args:
            scene: A `Scene` or an image, or a list of them.
                Arrays must be in RGB order: see `encode`.
            text: An expression, or a list of texts that is paired with `scene` as in `ground`.
                A text such as "cat, remote" is a list of classes.
            classes: Class names, or a mapping from names to phrases. Each object is assigned to
                its highest-scoring class, or to a more specific class that also matches.
            like: Exemplars, each a pair of an image or a scene and a pixel box. An object must
                be similar to one of them, and also match `text` or `classes` if given.
            threshold: The minimum score, or a mapping from class names to minimum scores, with
                the key None for all other classes. Defaults to the model's thresholds.
            tile: Whether to also run on tiles of the image, to detect small objects. If None,
                a noun or an exemplar is tiled in an image where it has many small boxes.
            masks: Whether to give each object a segmentation `mask`.

        Returns:
            A list with one `Grounding` per object, by descending score. It may be empty. If
            `scene` or `text` is a list, one such list per pair.

        Raises:
            GroundingError: If both `text` and `classes` are given; if there is no query and the
                model has no custom classes; if `tile` is True and `scene` is a `Scene`; or if an
                image, text, class, exemplar or threshold is invalid.
        """
        if text is not None and classes is not None:
            raise GroundingError("find needs a text or classes, and not both")
        detector = self._engine.custom_detector
        if text is not None:
            query_lists = [
                class_queries.parse_text_queries(query_text, detector)
                for query_text in broadcast_texts(scene, text)
            ]
        else:
            if classes is not None:
                queries = class_queries.build_class_queries(classes, detector)
            elif like is not None:
                queries = [detection.EXEMPLAR_QUERY]
            else:
                queries = class_queries.build_custom_class_queries(
                    detector, "find needs a text, classes or examples"
                )
            query_lists = [queries] * len(broadcast_texts(scene, None))
        exemplars = [] if like is None else self._runner.build_exemplars(like, tile=bool(tile))
        thresholded_queries = iter(
            class_queries.apply_thresholds([*itertools.chain(*query_lists)], threshold)
        )
        query_lists = [[next(thresholded_queries) for _ in queries] for queries in query_lists]
        options = FindOptions(exemplars, tile=tile, masks=masks)
        if not is_list(scene):
            results = self._runner.find_in_image(scene, query_lists, options)
        elif is_list(text) or any(isinstance(item, Scene) for item in scene):
            needs_pixels = self._runner.object_detector.needs_pixels(tile=tile) or masks
            sources = scene if needs_pixels else self.encode(scene)
            results = [
                result
                for source, queries in zip(sources, query_lists, strict=True)
                for result in self._runner.find_in_image(source, [queries], options)
            ]
        else:
            results = self._runner.find_in_images(scene, query_lists[0], options) if scene else []
        return wrap_results(results, scene, text)

    def teach(
        self,
        photos: ImageList,
        boxes: Sequence[ArrayLike],
        labels: Sequence[Sequence[str]],
        *,
        classes: Iterable[str] | Mapping[str, str] | None = None,
        replace: bool = False,
    ) -> Self:
        """Fits custom classes to a few labelled images.

        Args:
            photos: The training images. Arrays must be in RGB order: see `encode`.
            boxes: For each image, a list of pixel boxes. Every object of each class needs a box.
            labels: For each image, the class name of each box.
            classes: The names in `labels` to fit, or a mapping from them to descriptive phrases.
                Defaults to all names.
            replace: A class that the model already has is refitted. If False, `photos` must
                include that class's earlier training images.

        Returns:
            A new `Grounder` with these classes added and `held_out_scores` set. This one is not
            modified.

        Raises:
            GroundingError: If the lists differ in length; if an image, box, label or class is
                invalid; or if earlier training images are missing and `replace` is False.
        """
        triples = enumerate(arguments.zip_labelled_images(photos, boxes, labels))
        ground_truth_images = [
            arguments.build_ground_truth_image(*triple, f"photos[{index}]")
            for index, triple in triples
        ]
        class_phrases = {} if classes is None else dict(class_queries.parse_class_phrases(classes))
        plan = FitPlan.from_images(
            labelled_images.unify_label_spelling(ground_truth_images), class_phrases
        )
        existing_classes = self._engine.custom_detector.custom_classes
        if not replace:
            existing_classes.check_no_examples_lost(
                plan.class_names, plan.image_digests, "replace=True"
            )
        fit_result = fitting.fit_custom_classes(self._runner.object_detector, plan)
        grounder = copy.copy(self)
        grounder._engine = self._engine.with_custom_classes(
            existing_classes.merge_classes(fit_result.custom_classes)
        )
        grounder._runner = ImageRunner(grounder._engine)
        grounder.held_out_scores = fit_result.report
        return grounder

    @property
    def classes(self) -> dict[str, float]:
        """A mapping from the name of each custom class to its score threshold."""
        return {
            custom_class.name: custom_class.threshold
            for custom_class in self._engine.custom_detector.custom_classes.classes
        }

    def save(self, folder: PathLike) -> None:
        """Exports the model with its custom classes, in a form that `from_pretrained` loads.

        Args:
            folder: The output directory. It must be empty or not exist.

        Raises:
            GroundingError: If `folder` exists and is not an empty directory.
        """
        if not files.is_empty_directory(epath.Path(folder)):
            raise GroundingError(
                f"{folder}: already exists; choose another directory, or delete it"
            )
        self._engine.export_model(epath.Path(folder))

    def explain(
        self,
        scene: ImageOrScene,
        text: str,
        *,
        caption: bool = False,
        top_k: int = 3,
        threshold: float | None = None,
    ) -> Explanation:
        """Grounds `text` as `ground` does, and records the model's intermediate values.

        Args:
            scene: One `Scene` or image. Arrays must be in RGB order: see `encode`.
            text: One referring expression or caption.
            caption: Whether `text` is a caption, as in `ground`.
            top_k: The maximum number of boxes per phrase.
            threshold: The minimum score, from 0 to 1. None applies no minimum.

        Returns:
            An `Explanation` with the groundings and the traces that produced them.

        Raises:
            GroundingError: If `scene` or `text` is invalid or is a list, or `top_k` or
                `threshold` is out of range.
        """
        engine.check_threshold(threshold)
        engine.check_top_k(top_k)
        sentence, scene = self._parse_sentence(text, caption), self._runner.encode_scene(scene)
        groundings, traces = self._engine.trace_query(Query(scene, sentence), top_k)
        filtered_groundings = Groundings(
            [grounding for grounding in groundings if grounding.score >= (threshold or 0)], scene
        )
        model_threshold = self._engine.select_scorer(sentence).spec.threshold
        default_thresholds = {}
        for span in (phrase.span for phrase in sentence.phrases):
            custom_class = self._engine.custom_detector.lookup_class(text[slice(*span)])
            default_thresholds[span] = custom_class.threshold if custom_class else model_threshold
        return Explanation(
            text,
            filtered_groundings,
            traces,
            scene,
            self._engine.model_names[self._engine.select_scorer(sentence)],
            threshold,
            default_thresholds=default_thresholds,
        )

    def batch(
        self,
        scenes: ImageOrScene | ImageList,
        texts: str | TextList,
        *,
        caption: bool = False,
        targets: Sequence[ArrayLike] | None = None,
    ) -> Batch:
        """Builds the model's input batch, for calling it as a Flax module.

        Args:
            scenes: A `Scene` or an image, or a list of them.
                Arrays must be in RGB order: see `encode`.
            texts: A text or a list of texts, paired with `scenes` as in `ground`.
            caption: Whether the texts are captions. With the default models, the batch is for
                "dign" if True, and for "dga" if False.
            targets: For each text, a pixel box or None for each of its phrases.

        Returns:
            A padded `models.Batch`, with its rows in input order.

        Raises:
            GroundingError: If there is no image-text pair; if an image, text or target box is
                invalid; if the counts of scenes, texts, phrases and targets do not match; or if a
                text mentions a custom class.
        """
        queries = self._build_queries(scenes, texts, caption)
        if not queries:
            raise GroundingError("a batch needs at least one image and one text")
        if targets is not None:
            if len(targets) != len(queries):
                raise GroundingError(
                    f"{len(queries)} texts, but {len(targets)} targets in the list"
                )
            queries = [
                arguments.attach_targets(query, targets[index], index)
                for index, query in enumerate(queries)
            ]
        self._engine.reject_host_detectors((query.sentence for query in queries), "a batch")
        scorer = self._engine.scorers[0 if caption else -1]
        queries = scorer.attach_crops(queries)
        query_indices, rows = scorer.split_queries(queries)
        rows = [x._replace(query=queries[i]) for i, x in zip(query_indices, rows, strict=True)]
        row_indices = np.arange(len(rows))[None]
        batch = jax.tree.map(
            lambda x: x[0],
            scorer.batcher.collate_rows(
                rows, row_indices, scorer.shapes.compute_batch_shape(rows, row_indices)
            ),
        )
        if unmatched_count := (batch.targets.mask & ~batch.targets.hits.any(-1)).sum():
            log.warning(
                "%d of the targets match no region, so they give almost no training signal",
                unmatched_count,
            )
        return jax.device_put(batch).replace(matcher=scorer.spec.matcher)

    def inputs(
        self, photos: ImageLike | ImageList, texts: str | TextList, *, caption: bool = False
    ) -> PaddedInputs:
        """Preprocesses images and tokenises texts for the function that `as_jax` returns.

        Args:
            photos: An image or a list of images. Arrays must be in RGB order: see `encode`.
            texts: A text or a list of texts, paired with `photos` as in `ground`.
            caption: Whether the texts are captions, as in `ground`.

        Returns:
            A pytree of padded pixels and tokens. The first axis of every array is the image-text
            pairs.

        Raises:
            GroundingError: If there is no image-text pair; if the lists differ in length; if an
                image or a text is invalid; if `photos` contains a `Scene`; if a text mentions a
                custom class; or if the model requires precomputed region features.
        """
        sentences = [self._parse_sentence(item, caption) for item in broadcast_texts(photos, texts)]
        if not sentences:
            raise GroundingError("inputs need at least one image and one text")
        self._engine.reject_host_detectors(sentences, "the inputs of `as_jax`")
        sources: Any = photos if is_list(photos) else [photos]
        if any(isinstance(item, Scene) for item in sources):
            raise GroundingError("inputs start from pixels, so pass images and not scenes")
        loaded_images = [load_image(item) for item in sources] * (len(sentences) // len(sources))
        return end_to_end.pad_inputs(self._engine, loaded_images, sentences, caption=caption)

    def as_jax(self) -> tuple[Callable[[Any, PaddedInputs], Found], dict[str, Any]]:
        """Returns the encoders and the model as one pure function, to jit, shard or export.

        Returns:
            A pair `(function, weights)`. `function(weights, inputs)` takes the result of `inputs`
            and returns each phrase's top box, as `ground` selects it, in the arrays `boxes`
            (x1, y1, x2, y2 from 0 to 1), `scores`, `mask` (False on padding) and `spans`.

        Raises:
            GroundingError: If the model requires precomputed region features.
        """
        self._engine.reject_host_detectors((), "`as_jax`")
        return end_to_end.build_pure_function(self._engine)

    def _build_queries(self, images: Any, texts: Any, caption: bool) -> list[Query]:
        sentences = [self._parse_sentence(text, caption) for text in broadcast_texts(images, texts)]
        scenes = (
            self.encode(images)
            if is_list(images)
            else [self._runner.encode_scene(images)] * len(sentences)
        )
        return list(map(Query, scenes, sentences))

    def _parse_sentence(self, text: str, caption: bool) -> Sentence:
        return phrases.parse_sentence(
            text, caption=caption, parser=self._engine.config.inputs.parser
        )
