"""`Scorer`: pairs texts with images in padded batches, runs one model on them, and reranks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from grounding_jax.config.registry import is_built_in
from grounding_jax.data.collation import Batcher, FieldGroups, Row
from grounding_jax.data.padding import PADDING, BatchShape, RaggedTable
from grounding_jax.features import crops
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.image import ImageFeatures, SceneBatch
from grounding_jax.features.scene import Query, Scene, Sentence, TextFeatures
from grounding_jax.inference import reranking, scoring
from grounding_jax.inference.reranking import CropEncoder, ScoringCall
from grounding_jax.inference.scoring import ClassBoxes, RankedRegions, ScoringInputs, TopBoxes
from grounding_jax.inference.shapes import ShapePlanner, ShardIndices, round_up_box_count
from grounding_jax.models.batch import Regions
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime import prefetch, programs
from grounding_jax.runtime.compilation import jit_stateless
from grounding_jax.runtime.devices import DeviceGroup
from grounding_jax.runtime.weights import Weights

_MIN_CANDIDATES = 512  # The initial capacity for one image's boxes of all classes.
_CALLS_IN_FLIGHT = 8  # For scenes on the host, whose features each call copies to the devices.


class Prediction(NamedTuple):
    """The model's predictions for one row, on the host."""

    query_index: int
    row: Row
    predictions: Any


@dataclasses.dataclass(eq=False)
class ClassTexts:
    """The encoded texts of a class list, which are copied to the devices once for all images."""

    rows: list[Row]
    blocks: dict[int, list[FieldGroups]] = dataclasses.field(default_factory=dict)  # By size.
    max_box_count: int = 0  # In any one image so far. It sizes the next batch's results.


class Scorer:
    """Runs one model on this host's devices, for scenes on the host or on the devices."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, encoders: EncoderSet | None = None
    ) -> None:
        self.spec, self.batcher = spec, Batcher(spec, encoders)
        # The scene of a query whose regions exist only on a device.
        self.empty_scene = Scene((1, 1), spec.config.features, Regions(), True, labels=[])
        self._devices = DeviceGroup("jit", jax.local_devices())
        self.shapes = ShapePlanner(self.batcher, self._devices.count)
        # Loaded here, before any trace. A user's class can change, so its programs are not cached.
        classes = spec.model_class, *([type(spec.matcher)] if spec.matcher else [])
        self._caches_programs = all(map(is_built_in, classes))
        self._get_program = functools.cache(self._compile_program)
        self._get_empty_rerank_fields = functools.cache(
            lambda shape: jax.device_put(self._shard(reranking.create_empty_fields(spec, shape)))
        )
        self._build_shard_groups = jit_stateless(self._split_into_shards, ("groups", spec.digest))
        self.load_weights(weights)

    def load_weights(self, weights: Weights) -> None:
        self._weights = self._devices.replicate(weights)

    def __call__(
        self, queries: Sequence[Query], top_k: int, *, scored_only: bool = False, **mode: bool
    ) -> list[Prediction]:
        """Returns a prediction per row, in order. `mode` has the options of `score_batch`."""
        query_indices, rows = self.split_queries(queries, scored_only=scored_only)
        predictions = []
        for calls, encode_crops in self._iter_host_calls(rows):
            results = self._score(calls, encode_crops, top_k, mode)
            for result in jax.device_get(results):
                leaves, structure = jax.tree.flatten(result)
                predictions += [
                    jax.tree.unflatten(structure, [x[index] for x in leaves])
                    for index in np.ndindex(leaves[0].shape[:2])
                ]
        # Only the last call has padding rows.
        return list(map(Prediction, query_indices, rows, predictions))

    def ground_batch(
        self, batch: SceneBatch, rows: Sequence[Row], image_indices: Sequence[int], top_k: int
    ) -> list[TopBoxes]:
        """Returns the top boxes of each row in image `image_indices[i]`, as host arrays."""
        groups = self._get_image_groups(batch)
        slot_count = groups["regions"].mask.shape[1]
        shards, slots = np.divmod(image_indices, slot_count)
        columns = np.zeros_like(shards)
        for shard in range(self._devices.count):
            columns[shards == shard] = np.arange((shards == shard).sum())
        row_count = min(
            slot_count, self.shapes.count_max_rows(self.shapes.compute_shape(rows), slot_count)
        )
        call_indices, columns = np.divmod(columns, row_count)
        grid = np.full((call_indices.max() + 1, self._devices.count, row_count), PADDING)
        grid[call_indices, shards, columns] = np.arange(len(rows))

        calls = []
        for row_indices in grid:
            texts = self._collate_texts(rows, row_indices)
            text_slots = np.broadcast_to(np.arange(row_count), row_indices.shape)
            call_images = np.append(image_indices, PADDING)[row_indices]
            calls.append(
                self._build_call(groups | texts, slots[row_indices], text_slots, call_images)
            )
        encode_crops = functools.partial(crops.encode_batch_crops, self.batcher.encoders, batch)
        take_top_boxes = _compile_top_boxes(round_up_box_count(top_k, 1))
        results = jax.device_get(
            [*map(take_top_boxes, self._score(calls, encode_crops, top_k, {}))]
        )
        return [
            TopBoxes(*(x[shard, column] for x in results[call_index]))
            for call_index, shard, column in zip(call_indices, shards, columns, strict=True)
        ]

    def precompile(self, query: Query) -> None:
        """Compiles or loads the programs that `query` needs, other than the crop encoders'."""
        for calls, _ in self._iter_host_calls(self.split_queries([query])[1]):
            self._dispatch(calls[0].inputs, 1, {})

    def encode_classes(self, sentences: Sequence[Sentence]) -> ClassTexts:
        """Encodes `sentences`, each of which has one phrase, for `find_classes`."""
        return ClassTexts(self.split_queries([Query(self.empty_scene, x) for x in sentences])[1])

    def find_classes(
        self,
        scenes: SceneBatch | Scene,
        texts: ClassTexts,
        min_scores: Float[np.ndarray, " classes"],
    ) -> ClassBoxes:
        """Scores every class in every image, and returns the boxes that reach `min_scores`.

        NMS applies within each class. The result is on the host, and is never truncated.
        """
        encoders, device_count = self.batcher.encoders, self._devices.count
        if isinstance(scenes, Scene):
            groups, image_count = self._get_scene_groups(scenes), 1
            rerank_image_count = int(scenes.has_pixels)
            encode_crops = functools.partial(crops.encode_scene_crops, encoders, [scenes])
        else:
            groups, image_count = self._get_image_groups(scenes), len(scenes.sources)
            rerank_image_count = image_count
            encode_crops = functools.partial(crops.encode_batch_crops, encoders, scenes)
        _, slot_count, region_count = groups["regions"].mask.shape
        blocks = self._get_class_blocks(texts, slot_count, region_count)
        block_size = blocks[0]["words"].mask.shape[1]

        row_numbers = np.tile(np.arange(slot_count * block_size), (device_count, 1))
        image_slots, text_slots = np.divmod(row_numbers, block_size)
        image_indices = image_slots + slot_count * np.arange(device_count)[:, None]
        image_indices[image_indices >= rerank_image_count] = PADDING
        first_call = self._build_call(groups | blocks[0], image_slots, text_slots, image_indices)
        calls = [
            first_call._replace(inputs=first_call.inputs._replace(groups=groups | block))
            for block in blocks
        ]
        results = self._score(calls, encode_crops, region_count, {"sets": True}, min(min_scores))

        block_scores = np.zeros((len(blocks), block_size), np.float32)
        block_scores.flat[: len(min_scores)], max_count = min_scores, texts.max_box_count
        while True:  # It repeats once if an image has more boxes than the capacity.
            capacity = round_up_box_count(max_count, _MIN_CANDIDATES)
            selected = jax.device_get(_compile_class_boxes(capacity)((results, block_scores)))
            selected = ClassBoxes(*(x.reshape(-1, *x.shape[2:])[:image_count] for x in selected))
            if (max_count := int(selected.counts.max())) <= capacity:
                texts.max_box_count = max(texts.max_box_count, max_count)
                return selected

    def attach_crops(self, queries: Sequence[Query]) -> list[Query]:
        """Returns `queries` with text features whose `finalists` are the regions to rerank.

        The crop features of those regions are added to each scene's `crops`.
        """
        queries = [
            query._replace(features=self.batcher.reset_finalists(query.text_features))
            for query in self.batcher.encode_queries(queries)
        ]
        if not self.spec.config.features.get_encoder_configs("crops"):
            return queries
        (query_indices, rows), row_finalists = self.split_queries(queries), list[np.ndarray]()
        for calls, encode_crops in self._iter_host_calls(rows):
            results = [self._dispatch(call.inputs, 1, {}) for call in calls]
            for fields in reranking.encode_requested_crops(calls, results, encode_crops):
                row_finalists += list(np.concatenate(fields["finalists"]))
        for index, row, finalists in zip(query_indices, rows, row_finalists, strict=False):
            query_finalists: Any = queries[index].text_features.phrases.finalists
            query_finalists[row.phrases] = finalists[: row.phrases.stop - row.phrases.start]
        return queries

    def split_queries(
        self, queries: Sequence[Query], *, scored_only: bool = False
    ) -> tuple[list[int], list[Row]]:
        """Returns each row's query index, and the rows, with text features but no `finalists`."""
        query_indices, rows = [], []
        for query_index, query in enumerate(self.batcher.encode_queries(queries)):
            phrases, words = query.text_features
            query = query._replace(features=TextFeatures(phrases.replace(finalists=None), words))
            for slices in self.batcher.split_sentence(query.sentence, scored_only=scored_only):
                query_indices.append(query_index)
                rows.append(Row(query, *slices))
        return query_indices, rows

    def _shard[Tree](self, tree: Tree) -> Tree:
        """With one device, a compiled program copies host arrays faster than `device_put` does."""
        return tree if self._devices.count == 1 else self._devices.shard(tree)

    def _get_image_groups(self, batch: SceneBatch) -> FieldGroups:
        return self._shard(self._build_shard_groups(batch.features))

    def _split_into_shards(self, features: ImageFeatures) -> FieldGroups:
        device_count = self._devices.count
        slot_count = -(-len(features.regions.mask) // device_count)
        return jax.tree.map(
            lambda x: scoring.pad_or_truncate(x, device_count * slot_count).reshape(
                device_count, slot_count, *x.shape[1:]
            ),
            jax.vmap(functools.partial(scoring.build_detected_groups, self.spec))(features),
        )

    def _get_scene_groups(self, scene: Scene) -> FieldGroups:
        """Returns the image groups of a host scene, in the first device's only slot."""
        indices = np.where(np.arange(self._devices.count)[:, None], PADDING, 0)
        shape = BatchShape(1, self.shapes.count_region_slots(scene), 1, 1)
        shape = self.batcher.build_selection(indices, np.zeros(1, int), shape).shape
        tables = RaggedTable.build_tables([self.batcher.build_scene_groups(scene)], shape)
        groups = {name: table.gather_padded(indices, shape) for name, table in tables.items()}
        return self._shard(groups)

    def _collate_texts(self, rows: Sequence[Row], row_indices: ShardIndices) -> FieldGroups:
        used_indices, slots = np.unique(np.append(row_indices, PADDING), return_inverse=True)
        used_rows = [rows[index] for index in used_indices[1:].tolist()]
        slots = slots[:-1].reshape(row_indices.shape) + PADDING  # `PADDING` sorts first.
        shape = self.shapes.compute_shape(used_rows)
        return self._shard(self.batcher.collate_texts(used_rows, slots, shape))

    def _get_class_blocks(
        self, texts: ClassTexts, slot_count: int, region_count: int
    ) -> list[FieldGroups]:
        class_count = len(texts.rows)
        block_size = self.shapes.count_classes_per_call(texts.rows, slot_count, region_count)
        if block_size not in texts.blocks:
            indices = np.r_[:class_count, [PADDING] * (-class_count % block_size)].astype(int)
            blocks = [
                self._collate_texts(texts.rows, np.tile(block, (self._devices.count, 1)))
                for block in indices.reshape(-1, block_size)
            ]
            texts.blocks[block_size] = jax.device_put(blocks)
        return texts.blocks[block_size]

    def _iter_host_calls(
        self, rows: Sequence[Row]
    ) -> Iterator[tuple[list[ScoringCall], CropEncoder]]:
        """Collates rows of host scenes, and yields their calls in lists of bounded length."""
        scenes = list(dict.fromkeys(row.query.scene for row in rows))
        scene_indices = {scene: index for index, scene in enumerate(scenes) if scene.has_pixels}
        encode_crops = functools.partial(crops.encode_scene_crops, self.batcher.encoders, scenes)

        def collate_call(batch_rows: list[Row], row_indices: ShardIndices) -> ScoringCall:
            shape = self.shapes.compute_batch_shape(batch_rows, row_indices)
            batch = self.batcher.collate_rows(batch_rows, row_indices, shape)
            groups = {
                name: group
                for name, group in vars(batch).items()
                if name != "image" and group is not None
            }
            image_indices = [scene_indices.get(row.query.scene, PADDING) for row in batch_rows]
            return self._build_call(
                self._shard(groups),
                batch.image,
                np.broadcast_to(np.arange(row_indices.shape[1]), row_indices.shape),
                np.append(image_indices, PADDING)[row_indices],
            )

        for chunk in prefetch.iter_chunks(
            self.shapes.assign_rows(rows) if rows else (), _CALLS_IN_FLIGHT
        ):
            yield [collate_call(*assignment) for assignment in chunk], encode_crops

    def _build_call(
        self, groups: FieldGroups, image_slots: Any, text_slots: Any, image_indices: ShardIndices
    ) -> ScoringCall:
        slots = self._shard((np.int32(image_slots), np.int32(text_slots)))
        shape = *image_slots.shape, groups["phrases"].mask.shape[-1]
        return ScoringCall(
            ScoringInputs(groups, *slots, self._get_empty_rerank_fields(shape)), image_indices
        )

    def _score(
        self,
        calls: Sequence[ScoringCall],
        encode_crops: CropEncoder,
        top_k: int,
        mode: dict[str, bool],
        min_score: float = 0,
    ) -> list[RankedRegions]:
        """Runs each call, and runs it again with crop features if the model requests any."""
        results = [self._dispatch(call.inputs, top_k, mode, min_score) for call in calls]
        if calls[0].inputs.rerank_fields:
            rerank_fields = reranking.encode_requested_crops(calls, results, encode_crops)
            for index, fields in enumerate(rerank_fields):
                if "crops" in fields:
                    inputs = calls[index].inputs._replace(rerank_fields=self._shard(fields))
                    results[index] = self._dispatch(inputs, top_k, mode, min_score)
        return results

    def _dispatch(
        self, inputs: ScoringInputs, top_k: int, mode: dict[str, bool], min_score: float = 0
    ) -> RankedRegions:
        limits = (
            np.int32(min(top_k, inputs.groups["regions"].mask.shape[-1])),
            np.float32(min_score),
        )
        program = self._get_program(*sorted(name for name, is_set in mode.items() if is_set))
        return program((self._weights, *limits), inputs)

    def _compile_program(self, *mode_names: str) -> Callable[[Any, ScoringInputs], RankedRegions]:
        """Passes `top_k` and `min_score` as traced arguments, so that they cause no compilation."""
        spec, mode = self.spec, dict.fromkeys(mode_names, True)
        compiled = self._devices.compile_map(
            lambda shared, inputs: scoring.score_batch(
                spec, shared[0], inputs.build_batch(), shared[1], shared[2], **mode
            )
        )
        if self._caches_programs:
            return programs.cache_program(compiled, (spec.digest, mode_names))
        return compiled


@functools.cache
def _compile_top_boxes(count: int) -> Callable[[RankedRegions], TopBoxes]:
    return jit_stateless(lambda ranked: scoring.take_top_boxes(ranked, count), ("top", count))


@functools.cache
def _compile_class_boxes(capacity: int) -> Callable[[Any], ClassBoxes]:
    select_boxes = functools.partial(scoring.select_class_boxes, capacity=capacity)
    return jit_stateless(lambda x: jax.vmap(select_boxes, (0, None))(*x), ("classes", capacity))
