"""Matches per-image label files (YOLO and VOC) to the images with the same stem."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from grounding_jax.formats import image_directory
from grounding_jax.formats.image_index import ImageMatch
from grounding_jax.formats.image_names import LABEL_DIRECTORIES, ImageName, normalize_name


def find_export_root(source: Path) -> Path:
    """Returns the directory of `source`, or its parent if that is a label directory."""
    directory = (source if source.is_dir() else source.parent).resolve()
    return directory.parent if normalize_name(directory.name) in LABEL_DIRECTORIES else directory


def list_candidate_names(
    path: PurePath, image_directory_name: str, *, has_extension: bool = False
) -> list[ImageName]:
    """Returns the candidate image names for a label file, in order of preference.

    The first replaces each label directory in `path` with `image_directory_name`, and the second is
    next to the label file. `path` is relative to the export root, and excludes the label file's
    extension.
    """
    parallel_parts = [
        image_directory_name if normalize_name(part) in LABEL_DIRECTORIES else part
        for part in path.parent.parts
    ]
    paths = dict.fromkeys([PurePath(*parallel_parts, path.name).as_posix(), path.as_posix()])
    return [
        ImageName.from_path(path, has_extension=has_extension)._replace(is_full_path=True)
        for path in paths
    ]


def match_images(
    candidate_names: Mapping[Path, Sequence[ImageName]],
    export_root: Path,
    directory: image_directory.ImageDirectory,
) -> dict[Path, ImageMatch | None]:
    """Matches by full path if `directory` is `export_root`, and otherwise by path suffix."""
    if directory.path.resolve() != export_root:
        candidate_names = {
            path: [name._replace(is_full_path=False) for name in names]
            for path, names in candidate_names.items()
        }
    return directory.match_images(candidate_names)
