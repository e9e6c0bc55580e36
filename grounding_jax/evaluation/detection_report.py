"""HTML detection report of `evaluate --report` on an export: metrics, confusions and errors."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grounding_jax.evaluation import confusion
from grounding_jax.evaluation.confusion import Match
from grounding_jax.few_shot.labelled_images import GroundTruthImage
from grounding_jax.io import files
from grounding_jax.io.images import encode_preview_jpeg
from grounding_jax.ops.average_precision import ImageDetections
from grounding_jax.visualization import pages
from grounding_jax.visualization.draw import Mark
from grounding_jax.visualization.panel import LOW_STRENGTH, to_box_tuple
from grounding_jax.visualization.wording import isolate_bidi_text

_MAX_IMAGES = 60  # Each adds about 80 kB to the page.
_THUMBNAIL_SIZE = 800  # In pixels. A card is narrower, but can be enlarged.
# Each error type's index into `draw.COLOURS`: orange, pink and blue.
_ERROR_COLOURS = {"wrong box": 0, "wrong class": 4, "missed": 1}


def write_report(
    path: Path,
    summary: dict[str, Any],
    images: Sequence[GroundTruthImage],
    image_detections: Sequence[Sequence[ImageDetections]],
    *,
    model: str,
    data: str,
    has_splits: bool = False,
) -> None:
    """Writes a self-contained page, with the images that have each class's most errors.

    Args:
        path: The output file.
        summary: The detection report under the key `detection`, and the split's name under `split`.
        images: The evaluated images.
        image_detections: The per-class detections of each of `images`.
        model: The model name to display.
        data: The dataset name to display.
        has_splits: Whether the dataset has several splits. A sole split's name is not displayed,
            since it may be only the loader's default.
    """
    class_metrics = summary["detection"]["classes"]
    thresholds = {name: metrics["threshold"] for name, metrics in class_metrics.items()}
    class_indices = {name: index for index, name in enumerate(class_metrics)}
    matches = [confusion.match_detections(per_image, thresholds) for per_image in image_detections]
    errors = [[match for match in per_image if match.is_error] for per_image in matches]
    image_indices = _select_image_indices(errors)
    displayed_classes = {
        name for index in image_indices for error in errors[index] for name in error.class_names
    }
    cards = [_build_card(images[index], errors[index], class_indices) for index in image_indices]
    page = pages.render_template(
        "detection.html",
        data={"cards": cards, "error_types": list(_ERROR_COLOURS)},
        model=model,
        dataset=data,
        split=summary["split"] if has_splits else None,
        image_count=len(images),
        detection=summary["detection"],
        confusion=confusion.build_confusion_matrix(itertools.chain(*matches), list(class_metrics)),
        filter_indices={
            name: index for name, index in class_indices.items() if name in displayed_classes
        },
    )
    files.write_bytes(path, page.encode(errors="replace"))


def _select_image_indices(errors: Sequence[Sequence[Match]]) -> list[int]:
    """Interleaves the worst images of each class and error type, so that rare ones appear too."""
    counts_by_group = collections.defaultdict[tuple[str, str], collections.Counter[int]](
        collections.Counter
    )
    for image_index, image_errors in enumerate(errors):
        for error in image_errors:
            for name in error.class_names:
                counts_by_group[name, _classify_error(error)][image_index] += 1
    rankings = (
        [image_index for image_index, _ in counts.most_common(_MAX_IMAGES)]
        for counts in sorted(counts_by_group.values(), key=lambda counts: -counts.total())
    )
    interleaved = dict.fromkeys(itertools.chain(*itertools.zip_longest(*rankings)))
    return [index for index in interleaved if index is not None][:_MAX_IMAGES]


def _classify_error(error: Match) -> str:
    if error.predicted_class is None:
        return "missed"
    return "wrong box" if error.true_class is None else "wrong class"


def _build_card(
    labelled_image: GroundTruthImage, errors: Sequence[Match], class_indices: Mapping[str, int]
) -> dict[str, Any]:
    image: Any = labelled_image.image.load(min_side=_THUMBNAIL_SIZE)
    size = labelled_image.image.size
    return {
        "name": labelled_image.image.name,
        "photo": pages.encode_data_url(encode_preview_jpeg(image, _THUMBNAIL_SIZE)),
        "size": size,
        "errors": [
            {
                "kind": _classify_error(error),
                "categories": [class_indices[name] for name in error.class_names],
                "mark": _build_mark(error, size),
            }
            for error in errors
        ],
    }


def _build_mark(error: Match, size: tuple[int, int]) -> Mark:
    box = to_box_tuple(np.multiply(error.box, size * 2).round(1))
    colour_index = _ERROR_COLOURS[_classify_error(error)]
    short_label = " as ".join(map(isolate_bidi_text, error.class_names))
    if error.predicted_class is None:
        return Mark(box, short_label, colour_index, short_label, LOW_STRENGTH)
    return Mark(box, f"{short_label} {error.score:.2f}", colour_index, short_label)
