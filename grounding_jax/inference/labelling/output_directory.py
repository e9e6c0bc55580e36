"""The output directory of `label`: its file names, ownership checks and staged writes."""

from contextlib import AbstractContextManager
from pathlib import Path

from grounding_jax.errors import GroundingError
from grounding_jax.formats import coco, voc, yolo
from grounding_jax.inference import journal
from grounding_jax.inference.labelling import candidates
from grounding_jax.io import files
from grounding_jax.io.ownership import OutputDirectory

WRITERS = {
    "coco": coco.save_coco_annotations,
    "yolo": yolo.save_yolo_annotations,
    "voc": voc.save_voc_annotations,
}
ERRORS_FILE_NAME, CONTACT_SHEET_FILE_NAME = "errors.jsonl", "sheet.jpg"
_OWNER = "label"


def get_journal_path(output_path: Path) -> Path:
    """Returns the path from which the hidden journal files take their directory and name."""
    return output_path / "photos"


def is_label_output(directory: Path) -> bool:
    """Returns whether `directory` has a finished or an unfinished dataset of `label`."""
    has_labels = any(
        (directory / dataset_format.MARKER).exists() for dataset_format in (coco, yolo, voc)
    )
    return (
        has_labels and (directory / CONTACT_SHEET_FILE_NAME).exists()
    ) or journal.has_unfinished_job(get_journal_path(directory))


def check_available(output_path: Path) -> None:
    """Raises unless `output_path` is empty, absent, or an unfinished job with unedited files."""
    directory = OutputDirectory(output_path, _OWNER)
    file_names = directory.list_files()
    is_unfinished = journal.has_unfinished_job(get_journal_path(output_path)) or (
        file_names and candidates.FILE_NAME not in file_names
    )
    if not (is_unfinished or files.is_empty_directory(output_path)):
        raise GroundingError(f"{output_path}: already exists; choose another --out, or delete it")
    directory.check_replaceable([*file_names, CONTACT_SHEET_FILE_NAME, candidates.FILE_NAME])


def stage_outputs(output_path: Path) -> AbstractContextManager[Path]:
    """Yields a staging directory, whose files then replace an unfinished job's in `output_path`."""
    return OutputDirectory(output_path, _OWNER).stage_files(
        last=candidates.FILE_NAME, remove_others=True
    )
