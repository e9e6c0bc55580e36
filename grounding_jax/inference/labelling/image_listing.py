"""Lists the image files in the input directory of `label`."""

import collections
import logging
from pathlib import Path

from grounding_jax.errors import GroundingError
from grounding_jax.inference.labelling import output_directory
from grounding_jax.io import files, images

# Files that a user may expect to be labelled. They are skipped with a warning.
_UNSUPPORTED_EXTENSIONS = {
    "videos": {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"}
    | {".mts", ".ogv", ".webm", ".wmv"},
    "images in unsupported formats": {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf"}
    | {".raf", ".rw2", ".dcm", ".exr", ".jxl", ".pdf", ".psd", ".svg", ".tga"},
}

log = logging.getLogger(__name__)


def list_image_names(image_directory: Path, output_path: Path) -> list[str]:
    """Returns the sorted relative paths of the images under `image_directory`, recursively.

    Skips hidden files, `output_path`, and the nested datasets and contact sheets of `label`.
    """
    if not image_directory.is_dir():
        raise GroundingError(f"{image_directory}: no such directory")
    if image_directory.resolve().is_relative_to(output_path.resolve()):
        raise GroundingError(f"{output_path}: contains the input images; choose another --out")
    paths = list(files.walk_files(image_directory, skip=output_path))
    paths_by_parent = collections.defaultdict[Path, list[Path]](list)
    for path in paths:
        paths_by_parent[path.parent].append(path)
    directories = {x for parent in paths_by_parent for x in (parent, *parent.parents)}
    dataset_directories = {
        path
        for path in directories
        if path.is_relative_to(image_directory) and output_directory.is_label_output(path)
    }
    names_by_extension = collections.defaultdict[str, list[str]](list)
    for parent, child_paths in paths_by_parent.items():
        if not (dataset_directories - {image_directory}).isdisjoint((parent, *parent.parents)):
            continue
        prefix = "".join(f"{part}/" for part in parent.relative_to(image_directory).parts)
        is_dataset = parent in dataset_directories
        for path in child_paths:
            if not (is_dataset and path.name == output_directory.CONTACT_SHEET_FILE_NAME):
                names_by_extension[path.suffix.lower()].append(prefix + path.name)
    for description, extensions in _UNSUPPORTED_EXTENSIONS.items():
        if skipped := [name for x in extensions for name in names_by_extension[x]]:
            example_path = image_directory / min(skipped)
            log.warning("skipped %d %s, such as %s", len(skipped), description, example_path)
    names = [name for x in images.IMAGE_EXTENSIONS for name in names_by_extension[x]]
    if not names:
        raise GroundingError(
            f"{image_directory}: has no images ({', '.join(sorted(images.IMAGE_EXTENSIONS))})"
        )
    return sorted(names)
