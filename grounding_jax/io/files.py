"""Atomic writes, text and JSON files, file digests, and directory traversal."""

import contextlib
import hashlib
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs, ownership
from grounding_jax.io.outputs import PathLike as PathLike
from grounding_jax.io.outputs import is_remote
from grounding_jax.io.ownership import is_empty_directory as is_empty_directory

type AnyPath = Path | epath.Path  # Data, runs and models may also be in a bucket.

log = logging.getLogger(__name__)


def walk_files(directory: Path, skip: Path | None = None) -> Iterator[Path]:
    """Yields the non-hidden files under `directory`, recursively, excluding the directory `skip`.

    Symbolic links are followed, and each directory is visited once.
    """
    visited = {directory.resolve(), *([skip.resolve()] if skip else [])}

    def log_skipped_directory(error: OSError) -> None:
        log.warning("skipped the directory %s: %s", error.filename, error.strerror)

    for parent, subdirectories, file_names in os.walk(
        directory, onerror=log_skipped_directory, followlinks=True
    ):
        visible_subdirectories = sorted(
            name for name in subdirectories if not name.startswith((".", "__MACOSX"))
        )
        subdirectories.clear()
        for name in visible_subdirectories:
            if (resolved_path := Path(parent, name).resolve()) not in visited:
                visited.add(resolved_path)
                subdirectories.append(name)
        yield from (Path(parent, name) for name in sorted(file_names) if not name.startswith("."))


@contextlib.contextmanager
def write_atomically(path: AnyPath) -> Iterator[AnyPath]:
    """Yields a temporary file or directory path, which replaces `path` if the block succeeds."""
    if is_remote(path):  # A bucket object becomes visible only when its upload completes.
        with outputs.wrap_write_errors(path):
            yield path
        return
    path = Path(path).resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise GroundingError(f"{path}: is a device or a pipe, where the name of a file is needed")
    with outputs.wrap_write_errors(path), outputs.reserve_temporary_path(path) as temporary_path:
        yield temporary_path
        if path.is_dir() and not temporary_path.is_dir():
            raise GroundingError(f"{path}: is a directory, where the name of a file is needed")
        outputs.begin_replacement(path)
        ownership.replace_path(temporary_path, path)


def write_bytes(path: AnyPath, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def stream_json_list(items: Iterable[Any]) -> Iterator[str]:
    """Yields a JSON array of `items` in chunks, so that it is never in memory as a whole."""
    yield "["
    for index, item in enumerate(items):
        yield f"{',' if index else ''}\n{json.dumps(item)}"
    yield "\n]"


def write_json(path: AnyPath, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=1) + "\n").encode())


@contextlib.contextmanager
def wrap_read_errors(path: AnyPath) -> Iterator[None]:
    """Registers `path` as an input, and reraises the block's read errors as `GroundingError`."""
    outputs.register_input(path)
    try:
        yield
    except OSError as error:
        raise GroundingError(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError:
        raise GroundingError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise GroundingError(f"{path}: is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise GroundingError(f"{path}:{error.lineno}: not JSON ({error.msg})") from None


def read_text(path: AnyPath) -> str:
    with wrap_read_errors(path):
        return io.TextIOWrapper(io.BytesIO(path.read_bytes()), encoding="utf-8-sig").read()


def read_json(path: AnyPath) -> Any:
    with wrap_read_errors(path):
        return json.loads(read_text(path))


def read_versioned_json(path: AnyPath, max_version: int) -> tuple[int, dict[str, Any]]:
    """Returns the `format_version` and the other fields of a JSON file that grounding-jax wrote.

    Raises:
        GroundingError: The file is unreadable, or its version is absent or above `max_version`.
    """
    fields = read_json(path)
    version = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise GroundingError(f"{path}: has no format_version, so grounding-jax did not write it")
    if version > max_version:
        raise GroundingError(
            f"{path}: has format version {version}, and this release reads up to {max_version}; "
            f"upgrade grounding-jax"
        )
    return version, fields


def check_empty_directory(output_directory: AnyPath) -> None:
    if not is_empty_directory(output_directory):
        raise GroundingError(
            f"{output_directory}: already exists; choose another --out, or delete it"
        )


def compute_digest(path: Path) -> str | None:
    """Returns a truncated SHA-256 of the file's content, or None if `path` cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None
