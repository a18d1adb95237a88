"""The C heap of a process that computes on its CPU, where XLA asks for a new workspace in every call."""

import ctypes
import functools
import mmap
import platform
import threading
import time
from pathlib import Path

GLIBC = platform.libc_ver()[0] == "glibc"
SLACK_BYTES = 2**28
_POLL_SECONDS = 0.05


@functools.cache
def reuse_workspace() -> None:
    """Keep one workspace from call to call, and no more. Call it before JAX's devices start."""
    if GLIBC:
        keep_freed_memory()
        threading.Thread(target=_release_holes, name="heap", daemon=True).start()


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory, which the next call would have to fault in again.

    Threads that have started before it keep arenas of their own, to which this does not apply.
    """
    if GLIBC:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in (trim_threshold, -1), (mmap_max, 0), (arena_max, 1):
            ctypes.CDLL(None).mallopt(option, value)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _release_holes() -> None:
    """Return what is free whenever the process outgrows all that it has ever had in use.

    One small allocation in a freed workspace makes it too small for the next, which goes elsewhere. Only
    while that one is in use can the hole be told from it, so this cannot be done between calls.
    """
    needed, libc = 0, ctypes.CDLL(None)
    while True:
        time.sleep(_POLL_SECONDS)
        if resident_bytes() > needed + SLACK_BYTES:
            libc.malloc_trim(0)
            needed = max(needed, resident_bytes())
