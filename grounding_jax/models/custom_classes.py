"""The custom classes that `teach` adds to a model: linear probe weights, and their storage."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
import pydantic
from jaxtyping import Float

from grounding_jax.config import migrations
from grounding_jax.config.schema import EncoderConfig
from grounding_jax.errors import GroundingError
from grounding_jax.formats.categories import Category, append_missing, find_indices, make_categories
from grounding_jax.io import files, validation
from grounding_jax.runtime import weights as weight_files
from grounding_jax.text.spans import normalize_text

CLASSES_DIRECTORY, CLASSES_FILE = "classes", "classes.json"


class LinearProbeWeights(NamedTuple):
    """The linear probe of one class: a logistic regression, and a linear box regression."""

    query: Float[np.ndarray, " query_dim"]  # The detector's query for the class name.
    query_weight: Float[np.ndarray, ""]  # The weight of the detector's logit for `query`.
    weights: Float[np.ndarray, " features"]
    bias: Float[np.ndarray, ""]
    # Predicts each side's offset, as a fraction of the box size.
    box_weights: Float[np.ndarray, "features 4"]
    box_bias: Float[np.ndarray, "4"]


class CustomClass(validation.StrictModel):
    name: str
    phrase: str  # A natural-language description of the class. Defaults to `name`.
    threshold: Annotated[float, pydantic.Field(ge=0, le=1)]
    has_head: bool  # If false, `phrase` is grounded instead, because it outperformed the probe.
    tile_levels: pydantic.NonNegativeInt = 0
    # The labels whose training boxes matched one of this class's by IoU, as a rider's and a bike's.
    overlapping_classes: Annotated[tuple[str, ...], pydantic.Field(strict=False)] = ()

    def is_exclusive_with(self, other: "CustomClass") -> bool:
        """Returns whether matching boxes of the two classes are duplicates of one object."""
        return other.name not in self.overlapping_classes and (
            self.name not in other.overlapping_classes
        )


class TrainingSet(validation.StrictModel):
    """The images of one call of `teach`, and the classes that are still fitted to them."""

    class_names: Sequence[str]
    image_digests: Sequence[str]


class _StoredClasses(validation.StrictModel):
    classes: Sequence[CustomClass]
    photos: Sequence[str]
    categories: Sequence[Category] = ()
    training_sets: Sequence[TrainingSet] = ()
    auxiliary_encoder: EncoderConfig | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class CustomClasses:
    classes: tuple[CustomClass, ...] = ()
    # Keyed by class name.
    heads: dict[str, LinearProbeWeights] = dataclasses.field(default_factory=dict)
    image_digests: frozenset[str] = frozenset()  # The digests of the training images.
    # The dataset's class list, including the classes that were not fitted.
    categories: Sequence[Category] = ()
    training_sets: Sequence[TrainingSet] = ()
    # The image encoder whose features the probes read, in addition to the detector's.
    auxiliary_encoder: EncoderConfig | None = None

    @property
    def tile_levels(self) -> int:
        return max((custom_class.tile_levels for custom_class in self.classes), default=0)

    def check_no_examples_lost(
        self, class_names: Iterable[str], image_digests: set[str], replace_option: str
    ) -> None:
        """Raises if refitting one of `class_names` would drop one of its training images.

        A model stores no examples, so the earlier ones cannot be merged with `image_digests`.
        `replace_option` is the option that the error message suggests.
        """
        folded_names = set(map(normalize_text, class_names))
        for training_set in self.training_sets:
            names = [
                name for name in training_set.class_names if normalize_text(name) in folded_names
            ]
            if names and (missing := set(training_set.image_digests) - image_digests):
                raise GroundingError(
                    f"the model learned {', '.join(map(repr, names)):.200} from "
                    f"{len(training_set.image_digests)} images, and would forget the "
                    f"{len(missing)} that are not among these training images; add them, or pass "
                    f"{replace_option} to learn from the new images only"
                )

    def merge_classes(self, newer: "CustomClasses") -> "CustomClasses":
        """Returns the union with `newer`, whose classes replace those of the same name.

        `newer.categories` applies if it contains every earlier name. Otherwise the earlier category
        ids are kept.
        """
        names = {normalize_text(custom_class.name) for custom_class in newer.classes}
        kept_classes = [
            custom_class
            for custom_class in self.classes
            if normalize_text(custom_class.name) not in names
        ]
        heads = {
            custom_class.name: self.heads[custom_class.name]
            for custom_class in kept_classes
            if custom_class.has_head
        }
        classes = [*kept_classes, *newer.classes]
        categories = append_missing(newer.categories, self.categories)
        if len(categories) > len(newer.categories) or not newer.categories:
            categories = append_missing(self.categories, newer.categories)
        categories = append_missing(categories, make_categories(x.name for x in classes))
        indices = find_indices(categories, (custom_class.name for custom_class in classes))
        training_sets = [
            TrainingSet(class_names=remaining_names, image_digests=training_set.image_digests)
            for training_set in self.training_sets
            if (
                remaining_names := [
                    x for x in training_set.class_names if normalize_text(x) not in names
                ]
            )
        ]
        return CustomClasses(
            tuple(x for _, x in sorted(zip(indices, classes, strict=True), key=lambda x: x[0])),
            heads | newer.heads,
            self.image_digests | newer.image_digests,
            categories,
            [*training_sets, *newer.training_sets],
            newer.auxiliary_encoder or self.auxiliary_encoder,
        )

    def save(self, model_directory: files.AnyPath) -> None:
        stored = _StoredClasses(
            classes=self.classes,
            photos=sorted(self.image_digests),
            categories=self.categories,
            training_sets=self.training_sets,
            auxiliary_encoder=self.auxiliary_encoder,
        )
        arrays = {
            f"{index}.{field_name}": array
            for index, custom_class in enumerate(self.classes)
            if custom_class.has_head
            for field_name, array in self.heads[custom_class.name]._asdict().items()
        }
        weight_files.save_weights(model_directory / CLASSES_DIRECTORY, arrays)
        files.write_json(
            model_directory / CLASSES_DIRECTORY / CLASSES_FILE,
            {"format_version": migrations.FORMAT_VERSION, **stored.model_dump()},
        )

    @classmethod
    def load(cls, model_directory: files.AnyPath) -> Self:
        """Loads the custom classes in `model_directory`. The result is empty if it has none."""
        if not (directory := model_directory / CLASSES_DIRECTORY).exists():
            return cls()
        _, fields = files.read_versioned_json(directory / CLASSES_FILE, migrations.FORMAT_VERSION)
        stored, arrays = (
            validation.parse_value(_StoredClasses, fields, str(directory / CLASSES_FILE)),
            weight_files.load_weights(directory),
        )
        names = {
            str(i): custom_class.name
            for i, custom_class in enumerate(stored.classes)
            if custom_class.has_head
        }
        if arrays.keys() != {
            f"{index}.{field_name}" for index in names for field_name in LinearProbeWeights._fields
        }:
            raise GroundingError(
                f"{directory}: the weights are not those of the classes in {CLASSES_FILE}"
            )
        heads = {
            name: LinearProbeWeights(
                *(arrays[f"{index}.{field_name}"] for field_name in LinearProbeWeights._fields)
            )
            for index, name in names.items()
        }
        class_names = [custom_class.name for custom_class in stored.classes]
        return cls(
            tuple(stored.classes),
            heads,
            frozenset(stored.photos),
            append_missing(stored.categories, make_categories(class_names)),
            stored.training_sets
            or [TrainingSet(class_names=class_names, image_digests=stored.photos)],
            stored.auxiliary_encoder,
        )
