"""Matches a dataset's image names to the files in a directory, and reports missing images."""

import collections
import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from grounding_jax.errors import GroundingError, prefix_errors
from grounding_jax.formats import split_names
from grounding_jax.formats.annotations import Record
from grounding_jax.formats.image_index import ImageIndex, ImageMatch
from grounding_jax.formats.image_names import ImageName, normalize_name, strip_layout_directories
from grounding_jax.io import files, outputs

# A file with any other extension may be an image, if an export gives its full name.
_LABEL_EXTENSIONS = {".txt", ".xml"}
# `label` writes this next to a dataset. It is not one of the dataset's images.
_CONTACT_SHEET_FILE_NAME = "sheet.jpg"

log = logging.getLogger(__name__)


class ImageDirectory:
    """The images under `path`, at any depth.

    `is_explicit` means that the user specified `path`, so it is an error if no image matches.
    """

    def __init__(self, path: Path, *, is_explicit: bool = True) -> None:
        if not path.is_dir():
            raise GroundingError(f"{path}: no such directory")
        self.path, self._is_explicit = path, is_explicit
        self._index = ImageIndex(
            ImageName.from_path(file.relative_to(path).as_posix())
            for file in files.walk_files(path)
            if file.suffix.lower() not in _LABEL_EXTENSIONS
        )

    def find_image(self, url: str) -> Path | None:
        match = self._find_match([ImageName.from_url(url)])
        return match and self.get_image_path(match)

    def get_image_path(self, match: ImageMatch) -> Path:
        return self.path.absolute() / match.image.raw_path

    def match_images[Key](
        self, candidate_names: Mapping[Key, Sequence[ImageName]]
    ) -> dict[Key, ImageMatch | None]:
        """Matches each key to an image, using the first of its candidate names that matches.

        Returns:
            The match of each key. Keys with no image are omitted with a warning. If no key matches
                and the directory is not explicit, every key maps to None.

        Raises:
            GroundingError: A name is ambiguous, two keys match one image, a matched path is not
                UTF-8, or no key matches in an explicit directory.
        """
        matches_by_key = {
            key: match
            for key, names in candidate_names.items()
            if (match := self._find_match(names))
        }
        matches_by_key = self._remove_false_matches(matches_by_key)
        missing = [names[0] for key, names in candidate_names.items() if key not in matches_by_key]
        if missing and not matches_by_key and not self._is_explicit:
            log.warning("%s; give --images to use them", self._format_no_images_message(missing))
            return dict.fromkeys(candidate_names)
        references_by_path: dict[str, str] = {}
        for key, match in matches_by_key.items():
            self._register_match(match, str(key), references_by_path)
        self._report_missing(missing, len(matches_by_key))
        return dict(matches_by_key)

    def attach_images(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yields the `records` whose image exists, with `image` set to its absolute path.

        This is the streaming counterpart of `match_images`, for datasets too large for memory.
        """
        missing, matched_count, references_by_path = [], 0, dict[str, str]()
        for record in records:
            name = ImageName.from_url(record.image or "")
            if match := self._find_match([name]):
                self._register_match(match, name.raw_path, references_by_path)
                record.image, matched_count = str(self.get_image_path(match)), matched_count + 1
                yield record
            else:
                missing.append(name)
        self._report_missing(missing, matched_count)

    def match_remaining_images(
        self, names: Iterable[ImageName], existing_matches: Iterable[ImageMatch]
    ) -> dict[ImageName, ImageMatch]:
        """Matches `names`, omitting images that are missing or in `existing_matches`."""
        references_by_path = {
            match.image.raw_path: match.name.raw_path for match in existing_matches
        }
        matches = {}
        for name in names:
            if (
                match := self._find_match([name])
            ) and match.image.raw_path not in references_by_path:
                self._register_match(match, name.raw_path, references_by_path)
                matches[name] = match
        return matches

    def warn_about_unlabelled(self, matches: Iterable[ImageMatch | None]) -> None:
        """Warns about images not in `matches`. They may be unreviewed, so are not negatives."""
        labelled = {match.image for match in matches if match}
        unlabelled = [
            image for image in self._index.images if image.extension and image not in labelled
        ]
        unlabelled = [image for image in unlabelled if image.raw_path != _CONTACT_SHEET_FILE_NAME]
        if labelled and unlabelled:
            log.warning(
                "skipped %d images with no label file, such as %s",
                len(unlabelled),
                self.path / unlabelled[0].raw_path,
            )

    def get_image_id(self, match: ImageMatch) -> str:
        """Returns a format-independent id: the image's path without format-specific parts."""
        *directories, file_name = PurePosixPath(match.image.raw_path).parts
        id_parts = strip_layout_directories(directories)
        if self._name_counts[_get_split_independent_key(match.image)] == 1:
            referenced_parts = id_parts[max(0, len(id_parts) - len(match.name.subdirectories)) :]
            id_parts = tuple(part for part in referenced_parts if not split_names.parse_split(part))
        return unicodedata.normalize("NFC", "/".join([*id_parts, file_name]))

    @functools.cached_property
    def _name_counts(self) -> collections.Counter[tuple[str, ...]]:
        return collections.Counter(map(_get_split_independent_key, self._index.images))

    def _find_match(self, names: Sequence[ImageName]) -> ImageMatch | None:
        with prefix_errors(str(self.path)):
            return self._index.find_first_match(names)

    def _remove_false_matches[Key](
        self, matches_by_key: dict[Key, ImageMatch]
    ) -> dict[Key, ImageMatch]:
        """Removes each inexact match that the other matches show to be a different image."""
        matches = matches_by_key.values()
        exactly_matched = {match.image for match in matches if match.is_exact}
        # A directory whose files are always rejected holds derived files, such as masks and
        # thumbnails.
        rejected_directories = {
            image.directories for match in matches for image in match.rejected_candidates
        }
        rejected_directories -= {
            match.image.directories
            for match in matches
            if match.rejected_candidates or match.is_exact
        }
        root_name = (normalize_name(self.path.resolve().name),)
        is_root_referenced = any(match.outer_directories[-1:] == root_name for match in matches)

        def is_false_match(match: ImageMatch) -> bool:
            is_in_sibling = is_root_referenced and match.outer_directories[-1:] not in (
                root_name,
                (),
            )
            return (
                is_in_sibling
                or match.image in exactly_matched
                or match.image.directories in rejected_directories
            )

        return {
            key: match
            for key, match in matches_by_key.items()
            if match.is_exact or not is_false_match(match)
        }

    def _register_match(
        self, match: ImageMatch, reference: str, references_by_path: dict[str, str]
    ) -> None:
        outputs.register_input(path := self.get_image_path(match))
        if re.search("[\udc80-\udcff]", str(path)):  # Surrogate escapes of undecodable bytes.
            raise GroundingError(
                f"{str(path)!a}: the name is not UTF-8; rename the file, or set PYTHONUTF8=1"
            )
        if (
            first_reference := references_by_path.setdefault(match.image.raw_path, reference)
        ) != reference:
            raise GroundingError(
                f"{path}: both {first_reference} and {reference} match this image; "
                f"remove one, or give --images a directory that has an image for each"
            )

    def _report_missing(self, missing: Sequence[ImageName], matched_count: int) -> None:
        if missing and not matched_count:
            raise GroundingError(self._format_no_images_message(missing))
        if missing:
            log.warning(
                "skipped %d records whose image is not in %s, such as %s",
                *(len(missing), self.path, self._format_missing_example(missing)),
            )

    def _format_no_images_message(self, missing: Sequence[ImageName]) -> str:
        example = self._format_missing_example(missing)
        return f"{self.path}: has none of the {len(missing):,} images, such as {example}"

    def _format_missing_example(self, missing: Sequence[ImageName]) -> str:
        for name in missing:
            if near_match := self._index.find_near_match(name):
                return f"{name.raw_path} ({near_match.raw_path} has another directory or extension)"
        return missing[0].raw_path


def _get_split_independent_key(image: ImageName) -> tuple[str, ...]:
    return (
        *(name for name in image.subdirectories if not split_names.parse_split(name)),
        image.stem,
        image.extension,
    )


def format_image_path(output_path: Path, image_path: Path) -> str:
    """Returns `image_path` relative to the directory of `output_path` if inside, else absolute."""
    output_directory, image_path = (
        output_path.resolve().parent,
        image_path.parent.resolve() / image_path.name,
    )
    return (
        image_path.relative_to(output_directory)
        if image_path.is_relative_to(output_directory)
        else image_path
    ).as_posix()
