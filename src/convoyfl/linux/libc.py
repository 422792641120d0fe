"""Calls the C library of the machine that we run on.

Python offers a system call only if the machine on which it was *built* had it. The builds of
conda-forge, for one, are made for old systems, and so lack `os.memfd_create`, `os.pidfd_open` and
`os.RWF_NOWAIT` wherever they run. Going to the C library works the same in every build.
"""

import ctypes
import functools
import os


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Call a function that returns -1 on failure, and raise that as `OSError`.

    A plain `int` is passed as a C `int`. Wider ones must be wrapped, as in `ctypes.c_int64(0)`.
    """
    result: int = getattr(library(), name)(*arguments)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
