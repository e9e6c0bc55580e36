"""Lowers a config's inference and its training step for compile-only devices."""

import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding
from PIL import Image

from grounding_jax import Grounder
from grounding_jax.config.schema import Config
from grounding_jax.data.collation import Batcher, Row
from grounding_jax.data.padding import BatchShape
from grounding_jax.data.store import Manifest
from grounding_jax.errors import GroundingError
from grounding_jax.features import placeholder, text
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Phrase, Query, Sentence, TextFeatures
from grounding_jax.models.batch import Batch
from grounding_jax.models.spec import ModelSpec
from grounding_jax.runtime.devices import DEVICE_AXIS, DeviceGroup, target_device_override
from grounding_jax.training import optimizer, start, widths
from grounding_jax.training.step import TrainState, make_train_step

_FILE_WIDTH = 2048  # Of user-supplied region features, as in bottom-up attention.
_PHRASE_COUNT = 8  # In a training caption. Few of Flickr30K's have more.
_STEP_COUNT = 1000  # The schedule's length, which changes only constants.


class Programs:
    """A model of `config` whose weights are zeros, since only their shapes matter."""

    def __init__(self, config: Config, word_count: int) -> None:
        encoders, self._word_count = EncoderSet(config.features), word_count
        file_width = _FILE_WIDTH * (config.features.visual == "file")
        set_widths = widths.get_image_widths(encoders, file_width) | widths.get_text_widths(
            encoders
        )
        manifest = Manifest(
            features=config.features,
            candidates=config.candidates,
            detector=widths.get_detector_name(config.features),
            widths=set_widths,
            shards=[],
        )
        self._spec: ModelSpec = start.create_spec(config, manifest, list)
        self._batcher, self._scene = (
            Batcher(self._spec, encoders),
            placeholder.create_scene(encoders, file_width),
        )

    def lower_inference(
        self, devices: Sequence[jax.Device], image_count: int
    ) -> jax.stages.Lowered:
        """Lowers `as_jax`, with one text for each image."""
        _check_divisible(image_count, len(devices))
        with tempfile.TemporaryDirectory() as scratch_directory, target_device_override(devices[0]):
            self._spec.export_model(
                self._spec.module.create_zero_weights(),
                directory := epath.Path(scratch_directory, "model"),
            )
            grounder = Grounder(directory)
            grounder._engine.encoders.load_all()  # Loading fixes their precision.
        function, weights = grounder.as_jax()
        is_caption = not self._batcher.reads_words
        query_text = "[cup] " * is_caption + "cup " * (self._word_count - is_caption)
        inputs = grounder.inputs(Image.new("RGB", (64, 64)), query_text, caption=is_caption)
        with target_device_override(devices[0]):
            return jax.jit(function).lower(
                _describe_replicated(devices, weights),
                _describe_sharded(devices, inputs, image_count),
            )

    def lower_training(
        self, devices: Sequence[jax.Device], sentence_count: int
    ) -> jax.stages.Lowered:
        """Lowers one training step, on a batch whose every slot is filled."""
        spec, microbatch_count = self._spec, self._spec.config.train.accumulate
        _check_divisible(sentence_count, len(devices) * microbatch_count)
        batch = jax.tree.map(
            lambda x: x[None], self._create_batch(microbatch_count, sentence_count // len(devices))
        )
        weights, transformation = (
            spec.module.create_zero_weights(),
            optimizer.create_optimizer(spec.config.optimizer, _STEP_COUNT),
        )
        optimizer_state = jax.eval_shape(
            transformation.init, {name: weights[name] for name in spec.module.trainable_names}
        )
        state = TrainState(np.int32(0), np.int32(0), weights, optimizer_state)
        with target_device_override(devices[0]):
            step: Any = DeviceGroup("jit", devices).compile_update(
                make_train_step(spec, transformation)
            )
            return step.lower(
                _describe_replicated(devices, state),
                _describe_sharded(devices, batch, len(devices)),
            )

    def _create_batch(self, microbatch_count: int, sentence_count: int) -> Batch:
        """Returns one device's shard of a batch."""
        config, batcher, row_count = (
            self._spec.config,
            self._batcher,
            sentence_count // microbatch_count,
        )
        sentence_text = " ".join(["cup"] * self._word_count)
        sentence = Sentence(
            sentence_text, [Phrase((0, len(sentence_text)), [[0, 0, 1, 1]], [], None)], []
        )
        query = Query(self._scene, sentence, self._create_text_features(sentence))
        [slices] = batcher.split_sentence(sentence, scored_only=True)
        shape = BatchShape(
            images=-(-row_count // config.train.sentences_per_image),
            regions=config.inputs.regions,
            words=max(1, slices[1].stop),
            phrases=1 if batcher.reads_words else _PHRASE_COUNT,
        )
        return batcher.collate_rows(
            [Row(query, *slices)], np.zeros((microbatch_count, row_count), int), shape
        )

    def _create_text_features(self, sentence: Sentence) -> TextFeatures:
        spec, encoders = self._spec, self._batcher.encoders
        plan = text.TextEncodingPlan.from_sentence(
            sentence, spec.config.features, words=spec.embeds_words
        )
        vectors = {
            name: np.zeros((len(spans), encoders.get_text_encoder(name).width), np.float16)
            for name, (_, spans) in plan.spans.items()
        }
        groups = (text.gather_embeddings(group, vectors) for group in plan.span_indices)
        return self._batcher.reset_finalists(TextFeatures(*groups))


def _check_divisible(batch_size: int, divisor: int) -> None:
    if batch_size % divisor:
        raise GroundingError(f"the batch size ({batch_size}) must be a multiple of {divisor}")


def _describe_replicated(devices: Sequence[jax.Device], tree: Any) -> Any:
    sharding = NamedSharding(Mesh(np.array(devices), (DEVICE_AXIS,)), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _describe_sharded(devices: Sequence[jax.Device], tree: Any, size: int) -> Any:
    """Returns abstract arrays like `tree`'s, with a first axis of `size` sharded on `devices`."""
    sharding = NamedSharding(Mesh(np.array(devices), (DEVICE_AXIS,)), jax.P(DEVICE_AXIS))

    def describe_array(x: np.ndarray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct((size, *x.shape[1:]), dtype, sharding=sharding)

    return jax.tree.map(describe_array, tree)
