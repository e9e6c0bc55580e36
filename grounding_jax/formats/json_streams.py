"""Streaming JSON parser for large files, which validates one item at a time."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson
import pydantic

from grounding_jax.errors import GroundingError
from grounding_jax.io import files, validation

# Python's json module accepts these, but JSON does not. Strings are matched in order to skip them.
_NON_FINITE_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"|(NaN|-?Infinity)')


def iter_array_items[Schema: pydantic.BaseModel](
    path: Path, schema: type[Schema]
) -> Iterator[Schema]:
    """Yields the items of the top-level array in `path`, validated against `schema`."""
    with _open_json(path, "start_array", "list") as file:
        for index, item in enumerate(ijson.items(file, "item", use_float=True)):
            yield validation.parse_value(schema, item, f"{path}: item {index}")


def iter_field_items[Schema: pydantic.BaseModel](
    path: Path, key: str, schema: type[Schema]
) -> Iterator[Schema]:
    """Yields the items of the array at `key` of the top-level object, validated by `schema`."""
    with _open_json(path, "start_map", "object") as file:
        for index, item in enumerate(ijson.items(file, f"{key}.item", use_float=True)):
            yield validation.parse_value(schema, item, f"{path}: {key}[{index}]")


def iter_object_entries[Schema: pydantic.BaseModel](
    path: Path, schema: type[Schema]
) -> Iterator[tuple[str, Schema]]:
    """Yields the (key, value) pairs of the top-level object, with values validated by `schema`."""
    with _open_json(path, "start_map", "object") as file:
        for key, value in ijson.kvitems(file, "", use_float=True):
            yield key, validation.parse_value(schema, value, f"{path}: {key}")


def read_value(path: Path, key: str) -> Any:
    """Returns the value at a dotted `key` of the top-level object, such as "info.year", or None."""
    with _open_json(path, "start_map", "object") as file:
        return next(ijson.items(file, key), None)


@contextlib.contextmanager
def _open_json(path: Path, expected_event: str, type_name: str) -> Iterator[Any]:
    with files.wrap_read_errors(path), path.open("rb") as file:
        bom_length = len(codecs.BOM_UTF8) * file.peek().startswith(codecs.BOM_UTF8)
        try:
            file.seek(bom_length)
            if next(ijson.basic_parse(file))[0] != expected_event:
                raise GroundingError(f"{path}: must hold one JSON {type_name}")
            file.seek(bom_length)
            yield file
        except ijson.JSONError as error:
            raise GroundingError(_format_parse_error(path, error)) from None


def _format_parse_error(path: Path, error: ijson.JSONError) -> str:
    """Reparses the whole file to locate `error`, because ijson reports no position."""
    try:
        content = path.read_bytes().decode("utf-8-sig")
        json.loads(content)
        for match in (match for match in _NON_FINITE_PATTERN.finditer(content) if match[1]):
            raise json.JSONDecodeError(f"{match[1]} is not a JSON number", content, match.start())
    except UnicodeDecodeError as cause:
        line = cause.object.count(b"\n", 0, cause.start) + 1
        return f"{path}:{line}: not UTF-8 text; save it as UTF-8, and not as UTF-16 or ANSI"
    except json.JSONDecodeError as cause:
        return f"{path}:{cause.lineno}: not JSON at column {cause.colno} ({cause.msg})"
    return f"{path}: not JSON ({str(error).splitlines()[0]:.80})"
