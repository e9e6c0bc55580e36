"""Progress bars, logging to standard error, and exit codes for commands."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

from grounding_jax.errors import GroundingError, StopRequested

_stderr = rich.console.Console(stderr=True, markup=False, highlight=False, emoji=False)
_PROGRESS_LOG_INTERVAL_SECONDS = 30

log = logging.getLogger(__name__)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _stderr.print(prefix + record.getMessage(), soft_wrap=True)


def run_command(command: Callable[[], int]) -> int:
    """Runs `command` with logging to standard error, and returns its exit code.

    A `GroundingError` or an `OSError` is logged as one line, without a traceback. A program that
    imports the library configures logging itself.
    """
    logger = logging.getLogger("grounding_jax")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        return command()
    except GroundingError as error:
        log.error("%s", error)
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except StopRequested:
        log.info("stopped; run the same command to finish")
        return 128 + signal.SIGTERM
    return 1


@contextlib.contextmanager
def track_progress(
    description: str, total: int, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a progress bar, or logs periodically without a terminal."""
    progress_bar = rich.progress.Progress(
        *rich.progress.Progress.get_default_columns(),
        rich.progress.MofNCompleteColumn(),
        console=_stderr,
        transient=True,
        disable=not _stderr.is_terminal,
    )
    task = progress_bar.add_task(description, total=total, completed=completed)
    last_log_time = time.monotonic()

    def advance_progress(amount: int) -> None:
        nonlocal last_log_time
        progress_bar.advance(task, amount)
        if (
            progress_bar.disable
            and time.monotonic() - last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS
        ):
            last_log_time = time.monotonic()
            log.info("%s: %d of %d", description, progress_bar.tasks[0].completed, total)

    with contextlib.nullcontext() if progress_bar.disable else progress_bar:
        yield advance_progress
