"""Starts a file on its way to the disk, so that the sync that must follow finds little to do."""

import ctypes
import functools
from typing import Any

_SYNC_FILE_RANGE_WRITE = 2


@functools.cache
def _sync_file_range() -> Any:
    function = ctypes.CDLL(None).sync_file_range
    function.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return function


def start_writeback(descriptor: int) -> None:
    """Does not wait, and promises nothing: only a sync does."""
    _sync_file_range()(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)
