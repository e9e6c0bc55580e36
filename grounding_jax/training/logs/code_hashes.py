"""Hashes each definition in a custom model's code, to detect and name edits between runs.

The hashes are of the loaded bytecode. Comments, formatting and unrelated code in a config file do
not affect them, and neither does an edit to the file after it was loaded.
"""

import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grounding_jax.config.registry import is_built_in

_SITE_PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
# Excluded by name: they may be source checkouts outside site-packages, and hashing them is slow.
_LIBRARIES = {"grounding_jax", "jax", "flax", "optax", *sys.stdlib_module_names} - {"__main__"}
_CONSTANT_TYPES = (bool, int, float, complex, str, bytes, slice, types.NoneType, types.EllipsisType)
HASH_VERSION = 2  # Increment it whenever unchanged code would get other hashes.
_HASH_LENGTH = 8  # Enough to distinguish versions of a function. Not a security measure.


@functools.cache
def hash_model_code(model_class: type) -> dict[str, str]:
    """Returns a hash for each method of `model_class`, and for the user code that they reference.

    That code includes functions, classes and constants. A built-in model has no hashes, because the
    package version identifies its code.
    """
    if is_built_in(model_class):
        return {}
    hashes: dict[str, str] = {}
    visited: set[object] = set()

    def is_user_module(module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package == model_class.__module__.partition(".")[0]:
            return True
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        return bool(
            file
            and package not in _LIBRARIES
            and _SITE_PACKAGE_DIRECTORIES.isdisjoint(Path(file).parts)
        )

    def update_hash(name: str, text: str) -> None:
        """Extends any existing hash of `name`, which two modules may both define."""
        hashes[name] = hashlib.sha256((hashes.get(name, "") + text).encode()).hexdigest()[
            :_HASH_LENGTH
        ]

    def visit_value(name: str, value: Any, referenced_names: list[str]) -> None:
        """Hashes `value` and the user code that it references.

        `referenced_names` are the names in the referring code. If `value` is a module, they are the
        attributes that the code may read.
        """
        text, is_module = _format_constant(value), isinstance(value, types.ModuleType)
        key = (name, text) if text else (id(value), *referenced_names) if is_module else id(value)
        if key in visited:
            return
        visited.add(key)
        if text:
            update_hash(name, text)
        elif is_module:
            for referenced_name in referenced_names if is_user_module(value.__name__) else ():
                if referenced_name in vars(value):
                    visit_value(referenced_name, vars(value)[referenced_name], referenced_names)
        elif isinstance(value, type) and is_user_module(value.__module__):
            update_hash(value.__qualname__, repr([base.__qualname__ for base in value.__bases__]))
            for member in _iter_members(value):
                visit_value(*member, [])
        elif isinstance(value, types.FunctionType) and is_user_module(
            value.__globals__.get("__name__")
        ):
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            code = value.__code__
            update_hash(
                code.co_qualname,
                repr([_normalize_instructions(code), *map(_format_constant, defaults)]),
            )
            referenced_names, scope = (
                _list_referenced_names(code),
                value.__globals__ | _get_closure_variables(value),
            )
            for referenced_name in (
                referenced_name for referenced_name in referenced_names if referenced_name in scope
            ):
                visit_value(referenced_name, scope[referenced_name], referenced_names)
        else:
            for inner_value in _unwrap_values(value):
                visit_value(name, inner_value, referenced_names)

    visit_value(model_class.__qualname__, model_class, [])
    return dict(sorted(hashes.items()))


def _format_constant(value: Any) -> str | None:
    """Returns a deterministic representation of a constant, or None for any other value."""
    if isinstance(value, _CONSTANT_TYPES):
        return repr(value)
    if isinstance(value, np.ndarray | np.number | jax.Array):
        return repr(value.tolist()) if jnp.issubdtype(value.dtype, np.number) else None
    if not isinstance(value, tuple | list | set | frozenset | dict):
        return None
    items = [_format_constant(x) for x in (value.items() if isinstance(value, dict) else value)]
    if None in items:
        return None
    return repr(sorted(map(str, items)) if isinstance(value, set | frozenset) else items)


def _iter_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yields the bases and members of `cls`, without data added by Python, Flax and pydantic.

    The names of that data contain a double underscore, except for `model_config`.
    """
    yield from ((base.__qualname__, base) for base in cls.__bases__)
    for name, member in vars(cls).items():
        if name == "__annotate_func__":  # Python 3.14 generates it, for lazy annotations.
            continue
        if ("__" not in name and name != "model_config") or callable(member):
            yield f"{cls.__qualname__}.{name}", member


def _unwrap_values(value: Any) -> list[Any]:
    """Returns the values inside a collection or a library decorator, which may be user code."""
    if isinstance(value, tuple | list | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial | functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return [wrapped] if wrapped else []


def _get_closure_variables(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _list_referenced_names(code: types.CodeType) -> list[str]:
    nested_code = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return sorted(
        {*code.co_names, *code.co_freevars}.union(*map(_list_referenced_names, nested_code))
    )


def _normalize_instructions(code: types.CodeType) -> list[Any]:
    """Encodes jump targets as instruction indices: blank lines can add NOPs and shift offsets."""
    instructions = [
        x for x in dis.get_instructions(code) if x.opname not in ("NOP", "EXTENDED_ARG")
    ]

    def normalize_argument(instruction: dis.Instruction) -> Any:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return sum(other.offset < value for other in instructions)
        return (
            _normalize_instructions(value)
            if isinstance(value, types.CodeType)
            else _format_constant(value)
        )

    return [(instruction.opname, normalize_argument(instruction)) for instruction in instructions]
