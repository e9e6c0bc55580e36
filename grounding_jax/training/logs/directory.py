"""Ownership checks on a run directory: which files `train` and `sweep` may replace."""

import contextlib
import json

from etils import epath

from grounding_jax.errors import GroundingError
from grounding_jax.io import files, ownership
from grounding_jax.io.ownership import OutputDirectory
from grounding_jax.models.spec import CONFIG_FILE, METADATA_FILE

HISTORY_FILE, METRICS_FILE = "data.json", "metrics.jsonl"
_STATE_FILES = (HISTORY_FILE, METADATA_FILE, CONFIG_FILE)
_METRICS_PREFIX = b'{"step": '


def open_run_directory(run_directory: epath.Path, *, has_checkpoint: bool) -> OutputDirectory:
    """Returns `run_directory` as an `OutputDirectory`, without writing anything.

    With `has_checkpoint`, the run reads its state files and writes their content back, so edits to
    them are kept.

    Raises:
        GroundingError: If the directory is neither empty nor a run, or the run does not own its
            state files.
    """

    def recognize_file(directory: OutputDirectory, name: str) -> bool:
        if name == METRICS_FILE:  # It is appended to, so no digest describes it.
            return _is_metrics_log(run_directory / name)
        is_carried_over = has_checkpoint and name in _STATE_FILES
        predates_manifest = not directory.is_listed(name) and (
            has_checkpoint or not directory.is_listed(HISTORY_FILE)
        )
        return (is_carried_over or predates_manifest) and _has_fields(run_directory / name)

    directory = OutputDirectory(run_directory, "train", recognize=recognize_file)
    is_run = (
        directory.is_listed(HISTORY_FILE)
        or _has_fields(run_directory / HISTORY_FILE, "fingerprints", "packages")
        or (has_checkpoint and (run_directory / METADATA_FILE).exists())
    )
    if not (is_run or ownership.is_empty_directory(run_directory)):
        raise GroundingError(
            f"{run_directory}: is in use for something else; choose another --workdir"
        )
    # With a checkpoint, the loaders of the state files report any errors in them.
    directory.check_replaceable([METRICS_FILE, *(() if has_checkpoint else _STATE_FILES)])
    return directory


def _has_fields(path: epath.Path, *names: str) -> bool:
    """Returns whether `path` is a JSON object with `format_version` and all of `names`."""
    if not path.exists() or path.is_dir():
        return False
    with files.wrap_read_errors(path):
        content = path.read_bytes()
    with contextlib.suppress(ValueError):
        fields = json.loads(content)
        return isinstance(fields, dict) and fields.keys() >= {"format_version", *names}
    return False


def _is_metrics_log(path: epath.Path) -> bool:
    """Each line has `step` and metrics named `GROUP/NAME`. The last line may be truncated."""
    with files.wrap_read_errors(path):
        *lines, tail = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")
    is_truncated = _METRICS_PREFIX.startswith(tail[: len(_METRICS_PREFIX)]) and tail[-1:] != b"}"
    return all(map(_is_metrics_line, lines if is_truncated else [*lines, tail]))


def _is_metrics_line(line: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        return not line.strip() or [x for x in json.loads(line) if "/" not in x] == ["step"]
    return False
