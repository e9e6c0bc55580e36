"""Validation of external values against pydantic schemas, with errors that name the field."""

import difflib
from collections.abc import Iterable
from typing import Any

import pydantic

from grounding_jax.errors import GroundingError


class StrictModel(pydantic.BaseModel):
    """An immutable pydantic model that rejects unknown fields, infinity and NaN."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"no field {name!r}{format_suggestion(name, cls.model_fields)}")
        return fields


def parse_value[Schema: pydantic.BaseModel](
    schema: type[Schema], value: Any, location: str, context: Any = None
) -> Schema:
    """Validates `value` against `schema`, and returns the parsed model.

    Args:
        schema: The pydantic model class.
        value: A Python object, or JSON as bytes.
        location: The prefix of error messages, such as a file name.
        context: The pydantic validation context.

    Raises:
        GroundingError: `value` is invalid. The message describes the first error.
    """
    parsed, messages = parse_with_errors(schema, value, location, context)
    if parsed is None:
        raise GroundingError(messages[0])
    return parsed


def parse_with_errors[Schema: pydantic.BaseModel](
    schema: type[Schema], value: Any, location: str, context: Any = None
) -> tuple[Schema | None, list[str]]:
    """Like `parse_value`, but returns (model, []), or (None, a message for each error)."""
    validate = schema.model_validate_json if isinstance(value, bytes) else schema.model_validate
    try:
        return validate(value, context=context), []
    except pydantic.ValidationError as error:
        return None, [_format_error(details, location) for details in error.errors()]


def _format_error(details: Any, location: str) -> str:
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in details["loc"])
    message = details["msg"].removeprefix("Value error, ").split(" or instance of ")[0]
    if details["type"] != "value_error" and isinstance(details["input"], str | int | float):
        message += f", not {details['input']!r:.60}"
    return ": ".join(filter(None, [location, field.lstrip("."), message]))


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Returns an error suffix for an unknown `name`: its closest match, or all `valid_names`."""
    valid_names = list(valid_names)
    if close_matches := difflib.get_close_matches(name, valid_names, n=1, cutoff=0.75):
        return f"; did you mean {close_matches[0]!r}?"
    return f"; choose from {', '.join(valid_names)}" if valid_names else ""
