"""Saves and restores training checkpoints. This is the only module that imports Orbax."""

import contextlib
import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from grounding_jax.errors import GroundingError, raise_unless_corrupt
from grounding_jax.io import outputs
from grounding_jax.runtime import weights

DIRECTORY_NAME = "checkpoints"
_UNVALIDATED_ACCURACY = -1.0
_DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]

log = logging.getLogger(__name__)
# Orbax warns about each directory that it opens read-only, and logs exceptions that it also raises.
logging.getLogger("absl").addFilter(
    lambda record: not (record.exc_info or re.search("read.only", str(record.msg)))
)


def list_finalized_steps(run_directory: epath.Path) -> list[int]:
    """Returns the steps whose saves completed, which a bucket's directory names do not indicate."""
    return [
        entry.step
        for entry in ocp.step.standard_name_format().find_all(run_directory / DIRECTORY_NAME)
    ]


class _ClosedLoopFilter:
    """A `sys.unraisablehook` that drops the tracebacks which follow a failed save.

    After the first failed write, Orbax closes its event loop. Each write that is still pending
    then raises in a native TensorStore thread, even after `CheckpointStore` has been closed.
    """

    def __init__(self, next_hook: Callable[[Any], object]) -> None:
        self._next_hook = next_hook

    def __call__(self, unraisable: Any) -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            self._next_hook(unraisable)


class CheckpointStore:
    """Retains the two latest checkpoints and the one with the best validation accuracy.

    Checkpoints hold host arrays, so they can be restored on any device configuration.
    """

    def __init__(self, run_directory: epath.Path, *, read_only: bool) -> None:
        self._directory = (
            run_directory if outputs.is_remote(run_directory) else run_directory.resolve()
        ) / DIRECTORY_NAME
        if not read_only:
            if not isinstance(sys.unraisablehook, _ClosedLoopFilter):
                sys.unraisablehook = _ClosedLoopFilter(sys.unraisablehook)
            for path in ocp.step.all_temporary_paths(self._directory):
                log.warning("the checkpoint of step %s was left unfinished", path.get_final().name)
        best_policy = policies.BestN(
            get_metric_fn=_get_accuracy, n=1, keep_checkpoints_without_metrics=False
        )
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(2), best_policy]),
            best_fn=_get_accuracy,
            read_only=read_only,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
        )
        with self._wrap_errors("cannot be opened"):
            self._manager = ocp.CheckpointManager(self._directory, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        with (
            contextlib.suppress(Exception)
            if exception_type
            else self._wrap_errors("cannot be written")
        ):
            self._manager.close()  # Blocks until a pending save completes.

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    @property
    def best_step(self) -> int | None:
        """The step with the highest validation accuracy, if any was validated."""
        with self._wrap_errors("cannot be read"):
            step = self._manager.best_step()
            is_validated = step is not None and _get_accuracy(self._manager.metrics(step)) >= 0
        return step if is_validated else None

    def save(self, step: int, trees: dict[str, Any], accuracy: float | None) -> None:
        """Saves the named pytrees asynchronously. `accuracy` is None for an unvalidated step."""
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        metrics = {"accuracy": _UNVALIDATED_ACCURACY if accuracy is None else accuracy}
        metrics |= {
            f"{name}_checksum": weights.compute_checksum(tree) for name, tree in trees.items()
        }
        with self._wrap_errors("cannot be written"):
            self._manager.save(step, args=ocp.args.Composite(**items), metrics=metrics, force=True)

    def restore(self, step: int, templates: dict[str, Any]) -> dict[str, Any]:
        """Returns the named pytrees of `step`, with the structure of `templates`.

        Raises:
            GroundingError: The checkpoint is unreadable or corrupt.
        """
        items = {name: ocp.args.PyTreeRestore(tree) for name, tree in templates.items()}
        try:
            trees = dict(self._manager.restore(step, args=ocp.args.Composite(**items)))
            stored_metrics = self._manager.metrics(step)
            for name, tree in trees.items():  # Format version 1 has no checksums.
                if stored_metrics.get(f"{name}_checksum") not in (
                    None,
                    weights.compute_checksum(tree),
                ):
                    raise ValueError(f"checksum mismatch in {name}")
            return trees
        except Exception as error:  # Orbax and TensorStore raise many unrelated types.
            raise_unless_corrupt(self._directory / str(step), error)
            raise GroundingError(
                f"{self._directory / str(step)}: the checkpoint is damaged ({error!s:.200}); "
                f"delete it to fall back on an earlier one"
            ) from None

    @contextlib.contextmanager
    def _wrap_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = getattr(error, "strerror", None) or " ".join(str(error).split())
            # TensorStore appends the system's message to several hundred characters of context.
            cause = next((message for message in _DISK_FULL_MESSAGES if message in cause), cause)
            raise GroundingError(f"{self._directory}: {problem} ({cause:.200})") from None


def _get_accuracy(metrics: dict[str, float]) -> float:
    return metrics["accuracy"]
