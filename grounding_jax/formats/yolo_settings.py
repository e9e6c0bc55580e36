"""Parses YOLO class names and splits from data.yaml, obj.data, class lists and image lists."""

import functools
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pydantic
import yaml

from grounding_jax.errors import GroundingError
from grounding_jax.formats import split_names
from grounding_jax.formats.image_index import list_path_suffixes
from grounding_jax.formats.image_names import LABEL_DIRECTORIES, LAYOUT_DIRECTORIES, normalize_name
from grounding_jax.formats.splits import SplitDeclaration
from grounding_jax.io import files, validation
from grounding_jax.text import spans

# The class list files of Label Studio, CVAT and Roboflow, in that order.
CLASS_LIST_FILE_NAMES = ("classes.txt", "obj.names", "_darknet.labels")
YAML_EXTENSIONS = (".yaml", ".yml")
_MAX_CLASS_ID = 100_000  # Bounds the memory for a list with gaps.


class ClassName(NamedTuple):
    name: str
    location: str


class ClassList(NamedTuple):
    names: dict[int, ClassName]
    has_keypoints: bool = False  # In a pose dataset, keypoints follow each box.


class _DataYaml(pydantic.BaseModel):
    names: dict[int, str] | list[str] | None = None
    path: str = ""
    kpt_shape: list[int] | None = None


class _StrictYamlLoader(yaml.BaseLoader):
    """Loads every scalar as a string, so a class may be named "no". Rejects duplicate keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, line_numbers = super().construct_mapping(node, deep), dict[str, int]()
        for key, _ in node.value:
            if key.value in line_numbers:
                raise yaml.YAMLError(
                    f"lines {line_numbers[key.value]} and {key.start_mark.line + 1} "
                    f"both give {key.value}"
                )
            line_numbers[key.value] = key.start_mark.line + 1
        return mapping


class YoloSettings:
    """The class lists and split declarations among the files `paths` of a YOLO export."""

    def __init__(self, export_root: Path, paths: Sequence[Path]) -> None:
        self._root, self._paths = export_root, paths
        documents = {
            path: _load_yaml(path) for path in paths if path.suffix.lower() in YAML_EXTENSIONS
        }
        self._yamls = {
            path: fields for path, fields in documents.items() if {"names", "nc"} & {*fields}
        }
        self._class_lists = {
            path: _load_class_list(path)
            for path in paths
            if path.name.lower() in CLASS_LIST_FILE_NAMES
        }
        for path, fields in self._yamls.items():
            parsed = validation.parse_value(_DataYaml, fields, str(path))
            names = parsed.names or {}
            indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
            class_names = {
                index: ClassName(name, f"{path}: names[{index}]") for index, name in indexed_names
            }
            self._class_lists[path] = ClassList(class_names, bool(parsed.kpt_shape))
        if not any(classes.names for classes in self._class_lists.values()):
            raise GroundingError(
                f"{export_root}: has no data.yaml with `names`, "
                f"nor {' or '.join(CLASS_LIST_FILE_NAMES)}"
            )
        self._class_lists_by_directory: dict[tuple[str, ...], list[ClassList]] = {}
        for path, classes in self._class_lists.items():
            self._class_lists_by_directory.setdefault(self._get_directory_key(path), []).append(
                classes
            )

    def get_classes(self, label_file: Path) -> ClassList:
        """Returns the merged class lists in the directory of `label_file` and its ancestors.

        If there are none, all class lists are merged. Conflicting names raise GroundingError.
        """
        directory_key = self._get_directory_key(label_file)
        ancestor_lists = (
            self._class_lists_by_directory.get(directory_key[:depth], [])
            for depth in range(len(directory_key) + 1)
        )
        class_lists = [classes for directory_lists in ancestor_lists for classes in directory_lists]
        return (
            _merge_class_lists(class_lists)
            if any(classes.names for classes in class_lists)
            else self._all_classes
        )

    @functools.cached_property
    def _all_classes(self) -> ClassList:
        return _merge_class_lists(list(self._class_lists.values()))

    def list_class_names(self) -> list[str]:
        """Returns the name of each id from 0. An id with no name is named by its number.

        Where directories number their classes differently, the longest list applies.
        """
        class_lists = sorted((classes.names for classes in self._class_lists.values()), key=len)
        names = {index: x.name.strip() for entries in class_lists for index, x in entries.items()}
        if max(names) > _MAX_CLASS_ID:
            raise GroundingError(f"{self._root}: class id {max(names)} exceeds {_MAX_CLASS_ID:,}")
        return [
            unicodedata.normalize("NFC", names.get(index) or str(index))
            for index in range(max(names) + 1)
        ]

    def list_split_declarations(self, list_files: Sequence[Path]) -> list[SplitDeclaration]:
        """Returns the declarations in the settings files, then those implied by `list_files`.

        A list file that is named after a split is used only if no settings file declares that
        split.
        """
        declarations = [*self._iter_yaml_declarations(), *self._iter_darknet_declarations()]
        declared_splits, used_files = (
            {declaration.split for declaration in declarations},
            {declaration.list_file for declaration in declarations},
        )
        for path in list_files:
            if (
                (split := split_names.parse_split(path.stem))
                and split not in declared_splits
                and path not in used_files
            ):
                declarations.append(
                    SplitDeclaration(split, str(path), path, base=self._get_parent_parts(path))
                )
        return declarations

    def _iter_yaml_declarations(self) -> Iterator[SplitDeclaration]:
        """Skips YAML files next to a data.yaml: they are alternative splits of the same images."""
        data_yaml_directories = {path.parent for path in self._yamls if path.stem.lower() == "data"}
        for path, fields in self._yamls.items():
            if path.stem.lower() == "data" or path.parent not in data_yaml_directories:
                for key, values in fields.items():
                    for value in values if isinstance(values, list) else [values]:
                        yield from self._parse_declaration(path, key, value, fields.get("path", ""))

    def _iter_darknet_declarations(self) -> Iterator[SplitDeclaration]:
        for path in (path for path in self._paths if path.suffix.lower() == ".data"):
            for line in files.read_text(path).splitlines():
                key, _, value = line.partition("#")[0].partition("=")
                yield from self._parse_declaration(path, key.strip(), value.strip())

    def _parse_declaration(
        self, path: Path, key: str, value: Any, root: str = ""
    ) -> Iterator[SplitDeclaration]:
        # Ultralytics' `minival` is a subset of another split, not a separate split.
        split = "" if key == "minival" else split_names.parse_split(key)
        # CVAT declares a subset of any name as `<key>: <key>.txt`.
        is_subset = split or (key != "minival" and value == f"{key}.txt")
        if not is_subset or not isinstance(value, str) or value.strip() in ("", "null", "~"):
            return
        location, declared_path = (
            f"{path}: `{key}: {value}`",
            PurePosixPath(value.replace("\\", "/")),
        )
        declared_path = PurePosixPath(root.replace("\\", "/"), declared_path)
        parts = tuple(normalize_name(part) for part in declared_path.parts if part.strip("./"))
        base = tuple(map(normalize_name, self._get_parent_parts(path)))
        candidates = (
            self._text_files.get(prefix + suffix)
            for suffix in list_path_suffixes(parts)
            for prefix in (base, ())
        )
        if list_file := next(filter(None, candidates), None):
            yield SplitDeclaration(
                split, location, list_file, base=self._get_parent_parts(list_file)
            )
        # Without the list file, the val images would default to train.
        elif split == "val" and declared_path.suffix.lower() == ".txt":
            raise GroundingError(
                f"{location} is not in {self._root}; add the list, or remove the line"
            )
        else:
            yield SplitDeclaration(
                split, location, directory=str(declared_path), base=self._get_parent_parts(path)
            )

    @functools.cached_property
    def _text_files(self) -> dict[tuple[str, ...], Path]:
        text_paths = (path for path in self._paths if path.suffix.lower() == ".txt")
        return {
            tuple(map(normalize_name, path.relative_to(self._root).parts)): path
            for path in text_paths
        }

    def _get_parent_parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self._root.parts) : -1]

    def _get_directory_key(self, path: Path) -> tuple[str, ...]:
        directories = map(normalize_name, self._get_parent_parts(path))
        return tuple(
            name for name in directories if name not in LABEL_DIRECTORIES | LAYOUT_DIRECTORIES
        )


def _load_yaml(path: Path) -> dict[str, Any]:
    try:
        fields = yaml.load(files.read_text(path), _StrictYamlLoader)
    except yaml.YAMLError as error:
        raise GroundingError(f"{path}: not YAML ({' '.join(str(error).split())})") from None
    return (
        {key: value for key, value in fields.items() if value} if isinstance(fields, dict) else {}
    )


def _load_class_list(path: Path) -> ClassList:
    names = [line.strip() for line in files.read_text(path).rstrip().splitlines()]
    if "" in names:
        raise GroundingError(
            f"{path}:{names.index('') + 1}: is blank, and only some tools count it as a class; "
            f"remove the line, or give it a name"
        )
    return ClassList({i: ClassName(name, f"{path}:{i + 1}") for i, name in enumerate(names)})


def _merge_class_lists(class_lists: Sequence[ClassList]) -> ClassList:
    """Merges lists whose common ids agree. Lengths may differ, as tools append new classes."""
    if len(class_lists) == 1:
        return class_lists[0]
    names: dict[int, ClassName] = {}
    for index, entry in (item for classes in class_lists for item in classes.names.items()):
        first_entry = names.setdefault(index, entry)
        if first_entry.name != entry.name and spans.normalize_text(
            first_entry.name
        ) != spans.normalize_text(entry.name):
            raise GroundingError(
                f"class {index} is {first_entry.name!r} in {first_entry.location}, and "
                f"{entry.name!r} in {entry.location}; correct or remove one"
            )
    return ClassList(names, any(classes.has_keypoints for classes in class_lists))
