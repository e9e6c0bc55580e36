"""Host-side, unpadded types for encoded images and sentences: `Scene`, `Sentence` and `Query`."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from PIL import Image

from grounding_jax.config.schema import FeatureConfig
from grounding_jax.errors import GroundingError
from grounding_jax.features.regions import FeatureMap
from grounding_jax.formats.annotations import AnnotatedPhrase, AnnotatedSentence
from grounding_jax.io import files
from grounding_jax.io.images import decode_image, encode_preview_jpeg, load_image
from grounding_jax.models.batch import Patches, Phrases, Regions, Words
from grounding_jax.text.spans import Span


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """An encoded image, reusable for any number of queries. `Grounder.encode` returns one.

    Attributes:
        size: The width and height in pixels. All other fields are private.
    """

    size: tuple[int, int]
    feature_config: FeatureConfig
    regions: Regions
    is_detected: bool  # If True, the regions are sorted best first.
    labels: list[str]
    relations: Int[np.ndarray, "relations 2"] | None = None  # A user-supplied region graph.
    patches: Patches | None = None
    preview: bytes = b""  # A small JPEG, for visualisations.
    pixels: Image.Image | None = None  # The source of crops, if the model reranks.
    image: Image.Image | None = None  # As it was loaded, if an external detector needs it.
    feature_map: FeatureMap | None = None  # The detector's, which yields all proposals.
    # The image's path and digest, which prepared data has instead of `preview`.
    image_reference: tuple[str, str | None] | None = None
    # Cached crop features for reranking, keyed by feature set name and region index.
    crops: dict[tuple[str, int], np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def has_pixels(self) -> bool:
        """False for a scene of only boxes and labels, which is not reranked."""
        return bool(self.preview or self.image_reference)

    def get_preview_jpeg(self) -> bytes:
        """Returns the preview JPEG, which for prepared data is computed from the image file.

        Raises:
            GroundingError: If the image file has moved or changed since `prepare`.
        """
        return self.preview or encode_preview_jpeg(self._load_referenced_image())

    def get_pixels(self) -> Image.Image:
        """Returns the image to crop for reranking. Raises as `get_preview_jpeg` does."""
        if self.pixels:
            return self.pixels
        if self.preview:
            return decode_image(self.preview, "the scene")
        return self._load_referenced_image()

    def _load_referenced_image(self) -> Image.Image:
        assert self.image_reference
        path, digest = Path(self.image_reference[0]), self.image_reference[1]
        if digest not in (None, files.compute_digest(path)):
            raise GroundingError(
                f"{path}: the model needs crops for reranking, and the image has moved or changed; "
                f"run `prepare` again"
            )
        return load_image(path, min_side=self.feature_config.max_image_size)

    def __repr__(self) -> str:
        return f"Scene({self.size[0]} x {self.size[1]}, {len(self.labels)} regions)"


class Mention(NamedTuple):
    """One object that a phrase mentions. Its boxes are in pixels."""

    span: Span
    box: list[float]
    peers: list[list[float]]  # All boxes that its words match, including `box`. Empty if unknown.


class Phrase(NamedTuple):
    span: Span
    boxes: list[list[float]]  # In pixels. Empty for a phrase that is only context.
    types: list[str]
    region: int | None
    mentions: list[Mention] | None = None  # The last is the target.
    absent: bool = False
    plain: bool = False
    bare_name: str = ""

    @property
    def is_scored(self) -> bool:
        """Whether the phrase has ground truth. Otherwise it is only context."""
        return bool(self.boxes) or self.absent

    @classmethod
    def from_annotation(cls, annotated: AnnotatedPhrase) -> "Phrase":
        mentions = [
            Mention(mention.span, list(mention.box), list(map(list, mention.peers)))
            for mention in annotated.mentions or ()
        ]
        boxes = [list(box) for box in annotated.boxes]
        flags = annotated.absent, annotated.plain, annotated.bare_name
        return cls(
            annotated.span, boxes, annotated.types, annotated.region, mentions or None, *flags
        )


class Sentence(NamedTuple):
    text: str
    phrases: list[Phrase]
    relations: list[tuple[int, int]] | None

    @classmethod
    def from_annotation(cls, annotated: AnnotatedSentence) -> "Sentence":
        phrases = list(map(Phrase.from_annotation, annotated.effective_phrases))
        return cls(annotated.text, phrases, annotated.relations)


class TextFeatures(NamedTuple):
    """The encoders' features for one sentence."""

    phrases: Phrases
    words: Words


class Query(NamedTuple):
    """One sentence to ground in one image."""

    scene: Scene
    sentence: Sentence
    features: TextFeatures | None = None  # None until the sentence is encoded.

    @property
    def text_features(self) -> TextFeatures:
        assert self.features is not None
        return self.features
