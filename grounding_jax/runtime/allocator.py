"""Tunes glibc's malloc to retain freed memory, for the next training step to reuse."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From malloc.h.


def retain_freed_memory() -> None:
    """Makes glibc keep freed memory in the process. Call it before JAX starts its threads.

    The setting is process-wide, so only entry points call this. On a CPU, XLA reallocates the
    scratch buffer in each step. By default glibc would `mmap` a block of that size each time, and
    the page faults can take a fifth of the step time.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in [(_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)]:
            ctypes.CDLL(None).mallopt(option, value)
