"""Assigns each image of an export to a split: train, val or test.

The export's settings and list files take precedence, then file and directory names. The default is
train.
"""

import collections
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.formats import holdout, split_names
from grounding_jax.formats.annotations import Record
from grounding_jax.formats.image_index import ImageIndex, list_path_suffixes
from grounding_jax.formats.image_names import (
    LABEL_DIRECTORIES,
    ImageName,
    normalize_name,
    strip_layout_directories,
)
from grounding_jax.io import files

# An image in several splits is assigned to the first of these, to keep evaluation data out of
# train.
_PRECEDENCE = ("val", "test", "testA", "testB", "train")

log = logging.getLogger(__name__)


class SplitDeclaration(NamedTuple):
    """A list file or a directory of images that an export assigns to a split."""

    split: str  # Empty for a subset whose name is not a split's, as CVAT allows.
    location: str
    list_file: Path | None = None
    directory: str = ""  # As written in the settings, possibly for another machine.
    base: tuple[str, ...] = ()  # The path from the export root to the declaring file's directory.
    has_extensions: bool = True  # VOC's list files omit extensions.
    lists_backgrounds: bool = True  # A listed image with no label file has no objects.


class SplitAssignment(NamedTuple):
    """The split of each image of an export."""

    by_label_file: dict[Path, str]
    backgrounds: dict[ImageName, str]  # Listed images that have no label file.


def infer_file_split(path: Path) -> str:
    """Returns the split in the name of the annotation file `path` or its directory, or ""."""
    directory = path.parent.resolve()
    directory = (
        directory.parent if normalize_name(directory.name) in LABEL_DIRECTORIES else directory
    )
    return split_names.parse_file_split(path.stem) or split_names.parse_split(directory.name)


def check_file_name(path: Path) -> None:
    """Raises if `path` would default to train although its name mentions an evaluation split."""
    mentioned_splits = split_names.find_mentioned_splits(path.stem) - {"train"}
    if mentioned_splits and path.is_file() and not infer_file_split(path):
        raise GroundingError(
            f"{path}: the file name mentions the split {min(mentioned_splits)!r} but does not "
            f"end in it; give --split {min(mentioned_splits)} or --split train"
        )


def infer_image_split(name: ImageName, default: str = "") -> str:
    """Returns the split of an image that no settings or list file declare."""
    return name.split or split_names.parse_directory_split(name.directories) or default or "train"


def assign_splits(
    names: Mapping[Path, ImageName], declarations: Sequence[SplitDeclaration], export_root: Path
) -> SplitAssignment:
    """Assigns splits. `names` maps each label file to the name of its image."""
    stem_names = {path: name._replace(extension="") for path, name in names.items()}
    declared_splits, backgrounds = _collect_declared_splits(list(stem_names.values()), declarations)
    unlisted = [path for path, name in stem_names.items() if name not in declared_splits]
    if unlisted and any(declaration.split == "train" for declaration in declarations):
        log.warning(
            "%d images are in no declared split, and go to their directory's or train, such as %s",
            *(len(unlisted), unlisted[0]),
        )
    resolved_splits, root_split = (
        _resolve_split_conflicts(declared_splits),
        split_names.parse_split(export_root.resolve().name),
    )

    def get_split(name: ImageName) -> str:
        return resolved_splits.get(name) or infer_image_split(name, root_split)

    return SplitAssignment(
        {path: get_split(name) for path, name in stem_names.items()},
        {name: get_split(name) for name in backgrounds},
    )


def _collect_declared_splits(
    names: list[ImageName], declarations: Sequence[SplitDeclaration]
) -> tuple[dict[ImageName, dict[str, str]], list[ImageName]]:
    """Returns each image's splits with their declarations, and the listed images not in `names`.

    A list with no entry in `names` is of an unannotated subset, such as COCO's test-dev2017.txt.
    Its images are not background images.
    """
    index, names_by_directory = ImageIndex(names), collections.defaultdict(list)
    for name in names:
        for depth in range(len(name.directories) + 1):
            names_by_directory[name.directories[:depth]].append(name)
    declared_splits: dict[ImageName, dict[str, str]] = collections.defaultdict(dict)
    labelled_names, backgrounds, unmatched = set(names), [], []
    for declaration in declarations:
        if declaration.list_file:
            members = list(_read_list_file(declaration.list_file, declaration, index))
        else:
            members = _list_directory_members(declaration, names_by_directory)
        if labelled_names.isdisjoint(members):
            log.warning("%s has none of the export's labelled images", declaration.location)
            unmatched.append(declaration)
            continue
        if not declaration.lists_backgrounds:
            members = [name for name in members if name in labelled_names]
        backgrounds += [name for name in members if name not in labelled_names]
        for name in members if declaration.split else ():
            declared_splits[name].setdefault(declaration.split, declaration.location)
    _check_held_out_declarations(names, declared_splits, unmatched)
    return declared_splits, backgrounds


def _check_held_out_declarations(
    names: Sequence[ImageName],
    declared_splits: Mapping[ImageName, Mapping[str, str]],
    unmatched: Sequence[SplitDeclaration],
) -> None:
    """Raises if the images of a val or test declaration in `unmatched` may default to train.

    That is so if train is declared, and an image is in no declared split and no split's directory.
    A declared directory that is named for a split, such as Roboflow's ../test/images, is exempt:
    its images would be assigned by that name.
    """
    held_out_declarations = [
        x
        for x in unmatched
        if x.split not in ("", "train")
        and not split_names.parse_directory_split(x.directory.split("/"))
    ]
    undeclared = [
        x
        for x in names
        if x not in declared_splits and not split_names.parse_directory_split(x.directories)
    ]
    if held_out_declarations and undeclared and any("train" in x for x in declared_splits.values()):
        raise GroundingError(
            f"{held_out_declarations[0].location} matches no labeled image, and {len(undeclared)} "
            f"image(s) in no declared split would go to train, such as {undeclared[0].raw_path}; "
            f"correct that declaration, or remove it"
        )


def _read_list_file(
    list_file: Path, declaration: SplitDeclaration, index: ImageIndex
) -> Iterator[ImageName]:
    """Yields the entry in `index` for each line, or the parsed line if there is none.

    A line is matched first as a path relative to `declaration.base`, and then by path suffix.
    """
    for line_number, line in enumerate(files.read_text(list_file).splitlines(), 1):
        if not line.strip():
            continue
        extension_flags = dict.fromkeys([declaration.has_extensions, True])
        names = [
            ImageName.from_path(line.strip(), has_extension=has_extension)._replace(extension="")
            for has_extension in extension_flags
        ]
        base = tuple(map(normalize_name, declaration.base))
        full_names = [
            name._replace(directories=base + name.directories, is_full_path=True) for name in names
        ]
        with prefix_errors(f"{list_file}:{line_number}"):
            match = index.find_first_match([*full_names, *names])
        yield match.image if match else _resolve_line(line.strip(), base)


def _resolve_line(line: str, base: tuple[str, ...]) -> ImageName:
    """Parses a `line` of a list file. "./" refers to `base`, the list file's directory."""
    is_relative = (
        line.replace("\\", "/").startswith("./") or not ImageName.from_path(line).directories
    )
    return ImageName.from_path("/".join([*base, line]) if is_relative else line)


def _list_directory_members(
    declaration: SplitDeclaration, names_by_directory: Mapping[tuple[str, ...], list[ImageName]]
) -> list[ImageName]:
    """Returns the names in the directory that has the longest suffix of the declared path."""
    base = tuple(map(normalize_name, declaration.base))
    path = ImageName.from_path(f"{declaration.directory}/_").directories
    suffixes = [suffix for suffix in list_path_suffixes(path) if suffix or not path]
    # A missing test/images must not match images.
    if split_names.parse_directory_split(strip_layout_directories(path)[-1:]):
        suffixes = [suffix for suffix in suffixes if strip_layout_directories(suffix)]
    candidates = (
        names_by_directory.get(prefix + suffix) for suffix in suffixes for prefix in (base, ())
    )
    return next(filter(None, candidates), [])


def _resolve_split_conflicts(
    declared_splits: Mapping[ImageName, Mapping[str, str]],
) -> dict[ImageName, str]:
    """Selects one split per image by `_PRECEDENCE`, or train first if it would become empty."""
    has_train_only_image = any(
        locations.keys() == {"train"} for locations in declared_splits.values()
    )
    precedence = _PRECEDENCE if has_train_only_image else ("train", *_PRECEDENCE)
    resolved_splits = {
        name: min(locations, key=precedence.index) for name, locations in declared_splits.items()
    }
    overlaps = collections.defaultdict(list)
    for name, locations in declared_splits.items():
        if len(locations) > 1:
            overlaps[" and ".join(locations.values()), resolved_splits[name]].append(name.raw_path)
    for (joined_locations, split), image_paths in overlaps.items():
        log.warning(
            "%s share %d images, such as %s; those are now in %s alone",
            *(joined_locations, len(image_paths), image_paths[0], split),
        )
    return resolved_splits


def move_to_val(records: Sequence[Record], fraction: float) -> None:
    """Moves `fraction` of the train records to val, selected by id. Duplicates share one split."""
    train_records = [record for record in records if record.split == "train"]
    group_keys = [ImageName.from_path(str(record.id)).group_key for record in train_records]
    if not (val_keys := holdout.select_validation_groups(group_keys, fraction)):
        log.warning("--val moved nothing: train has fewer than two different images")
    for record, key in zip(train_records, group_keys, strict=True):
        if key in val_keys:
            record.split = "val"
