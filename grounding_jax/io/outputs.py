"""Output file locks and temporary paths, and the check that an output is not also an input."""

import contextlib
import glob
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from grounding_jax.errors import GroundingError

PathLike = str | os.PathLike[str]
_MAX_NAME_BYTES = 100  # Leaves room for a suffix within the limit on file name length.
_LOCK_SUFFIX = "lock.partial"
_TEMPORARY_SUFFIX_PATTERN = r"[0-9a-f]{8}\.partial"

# Maps the (device, inode) of each locked output file to whether it was read since it was locked.
_was_read: dict[tuple[int, int], bool] = {}


def is_remote(path: PathLike) -> bool:
    return "://" in str(path)


def get_hidden_sibling(path: Path, suffix: str) -> Path:
    """Returns the path `.NAME.SUFFIX` beside `path`, for a lock or a temporary file."""
    return path.with_name(f".{os.fsdecode(os.fsencode(path.name)[:_MAX_NAME_BYTES])}.{suffix}")


def get_part_path(directory: PathLike, part: tuple[int, int]) -> Path:
    """Returns the base path of the lock and temporary files of `part`, an (index, count) pair."""
    return Path(directory, f"{part[0]}-of-{part[1]}")


def is_temporary(name: str) -> bool:
    """Returns whether `name` is that of a lock, or comes from `reserve_temporary_path`."""
    return bool(
        re.fullmatch(rf"\..+\.({_TEMPORARY_SUFFIX_PATTERN}|{re.escape(_LOCK_SUFFIX)})", name)
    )


@contextlib.contextmanager
def reserve_temporary_path(output_path: Path) -> Iterator[Path]:
    """Yields an unused path beside `output_path`, and deletes whatever the block leaves there.

    If the process is killed, the next command that locks `output_path` deletes it.
    """
    output_path.parent.mkdir(parents=True, exist_ok=True)
    path = get_hidden_sibling(output_path, f"{uuid.uuid4().hex[:8]}.partial")
    try:
        yield path
    finally:
        remove_tree(path)


def remove_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextlib.contextmanager
def wrap_write_errors(path: PathLike) -> Iterator[None]:
    """Reraises an `OSError` from the block as a `GroundingError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise GroundingError(f"{path}: cannot be written ({error.strerror or error})") from None


@contextlib.contextmanager
def lock_outputs(*paths: PathLike | None) -> Iterator[None]:
    """Locks `paths`, which are files or atomically written directories, against other commands.

    Bucket paths are skipped, because buckets have no locks.

    Raises:
        GroundingError: A path is given twice, is locked by another command, or is not writable.
    """
    local_paths = [Path(path).resolve() for path in paths if path and not is_remote(path)]
    if duplicate := next((path for path in local_paths if local_paths.count(path) > 1), None):
        raise GroundingError(f"{duplicate}: is named twice, so the command would overwrite it")
    with contextlib.ExitStack() as stack:
        for path in local_paths:
            if path.is_file() or not path.exists() or _is_in_writable_directory(path):
                stack.enter_context(_hold_lock(get_hidden_sibling(path, _LOCK_SUFFIX), path))
            if file_id := _get_file_id(path):
                _was_read[file_id] = False
                stack.callback(_was_read.pop, file_id, None)
        yield


@contextlib.contextmanager
def lock_directory(directory: PathLike, part: tuple[int, int] = (0, 1)) -> Iterator[None]:
    """Locks `part`, an (index, count) pair, of `directory`.

    Another command may write to `directory` only with the same count and a different index.
    """
    if is_remote(directory):
        yield
        return
    path, lock_suffix = Path(directory), f"-of-{part[1]}.{_LOCK_SUFFIX}"
    if path.exists() and not path.is_dir():
        raise GroundingError(f"{directory}: is a file, where the name of a directory is needed")
    with _hold_lock(get_hidden_sibling(get_part_path(path, part), _LOCK_SUFFIX), path):
        for other_lock in path.glob(f".*.{glob.escape(_LOCK_SUFFIX)}"):
            if re.match(r"\.\d+-of-\d+\.lock", other_lock.name) and not other_lock.name.endswith(
                lock_suffix
            ):
                with _hold_lock(other_lock, path):  # Succeeds if the lock's holder was killed.
                    pass
        yield


def register_input(path: PathLike) -> None:
    """Records a read of `path`, and raises `GroundingError` if it is a locked output file."""
    if _was_read and (file_id := _get_file_id(path)) in _was_read:
        _was_read[file_id] = True
        check_not_input(path)


def check_not_input(path: PathLike) -> None:
    """Raises `GroundingError` if `path` is a locked output file that the command tried to read.

    A batch job continues after an unreadable input, so the check is repeated before replacement.
    """
    if _was_read and (file_id := _get_file_id(path)) and _was_read.get(file_id):
        raise GroundingError(f"{path}: the output would overwrite an input; choose another name")


def _is_in_writable_directory(path: Path) -> bool:
    return path.is_dir() and path != path.parent and os.access(path.parent, os.W_OK)


def _remove_stale_temporaries(lock_path: Path) -> None:
    """Only the lock's holder creates these, so any that exist are from a killed command."""
    prefix = lock_path.name.removesuffix(_LOCK_SUFFIX)
    for path in lock_path.parent.glob(f"{glob.escape(prefix)}*.partial"):
        if re.fullmatch(_TEMPORARY_SUFFIX_PATTERN, path.name.removeprefix(prefix)):
            remove_tree(path)


def begin_replacement(path: PathLike) -> None:
    """Raises `GroundingError` if `path` is an input, and otherwise permits later reads of it."""
    check_not_input(path)
    if file_id := _get_file_id(path):
        _was_read.pop(file_id, None)


def _get_file_id(path: PathLike) -> tuple[int, int] | None:
    """Returns a file's (device, inode), which is independent of links and of letter case."""
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for some names)
        return None
    status = Path(path).stat()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _hold_lock(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Holds a file lock. On exit, deletes it and any empty directories that were created for it."""
    lock = filelock.FileLock(lock_path, blocking=False)
    created_directories = [parent for parent in lock_path.parents if not parent.exists()]
    with wrap_write_errors(output_path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise GroundingError(
                f"{output_path}: another command is writing it; "
                f"wait for that, or choose another name"
            ) from None
    try:
        with wrap_write_errors(output_path):
            _remove_stale_temporaries(lock_path)
        yield
    finally:
        lock_path.unlink(missing_ok=True)
        lock.release()
        with contextlib.suppress(OSError):  # `rmdir` fails on a directory that holds the output.
            for directory in created_directories:
                directory.rmdir()
