"""Normalises the image names in an export, for comparison across tools and operating systems."""

import re
import unicodedata
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from grounding_jax.io.images import IMAGE_EXTENSIONS

LABEL_DIRECTORIES = {"labels", "annotations"}  # YOLO uses the first; VOC and COCO the second.
# These identify the format's layout, not the image. "default" is CVAT's default subset.
LAYOUT_DIRECTORIES = {"images", "jpegimages", "default"}

# The prefix of a Label Studio URL, which is not part of the user's directory tree.
_LABEL_STUDIO_URL_PREFIX = re.compile(r"^.*(\?d=|/upload/\d+/)")
# Label Studio prefixes an upload with eight hex digits. Dates and padded counters are excluded.
_LABEL_STUDIO_UPLOAD_PATTERN = re.compile(
    r"(?!(?:19|20)\d\d[01]\d[0-3]\d|000)[0-9a-f]{8}(?:-|__)(.+)"
)
# Roboflow renames each augmented copy of a.png to a_png.rf.<hash>.jpg.
_ROBOFLOW_COPY_PATTERN = re.compile(r"(.+)_([a-z]{3,4})[.-]rf[.-][0-9a-z]+")


class ImageName(NamedTuple):
    raw_path: str  # With forward slashes. `normalize_name` is applied to the next three fields.
    directories: tuple[str, ...]
    stem: str
    extension: str  # Empty if the export omits it.
    # True if `directories` is the complete path from the export root to the image.
    is_full_path: bool = False
    split: str = ""  # The split of the annotation file that references the image.

    @classmethod
    def from_path(cls, path: str, *, has_extension: bool = True) -> Self:
        """Parses `path`. If `has_extension` is False, "b.jpg" is a stem, as in b.jpg.jpg."""
        raw_path = path.replace("\\", "/")
        *directories, file_name = [
            part for part in normalize_name(raw_path).split("/") if part.strip(".")
        ] or [""]
        stem, dot, extension = file_name.rpartition(".")
        if has_extension and dot + extension in IMAGE_EXTENSIONS:
            return cls(raw_path, tuple(directories), stem, dot + extension)
        return cls(raw_path, tuple(directories), file_name, "")

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Parses a path or URL from a field of an export."""
        path = _LABEL_STUDIO_URL_PREFIX.sub("", url.strip().replace("\\", "/"))
        return cls.from_path(path.partition("?")[0] if "://" in path else path)

    @property
    def subdirectories(self) -> tuple[str, ...]:
        return strip_layout_directories(self.directories)

    def iter_original_names(self) -> Iterator[Self]:
        """Yields the name before each rename by Roboflow or Label Studio, most recent first."""
        if roboflow_match := _ROBOFLOW_COPY_PATTERN.fullmatch(self.stem):
            original = self._replace(stem=roboflow_match[1], extension=f".{roboflow_match[2]}")
        elif upload_match := _LABEL_STUDIO_UPLOAD_PATTERN.fullmatch(self.stem):
            original = self._replace(stem=upload_match[1])
        else:
            return
        yield original
        yield from original.iter_original_names()

    @property
    def group_key(self) -> str:
        """A key shared by all copies of an image, including those whose path `label` flattened."""
        if _ROBOFLOW_COPY_PATTERN.fullmatch(self.stem):
            return strip_punctuation([*self.iter_original_names()][-1].stem)
        return strip_punctuation("_".join([*self.subdirectories, self.stem]))

    @property
    def original_key(self) -> str | None:
        """The `group_key` if this is a Roboflow copy of another image, and otherwise None."""
        return self.group_key if any(self.iter_original_names()) else None


def normalize_name(name: str) -> str:
    """Normalises the letter case, percent-encoding and Unicode form of `name`."""
    return unicodedata.normalize("NFC", urllib.parse.unquote(name).replace("\\", "/")).casefold()


def strip_layout_directories(directories: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        directory
        for directory in directories
        if normalize_name(directory) not in LAYOUT_DIRECTORIES
    )


def strip_punctuation(stem: str) -> str:
    """Strips punctuation, which Label Studio removes and Roboflow replaces with dashes."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"[^-\w. ]", "", stem)))
