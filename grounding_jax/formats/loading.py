"""Detects the format of an export (COCO, VOC or YOLO), and loads it as annotation records."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from grounding_jax.errors import GroundingError
from grounding_jax.formats import (
    coco,
    detections,
    image_directory,
    label_files,
    voc,
    yolo,
    yolo_settings,
)
from grounding_jax.formats.annotations import Record
from grounding_jax.formats.categories import Category
from grounding_jax.io import files

_DEFAULT_COCO_FILE_NAME = "annotations.json"  # `label` writes it in its output directory.

RecordLoader = Callable[[Path, image_directory.ImageDirectory], Iterable[Record]]

RECORD_LOADERS: dict[str, RecordLoader] = {
    "coco": lambda source, directory: detections.build_records(
        coco.load_coco_annotations(source, directory), directory
    ),
    "voc": lambda source, directory: detections.build_records(
        voc.load_voc_annotations(source, directory), directory
    ),
    "yolo": lambda source, directory: detections.build_records(
        yolo.load_yolo_annotations(source, directory), directory
    ),
}


def load_records(
    source: Path, image_root: Path | None = None, loader: RecordLoader | None = None
) -> Iterator[Record]:
    """Loads a labelling tool's export as records with image paths and splits.

    Args:
        source: A COCO JSON file, a directory with annotations.json, a YOLO or VOC directory, or a
            YOLO YAML file.
        image_root: The directory to search for images. Defaults to the export root.
        loader: The format's loader, as in `RECORD_LOADERS`. Detected from `source` by default.

    Yields:
        A record per labelled image. Its `image` is an absolute path, and is None only if
            `image_root` is None and the export contains none of its images.

    Raises:
        GroundingError: `source` is missing, a zip archive, malformed, or of an unknown or ambiguous
            format, or its images cannot be matched.
    """
    source = _resolve_source(source, find_coco_file=loader is None)
    directory = image_directory.ImageDirectory(
        image_root or label_files.find_export_root(source), is_explicit=image_root is not None
    )
    yield from (loader or RECORD_LOADERS[_detect_format(source)])(source, directory)


def read_categories(source: Path) -> list[Category]:
    """Returns the export's class list in its declared order, including classes with no box."""
    source = _resolve_source(source, find_coco_file=True)
    return {"coco": coco, "voc": voc, "yolo": yolo}[_detect_format(source)].read_categories(source)


def _resolve_source(source: Path, *, find_coco_file: bool) -> Path:
    """Returns the JSON file or directory to pass to a `RecordLoader`."""
    if not source.exists():
        raise GroundingError(f"{source}: no such file or directory")
    if zipfile.is_zipfile(source):
        raise GroundingError(
            f"{source}: unzip it, and give the directory, or for COCO its JSON file"
        )
    if source.is_file() and source.suffix.lower() in yolo_settings.YAML_EXTENSIONS:
        return source.parent
    return (
        source / _DEFAULT_COCO_FILE_NAME
        if find_coco_file and (source / _DEFAULT_COCO_FILE_NAME).is_file()
        else source
    )


def is_annotation_export(source: Path) -> bool:
    return (
        source.is_file()
        or (source / _DEFAULT_COCO_FILE_NAME).is_file()
        or (source.is_dir() and any(_detect_format_markers(source)))
    )


def _detect_format_markers(directory: Path) -> tuple[bool, bool]:
    """Returns whether `directory` has VOC XML files, and whether it has YOLO class names."""
    paths = list(files.walk_files(directory))
    has_xml = any(path.suffix.lower() == ".xml" for path in paths)
    has_class_names = any(
        path.name.lower() in yolo_settings.CLASS_LIST_FILE_NAMES
        or path.suffix.lower() in yolo_settings.YAML_EXTENSIONS
        for path in paths
    )
    return has_xml, has_class_names


def _detect_format(source: Path) -> str:
    if not source.is_dir():
        return "coco"
    has_xml, has_class_names = _detect_format_markers(source)
    if has_xml and has_class_names:
        raise GroundingError(
            f"{source}: has both VOC's XML files and YOLO's class names; "
            f"choose with `grounding-jax-convert voc` or `grounding-jax-convert yolo`"
        )
    if not (has_xml or has_class_names):
        raise GroundingError(
            f"{source}: has neither VOC's XML files nor YOLO's data.yaml or classes.txt; "
            f"for COCO, give the JSON file"
        )
    return "voc" if has_xml else "yolo"
