"""Quicker ways to read and write large files, through the kernel's cache of them."""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from convoyfl.linux import libc

MOST_PARTS = 1024  # IOV_MAX: the most buffers that one system call takes

_RWF_NOWAIT = 8
_SYNC_FILE_RANGE_WRITE = 2


def is_cached(descriptor: int, offset: int, size: int) -> bool:
    """Whether these bytes can most likely be read without waiting for the disk.

    Only the first and the last are tried. On a system that cannot tell, the answer is False.
    """
    if sys.platform != "linux":
        return False
    byte = ctypes.c_char()
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)  # a buffer's address and length
    try:
        for edge in (offset, offset + size - 1):
            libc.call("preadv2", descriptor, iovec, 1, ctypes.c_int64(edge), _RWF_NOWAIT)
    except (OSError, AttributeError):  # it would wait, or the C library has no such call
        return False
    return True


def write_some(descriptor: int, parts: Sequence[memoryview], offset: int) -> int:
    """Write as much of up to `MOST_PARTS` buffers as one system call takes, and say how much.

    A thread must win the GIL back after each call, so fewer are quicker. Other systems get only
    the first buffer: Windows has no such call, and that of macOS refuses 2 GiB or more.
    """
    if sys.platform == "linux":
        return os.pwritev(descriptor, parts, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, parts[0])


def start_writeback(descriptor: int) -> None:
    """Set a file on its way to the disk. This does not wait, and only a sync promises anything."""
    whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
    with suppress(OSError):  # the sync will report a fault of the disk
        libc.call("sync_file_range", descriptor, *whole_file, _SYNC_FILE_RANGE_WRITE)
