"""Settings of the process that a node needs to serve many sites."""

import os
from contextlib import suppress

from convoyfl.linux import libc

_M_ARENA_MAX = -8


def allow_many_files() -> None:
    """Raise the limit on open files as far as we may.

    Each site holds two connections, and each mapped blob a descriptor.
    """
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def share_one_heap() -> None:
    """Keep glibc from holding the freed chunks of transfers in one pool for each thread.

    Chunks are made by one thread and freed by another, so separate pools add much to the Director's
    peak memory, and save it no time. This does not pass to the workers, since a new program starts
    with glibc's defaults.
    """
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return  # the operator has chosen
    if mallopt := getattr(libc.library(), "mallopt", None):  # only glibc has it
        mallopt(_M_ARENA_MAX, 1)
