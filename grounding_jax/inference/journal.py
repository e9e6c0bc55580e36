"""Append-only result journals, from which an interrupted batch job resumes."""

import collections
import contextlib
import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from grounding_jax.errors import GroundingError
from grounding_jax.io import console, outputs
from grounding_jax.runtime import hosts
from grounding_jax.version import __version__

_SETTINGS_HASH_LENGTH = 16  # In hex digits. It only distinguishes the jobs of one output.
_KEY_LENGTH = 32  # In hex digits, enough to avoid hash collisions among a job's items.
Result = dict[str, Any]  # A failed result has the key "error".
# A result's value under this key is bytes with no newline, which are stored and read unparsed.
RAW_KEY = "raw"

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    """The location of a result in a journal file."""

    journal_path: Path
    offset: int
    has_failed: bool


def has_unfinished_job(output_path: Path) -> bool:
    """Returns whether any journal exists for `output_path`."""
    return any(_list_journals(output_path))


def get_file_version(directory: Path, name: str) -> tuple[int, int] | None:
    """Returns a file's size and mtime, to detect changes without reading it, or else None."""
    try:  # A job calls this several times per image, and building a `Path` is slower than `stat`.
        status = os.stat(os.path.join(directory, name))  # noqa: PTH116, PTH118
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


class ResumableJob[Item]:
    """A job in which each of n hosts processes every n-th item, and journals the results.

    The journals are hidden files beside `output_path`. A result is keyed by its item's version, not
    by index or host, so a job can resume with items changed, added or removed, and on any number
    of hosts.
    """

    def __init__(
        self,
        output_path: Path,
        settings: object,
        get_items: Callable[[], Iterable[Item]],
        get_version: Callable[[Item], object],
    ) -> None:
        """Computes the key of each item.

        A result must depend only on `repr(settings)` and `repr(get_version(item))`.
        """
        self._output_path, self._settings_hash = (
            output_path,
            _compute_digest((__version__, settings), _SETTINGS_HASH_LENGTH),
        )
        self._get_items, self._get_version = get_items, get_version
        self._keys = [key for key, _ in self._iter_keyed_items()]
        self._entries: dict[bytes, _Entry] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def process_items(
        self,
        description: str,
        process_batches: Callable[[Iterator[Item]], Iterable[list[Result]]],
    ) -> int:
        """Processes this host's pending items, and waits for the other hosts.

        Items that failed in an earlier run are retried, since the cause may have been transient.

        Args:
            description: The label of the progress display.
            process_batches: Takes the pending items, and yields their results in order, in lists.
                Each list is appended to the journal in one write.

        Returns:
            The number of failed items, over all hosts.

        Raises:
            GroundingError: If an item changed while the job ran.
        """
        host_index, host_count = jax.process_index(), jax.process_count()
        completed_keys = {
            key for key, entry in self._read_entries().items() if not entry.has_failed
        }
        if completed_count := sum(key in completed_keys for key in self._keys):
            log.info("resumed: %d are already done", completed_count)
        host_keys = self._keys[host_index::host_count]
        pending_keys, started_keys = set(host_keys) - completed_keys, collections.deque[bytes]()

        def iter_pending_items() -> Iterator[Item]:
            # Recompute the keys, in case an item has changed since `__init__`.
            for key, item in self._iter_keyed_items():
                if key in pending_keys:
                    started_keys.append(key)
                    yield item

        path = outputs.get_hidden_sibling(
            self._output_path, f"{self._settings_hash}-{host_index}.journal"
        )
        with console.track_progress(
            description, len(host_keys), len(host_keys) - len(pending_keys)
        ) as advance:
            for results in process_batches(iter_pending_items()):
                self._append_results(path, [(result, started_keys.popleft()) for result in results])
                advance(len(results))
                hosts.raise_if_stop_requested()
        hosts.wait_for_hosts()
        self._entries = self._read_entries()
        hosts.wait_for_hosts()  # All hosts must read the journals before the first deletes them.
        if not all(key in self._entries for key in self._keys):
            raise make_input_changed_error("an input")
        return sum(self._entries[key].has_failed for key in self._keys)

    def iter_lines(self) -> Iterator[bytes]:
        """Yields the results of all hosts in item order: JSON lines, unless they have `RAW_KEY`."""
        with contextlib.ExitStack() as stack:
            paths = {entry.journal_path for entry in self._entries.values()}
            journal_files = {path: stack.enter_context(path.open("rb")) for path in paths}
            for path, offset, _ in (self._entries[key] for key in self._keys):
                journal_files[path].seek(offset)
                yield journal_files[path].readline()

    def iter_results(self) -> Iterator[Result]:
        for line in self.iter_lines():
            raw, separator, fields = line.rpartition(b"\t")
            yield json.loads(fields) | ({RAW_KEY: raw} if separator else {})

    def remove_journals(self) -> None:
        """Deletes the journals of this job, and of any earlier one for the same output."""
        for path in _list_journals(self._output_path):
            path.unlink()

    def _iter_keyed_items(self) -> Iterator[tuple[bytes, Item]]:
        """Gives equal items distinct keys, because an error message names its item's location."""
        digest_counts: collections.Counter[str] = collections.Counter()
        for item in self._get_items():
            digest_counts[digest := _compute_digest(self._get_version(item), _KEY_LENGTH)] += 1
            yield _compute_digest((digest, digest_counts[digest]), _KEY_LENGTH).encode(), item

    def _append_results(self, path: Path, results: list[tuple[Result, bytes]]) -> None:
        """Writes a newline first, in case an interrupted write truncated the last line."""
        lines = (b"%s%s\n" % (key, _serialize_result(result)) for result, key in results)
        with outputs.wrap_write_errors(self._output_path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(b"\n" + b"".join(lines))

    def _read_entries(self) -> dict[bytes, _Entry]:
        """Indexes the journals, skipping truncated lines. A success overrides any failure."""
        entries: dict[bytes, _Entry] = {}
        for path in _list_journals(self._output_path, self._settings_hash):
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    key, start, offset = line[:_KEY_LENGTH], offset, offset + len(line)
                    with contextlib.suppress(ValueError, AttributeError):
                        fields = json.loads(line[_KEY_LENGTH:-1].rpartition(b"\t")[2])
                        has_failed = fields.get("error") is not None
                        if key not in entries or entries[key].has_failed:
                            entries[key] = _Entry(path, start + _KEY_LENGTH, has_failed)
        return entries


def make_input_changed_error(input_name: object) -> GroundingError:
    return GroundingError(f"{input_name} changed while the job ran; rerun the command to resume")


def _serialize_result(result: Result) -> bytes:
    """Puts the JSON last, so that it is invalid if the line is truncated. It contains no tab."""
    fields = json.dumps({key: value for key, value in result.items() if key != RAW_KEY}).encode()
    return b"%s\t%s" % (result[RAW_KEY], fields) if RAW_KEY in result else fields


def _compute_digest(value: object, length: int) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def _list_journals(
    output_path: Path, hash_pattern: str = "[0-9a-f]" * _SETTINGS_HASH_LENGTH
) -> list[Path]:
    prefix = outputs.get_hidden_sibling(output_path, "").name
    pattern = re.compile(rf"{re.escape(prefix)}{hash_pattern}-\d+\.journal")
    paths = output_path.parent.glob(f"{glob.escape(prefix)}*.journal")
    return sorted(path for path in paths if pattern.fullmatch(path.name))
