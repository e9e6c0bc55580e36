"""Base classes of encoders, detectors and segmenters: the interface that other packages use.

A method that takes a PIL image or a string runs on the host. Every `__call__` is pure JAX.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, UInt8
from PIL import Image

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders.tokens import TokenRow, Tokens
from grounding_jax.errors import GroundingError
from grounding_jax.text.spans import Span


class Encoder(nnx.Module):
    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        """Builds the encoder and loads its weights.

        Args:
            settings: The encoder's config, with its `name` and `image_size`.

        Returns:
            The encoder with its weights.
        """
        return cls()


class ImageEncoder(Encoder):
    """Encodes a square image as a feature map, from which region features are pooled.

    Attributes:
        width: The number of channels in the feature map.
        pads: Whether to keep the aspect ratio, with black padding at the bottom or on the right.
        resampling: The filter that resizes an image.
        size: The side of the square input, in pixels.
    """

    width: int
    pads = False
    resampling = Image.Resampling.BICUBIC

    def __init__(self, size: int) -> None:
        self.size = size

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        return cls(settings.image_size)

    def __call__(
        self, pixels: UInt8[Array, "images size size 3"]
    ) -> Float[Array, "images rows columns width"]:
        """Encodes a batch of images.

        Args:
            pixels: RGB images, each as `preprocess` returns it.

        Returns:
            The feature map of each image.
        """
        raise NotImplementedError

    def pooled(self, pixels: UInt8[Array, "crops size size 3"]) -> Float[Array, "crops width"]:
        """Encodes each crop as one vector.

        Args:
            pixels: RGB crops.

        Returns:
            One vector per crop: by default, the spatial mean of its feature map.
        """
        return self(pixels).mean((1, 2))

    def get_resized_size(self, image: Image.Image) -> tuple[int, int]:
        """Returns the width and height of `image` after resizing, without the padding."""
        sides = image.size if self.pads else (1, 1)
        width, height = (max(1, round(side * self.size / max(sides))) for side in sides)
        return width, height

    def preprocess(self, image: Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes `image` to the square input, with padding if `pads` is set."""
        square = Image.new("RGB", (self.size, self.size))
        square.paste(image.resize(self.get_resized_size(image), self.resampling))
        return np.asarray(square)

    def compute_extent(self, image: Image.Image) -> Float[np.ndarray, "2"]:
        """Returns the fractions of the input's width and height that `image` covers."""
        return np.array(self.get_resized_size(image), np.float32) / self.size


class TextEncoder(Encoder):
    """Embeds spans of a text, such as its words and phrases.

    A row of tokens may pack several texts, which must not attend to each other.

    Attributes:
        width: The dimension of a span's embedding.
        max_tokens: The maximum sequence length, excluding the start and end tokens.
        reads_context: If False, an embedding depends only on the span's words, and is cached.
        shares_prefixes: Whether each span is encoded separately, under the mask `Tokens.causal`.
    """

    width: int
    max_tokens: int
    reads_context = True
    shares_prefixes = False

    def tokenize(self, text: str, spans: Sequence[Span]) -> TokenRow:
        """Tokenizes a text on the host.

        Args:
            text: The full text.
            spans: The character ranges of `text` to embed.

        Returns:
            The tokens from which the embeddings are computed, with each span's token range.
        """
        raise NotImplementedError

    def __call__(self, tokens: Tokens) -> Float[Array, "rows spans width"]:
        """Embeds the spans of a batch.

        Args:
            tokens: Rows from `tokenize`, packed and padded.

        Returns:
            One embedding for each entry of `tokens.spans`.
        """
        raise NotImplementedError


class Proposals(NamedTuple):
    """All the boxes that a detector predicts for one image, before region selection."""

    mask: Bool[Array, " proposals"]  # False for a proposal outside the image.
    boxes: Float[Array, "proposals 4"]  # Normalised to [0, 1] by the image's size.
    features: Float[Array, "proposals width"]
    keys: Float[Array, "proposals key_width"]  # The `Matcher`'s input. Stored in float16.
    objectness: Float[Array, " proposals"] | None = None  # A logit, if the detector has one.


class DetectionHead(nnx.Module):
    """Predicts box proposals from a feature map.

    Attributes:
        width: The last dimension of `Proposals.features`.
        key_width: The last dimension of `Proposals.keys`.
    """

    width: int
    key_width: int

    def __call__(
        self, feature_map: Float[Array, "rows columns dim"], extent: Float[Array, "2"]
    ) -> Proposals:
        """Predicts the proposals of one image.

        Args:
            feature_map: The image encoder's output.
            extent: The fractions of the input's width and height that the image covers.

        Returns:
            All proposals, with boxes normalised by the size of the unpadded image.
        """
        raise NotImplementedError

    def from_labels(
        self, boxes: Float[Array, "regions 4"], labels: Float[Array, "regions query_dim"]
    ) -> Proposals:
        """Estimates proposals from labelled boxes, without an image.

        Args:
            boxes: The box of each object.
            labels: The query embedding of each object's label.

        Returns:
            One proposal per box.

        Raises:
            GroundingError: If the subclass does not override this method.
        """
        raise GroundingError(
            f"features.from_labels: {type(self).__name__} does not implement from_labels"
        )


class Matcher(nnx.Module):
    """Computes a match logit for each pair of a text and a region.

    It receives all of an image's regions and all of a sentence's words or phrases at once, so it
    may apply cross-attention, as Grounding DINO does. Padding must not change a valid pair's logit.
    """

    def __call__(
        self,
        queries: Float[Array, "texts query_dim"],
        is_text: Bool[Array, " texts"],
        keys: Float[Array, "regions key_width"],
        is_region: Bool[Array, " regions"],
    ) -> Float[Array, "texts regions"]:
        """Scores the texts of one sentence against the regions of one image.

        Args:
            queries: The text embeddings, from the detector's text encoder.
            is_text: False for a padding row of `queries`.
            keys: The regions' `Proposals.keys`.
            is_region: False for a padding row of `keys`.

        Returns:
            The match logit of each text and region.
        """
        raise NotImplementedError

    def compute_exemplar_query(
        self, keys: Float[np.ndarray, "regions key_width"], weights: Float[np.ndarray, " regions"]
    ) -> Float[np.ndarray, " query_dim"]:
        """Computes, on the host, a query for objects that resemble exemplar regions.

        Args:
            keys: The regions' `Proposals.keys`.
            weights: Each region's weight in the query.

        Returns:
            A query embedding, to use instead of a text's.

        Raises:
            GroundingError: If the subclass does not override this method.
        """
        raise GroundingError(f"{type(self).__name__} does not support exemplar queries")


class Detector(Encoder):
    """An open-vocabulary object detector.

    Attributes:
        image: Computes the feature map of an image.
        head: Predicts proposals from the feature map.
        text: Embeds texts as queries for the matcher.
    """

    image: ImageEncoder
    head: DetectionHead
    text: TextEncoder

    @classmethod
    def matcher(cls, settings: EncoderConfig) -> Matcher:
        """Loads the matcher alone, since training on prepared data needs no other part.

        Args:
            settings: The detector's config, as for `load`.

        Returns:
            The module that scores queries against `Proposals.keys`.
        """
        raise NotImplementedError


class Segmenter(Encoder):
    """Predicts masks from boxes. `image` is the expensive part, and runs once per image.

    `decoder(feature_map, box)` returns mask logits for the whole square input. `box` is normalised
    to [0, 1] in that square.
    """

    image: ImageEncoder
    decoder: nnx.Module
