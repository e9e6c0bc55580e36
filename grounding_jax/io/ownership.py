"""Overwrite protection: decides which output files grounding-jax may replace or delete.

Before a command moves a file into an output directory, it appends the file's path and digest to a
hidden manifest there. A file is owned while its content has a listed digest. So neither a user's
file nor an output that the user has edited is owned.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path

from etils import epath

from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs
from grounding_jax.io.outputs import PathLike

_MANIFEST_NAME = re.compile(r"\.grounding-jax-(?P<owner>[a-z]+)-\d+\.manifest")
_CHUNK_BYTES, _FILES_PER_TASK = 1 << 20, 64
_CONFLICT_HINT = "move it, delete it, or choose another output path"

# The output files that the running command's flags name, by resolved path.
_claimed_files: set[Path] = set()


class OutputDirectory:
    """Writes and deletes one owner's files in a directory, and refuses to touch any other file.

    Each `name` is a path relative to the directory, with forward slashes.
    """

    def __init__(
        self,
        path: PathLike,
        owner: str,
        part: tuple[int, int] = (0, 1),
        recognize: Callable[["OutputDirectory", str], bool] = lambda directory, name: False,
    ) -> None:
        """Writes nothing.

        Args:
            path: A local directory or a bucket path. It need not exist.
            owner: The output type, in lower-case letters. Owners share no files.
            part: As given to `outputs.lock_directory`. Each part has its own manifest, because a
                bucket cannot append.
            recognize: Returns whether a file is owned although no manifest has its digest, as
                in a directory from a release that wrote no manifest.
        """
        self.path = epath.Path(path) if outputs.is_remote(path) else Path(path)
        self._owner, self._part, self._recognize = owner, part, recognize
        self._manifest_path = self.path / f".grounding-jax-{owner}-{part[0]}.manifest"
        self._digests: dict[str, set[str]] = collections.defaultdict(set)
        self._read_manifests()

    def is_listed(self, name: str) -> bool:
        """Returns whether the owner ever wrote `name`, whatever is there now."""
        return name in self._digests

    def list_files(self) -> list[str]:
        """Returns the listed names that exist, including edited files."""
        return sorted(name for name in self._digests if _exists(self.path / name))

    def is_owned(self, name: str) -> bool:
        if not _is_regular_file(path := self.path / name):
            return False
        if self._recognize(self, name):
            return True
        return self.is_listed(name) and _compute_digest(path) in self._digests[name]

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raises `GroundingError` if any of `names` exists and is not owned."""
        for name in names:
            if _exists(path := self.path / name) and not self.is_owned(name):
                problem = (
                    "was modified after grounding-jax wrote it"
                    if self.is_listed(name)
                    else "already exists, and grounding-jax has no record of writing it"
                )
                raise GroundingError(f"{path}: {problem}; {_CONFLICT_HINT}")

    def remove_files(self, names: Iterable[str]) -> None:
        """Deletes all of `names`, or none if one is not owned."""
        self.check_replaceable(names := list(names))
        with outputs.wrap_write_errors(self.path):
            for name in names:
                (self.path / name).unlink(missing_ok=True)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.stage_file(name) as path:
            path.write_bytes(content)

    @contextlib.contextmanager
    def stage_file(self, name: str) -> Iterator[Path]:
        """Yields a local temporary path, which becomes `name` if the block succeeds."""
        with self.stage_files() as staging_directory, outputs.wrap_write_errors(self.path / name):
            (path := staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            yield path

    @contextlib.contextmanager
    def stage_files(self, *, last: str = "", remove_others: bool = False) -> Iterator[Path]:
        """Yields an empty local directory, whose files are committed if the block succeeds.

        Args:
            last: The file to commit after all others, because it marks the output as complete.
            remove_others: Whether to delete the owner's files that the block did not write.
        """
        with (
            outputs.wrap_write_errors(self.path),
            self._create_staging_directory() as staging_directory,
        ):
            try:
                yield staging_directory
            except GroundingError as error:  # The message names the output, not a temporary path.
                message = str(error).replace(str(staging_directory.resolve()), str(self.path))
                raise GroundingError(message) from None
            sources: dict[str, Path] = {}
            for parent, _, file_names in staging_directory.walk():
                prefix = "".join(f"{part}/" for part in parent.relative_to(staging_directory).parts)
                sources |= {prefix + name: parent / name for name in file_names}
            names = sorted(sources, key=lambda name: (name == last, name))
            obsolete = (
                [name for name in self.list_files() if name not in sources] if remove_others else []
            )
            self.commit_files({name: sources[name] for name in names}, obsolete)

    def commit_files(self, sources: dict[str, Path], obsolete: Iterable[str] = ()) -> None:
        """Deletes `obsolete` and moves each source to its name, or changes nothing on a conflict.

        A file that already has the new content is left in place, and does not become owned.
        """
        digests = dict(zip(sources, _compute_digests(sources.values()), strict=True))
        targets = {name: self.path / name for name in sources}
        existing = {name for name, target in targets.items() if _exists(target)}
        changed = [
            name
            for name, target in targets.items()
            if not (name in existing and _has_digest(target, digests[name]))
        ]
        self.check_replaceable(name for name in changed if name in existing)
        parents = {self.path / x for x in {name.rpartition("/")[0] for name in changed} if x}
        for parent in parents:
            _check_directory(parent)
        self.remove_files(obsolete := list(obsolete))
        self._remove_empty_parents(obsolete)
        self._append_to_manifest({name: digests[name] for name in changed})
        if outputs.is_remote(self.path):
            for name in changed:
                epath.Path(sources[name]).copy(targets[name], overwrite=True)
            return
        for parent in parents:
            parent.mkdir(parents=True, exist_ok=True)
        for name in changed:
            sources[name].replace(targets[name])

    @contextlib.contextmanager
    def _create_staging_directory(self) -> Iterator[Path]:
        if outputs.is_remote(self.path):
            with tempfile.TemporaryDirectory() as directory:
                yield Path(directory)
            return
        with outputs.reserve_temporary_path(outputs.get_part_path(self.path, self._part)) as path:
            path.mkdir()
            yield path

    def _remove_empty_parents(self, names: Iterable[str]) -> None:
        parents = {parent for name in names for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):  # It is not empty.
                (self.path / parent).rmdir()

    def _read_manifests(self) -> None:
        with outputs.wrap_write_errors(self.path):
            for path in self.path.glob(f".grounding-jax-{self._owner}-*.manifest"):
                for line in path.read_bytes().splitlines():
                    with contextlib.suppress(ValueError, TypeError):  # A kill truncated the line.
                        name, digest = json.loads(line)
                        if not (Path(name).is_absolute() or ".." in Path(name).parts):
                            self._digests[name].add(digest)

    def _append_to_manifest(self, digests: dict[str, str]) -> None:
        """Earlier digests stay valid, so a kill before the move leaves the old file owned."""
        entries = [
            item for item in digests.items() if item[1] not in self._digests.get(item[0], ())
        ]
        if not entries:
            return
        path = self._manifest_path
        content = "".join(f"\n{json.dumps(entry)}" for entry in entries).encode()
        if outputs.is_remote(path):
            path.write_bytes((path.read_bytes() if path.exists() else b"") + content)
        else:
            with path.open("ab") as file:
                file.write(content)
        for name, digest in entries:
            self._digests[name].add(digest)


@contextlib.contextmanager
def claim_outputs(*paths: PathLike | None) -> Iterator[None]:
    """Locks the outputs that a command's flags name, and refuses a file that is not owned."""
    local_paths = {Path(path).resolve() for path in paths if path and not outputs.is_remote(path)}
    with outputs.lock_outputs(*paths):
        for path in local_paths:
            if path.is_file() and not _open_parent(path).is_owned(path.name):
                raise GroundingError(
                    f"{path}: the output would overwrite an input, an edited output or another "
                    f"file that grounding-jax did not write; {_CONFLICT_HINT}"
                )
        _claimed_files.update(local_paths)
        try:
            yield
        finally:
            _claimed_files.difference_update(local_paths)


def replace_path(source: Path, target: Path) -> None:
    """Renames `source` to the resolved `target`, through the manifest if it is a claimed file."""
    if target in _claimed_files and source.is_file():
        _open_parent(target).commit_files({target.name: source})
        return
    if source.is_dir() and target.is_dir() and is_empty_directory(target):
        for path in target.iterdir():
            outputs.remove_tree(path)
    source.replace(target)


def is_empty_directory(directory: Path | epath.Path) -> bool:
    """Returns whether `directory` is absent, or has only locks, temporary files and manifests."""
    if not directory.exists():
        return True
    return directory.is_dir() and all(
        outputs.is_temporary(path.name) or _MANIFEST_NAME.fullmatch(path.name)
        for path in directory.iterdir()
    )


def _open_parent(path: Path) -> OutputDirectory:
    """Treats an empty file, such as `mktemp` creates, as owned: it has no content to lose."""
    return OutputDirectory(path.parent, "file", recognize=lambda *_: not path.stat().st_size)


def _check_directory(path: Path | epath.Path) -> None:
    while not _exists(path) and path != path.parent and not outputs.is_remote(path):
        path = path.parent
    if _exists(path) and not path.is_dir():
        raise GroundingError(f"{path}: is a file, where a directory is needed; {_CONFLICT_HINT}")


def _exists(path: Path | epath.Path) -> bool:
    return path.exists() if outputs.is_remote(path) else Path(path).exists(follow_symlinks=False)


def _is_regular_file(path: Path | epath.Path) -> bool:
    if outputs.is_remote(path):
        return path.exists() and not path.is_dir()
    return Path(path).is_file() and not Path(path).is_symlink()


def _has_digest(path: Path | epath.Path, digest: str) -> bool:
    is_file = _is_regular_file(path) if outputs.is_remote(path) else Path(path).is_file()
    return is_file and _compute_digest(path) == digest


def _compute_digests(paths: Iterable[Path]) -> list[str]:
    """Hashes the files in parallel threads: a labelled dataset has a copy of every image."""
    chunks = itertools.batched(paths, _FILES_PER_TASK)
    with futures.ThreadPoolExecutor(os.cpu_count()) as executor:
        digest_lists = executor.map(lambda chunk: list(map(_compute_digest, chunk)), chunks)
        return list(itertools.chain.from_iterable(digest_lists))


def _compute_digest(path: Path | epath.Path) -> str:
    digest = hashlib.sha256()
    with outputs.wrap_write_errors(path), path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
