"""Image loading: modes, bit depths, EXIF orientation, HEIC, alpha and invalid files."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from grounding_jax.errors import GroundingError
from grounding_jax.io import files, images
from grounding_jax.io.images import load_image, read_image_size
from tests.conftest import ROOT

GRAY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
RGB = np.stack([GRAY] * 3, -1)


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.fromarray(GRAY), "png"),
        (Image.fromarray(GRAY).convert("P"), "gif"),
        (Image.fromarray(RGB).convert("CMYK"), "tiff"),
        (Image.fromarray(RGB).convert("RGBA"), "png"),
        (Image.fromarray(GRAY.astype(np.uint16) * 257), "png"),
    ],
)
def test_every_image_mode_converts_to_rgb(tmp_path, image, suffix):
    image.save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(load_image(tmp_path / f"a.{suffix}"), RGB)


@pytest.mark.parametrize("array", [RGB, GRAY, GRAY[..., None], RGB / 255, RGB.astype(int)])
def test_arrays_convert_to_rgb(array):
    np.testing.assert_array_equal(load_image(array), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_orientation_is_applied_to_size_and_pixels(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(
        path, exif=exif, **{"jpg": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    )
    assert read_image_size(path) == (6, 4)
    np.testing.assert_allclose(load_image(path), RGB, atol=3)


def test_errors_for_invalid_files_name_the_path_and_cause(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1500])
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    for name, message in [
        ("cut", "truncated"),
        ("page", "not an image"),
        ("gone", "no such image"),
    ]:
        with pytest.raises(GroundingError, match=f"{name}.jpg: .*{message}"):
            load_image(tmp_path / f"{name}.jpg")


@pytest.mark.parametrize("array", [np.zeros((3, 9, 9)), np.zeros((0, 4, 3)), RGB * 1.0])
def test_ambiguous_arrays_are_rejected(array):
    with pytest.raises(GroundingError, match="image array"):
        load_image(array)


def test_pillow_decoder_errors_name_the_path(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (300, 300, 3), np.uint8)
    Image.fromarray(noise).save(png_path := tmp_path / "a.png")
    content = png_path.read_bytes()
    png_path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    (text_path := tmp_path / "b.jpg").write_text("P3 error page not found")
    for path in (png_path, text_path, tmp_path / "c\0.jpg"):
        for read_file in (read_image_size, load_image):
            with pytest.raises(GroundingError, match=path.suffix):
                read_file(path)


@pytest.mark.parametrize("white_level", [255, 4095, 65535])
@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
def test_wide_integer_pixels_are_rescaled_to_8_bits(tmp_path, dtype, white_level):
    Image.fromarray(np.rint(GRAY * (white_level / 255)).astype(dtype)).save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(load_image(tmp_path / "a.tiff"), RGB)


def test_the_white_level_of_an_array_depends_only_on_its_dtype():
    assert load_image(np.full((2, 2), 257, np.uint16)).getpixel((0, 0)) == (1, 1, 1)
    with pytest.raises(GroundingError, match="between 0 and 255"):
        load_image(np.full((2, 2), 256))


def test_an_unsupported_pixel_range_is_reported(tmp_path):
    Image.fromarray(GRAY.astype(np.int32) << 23).save(tmp_path / "a.tiff")
    with pytest.raises(GroundingError, match=r"a\.tiff: .* range from 0 to 2122317824"):
        load_image(tmp_path / "a.tiff")


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_invalid_exif_data_leaves_the_image_unrotated(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path, exif=b"Exif\0\0garbage!", lossless=True, quality=100)
    assert read_image_size(path) == (6, 4)
    np.testing.assert_allclose(load_image(path), RGB, atol=3)


def test_heic_loads_or_the_error_names_the_required_extra(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 48), "red")).save(
        path := tmp_path / "a.HEIC"
    )
    np.testing.assert_allclose(np.asarray(load_image(path))[9, 9], (255, 0, 0), atol=3)
    monkeypatch.setattr(images, "_get_supported_formats", lambda: images._FORMATS)
    with pytest.raises(GroundingError, match=r"a\.HEIC: .*grounding-jax\[heic\]"):
        load_image(path)


@pytest.mark.parametrize("bit_depth", [8, 10])
def test_a_tiled_heic_image_is_rotated_exactly_once(tmp_path, bit_depth):
    """Phones store rotated tiles, and record the rotation in both the container and EXIF."""
    heif = pytest.importorskip("pillow_heif")
    expected = Image.open(ROOT / "examples/coffee.jpg").resize((192, 128))
    rotated_pixels, exif = np.rot90(np.asarray(expected)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    mode, pixels = (
        ("RGB", rotated_pixels)
        if bit_depth == 8
        else ("RGB;16", rotated_pixels.astype("<u2") * 257)
    )
    options = {"exif": exif.tobytes(), "thumbnails": [32], "tile_size": 64, "quality": 90}
    heif.from_bytes(mode, (128, 192), pixels.tobytes()).save(
        path := tmp_path / "IMG.HEIC", **options
    )
    content = path.read_bytes()
    assert all(box in content for box in (b"grid", b"irot", b"thmb", b"Exif"))
    assert heif.open_heif(path, convert_hdr_to_8bit=False).info["bit_depth"] == bit_depth
    assert read_image_size(path) == expected.size
    for actual in (load_image(path), images.decode_image(content, "the upload")):
        assert np.abs(np.asarray(actual, int) - np.asarray(expected)).mean() < 4
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(GroundingError, match=r"IMG\.HEIC: .*truncated"):
        load_image(path)


def test_alpha_is_composited_over_white_with_one_additional_copy(tmp_path):
    side, path = 5000, tmp_path / "a.png"
    Image.new("RGBA", (side, side), (0, 0, 255, 51)).save(path, compress_level=1)
    program = f"""
import re
from grounding_jax.io.images import load_image
get_peak_rss = lambda: int(
    re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
) * 1024
before = get_peak_rss()
assert load_image({str(path)!r}).getpixel((9, {side - 1})) == (204, 204, 255)
print(get_peak_rss() - before)"""
    if not Path("/proc/self/status").exists():
        pytest.skip("peak RSS is read from /proc/self/status, which only Linux has")
    assert (
        int(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)) < 2.4 * 4 * side**2
    )


def test_load_image_does_not_mutate_its_argument():
    image = Image.new("RGBA", (2, 2), (1, 2, 3, 4))
    image.info["mine"] = 1
    load_image(image)
    assert (image.mode, image.getpixel((0, 0)), image.info) == ("RGBA", (1, 2, 3, 4), {"mine": 1})


def test_an_unreadable_directory_is_logged(tmp_path, monkeypatch, caplog):
    (tmp_path / "locked").mkdir()
    scandir = os.scandir

    def scan_or_raise(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_raise)
    monkeypatch.setattr(files, "log", logging.getLogger(__name__))
    assert not list(files.walk_files(tmp_path))
    assert "locked: Permission denied" in caplog.text


OVERLAPPING_READERS_PROGRAM = """
import warnings
from grounding_jax.io import images

before = list(warnings.filters)
first, second = images._suppress_pillow_warnings(), images._suppress_pillow_warnings()
first.__enter__()
second.__enter__()
first.__exit__(None, None, None)
assert warnings.filters != before
second.__exit__(None, None, None)
assert warnings.filters == before
"""


def test_overlapping_readers_restore_the_warning_filters():
    """Runs in a subprocess, because an earlier test's prefetch threads may still be running."""
    subprocess.run([sys.executable, "-c", OVERLAPPING_READERS_PROGRAM], cwd=ROOT, check=True)
