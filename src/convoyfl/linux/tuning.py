"""Settings of the process that a node needs to serve many sites."""

import ctypes
import os
import resource
from contextlib import suppress

_M_ARENA_MAX = -8


def allow_many_files() -> None:
    """Each site holds two connections, and each mapped blob a descriptor."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def share_one_heap() -> None:
    """Keep glibc from holding the freed chunks of transfers in one pool for each thread.

    This takes a quarter off the Director's peak memory. It does not pass to the workers, since a
    new program starts with glibc's defaults.
    """
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return  # the operator has chosen
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # only glibc has it
        mallopt(_M_ARENA_MAX, 1)
