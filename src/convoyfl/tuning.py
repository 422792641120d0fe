"""Settings for the processes that are ours: the nodes and their workers."""

import ctypes
import os
import resource
from contextlib import suppress

from convoyfl import limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def allow_many_files() -> None:
    """Each site holds two connections, and each mapped blob a descriptor."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def keep_freed_memory(most: int) -> None:
    """Memory that went back to the kernel costs a page fault for each 4 KiB when next needed."""
    _mallopt(_M_MMAP_THRESHOLD, 32 * limits.MIB)
    _mallopt(_M_TRIM_THRESHOLD, most)


def share_one_heap() -> None:
    """Else glibc keeps freed chunks of transfers in one pool for each thread."""
    _mallopt(_M_ARENA_MAX, 1)


def finish_before_yielding() -> None:
    """Spare a thread from being preempted by each one that it wakes, which then needs its locks.

    The share of the processor stays the same, and children inherit the setting.
    """
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _mallopt(option: int, value: int) -> None:
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return  # the operator has chosen
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # only glibc has it
        mallopt(option, value)
