"""Copies images into an output dataset, so that every loader decodes the pixels `label` used."""

import collections
import shutil
from pathlib import Path, PurePosixPath

from grounding_jax.formats.labelled_dataset import LabelledDataset, LabelledImage
from grounding_jax.io.images import load_image

_MAX_STEM_BYTES = 200  # File systems allow 255, including the extension and a counter.
# Training tools silently skip other extensions, such as an iPhone's HEIC.
_PORTABLE_EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
_JPEG_QUALITY = 95  # The highest that Pillow recommends.


def assign_flat_names(dataset: LabelledDataset) -> dict[str, str]:
    """Maps each image name to a file name made by joining its path components.

    The stems are unique, because label files are matched to images by stem.
    """
    allocator, names = _NameAllocator(), {}
    for image in dataset.images:
        flat_stem = "_".join(PurePosixPath(image.name).with_suffix("").parts)
        stem = allocator.allocate_name(
            flat_stem.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore")
        )
        names[image.name] = stem + _get_output_extension(image.name)
    return names


def assign_nested_names(dataset: LabelledDataset) -> dict[str, str]:
    """Maps each image name to itself, or to a unique .jpg name if its extension is not portable."""
    names = {image.name: image.name for image in dataset.images}
    allocator = _NameAllocator(name.casefold() for name in names)
    for name in [name for name in names if not name.endswith(_get_output_extension(name))]:
        names[name] = allocator.allocate_name(
            str(PurePosixPath(name).with_suffix("")), _get_output_extension(name)
        )
    return names


def copy_image(dataset: LabelledDataset, image: LabelledImage, destination: Path) -> None:
    """Writes an upright, single-frame copy of `image` to `destination`.

    A file that is already upright and single-frame, and keeps its extension, is not re-encoded.
    """
    source = dataset.image_directory / image.name
    if not (parent := destination.parent).is_dir():
        parent.mkdir(parents=True, exist_ok=True)
    if image.is_rotated or image.is_multi_frame or source.suffix != destination.suffix:
        # Pillow rejects `quality` for TIFF.
        is_tiff = destination.suffix.lower() in (".tif", ".tiff")
        load_image(source).save(destination, None, **{} if is_tiff else {"quality": _JPEG_QUALITY})
    else:
        shutil.copyfile(source, destination)


def _get_output_extension(name: str) -> str:
    extension = PurePosixPath(name).suffix
    return extension if extension.lower() in _PORTABLE_EXTENSIONS else ".jpg"


class _NameAllocator(collections.Counter[str]):
    """Counts the requests for each name, case-insensitively because some file systems are."""

    def allocate_name(self, stem: str, extension: str = "") -> str:
        name, requested_key = stem + extension, (stem + extension).casefold()
        while name.casefold() in self:
            self[requested_key] += 1
            name = f"{stem}_{self[requested_key]}{extension}"
        self[name.casefold()] = 1
        return name
