"""Loads ml_collections config files, and applies variants and overrides."""

import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from grounding_jax.config import migrations
from grounding_jax.config.schema import Config, flatten_fields
from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs, validation
from grounding_jax.io.files import PathLike

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel keeps the configs inside the package, and a checkout beside it.
_BUILT_IN_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
_DIRECTORY_FIELD_PATTERN = re.compile(
    r"features\.(detector|resnet|text_encoder|encoders\.\w+\.name)|inputs\.parser"
)


def list_built_in_configs() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN_CONFIG_DIRECTORY.glob("[!_]*.py"))


def load_config(name: PathLike) -> ConfigDict:
    """Executes a config file, and returns its config.

    Args:
        name: A built-in config's name or a Python file's path, with an optional `:variant` suffix.

    Returns:
        The file's `ConfigDict` with the variant applied. Its fields are not yet validated.

    Raises:
        GroundingError: The config or the variant does not exist, or the file raises an exception.
    """
    path, variant = _locate_config(os.fspath(name))
    outputs.register_input(path)
    try:
        return _execute_config(path, variant)
    except GroundingError:
        raise
    except Exception as error:  # The file is user code, and can raise any exception.
        frames = traceback.extract_tb(error.__traceback__)
        line_suffixes = [
            f":{frame.lineno}" for frame in frames if frame.filename == str(path.absolute())
        ]
        location = f"{path}{line_suffixes[-1] if line_suffixes else ''}"
        raise GroundingError(f"{location}: {type(error).__name__}: {error}") from None


def variants_of(name: str) -> dict[str, dict[str, Any]]:
    """Returns the `VARIANTS` of the config `name`: the field overrides, by variant name."""
    load_config(name)  # Reports any error in the file with its location.
    return getattr(_import_config_module(_locate_config(name)[0]), "VARIANTS", {})


def resolve_config(
    config: PathLike | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Returns `config` validated, with `overrides` applied and omitted fields from `base`.

    Args:
        config: A `ConfigDict`, or a name that `load_config` accepts.
        overrides: Values by dotted field name, or in nested mappings.

    Raises:
        GroundingError: The config cannot be loaded, or a field is unknown or invalid.
    """
    if isinstance(config, ConfigDict):
        config_dict, location = config, "config"
    else:
        config_dict, location = load_config(config), f"config {config}"
    fields = flatten_fields(load_config("base").to_dict()) | flatten_fields(config_dict.to_dict())
    return _build_config(fields, overrides or {}, location)


def split_variant(name: str) -> tuple[str, str]:
    """Splits `name` into a file path or built-in name, and a variant, which may be empty."""
    stem, separator, variant = name.rpartition(":")
    return (stem, variant) if separator and not Path(name).is_file() else (name, "")


def apply_overrides(config: Config, overrides: Mapping[str, Any], location: str) -> Config:
    """Returns a validated copy of `config` with `overrides`. Errors start with `location`."""
    return _build_config(flatten_fields(config.model_dump()), overrides, location)


def _build_config(
    flat_fields: dict[str, Any], overrides: Mapping[str, Any], location: str
) -> Config:
    flat_fields, fields = flat_fields | flatten_fields(overrides), dict[str, Any](model={})
    for field, value in flat_fields.items():
        if field in migrations.list_removed_fields(model_name := flat_fields.get("model.name")):
            raise GroundingError(f"{location}: {field} has no effect on {model_name!r}; remove it")
        if (
            _DIRECTORY_FIELD_PATTERN.fullmatch(field)
            and value != "shipped"
            and Path(str(value)).is_dir()
        ):
            # An absolute path is independent of the working directory.
            value = value and str(Path(value).resolve())
        _set_nested_field(fields, field, value)
    return validation.parse_value(Config, fields, location)


def _locate_config(name: str) -> tuple[Path, str]:
    stem, variant = split_variant(name)
    if stem in list_built_in_configs():
        return _BUILT_IN_CONFIG_DIRECTORY / f"{stem}.py", variant
    if not Path(stem).is_file():
        raise GroundingError(
            f"{stem}: no such config file or shipped config"
            f"{validation.format_suggestion(stem, list_built_in_configs())}"
        )
    return Path(stem), variant


def _import_config_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_config_{path.stem}", path.absolute())
    if spec is None or spec.loader is None:
        raise GroundingError(f"{path}: a config is a .py file that defines get_config()")
    # Dataclasses and pydantic look up the module of a class that the file defines.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _execute_config(path: Path, variant: str) -> ConfigDict:
    module = _import_config_module(path)
    if variant and inspect.signature(module.get_config).parameters:
        return ConfigDict(module.get_config(variant))
    variants = {"base": {}, **getattr(module, "VARIANTS", {})}
    if variant and variant not in variants:
        raise GroundingError(
            f"{path.stem} has no variant {variant!r}"
            f"{validation.format_suggestion(variant, variants)}"
        )
    fields = ConfigDict(module.get_config()).to_dict()
    for field, value in variants[variant or "base"].items():
        _set_nested_field(fields, field, value)
    return ConfigDict(fields)


def _set_nested_field(fields: dict[str, Any], field: str, value: Any) -> None:
    *groups, name = field.split(".")
    for group in groups:
        fields = fields.setdefault(group, {})
        if not isinstance(fields, dict):
            raise GroundingError(f"config.{field}: {group} has no fields")
    if isinstance(current := fields.get(name), dict) and current and not isinstance(value, Mapping):
        raise GroundingError(
            f"config.{field}: has fields, such as {min(current)}, so it cannot be set to {value!r}"
        )
    fields[name] = value
