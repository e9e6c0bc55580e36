"""An index that matches an export's image names to image files by longest path suffix.

A different directory or extension does not match, and a tie is an error. The lookup time is
independent of the number of images.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from grounding_jax.errors import GroundingError
from grounding_jax.formats import split_names
from grounding_jax.formats.image_names import ImageName, strip_layout_directories, strip_punctuation

DirectoryParts = tuple[str, ...]


class ImageMatch(NamedTuple):
    name: ImageName
    image: ImageName
    rejected_candidates: Sequence[ImageName] = ()  # Worse matches with the same name.

    @property
    def is_exact(self) -> bool:
        return (self.name.subdirectories, self.name.stem) == (
            self.image.subdirectories,
            self.image.stem,
        )

    @property
    def outer_directories(self) -> DirectoryParts:
        """Returns the directories of `name` that are above the search root."""
        return self.name.subdirectories[
            : max(0, len(self.name.subdirectories) - len(self.image.subdirectories))
        ]


class _PathTable:
    """Indexes images by one variant of their stem, and by full path and every path suffix."""

    def __init__(self, entries: Iterable[tuple[str, str, ImageName]]) -> None:
        self._by_full_path: dict[tuple[DirectoryParts, str, str], list[ImageName]] = (
            collections.defaultdict(list)
        )
        self._by_path_suffix: dict[tuple[DirectoryParts, str, str], list[ImageName]] = (
            collections.defaultdict(list)
        )
        for stem, extension, image in entries:
            subdirectories = image.subdirectories
            for extension_key in {extension, ""} if stem else ():
                self._by_full_path[subdirectories, stem, extension_key].append(image)
                for suffix in list_path_suffixes(subdirectories):
                    self._by_path_suffix[suffix, stem, extension_key].append(image)

    def lookup_exact(
        self, subdirectories: DirectoryParts, stem: str, extension: str
    ) -> list[ImageName]:
        return self._by_full_path.get((subdirectories, stem, extension), [])

    def lookup_suffix(
        self, subdirectories: DirectoryParts, stem: str, extension: str
    ) -> list[ImageName]:
        return self._by_path_suffix.get((subdirectories, stem, extension), [])


class ImageIndex:
    def __init__(self, images: Iterable[ImageName]) -> None:
        self.images = list(images)
        directories = {image.directories for image in self.images}
        self._directory_suffixes = {
            suffix for path in directories for suffix in list_path_suffixes(path) if suffix
        }
        self._layout_free_suffixes = set(map(strip_layout_directories, self._directory_suffixes))
        self._splits = set(map(split_names.parse_directory_split, directories))
        self._by_stem = _PathTable((image.stem, image.extension, image) for image in self.images)

    def find_match(self, name: ImageName) -> ImageMatch | None:
        """Returns the best match for `name`, or None. Raises GroundingError on a tie."""
        for table, stem, extension in self._iter_name_variants(name):
            candidates = self._find_candidates(name, table, stem, extension)
            if valid_candidates := [
                image for image in candidates if not self._is_in_other_directory(name, image)
            ]:
                best = _select_best_candidate(name, valid_candidates)
                return ImageMatch(name, best, [image for image in candidates if image is not best])
        return None

    def find_first_match(self, names: Iterable[ImageName]) -> ImageMatch | None:
        return next(filter(None, map(self.find_match, names)), None)

    def find_near_match(self, name: ImageName) -> ImageName | None:
        """Returns an image that differs from `name` only in directory or extension, or None."""
        return next(iter(self._by_stem.lookup_suffix((), name.stem, "")), None)

    def _iter_name_variants(self, name: ImageName) -> Iterator[tuple[_PathTable, str, str]]:
        """Yields the (table, stem, extension) lookups for `name`, in order of preference.

        A tool may have renamed either `name` or the file. If both are renamed copies of one
        original, they are different images.
        """
        yield self._by_stem, name.stem, name.extension
        for original in name.iter_original_names():
            yield self._normalised_stem_table, strip_punctuation(original.stem), original.extension
        yield self._original_stem_table, strip_punctuation(name.stem), name.extension

    @functools.cached_property
    def _normalised_stem_table(self) -> _PathTable:
        return _PathTable(
            (strip_punctuation(image.stem), image.extension, image) for image in self.images
        )

    @functools.cached_property
    def _original_stem_table(self) -> _PathTable:
        return _PathTable(
            (strip_punctuation(original.stem), original.extension, image)
            for image in self.images
            for original in image.iter_original_names()
        )

    def _find_candidates(
        self, name: ImageName, table: _PathTable, stem: str, extension: str
    ) -> list[ImageName]:
        """Returns the images whose path ends in `name`, or else whose path is a suffix of it."""
        if name.is_full_path:
            return table.lookup_exact(name.subdirectories, stem, extension)
        if candidates := table.lookup_suffix(name.subdirectories, stem, extension):
            return candidates
        for suffix in list_path_suffixes(name.subdirectories):
            # If the name's directory exists, the image is either in it or missing.
            if (
                candidates := table.lookup_exact(suffix, stem, extension)
            ) or suffix in self._layout_free_suffixes:
                return candidates
        return []

    def _is_in_other_directory(self, name: ImageName, image: ImageName) -> bool:
        """Returns whether the directory of `name`, or of its split, exists without `image`."""
        if name.directories in self._directory_suffixes:
            return image.directories[-len(name.directories) :] != name.directories
        has_split_directory = bool(name.split) and name.split in self._splits
        return has_split_directory and split_names.parse_directory_split(image.directories) not in (
            "",
            name.split,
        )


def _select_best_candidate(name: ImageName, images: list[ImageName]) -> ImageName:
    file_name = PurePosixPath(name.raw_path).name
    preferences: list[Callable[[ImageName], bool]] = [
        lambda image: (
            bool(name.split) and split_names.parse_directory_split(image.directories) == name.split
        ),
        lambda image: image.subdirectories == name.subdirectories,
        lambda image: image.directories == name.directories,
        # Some file systems distinguish names that `normalize_name` merges, such as a.jpg and A.jpg.
        lambda image: f"/{image.raw_path}".endswith(f"/{name.raw_path}"),
        lambda image: PurePosixPath(image.raw_path).stem == file_name,
    ]
    for is_preferred in preferences:
        images = list(filter(is_preferred, images)) or images
    if len(images) > 1:
        raise GroundingError(
            f"{name.raw_path} could be {images[0].raw_path} or {images[1].raw_path}; "
            f"remove one, or give --images a subdirectory"
        )
    return images[0]


def list_path_suffixes(directories: DirectoryParts) -> list[DirectoryParts]:
    """Returns every suffix of `directories`, from the full path to the empty tuple."""
    return [directories[start:] for start in range(len(directories) + 1)]
