"""Loads bottom-up attention's TSV (Anderson et al., 2018): boxes and features in base64."""

import base64
import collections
import contextlib
import hashlib
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from grounding_jax.errors import GroundingError
from grounding_jax.formats import annotations
from grounding_jax.io.ownership import OutputDirectory

from .candidates import Detections, Size, normalise_image_key

_MAX_SAMPLED_ROWS = 256

log = logging.getLogger("grounding_jax.data_prep")


def load_detections(
    source: Path, image_keys: Collection[str], features_path: Path
) -> Iterator[tuple[str, Detections]]:
    """Loads boxes from TSV files, and writes each image's features to a .npy file.

    Args:
        source: A TSV file, or a directory of them.
        image_keys: The keys of the images to load, from `normalise_image_key`.
        features_path: The output directory for the features.

    Yields:
        (image key, detections), from the first valid row of each image.

    Raises:
        GroundingError: None of the first rows can be parsed.
    """
    paths = sorted(source.glob("*.[tT][sS][vV]*")) if source.is_dir() else [source]
    seen_keys: set[str] = set()
    output_directory = OutputDirectory(features_path, "convert")
    skipped, feature_width = collections.defaultdict(list), _infer_feature_width(_iter_lines(paths))
    if not feature_width:
        raise GroundingError(
            f"{source}: its first rows do not have the six columns, with tabs between: image_id, "
            f"image_w, image_h, num_boxes, and boxes and features as base64 of float32"
        )
    for line in _iter_lines(paths):
        key, *columns = line.content.split("\t")
        if (key := normalise_image_key(key.strip('\ufeff"'))) not in image_keys:
            continue
        try:
            size, boxes, features = _parse_row(columns)
            if features.shape[1] != feature_width:
                raise ValueError
        except ValueError:
            skipped["are cut off or damaged"].append(line.location)
            continue
        if key in seen_keys:
            skipped["repeat an earlier id"].append(line.location)
            continue
        seen_keys.add(key)
        # Named by content hash, so that a failed run cannot change an older file's features.
        path = features_path / f"{hashlib.sha256(features.data).hexdigest()[:24]}.npy"
        with output_directory.stage_file(path.name) as staged_path, staged_path.open("wb") as file:
            np.save(file, features)
        yield key, Detections(boxes, [""] * len(boxes), lambda _, size=size: size, path)  # type: ignore[misc]
    for reason, locations in skipped.items():
        log.warning(
            "skipped %d rows that %s, the first at %s", len(locations), reason, locations[0]
        )


def _iter_lines(paths: list[Path]) -> Iterator[annotations.AnnotationLine]:
    return (line for path in paths for line in annotations.iter_lines(path))


def _infer_feature_width(lines: Iterator[annotations.AnnotationLine]) -> int:
    """Returns the largest feature width in the first rows, or 0 if none of them parses.

    A truncated row can still parse, with narrower features.
    """
    widths = [0]
    for line in itertools.islice(lines, _MAX_SAMPLED_ROWS):
        with contextlib.suppress(ValueError):
            widths.append(_parse_row(line.content.split("\t")[1:])[2].shape[1])
    return max(widths)


def _parse_row(
    columns: list[str],
) -> tuple[Size, Float[np.ndarray, "regions 4"], Float[np.ndarray, "regions dim"]]:
    image_w, image_h, box_count, *encoded = (column.strip('" ') for column in columns)
    boxes, features = (  # Python 3 ports of the writer leave b'...' around the base64.
        np.frombuffer(base64.b64decode(column.removeprefix("b'")), "<f4").reshape(
            int(box_count), -1
        )
        for column in encoded
    )
    size = int(image_w), int(image_h)
    is_finite = np.isfinite(boxes).all() and np.isfinite(features).all()
    if not (is_finite and boxes.shape[1] == 4 and features.size and min(size) > 0):
        raise ValueError
    return size, boxes.astype(float), features
