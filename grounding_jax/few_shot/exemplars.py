"""One-shot, image-guided detection: finds objects similar to an exemplar box, without training."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy
from jaxtyping import Float
from PIL import Image

from grounding_jax.errors import GroundingError
from grounding_jax.features import image as image_features
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.features.scene import Scene
from grounding_jax.features.sources import SceneSource
from grounding_jax.few_shot import pretrained, proposals, similarity
from grounding_jax.few_shot.detections import Detections, suppress_and_vote
from grounding_jax.few_shot.proposals import ImageProposals
from grounding_jax.few_shot.similarity import Appearance, SimilarityWeights
from grounding_jax.io.images import Size, decode_image
from grounding_jax.ops import boxes as box_ops

LABEL = "like the example"
THRESHOLD = 0.25
# A proposal represents the exemplar if its IoU is at least this fraction of the maximum IoU.
_MIN_RELATIVE_IOU = 0.8
_MIN_IOU = 0.1  # Below this IoU, no proposal covers the exemplar.
# An exemplar that covers this fraction of its image is a cut-out. The detector describes such an
# image as a scene and not as an object, so it is centred on a canvas this many times its size.
_MIN_CUTOUT_AREA, _CANVAS_SCALE = 0.6, 3
# Fitted by logistic regression on the training images of COCO and of a blood cell dataset.
_MATCH_LOGIT_WEIGHT, _SELF_LOGIT_WEIGHT, _MAX_LOGIT_WEIGHT = 1.15, -0.2, -0.5
_SIZE_SIMILARITY_WEIGHT, _BIAS = 2.8, -2.9
# Only half of the size difference between the user's box and the detector's is applied, because
# that difference is partly noise.
_SIZE_CORRECTION_FRACTION, _MAX_SIZE_CORRECTION = 0.5, 0.4


class SearchImage(NamedTuple):
    """An image's proposals, embedded for comparison with exemplars."""

    proposals: ImageProposals
    appearance: Appearance
    size: Size

    @classmethod
    def from_proposals(
        cls, image_proposals: ImageProposals, size: Size, weights: SimilarityWeights | None
    ) -> Self:
        """With no `weights`, the embeddings are empty."""
        embeddings = (
            weights.embed_features(image_proposals.features)
            if weights
            else np.zeros((len(image_proposals.boxes), 1, 0))
        )
        appearance = Appearance(
            embeddings,
            image_proposals.objectness,
            _compute_log_sides(image_proposals.boxes, size),
            similarity.normalize_vectors(embeddings[:, 0].sum(0)),
        )
        return cls(image_proposals, appearance, size)

    @classmethod
    def from_scene(
        cls, encoders: EncoderSet, scene: Scene, tile_levels: int, image: Image.Image | None
    ) -> Self:
        """The arguments are those of `proposals.extract_proposals`."""
        weights = pretrained.get_weights(encoders)
        image_proposals = proposals.extract_proposals(
            encoders, scene, tile_levels, image, pretrained.get_auxiliary_encoder(encoders)
        )
        return cls.from_proposals(image_proposals, scene.size, weights and weights.similarity)


class Exemplar(NamedTuple):
    query: Float[np.ndarray, " query_dim"]
    self_logit: float  # The match logit of `query` on the exemplar itself.
    appearance: Appearance
    # The log sides of the user's box minus those of the detector's, clipped.
    size_correction: Float[np.ndarray, "2"]
    canvas_size: Size | None = None  # Set for a cut-out.

    @classmethod
    def from_box(
        cls, encoders: EncoderSet, source: SearchImage, box: Float[np.ndarray, "4"]
    ) -> Self:
        """Builds an exemplar from a normalised xyxy `box` in `source`.

        Raises:
            GroundingError: No proposal has an IoU of at least `_MIN_IOU` with `box`.
        """
        ious = box_ops.iou(box, source.proposals.boxes)
        if ious.max(initial=0) < _MIN_IOU:
            raise GroundingError("the detector finds no object in the box; draw it around one")
        is_match = ious >= _MIN_RELATIVE_IOU * ious.max()
        matches = source.proposals.take(is_match)
        weights = np.square(ious[is_match]) / np.square(ious[is_match]).sum()
        query = proposals.get_matcher(encoders).compute_exemplar_query(matches.keys, weights)
        query = query.astype(np.float32)
        logits = proposals.compute_match_logits(encoders, source.proposals, query[None])
        appearance = source.appearance.compute_mean(compute_proposal_weights(source.proposals, box))
        size_correction = _compute_log_sides(box, source.size) - appearance.log_sides
        return cls(
            query,
            float(weights @ logits[is_match, 0]),
            appearance,
            size_correction.clip(-_MAX_SIZE_CORRECTION, _MAX_SIZE_CORRECTION),
        )

    def mark_as_cutout(self, canvas_size: Size) -> Self:
        """Returns the exemplar with no context. Its size is then compared in pixels."""
        appearance = self.appearance._replace(context=np.zeros_like(self.appearance.context))
        return self._replace(appearance=appearance, canvas_size=canvas_size)


def build_exemplar(
    encoders: EncoderSet,
    scene: Scene,
    box: Float[np.ndarray, "4"],
    tile_levels: int,
    image: Image.Image | None,
) -> Exemplar:
    """Builds an exemplar from a box in `scene`, which may be a cut-out of one object.

    Args:
        encoders: The encoders of `scene`.
        scene: The exemplar's image.
        box: The exemplar's box, as normalised xyxy.
        tile_levels: The number of tile levels in which to look for the exemplar's proposals.
        image: The full-resolution pixels, or None to use the scene's preview.

    Raises:
        GroundingError: The detector has no proposal in `box`, or `scene` has no image.
    """
    if box_ops.area(box) < _MIN_CUTOUT_AREA or not scene.has_pixels:
        source = SearchImage.from_scene(encoders, scene, tile_levels, image)
        return Exemplar.from_box(encoders, source, box)
    canvas, canvas_box = _paste_on_canvas(decode_image(scene.get_preview_jpeg(), "the scene"), box)
    side = _CANVAS_SCALE * max(scene.size)
    [canvas_scene] = image_features.encode_scenes(
        encoders, [SceneSource((side, side), canvas, keeps_intermediates=True)]
    )
    source = SearchImage.from_scene(encoders, canvas_scene, 0, None)
    return Exemplar.from_box(encoders, source, canvas_box).mark_as_cutout(source.size)


def compute_proposal_weights(
    image_proposals: ImageProposals, box: Float[np.ndarray, "4"]
) -> Float[np.ndarray, " proposals"]:
    """Returns each proposal's weight in the appearance of `box`, by its IoU and objectness."""
    ious = box_ops.iou(box, image_proposals.boxes)
    is_match = ious >= _MIN_RELATIVE_IOU * ious.max()
    return scipy.special.softmax(np.where(is_match, image_proposals.objectness, -np.inf))


def detect_similar_objects(
    encoders: EncoderSet, target: SearchImage, exemplars: Sequence[Exemplar]
) -> Detections:
    """Returns detections, scoring each proposal by the most similar of `exemplars`."""
    queries = np.array([exemplar.query for exemplar in exemplars])
    match_logits = proposals.compute_match_logits(encoders, target.proposals, queries)
    if not len(match_logits):
        return Detections(np.zeros((0, 4)), np.zeros(0))
    weights = pretrained.get_weights(encoders)
    logits = np.array(
        [
            _compute_logits(exemplar, target, column, weights and weights.similarity)
            for exemplar, column in zip(exemplars, match_logits.T, strict=True)
        ]
    )
    size_corrections = np.array([exemplar.size_correction for exemplar in exemplars])
    boxes_cxcywh = box_ops.xyxy_to_cxcywh(target.proposals.boxes)
    boxes_cxcywh[:, 2:] *= np.exp(_SIZE_CORRECTION_FRACTION * size_corrections[logits.argmax(0)])
    return suppress_and_vote(
        box_ops.cxcywh_to_xyxy(boxes_cxcywh), scipy.special.expit(logits.max(0))
    )


def _compute_logits(
    exemplar: Exemplar,
    target: SearchImage,
    match_logits: Float[np.ndarray, " proposals"],
    weights: SimilarityWeights | None,
) -> Float[np.ndarray, " proposals"]:
    """Returns the maximum of the detector's calibrated logit and the learned similarity's.

    The first needs objects of the exemplar's size and look, and holds in any domain. The second
    finds other instances of its class, but can miss objects that are unlike its training images.
    """
    log_sides = exemplar.appearance.log_sides
    if exemplar.canvas_size:
        log_sides = log_sides + np.log(np.prod(exemplar.canvas_size) / np.prod(target.size)) / 2
    logits = (
        _MATCH_LOGIT_WEIGHT * match_logits
        + _SELF_LOGIT_WEIGHT * exemplar.self_logit
        + _MAX_LOGIT_WEIGHT * match_logits.max()
        + _SIZE_SIMILARITY_WEIGHT * target.appearance.compute_size_similarity(log_sides)
        + _BIAS
    )
    if weights is None:
        return logits
    pair_features = similarity.build_pair_features(
        exemplar.appearance, target.appearance, target.proposals.boxes, match_logits
    )
    return np.maximum(logits, weights.compute_logits(pair_features))


def _paste_on_canvas(
    cutout: Image.Image, box: Float[np.ndarray, "4"]
) -> tuple[Image.Image, Float[np.ndarray, "4"]]:
    """Centres `cutout` on a square of its border's colour, and maps the normalised `box` to it."""
    pixels, side = np.asarray(cutout), _CANVAS_SCALE * max(cutout.size)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    canvas = Image.new("RGB", (side, side), tuple(np.median(border, 0).astype(int).tolist()))
    offset = (side - cutout.width) // 2, (side - cutout.height) // 2
    canvas.paste(cutout, offset)
    return canvas, (box * (cutout.size * 2) + offset * 2) / side


def _compute_log_sides(
    boxes: Float[np.ndarray, "*boxes 4"], size: Size
) -> Float[np.ndarray, "*boxes 2"]:
    return np.log((boxes[..., 2:] - boxes[..., :2]) * size / np.sqrt(np.prod(size)))
