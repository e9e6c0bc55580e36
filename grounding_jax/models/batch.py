"""`Batch`, the padded model input, and the declaration of each of its fields with its axes.

A batch has one row per sentence and one slot per distinct image, so per-image computation runs
once, however many sentences refer to that image. Arrays have fixed shapes, and masks mark the valid
slots. A field is None unless the config requires it. Boxes are x1, y1, x2, y2, normalised from 0 to
1. `sets` maps the name of each of `features.encoders` to its features.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from grounding_jax.config.schema import Config
from grounding_jax.encoders.base import Matcher
from grounding_jax.errors import GroundingError
from grounding_jax.models.fields import FieldGroup, declare_field

MENTION_SLOTS = 3  # One target and two anchors: human-written expressions go no further.
NO_PEER = 0

# The feature sets that the detector produces in addition to "detector".
DETECTOR_KEYS = "detector.keys"  # The matcher's input for each region.
DETECTOR_PAIRS = "detector.pairs"  # Queries for each word with its predecessor, as in "hot dog".
# Queries for the prompt "a photo of a", followed by a word or a word pair in the singular, or by a
# phrase that is a class name.
DETECTOR_PROMPTS, DETECTOR_PAIR_PROMPTS = "detector.prompts", "detector.pair_prompts"


def _uses_reranking(config: Config) -> bool:
    return bool(config.features.get_encoder_configs("crops"))


def _get_query_set_name(config: Config) -> str | None:
    uses_queries = config.inputs.detector_logits or config.inputs.text == "detector"
    return "detector" if uses_queries and not config.features.prompts_only else None


def _get_text_set_name(config: Config) -> str | None:
    return None if config.inputs.text == "detector" else config.inputs.text


def _uses_mentions(config: Config) -> bool:
    return config.inputs.mentions


class Regions(FieldGroup):
    """The candidate boxes of an image. Detected boxes are sorted best first."""

    mask: Bool[Array, "*images regions"] = declare_field()
    boxes: Float[Array, "*images regions 4"] = declare_field()
    sets: dict[str, Float[Array, "*images regions dim"]] = declare_field()
    features: Float[Array, "*images regions visual_dim"] | None = declare_field(
        lambda config: config.features.visual, is_feature_set=True
    )
    keys: Float[Array, "*images regions key_width"] | None = declare_field(
        lambda config: config.inputs.detector_logits and DETECTOR_KEYS, is_feature_set=True
    )
    labels: Int[Array, "*images regions"] | None = declare_field(
        lambda config: config.inputs.labels
    )
    is_detected: Bool[Array, "*images regions"] = declare_field()  # False for user-supplied boxes.
    objectness: Float[Array, "*images regions"] | None = declare_field(
        lambda config: config.inputs.detector_logits
    )


class Patches(FieldGroup):
    """The feature map of `features.patches`. An image has one, or none if it has no pixels."""

    mask: Bool[Array, "*images maps"] = declare_field()
    boxes: Float[Array, "*images maps patches 4"] = declare_field()
    features: Float[Array, "*images maps patches patch_dim"] = declare_field()


class Edges(FieldGroup):
    """The directed region graph of an image."""

    mask: Bool[Array, "*images edges"] = declare_field()
    source: Int[Array, "*images edges"] = declare_field()
    target: Int[Array, "*images edges"] = declare_field()


class Words(FieldGroup):
    """The words of a sentence, with the detector's queries and the text encoder's features."""

    mask: Bool[Array, "*sentences words"] = declare_field()
    sets: dict[str, Float[Array, "*sentences words dim"]] = declare_field()
    ids: Int[Array, "*sentences words"] | None = declare_field(
        lambda config: config.inputs.text == "vocabulary"
    )
    queries: Float[Array, "*sentences words query_dim"] | None = declare_field(
        _get_query_set_name, is_feature_set=True
    )
    pair_queries: Float[Array, "*sentences words query_dim"] | None = declare_field(
        lambda config: (
            config.inputs.detector_logits
            and config.features.word_pairs
            and not config.features.prompts_only
            and DETECTOR_PAIRS
        ),
        is_feature_set=True,
    )
    prompts: Float[Array, "*sentences words query_dim"] | None = declare_field(
        lambda config: config.features.word_prompts and DETECTOR_PROMPTS, is_feature_set=True
    )
    pair_prompts: Float[Array, "*sentences words query_dim"] | None = declare_field(
        lambda config: config.features.word_prompts and DETECTOR_PAIR_PROMPTS, is_feature_set=True
    )
    features: Float[Array, "*sentences words text_dim"] | None = declare_field(
        _get_text_set_name, is_feature_set=True
    )
    is_plural: Bool[Array, "*sentences words"] | None = declare_field(
        lambda config: config.features.word_prompts
    )
    # Increments at each parsed phrase.
    constituent: Int[Array, "*sentences words"] = declare_field()

    @property
    def embeddings(self) -> Float[Array, "*sentences words dim"] | None:
        """The frozen embeddings that `inputs.text` selects. With a vocabulary, use `ids`."""
        return self.queries if self.features is None else self.features


class Phrases(FieldGroup):
    """The phrases of a sentence, each of which gets a prediction."""

    mask: Bool[Array, "*sentences phrases"] = declare_field()
    sets: dict[str, Float[Array, "*sentences phrases dim"]] = declare_field()
    queries: Float[Array, "*sentences phrases query_dim"] | None = declare_field(
        _get_query_set_name, is_feature_set=True
    )
    name_queries: Float[Array, "*sentences phrases query_dim"] | None = declare_field(
        lambda config: (
            config.inputs.detector_logits and config.features.name_prompts and DETECTOR_PROMPTS
        ),
        is_feature_set=True,
    )
    features: Float[Array, "*sentences phrases text_dim"] | None = declare_field(
        _get_text_set_name, is_feature_set=True
    )
    # The indices of the regions cropped for reranking, padded with `NO_BOX`. The first pass has
    # only padding.
    finalists: Int[Array, "*sentences phrases finalists"] | None = declare_field(_uses_reranking)
    crops: dict[str, Float[Array, "*sentences phrases finalists dim"]] = declare_field(
        _uses_reranking
    )
    # The start and the exclusive end, as word indices.
    word_range: Int[Array, "*sentences phrases 2"] = declare_field()
    # The adjacency matrix of the directed phrase graph.
    related: Bool[Array, "*sentences phrases phrases"] = declare_field()

    @property
    def embeddings(self) -> Float[Array, "*sentences phrases dim"] | None:
        """The frozen embeddings that `inputs.text` selects. With a vocabulary, use `Words.ids`."""
        return self.queries if self.features is None else self.features


class Targets(FieldGroup):
    """The ground truth of each phrase."""

    # The phrase has a box, and its image has a region.
    mask: Bool[Array, "*sentences phrases"] = declare_field()
    box: Float[Array, "*sentences phrases 4"] = declare_field()
    # The index of the annotated region, or else of the closest match.
    best: Int[Array, "*sentences phrases"] = declare_field()
    hits: Bool[Array, "*sentences phrases regions"] = declare_field()  # The positive regions.
    is_group: Bool[Array, "*sentences phrases"] = declare_field()  # `box` encloses several objects.

    # No object in the image matches the phrase.
    is_absent: Bool[Array, "*sentences phrases"] = declare_field()
    # The phrase has no appearance attribute.
    is_plain: Bool[Array, "*sentences phrases"] = declare_field()
    # The phrase is only a category name.
    is_bare: Bool[Array, "*sentences phrases"] = declare_field()
    # The 1-based index of the phrase's box that each region matches, or `NO_PEER`.
    member: Int[Array, "*sentences phrases regions"] | None = declare_field(
        lambda config: config.inputs.sets
    )
    # The annotated objects that the phrase mentions. The last slot is the target.
    is_mention: Bool[Array, "*sentences phrases mentions"] | None = declare_field(_uses_mentions)
    mention_words: Int[Array, "*sentences phrases mentions 2"] | None = declare_field(
        _uses_mentions
    )
    mention_boxes: Float[Array, "*sentences phrases mentions 4"] | None = declare_field(
        _uses_mentions
    )
    # The target's peers are annotated, so no other region matches its name.
    has_peers: Bool[Array, "*sentences phrases"] | None = declare_field(_uses_mentions)
    # The 1-based index of the mention's peer that each region matches, or `NO_PEER`.
    peer: Int[Array, "*sentences phrases mentions regions"] | None = declare_field(_uses_mentions)


class Batch(struct.PyTreeNode):
    """A pytree of padded sentences and their images.

    `Grounder.batch` builds one, and docs/reference/formats.md lists its fields.
    """

    image: Int[Array, " sentences"]  # The index of each sentence's image slot.
    regions: Regions
    edges: Edges
    words: Words
    phrases: Phrases
    targets: Targets
    matcher: Matcher | None = None  # The detector's matcher, which computes the alignments.
    patches: Patches | None = None

    @property
    def candidates(self) -> Bool[Array, "sentences phrases regions"]:
        """The mask of valid phrase-region pairs."""
        return self.phrases.mask[..., None] & self.regions.mask[self.image, None]

    @property
    def is_detected(self) -> Bool[Array, " sentences"]:
        """Whether each sentence's regions come from a detector, and so may include duplicates."""
        return self.regions.is_detected[self.image].any(-1)

    @property
    def phrase_alignment(self) -> Float[Array, "sentences phrases regions"] | None:
        """The detector's logit for each phrase-region pair, with 0 on padding."""
        return self.compute_alignment(self.phrases.queries, self.phrases.mask)

    @property
    def name_alignment(self) -> Float[Array, "sentences phrases regions"] | None:
        """The detector's logit for each class name, in its prompt template, and each region."""
        return self.compute_alignment(self.phrases.name_queries, self.phrases.mask)

    @property
    def word_alignment(self) -> Float[Array, "sentences words regions"] | None:
        """The detector's logit for each word, encoded alone, and each region."""
        return self.compute_alignment(self.words.queries, self.words.mask)

    @property
    def pair_alignment(self) -> Float[Array, "sentences words regions"] | None:
        """The detector's logit for each word, encoded with its predecessor, and each region."""
        return self.compute_alignment(self.words.pair_queries, self.words.mask)

    @property
    def cross_image_alignment(self) -> Float[Array, "sentences phrases images regions"]:
        """The detector's logit for each phrase and each region of every image in the batch."""
        assert self.matcher is not None
        match_all_images: Any = jax.vmap(self.matcher, in_axes=(None, None, 0, 0), out_axes=1)
        texts, regions = (self.phrases.queries, self.phrases.mask), self.regions
        return jax.vmap(match_all_images, (0, 0, None, None))(*texts, regions.keys, regions.mask)

    @property
    def region_counts(self) -> Float[Array, "images regions"]:
        """The number of sentences per region. A mean with these weights ignores image sharing."""
        sentence_counts = (
            jnp.zeros(len(self.regions.mask)).at[self.image].add(self.phrases.mask.any(1) * 1.0)
        )
        return sentence_counts[:, None] * self.regions.mask

    def blanked(self) -> "Batch":
        """Returns a copy in float32 with zeroed padding. A model calls this first."""
        batch = jax.tree.map(jnp.asarray, self.replace(matcher=None))
        image = jnp.where(batch.phrases.mask.any(1), batch.image, 0)
        image_masks = {"regions": batch.regions.mask}
        sentence_masks = {
            "regions": batch.regions.mask[image],
            "words": batch.words.mask,
            "phrases": batch.phrases.mask,
        }
        # An absent phrase has no target, so these flags use `phrases.mask` and not `targets.mask`.
        flags = {
            name: getattr(batch.targets, name) & batch.phrases.mask
            for name in ("is_absent", "is_plain", "is_bare")
        }
        return Batch(
            image,
            batch.regions.zero_padding(image_masks),
            batch.edges.zero_padding(image_masks),
            batch.words.zero_padding(sentence_masks),
            batch.phrases.zero_padding(sentence_masks),
            batch.targets.zero_padding(sentence_masks).replace(**flags),
            self.matcher,
            batch.patches and batch.patches.zero_padding(image_masks),
        )

    def compute_alignment(
        self,
        queries: Float[Array, "sentences texts dim"] | None,
        mask: Bool[Array, "sentences texts"],
    ) -> Float[Array, "sentences texts regions"] | None:
        """Returns the detector's logits for `queries`, or None if an input is missing."""
        if queries is None or self.regions.keys is None or self.matcher is None:
            return None
        keys, is_region = self.regions.keys[self.image], self.regions.mask[self.image]
        logits = jax.vmap(self.matcher)(
            queries.astype(jnp.float32), mask, keys.astype(jnp.float32), is_region
        )
        return jnp.where(mask[..., None] & is_region[:, None], logits, 0)


class InputSizes(NamedTuple):
    """The input widths and vocabulary sizes of a model's data. 0 marks an absent input."""

    visual: int  # The width of `regions.features`.
    text: int  # The width of `words.embeddings` and `phrases.embeddings`.
    words: int  # The vocabulary size of `words.ids`.
    labels: int  # The vocabulary size of `regions.labels`.
    alignment: bool  # Whether the batch has alignments and `regions.objectness`.
    parses: bool = False  # Whether a parser made `words.constituent` and `phrases.related`.
    # (name, width) pairs and not a dict, since a module's sizes must be hashable.
    sets: tuple[tuple[str, int], ...] = ()
    query: int = 0  # The width of `words.queries` and `words.prompts`.

    def width(self, name: str) -> int:
        """Returns the width of a feature set.

        Args:
            name: The set's key in `features.encoders`.

        Raises:
            GroundingError: If no encoder has that name.
        """
        if name not in (widths := dict(self.sets)):
            raise GroundingError(
                f"the model reads the set {name!r}, and features.encoders has none"
            )
        return widths[name]
