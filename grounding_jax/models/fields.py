"""Batch field declarations, from which both padding and masking take each field's axes."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from grounding_jax.config.schema import Config


def declare_field(
    condition: Callable[[Config], object] = lambda _: True, *, is_feature_set: bool = False
) -> Any:
    """Declares a field of a `FieldGroup`. Its axes come from its type annotation.

    Args:
        condition: A function of the model's config. A batch has the field if the result is truthy.
        is_feature_set: If true, `condition` returns the name of the feature set that fills the
            field.
    """
    return struct.field(default=None, metadata={"when": condition, "is_set": is_feature_set})


class FieldSpec(NamedTuple):
    batch_axis: str  # The leading axis that padding adds: "images" or "sentences".
    axes: tuple[str, ...]  # The axes before padding. The first is common to the whole group.
    condition: Callable[[Config], Any]
    is_feature_set: bool


class FieldGroup(struct.PyTreeNode):
    """Arrays with a common first axis, such as an image's regions. An absent field is None.

    The same class holds an unpadded example, and a padded batch with an extra leading axis.
    """

    mask: Any = declare_field()

    @classmethod
    def from_arrays(cls, **arrays: Any) -> Self:
        """Creates a group on the host, from NumPy arrays."""
        return cls(**arrays)

    @classmethod
    @functools.cache
    def get_field_specs(cls) -> dict[str, FieldSpec]:
        return {field.name: _parse_field(field) for field in dataclasses.fields(cls)}

    def map(self, function: Callable[..., Any], *others: Self) -> Self:
        """Returns a group in which each array is `function(field_spec, array, *other_arrays)`."""
        groups, arrays = (self, *others), {}
        for name, field in self.get_field_specs().items():
            if (value := getattr(self, name)) is not None:
                map_field, field_values = (
                    functools.partial(function, field),
                    [getattr(group, name) for group in groups],
                )
                arrays[name] = (
                    jax.tree.map(map_field, *field_values)
                    if isinstance(value, dict)
                    else map_field(*field_values)
                )
        return type(self)(**arrays)

    def take(self, indices: Any) -> Self:
        """Indexes the first axis of every array."""
        return self.map(lambda _, x: x[indices])

    def select_fields(self, config: Config) -> Self:
        """Fills fields from the feature sets that `config` names, and drops the unused fields."""
        sets, arrays = getattr(self, "sets", None) or {}, dict[str, Any]()
        for name, field in self.get_field_specs().items():
            if selection := field.condition(config):
                arrays[name] = sets.get(selection) if field.is_feature_set else getattr(self, name)
        if "sets" in arrays:
            arrays["sets"] = {
                name: features
                for name, features in sets.items()
                if name in config.features.encoders
            }
        return type(self)(**arrays)

    def zero_padding(self, masks: Mapping[str, Bool[Array, "batch slots"]]) -> Self:
        """Zeroes the padding of a padded group, and casts float16 to float32.

        `masks` maps the name of each other axis that a field may have to its mask of valid slots.
        """

        def mask_array(field: FieldSpec, x: Array) -> Array:
            axis_masks = [self.mask, *(masks.get(axis) for axis in field.axes[1:])]
            for axis, mask in enumerate(axis_masks, start=1):
                if mask is not None:
                    other_axes = [other for other in range(1, x.ndim) if other != axis]
                    x = jnp.where(jnp.expand_dims(mask, other_axes), x, jnp.zeros((), x.dtype))
            return x.astype(jnp.float32) if x.dtype == jnp.float16 else x

        return self.map(mask_array)


def _parse_field(field: dataclasses.Field) -> FieldSpec:
    annotation: Any = field.type
    while type_arguments := [
        argument for argument in typing.get_args(annotation) if argument not in (str, type(None))
    ]:
        [annotation] = type_arguments  # The array in `Array | None`, or in `dict[str, Array]`.
    batch_axis, *axes = annotation.dim_str.removeprefix("*").split()
    return FieldSpec(batch_axis, tuple(axes), field.metadata["when"], field.metadata["is_set"])
