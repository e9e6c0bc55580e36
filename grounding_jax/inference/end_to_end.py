"""The end-to-end pure JAX function of `as_jax`: `encode_image`, `encode_text` and `score_batch`.

The first axis of every input and output is the images. Images are processed independently, so
sharding that axis needs no communication.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from PIL import Image

from grounding_jax.data.collation import Row
from grounding_jax.data.padding import PADDING, RaggedTable
from grounding_jax.encoders.tokens import Tokens, pad_rows
from grounding_jax.errors import GroundingError
from grounding_jax.features import crops, text
from grounding_jax.features.encoder_set import DETECTOR
from grounding_jax.features.image import (
    ImageFeatures,
    ImageInputs,
    ImageModules,
    Pixels,
    encode_image,
)
from grounding_jax.features.resizing import Canvases
from grounding_jax.features.scene import Phrase, Query, Sentence
from grounding_jax.inference.engine import Engine
from grounding_jax.inference.scorer import Scorer
from grounding_jax.inference.scoring import (
    RankedRegions,
    build_detected_groups,
    pad_or_truncate,
    score_batch,
    take_top_boxes,
)
from grounding_jax.inference.shapes import round_up_phrase_count
from grounding_jax.layers import attention
from grounding_jax.models.batch import Batch, Phrases, Targets, Words
from grounding_jax.ops.nms import NO_BOX
from grounding_jax.runtime.precision import use_matmul_precision
from grounding_jax.runtime.weights import split_weights

# Replaces a text that is routed to another model, so that the pytree structure is constant.
_PLACEHOLDER_SENTENCE = Sentence("", [Phrase((0, 0), [], [], None)], None)


class TextSide(NamedTuple):
    """One model's text rows for each image. Their feature sets hold indices of token spans."""

    is_asked: Bool[np.ndarray, " images"]  # False if the text is routed to another model.
    groups: dict[str, Any]
    tokens: dict[str, Tokens]  # By encoder.


class PaddedInputs(NamedTuple):
    """The padded pixels and tokens that the pure function takes."""

    pixels: dict[str, Pixels]  # By encoder.
    canvas: Canvases | None  # The source of the crops.
    texts: tuple[TextSide | None, ...]  # One per model; None if no text can be routed to it.
    spans: Int[np.ndarray, "images phrases 2"]


class Found(NamedTuple):
    """The top-scoring box of each phrase. Padded entries are zero."""

    boxes: Float[Array, "images phrases 4"]  # x1, y1, x2, y2 from 0 to 1.
    scores: Float[Array, "images phrases"]
    mask: Bool[Array, "images phrases"]  # The phrase is not padding, and its image has a region.
    spans: Int[Array, "images phrases 2"]  # The phrase's character offsets in its text.


def pad_inputs(
    engine: Engine, images: Sequence[Image.Image], sentences: Sequence[Sentence], *, caption: bool
) -> PaddedInputs:
    """Resizes `images`, and tokenises and pads `sentences`, on the host."""
    selected_scorers = list(map(engine.select_scorer, sentences))
    phrase_count = (
        round_up_phrase_count(max(len(sentence.phrases) for sentence in sentences))
        if caption
        else 1
    )
    spans = np.zeros((len(sentences), phrase_count, 2), np.int32)
    for row, sentence in zip(spans, sentences, strict=True):
        row[: len(sentence.phrases)] = [phrase.span for phrase in sentence.phrases]
    crop_encoder_configs = engine.encoders.config.get_encoder_configs("crops")
    return PaddedInputs(
        pixels={
            name: Pixels.from_images(images, engine.encoders.get_image_encoder(name))
            for name in _list_image_encoders(engine)
        },
        canvas=crops.build_canvases(images) if crop_encoder_configs else None,
        texts=tuple(
            _build_text_inputs(
                scorer, sentences, [selected is scorer for selected in selected_scorers]
            )
            if caption or scorer in selected_scorers
            else None
            for scorer in engine.scorers
        ),
        spans=spans,
    )


def build_pure_function(
    engine: Engine,
) -> tuple[Callable[[Any, PaddedInputs], Found], dict[str, Any]]:
    """Returns a pure `function(weights, inputs)` that includes the encoders, and its weights."""
    encoders, config = engine.encoders, engine.encoders.config
    text_encoder_names = [
        *[DETECTOR] * config.detector_queries,
        *config.get_encoder_configs("words"),
    ]
    bind_encoders: Any
    encoder_weights, bind_encoders = split_weights(
        nnx.Dict(
            image=ImageModules(encoders, _list_image_encoders(engine), with_proposer=True),
            text=nnx.Dict({name: encoders.get_text_encoder(name) for name in text_encoder_names}),
            crops=nnx.Dict(
                {
                    name: encoders.get_image_encoder(name)
                    for name in config.get_encoder_configs("crops")
                }
            ),
        )
    )

    @use_matmul_precision("float32")
    def predict_image(weights: dict[str, Any], inputs: PaddedInputs) -> Found:
        frozen_encoders, phrase_count = bind_encoders(weights["encoders"]), len(inputs.spans)
        image_features = _call_unbatched(
            encode_image, frozen_encoders.image, ImageInputs({**inputs.pixels})
        )
        best_boxes = Found(
            jnp.zeros((phrase_count, 4)),
            jnp.zeros(phrase_count),
            jnp.zeros(phrase_count, bool),
            inputs.spans,  # type: ignore[arg-type]
        )
        for scorer, model_weights, text_inputs in zip(
            engine.scorers, weights["models"], inputs.texts, strict=True
        ):
            if text_inputs is None:
                continue
            embeddings = {
                name: _call_unbatched(text.encode_text, frozen_encoders.text[name], tokens)
                for name, tokens in text_inputs.tokens.items()
            }
            batch = _build_batch(scorer, text_inputs, image_features, embeddings)
            predictions = score_batch(scorer.spec, model_weights, batch, top_k=1)
            if predictions.rerank_indices is not None:
                rerank_batch = _attach_crop_features(
                    scorer, batch, predictions.rerank_indices, frozen_encoders.crops, inputs.canvas
                )
                predictions = score_batch(scorer.spec, model_weights, rerank_batch, top_k=1)
            best_boxes = _merge_best_boxes(best_boxes, predictions, text_inputs.is_asked)
        return best_boxes

    def predict_batch(weights: dict[str, Any], inputs: PaddedInputs) -> Found:
        if not isinstance(inputs, PaddedInputs) or len(inputs.texts) != len(engine.scorers):
            raise GroundingError("the inputs must come from `inputs` of the same Grounder")
        batched_predict = jax.vmap(predict_image, in_axes=(None, 0))
        if (axis := _get_image_mesh_axis(inputs)) is not None:
            specs: Any = {"in_specs": (jax.P(), jax.P(axis)), "out_specs": jax.P(axis)}
            mesh = jax.typeof(inputs.spans).sharding.mesh
            batched_predict = jax.shard_map(batched_predict, mesh=mesh, check_vma=False, **specs)
        with attention.portable_kernels_only(True):
            return batched_predict(weights, inputs)

    models = [jax.device_put(trained.weights) for trained in engine.models]
    return predict_batch, {"encoders": encoder_weights, "models": models}


def _get_image_mesh_axis(inputs: PaddedInputs) -> Any:
    """Returns the mesh axis along which the images are sharded, or None if it is unknown.

    With compiler-driven sharding, the devices would communicate in each NMS iteration to check
    whether any has boxes left. Automatic axes do not appear in array types, so one is assumed to
    shard the images only if it is the mesh's only axis.
    """
    sharding = jax.typeof(inputs.spans).sharding
    mesh = sharding.mesh
    if len(mesh.axis_names) == 1 and mesh.auto_axes and mesh.size > 1:
        return None if len(inputs.spans) % mesh.size else mesh.axis_names[0]
    return sharding.spec[0]


def _list_image_encoders(engine: Engine) -> list[str]:
    if engine.config.features.visual == "file":
        raise GroundingError("a model with features.visual = 'file' cannot start from pixels")
    return [DETECTOR, *engine.encoders.config.get_encoder_configs("photo")]


def _build_text_inputs(
    scorer: Scorer, input_sentences: Sequence[Sentence], is_selected: Sequence[bool]
) -> TextSide:
    batcher, config = scorer.batcher, scorer.spec.config.features
    sentences = [
        sentence if uses_scorer else _PLACEHOLDER_SENTENCE
        for sentence, uses_scorer in zip(input_sentences, is_selected, strict=True)
    ]
    text.warn_if_not_english(batcher.encoders, sentences)
    rows, spans, row_counts = list[Row](), [], list[int]()
    for sentence in sentences:
        encoding_plan = text.TextEncodingPlan.from_sentence(
            sentence, config, words=scorer.spec.embeds_words
        )
        spans.append(encoding_plan.spans)
        query = Query(
            scorer.empty_scene, sentence, batcher.reset_finalists(encoding_plan.span_indices)
        )
        rows += [Row(query, *row) for row in batcher.split_sentence(sentence, scored_only=False)]
        row_counts.append(len(rows) - sum(row_counts))

    row_offsets = np.arange(1 if max(row_counts) == 1 else round_up_phrase_count(max(row_counts)))
    row_indices = np.where(
        row_offsets < np.c_[row_counts],
        np.c_[np.cumsum(row_counts) - row_counts] + row_offsets,
        PADDING,
    )
    shape = scorer.shapes.compute_batch_shape(rows, row_indices)
    tables = RaggedTable.build_tables(
        list(batcher.iter_row_groups(rows, keep_all_sets=True)), shape
    )
    tokens = {
        name: pad_rows(
            [
                text.tokenize_spans(batcher.encoders, name, spans_by_encoder[name])
                for spans_by_encoder in spans
            ],
            len(spans),
        )
        for name in spans[0]
    }
    return TextSide(
        np.array(is_selected),
        {name: table.gather_padded(row_indices, shape) for name, table in tables.items()},
        tokens,
    )


def _call_unbatched(function: Callable[[Any, Any], Any], module: nnx.Module, inputs: Any) -> Any:
    """Calls `function`, which expects a batch axis, on one image or one row of tokens."""
    return jax.tree.map(lambda x: x[0], function(module, jax.tree.map(lambda x: x[None], inputs)))


def _build_batch(
    scorer: Scorer,
    text_inputs: TextSide,
    image_features: ImageFeatures,
    embeddings: dict[str, Array],
) -> Batch:
    config = scorer.spec.config
    groups = jax.tree.map(lambda x: x[None], build_detected_groups(scorer.spec, image_features))
    groups |= {
        name: text.gather_embeddings(text_inputs.groups[name], embeddings).select_fields(config)
        for name in ("words", "phrases")
    }
    image_indices = jnp.zeros(len(groups["words"].mask), int)
    return Batch(image_indices, **groups, targets=text_inputs.groups["targets"])


def _attach_crop_features(
    scorer: Scorer,
    batch: Batch,
    rerank_indices: Int[Array, "sentences phrases rerank_slots"],
    encoders: Any,
    canvas: Any,
) -> Batch:
    """Adds the reranking crops. Shapes are static, so unused slots are encoded too."""
    pad_count = scorer.spec.config.features.finalists - rerank_indices.shape[-1]
    rerank_indices = jnp.pad(
        rerank_indices, [(0, 0), (0, 0), (0, pad_count)], constant_values=NO_BOX
    )
    boxes, crop_features = batch.regions.boxes[0, rerank_indices.ravel()], {}
    canvases = jax.tree.map(lambda x: x[None], canvas)
    inputs = crops.CropInputs(canvases, boxes[None], np.zeros((1, len(boxes)), int))
    for name in batch.phrases.crops:
        embeddings = crops.encode_crops(encoders[name], inputs).reshape(*rerank_indices.shape, -1)
        crop_features[name] = jnp.where(rerank_indices[..., None] == NO_BOX, 0, embeddings)
    return batch.replace(
        phrases=batch.phrases.replace(finalists=rerank_indices, crops=crop_features)
    )


def _merge_best_boxes(best_boxes: Found, predictions: RankedRegions, is_selected: Any) -> Found:
    """Returns `best_boxes` updated with each phrase's top box, if `is_selected` is True."""
    boxes, scores, has_box = (
        pad_or_truncate(jax.lax.collapse(x, 0, 3), len(best_boxes.mask))
        for x in take_top_boxes(predictions, 1)
    )
    has_box &= is_selected
    return best_boxes._replace(
        boxes=jnp.where(has_box[:, None], boxes, best_boxes.boxes),
        scores=jnp.where(has_box, scores, best_boxes.scores),
        mask=best_boxes.mask | has_box,
    )


def _register_export_types() -> None:
    """Registers the input and output pytree types, which `jax.export` needs to serialise them."""
    for tuple_type in (PaddedInputs, TextSide, Pixels, Canvases, Tokens, Found):
        name = f"grounding_jax.{tuple_type.__name__}"
        jax.export.register_namedtuple_serialization(tuple_type, serialized_name=name)
    for node_type in (Words, Phrases, Targets):
        jax.export.register_pytree_node_serialization(
            node_type,
            serialized_name=f"grounding_jax.{node_type.__name__}",
            serialize_auxdata=lambda _: b"",
            deserialize_auxdata=lambda _: (),
        )


_register_export_types()
