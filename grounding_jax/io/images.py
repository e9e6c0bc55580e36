"""Image loading: decodes paths, PIL images and arrays to 8-bit RGB, with EXIF orientation."""

import contextlib
import functools
import importlib.util
import io
import math
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from grounding_jax.errors import GroundingError, raise_unless_corrupt
from grounding_jax.io import outputs
from grounding_jax.io.outputs import PathLike

ImageLike = PathLike | Image.Image | np.ndarray
Size = tuple[int, int]

_MAX_PIXELS = 160_000_000
# An allowlist, because Pillow decodes some other formats, such as EPS, with external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
IMAGE_EXTENSIONS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".jp2", ".heic", ".heif"),
}
_HEIC_BRANDS = (
    b"ftypheic",
    b"ftypheix",
    b"ftyphevc",
    b"ftypmif1",
    b"ftypmsf1",
)  # At byte offset 4.
# The transpose that corrects each EXIF orientation. Those from 5 to 8 swap width and height.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MIN_SWAPPED_ORIENTATION = 5
# Cameras and scanners store these bit depths in wider integer types.
_WHITE_LEVELS = (2**8 - 1, 2**12 - 1, 2**16 - 1)
_STRIP_PIXELS = 2**20  # A large image is processed in strips, to avoid a full-size copy.
# Resizing rounds width and height, which changes the aspect ratio by less than this.
_ASPECT_RATIO_TOLERANCE = 0.02

_warning_filter_stack, _reader_count_lock, _reader_count = (
    contextlib.ExitStack(),
    threading.Lock(),
    0,
)


class ImageFile(NamedTuple):
    """A decoded image file, and the properties that decoding discards."""

    image: Image.Image
    size: Size  # As `read_image_size` returns it. `image` may be smaller.
    is_transposed: bool  # Whether the EXIF orientation rotates or mirrors it.
    has_multiple_frames: bool  # `image` is only the first frame or page.


def load_image_file(path: Path, *, min_side: int | None = None) -> ImageFile:
    """Like `load_image`, but also returns the file's properties, without opening it again."""
    with _open_image(path) as opened_image:
        if opened_image.format == "PNG":  # EXIF may follow the pixel data.
            _load_pixels(opened_image, str(path))
        size = _get_upright_size(opened_image)
        is_transposed = _get_exif_orientation(opened_image) in _EXIF_TRANSPOSES
        _reduce_decoded_size(opened_image, str(path), min_side)
        if opened_image.format == "JPEG" and opened_image.mode == "RGB" and not is_transposed:
            _load_pixels(opened_image, str(path))  # It needs no conversion, and so no copy.
            return ImageFile(opened_image, size, is_transposed=False, has_multiple_frames=False)
        image, has_multiple_frames = _convert_to_rgb(opened_image, str(path)), False
        with contextlib.suppress(Exception):  # A later frame may be corrupt.
            # A camera's JPEG (MPO) may embed a preview or a depth map, and is still one image.
            is_animated = getattr(opened_image, "is_animated", False)
            has_multiple_frames = opened_image.format != "MPO" and is_animated
        return ImageFile(image, size, is_transposed, has_multiple_frames)


def load_image(source: ImageLike, *, min_side: int | None = None) -> Image.Image:
    """Returns `source` as 8-bit RGB, with EXIF orientation applied and alpha over white.

    Args:
        source: A path, a PIL image, or an array of shape (height, width) or (height, width,
            channels) with 1, 3 or 4 channels.
        min_side: If set, a large JPEG file is decoded at 1/2, 1/4 or 1/8 scale, with width and
            height of at least this many pixels.

    Raises:
        GroundingError: The image is missing, corrupt, too large or in an unsupported format.
    """
    if isinstance(source, str | os.PathLike):
        with _open_image(Path(source)) as opened_image:
            _reduce_decoded_size(opened_image, str(source), min_side)
            return _convert_to_rgb(opened_image, str(source))
    image = source if isinstance(source, Image.Image) else _array_to_image(np.asarray(source))
    return _convert_to_rgb(image, getattr(image, "filename", None) or "the image")


def decode_image(content: bytes, name: str) -> Image.Image:
    """Decodes the bytes of an image file as `load_image` does. Errors start with `name`."""
    with _open_image(name, io.BytesIO(content)) as opened_image:
        return _convert_to_rgb(opened_image, name)


def encode_preview_jpeg(image: Image.Image, max_side: int = 1280) -> bytes:
    """Returns `image` as a JPEG whose width and height are at most `max_side`."""
    scale, buffer = min(1, max_side / max(image.size)), io.BytesIO()
    width, height = (max(1, round(scale * length)) for length in image.size)
    image.resize((width, height), reducing_gap=2).save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def iter_strips(size: Size) -> Iterator[tuple[int, int, int, int]]:
    """Yields the crop boxes of full-width horizontal strips, from top to bottom."""
    width, height = size
    row_count = max(1, _STRIP_PIXELS // width)
    return ((0, top, width, min(top + row_count, height)) for top in range(0, height, row_count))


def has_exif_transpose(path: Path) -> bool:
    """Returns whether the image's EXIF orientation rotates or mirrors it."""
    with _open_image(path) as image:
        return _get_exif_orientation(image) in _EXIF_TRANSPOSES


def read_image_size(path: Path) -> Size:
    """Returns the width and height that `load_image` would return, without decoding a JPEG."""
    with _open_image(path) as image:
        if image.format == "PNG":  # EXIF may follow the pixel data, so Pillow decodes it anyway.
            image.load()
        return _get_upright_size(image)


def has_swapped_sides(frame_size: Size, image_size: Size) -> bool:
    """Returns whether the two aspect ratios match only after a 90-degree rotation."""
    frame_log_ratio, image_log_ratio = (
        math.log(width / height) for width, height in (frame_size, image_size)
    )
    return abs(frame_log_ratio + image_log_ratio) < min(
        _ASPECT_RATIO_TOLERANCE, abs(frame_log_ratio - image_log_ratio) - _ASPECT_RATIO_TOLERANCE
    )


def resolve_frame_size(
    path: Path, record_size: Size | None, image_size: Size | None = None
) -> Size:
    """Returns the coordinate frame of a record's boxes: `record_size`, or else the image's size.

    The image may have been resized since it was annotated, but not rotated. Its size is read from
    `path` unless `image_size` is given.
    """
    image_size = image_size or read_image_size(path)
    if record_size and has_swapped_sides(record_size, image_size):
        orientation_note = "after EXIF rotation" if has_exif_transpose(path) else "as stored"
        raise GroundingError(
            f"width and height are swapped: the record has {record_size[0]} x {record_size[1]}, "
            f"and {path} is {image_size[0]} x {image_size[1]} {orientation_note}; "
            f"give them, and the boxes, as a viewer shows it"
        )
    return record_size or image_size


@functools.cache
def _get_supported_formats() -> tuple[str, ...]:
    if not importlib.util.find_spec("pillow_heif"):
        return _FORMATS
    importlib.import_module("pillow_heif").register_heif_opener()
    return *_FORMATS, "HEIF"


@contextlib.contextmanager
def _open_image(path: Path | str, content: IO[bytes] | None = None) -> Iterator[Image.Image]:
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_suppress_pillow_warnings())
            if content is None:
                outputs.register_input(path)
            file = content or stack.enter_context(Path(path).open("rb"))
            is_heic = file.read(12)[4:] in _HEIC_BRANDS
            if is_heic and _is_truncated(file):
                raise GroundingError(f"{path}: the image is damaged or truncated")
            yield stack.enter_context(Image.open(file, formats=_get_supported_formats()))
    except FileNotFoundError:
        raise GroundingError(f"{path}: no such image") from None
    except UnidentifiedImageError:
        if is_heic and "HEIF" not in _get_supported_formats():
            raise GroundingError(f"{path}: HEIC needs pip install 'grounding-jax[heic]'") from None
        raise GroundingError(
            f"{path}: not an image ({', '.join(_get_supported_formats())} are read)"
        ) from None
    except Image.DecompressionBombError:
        raise GroundingError(f"{path}: past the limit of {_MAX_PIXELS:,} pixels") from None
    except GroundingError:
        raise
    except Exception as error:  # Each of Pillow's decoders raises different exception types.
        raise GroundingError(f"{path}: cannot read the image ({error})") from None


def _is_truncated(heic_file: IO[bytes]) -> bool:
    """Returns whether the `mdat` box extends past the end of the file.

    libheif would leave the missing tiles blank.
    """
    offset, file_size = 0, heic_file.seek(0, os.SEEK_END)
    while offset < file_size:
        heic_file.seek(offset)
        header = heic_file.read(16)
        box_size = int.from_bytes(header[:4])
        # A size of 1 means that a 64-bit size follows, and 0 that the box extends to end of file.
        box_size = int.from_bytes(header[8:]) if box_size == 1 else box_size
        if header[4:8] == b"mdat" and offset + box_size > file_size:
            return True
        offset = offset + box_size if box_size else file_size
    return False


def _get_upright_size(image: Image.Image) -> Size:
    # Pillow applies a TIFF's orientation on opening, so its size is already swapped.
    is_swapped = _get_exif_orientation(image) >= _MIN_SWAPPED_ORIENTATION and image.format != "TIFF"
    return image.size[::-1] if is_swapped else image.size


def _reduce_decoded_size(image: Image.Image, name: str, min_side: int | None) -> None:
    if min_side and min(image.size) >= 2 * min_side:
        _check_size(image, name)
        image.draft(None, (min_side, min_side))


def _get_exif_orientation(image: Image.Image) -> int:
    """Returns 1 (no transpose) for absent or invalid EXIF data, which viewers also ignore."""
    with contextlib.suppress(Exception):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _EXIF_TRANSPOSES:
            return orientation
    return 1


def _array_to_image(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise GroundingError(
            f"an image array must be height x width, with 1, 3 or 4 channels last; "
            f"got shape {array.shape}"
        )
    is_16_bit = array.dtype.kind == "u" and array.dtype.itemsize == 2
    return Image.fromarray(
        _convert_to_uint8(array, "the image array", [65535 if is_16_bit else 255])
    )


def _convert_to_uint8(pixels: np.ndarray, name: str, white_levels: Sequence[int]) -> np.ndarray:
    """Rescales `pixels` to uint8.

    The white level is 1 for floats. For integers it is the first of `white_levels` that no pixel
    exceeds.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "fbiu":
        raise GroundingError(f"{name}: pixels must be numbers, not {pixels.dtype}")
    white_levels = white_levels if pixels.dtype.kind in "iu" else (1,)
    min_value, max_value = pixels.min(), pixels.max()
    if not (min_value >= 0 and max_value <= white_levels[-1]):
        raise GroundingError(
            f"{name}: {pixels.dtype} pixels must lie between 0 and {white_levels[-1]}, "
            f"but range from {min_value} to {max_value}"
        )
    scale = np.float32(255 / next(level for level in white_levels if max_value <= level))
    return np.rint(np.multiply(pixels, scale, dtype=np.float32)).astype(np.uint8)


def _check_size(image: Image.Image, name: str) -> None:
    if not 0 < image.width * image.height <= _MAX_PIXELS:
        raise GroundingError(
            f"{name}: {image.width} x {image.height} is outside the limit of "
            f"1 to {_MAX_PIXELS:,} pixels"
        )


def _load_pixels(image: Image.Image, name: str) -> None:
    _check_size(image, name)
    try:
        image.load()
    except Exception as error:
        raise_unless_corrupt(name, error)
        raise GroundingError(f"{name}: the image is damaged or truncated ({error})") from None


def _convert_to_rgb(image: Image.Image, name: str) -> Image.Image:
    """Returns a new RGB image, which holds no reference to `image` or to its file."""
    _load_pixels(image, name)
    transpose_method = _EXIF_TRANSPOSES.get(_get_exif_orientation(image))
    if image.mode.startswith(("I", "F")):  # `convert` would clip these modes, not rescale.
        image = Image.fromarray(_convert_to_uint8(np.asarray(image), name, _WHITE_LEVELS))
    if image.has_transparency_data:
        image = _composite_over_white(image)
    elif image.mode != "RGB" or transpose_method is None:  # `transpose` also copies.
        image = image.convert("RGB")
    if transpose_method is not None:
        image = image.transpose(transpose_method)
    image.info.clear()  # Otherwise a second call would apply the EXIF orientation again.
    return image


def _composite_over_white(image: Image.Image) -> Image.Image:
    """Converts one strip at a time, so that the RGB result is the only full-size copy."""
    result = Image.new("RGB", image.size, "white")
    for box in iter_strips(image.size):
        strip = image.crop(box).convert("RGBA")
        result.paste(strip, box, mask=strip)
    return result


@contextlib.contextmanager
def _suppress_pillow_warnings() -> Iterator[None]:
    """Suppresses Pillow's size and EXIF warnings while any thread is reading an image.

    Warning filters are process-wide, so a `catch_warnings` in each thread would restore them out of
    order.
    """
    global _reader_count
    with _reader_count_lock:
        if not _reader_count:
            _warning_filter_stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"PIL\.")
        _reader_count += 1
    try:
        yield
    finally:
        with _reader_count_lock:
            _reader_count -= 1
            if not _reader_count:
                _warning_filter_stack.close()
