"""Settings that make a node quicker and smaller. None of them reaches a flow's code.

Under SCHED_BATCH a thread that is woken does not preempt the one that woke it, and whose locks it
would then wait for. Its share of the processor stays the same. A policy other than the usual one is
the operator's choice and is left alone, as are any settings of malloc.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from convoyfl import limits
from convoyfl.linux import libc

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_is_batched = False  # by us


def allow_many_files() -> None:
    """Each site holds two connections, and each mapped blob a descriptor."""
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def tune_node() -> None:
    """Call before any thread starts. Workers must then be started within `untuned`."""
    start_batch()
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return
    # A new program starts with glibc's defaults, so workers do not inherit these.
    if mallopt := getattr(libc.library(), "mallopt", None):  # only glibc has it
        mallopt(_M_ARENA_MAX, 1)  # else each thread keeps its own pool of freed chunks
        # Memory that went back to the kernel costs a page fault for each 4 KiB when next needed.
        mallopt(_M_MMAP_THRESHOLD, 32 * limits.MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * limits.MIB)


def start_batch() -> None:
    """Put this thread under SCHED_BATCH, if it has the usual policy."""
    global _is_batched
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            _is_batched = True


def end_batch() -> None:
    """Undo `start_batch`."""
    global _is_batched
    if _is_batched:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        _is_batched = False


@contextmanager
def untuned() -> Iterator[None]:
    """A process that is started within this gets the policy that the node was started with."""
    was_batched = _is_batched
    end_batch()
    try:
        yield
    finally:
        if was_batched:
            start_batch()
