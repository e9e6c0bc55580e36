"""Exception types that end a command without a traceback, and helpers that raise them."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

# C++ libraries report these errors only as text: an `os.strerror` message or an RPC status code.
_SYSTEM_ERROR_CODES = """
    EACCES EPERM EMFILE ENFILE ENOMEM ENOSPC EDQUOT EIO ESTALE EAGAIN ETIMEDOUT ENOTCONN ECONNRESET
    ECONNREFUSED ECONNABORTED ENETDOWN ENETUNREACH EHOSTDOWN EHOSTUNREACH
"""
_SYSTEM_ERROR_PATTERN = re.compile(
    "|".join(re.escape(os.strerror(getattr(errno, code))) for code in _SYSTEM_ERROR_CODES.split())
    + "|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"
)


class GroundingError(ValueError):
    """Invalid input or configuration. The message names the file, line or field at fault."""


class StopRequested(BaseException):
    """The job received a stop request. Like `KeyboardInterrupt`, it bypasses `except Exception`."""


def raise_unless_corrupt(path: object, error: BaseException) -> None:
    """Raises `GroundingError` for a failed read, unless `error` implicates the file itself.

    Call it before reporting `path` as corrupt, because users delete files that are reported so. It
    raises for memory and system errors, and for every bucket path: bucket clients have too many
    network and credential failures for an exception to prove that a file is missing or corrupt.
    """
    cause: BaseException | None = error
    while cause and not (
        isinstance(cause, MemoryError) or _SYSTEM_ERROR_PATTERN.search(str(cause))
    ):
        cause = cause.__cause__ or cause.__context__
    if cause or "://" in str(path):
        reason = " ".join(str(cause or error).split()) or type(cause or error).__name__
        raise GroundingError(f"{path}: cannot be read ({reason:.300})") from None


@contextlib.contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefixes `location` to the message of any `GroundingError` that the block raises."""
    try:
        yield
    except GroundingError as error:
        raise GroundingError(f"{location}: {error}") from None
