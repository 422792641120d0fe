"""Knows which arrays still mirror a blob file, so that a join can stream over any number of them.

Linux counts a mapped page as the process's memory from its first use. Dropping it is safe only if
nobody wrote to it, which the kernel's page map tells, however the write was made.
"""

import mmap
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRESENT, _SWAPPED, _FILE = np.uint64(1 << 63), np.uint64(1 << 62), np.uint64(1 << 61)
_BLOCK = 20  # maps are indexed by each MiB of address space that they touch

_maps: dict[int, dict[int, tuple[weakref.ref[mmap.mmap], int, str]]] = {}


def track(memory: mmap.mmap, digest: str) -> NDArray[np.uint8]:
    data = np.frombuffer(memory, np.uint8)
    start = data.ctypes.data
    blocks = range(start >> _BLOCK, ((start + data.size) >> _BLOCK) + 1)

    def forget(_: object) -> None:
        for block in blocks:
            _maps[block].pop(start, None)
            if not _maps[block]:
                del _maps[block]

    entry = weakref.ref(memory, forget), data.size, digest
    for block in blocks:
        _maps.setdefault(block, {})[start] = entry
    return data


def origin(array: NDArray[Any]) -> tuple[str, int] | None:
    """The blob and offset whose bytes a contiguous array still equals, if any."""
    found = _untouched(array)
    return found and (found[1], found[2])


def release(array: NDArray[Any]) -> None:
    """Give back a contiguous array's pages if they can be read from their file again."""
    if found := _untouched(array):
        memory, _, offset = found
        slack = offset % mmap.PAGESIZE
        memory.madvise(mmap.MADV_DONTNEED, offset - slack, array.nbytes + slack)


def _untouched(array: NDArray[Any]) -> tuple[mmap.mmap, str, int] | None:
    if not _maps or array.nbytes < mmap.PAGESIZE:
        return None
    address = array.ctypes.data
    for start, (reference, size, digest) in list(_maps.get(address >> _BLOCK, {}).items()):
        memory = reference()
        if memory is not None and start <= address <= start + size - array.nbytes:
            return (memory, digest, address - start) if _unwritten(address, array.nbytes) else None
    return None


def _unwritten(address: int, size: int) -> bool:
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            file.seek(first * 8)
            pages = np.frombuffer(file.read((last - first + 1) * 8), np.uint64)
    except OSError:
        return False
    own = (pages & (_PRESENT | _SWAPPED) != 0) & (pages & _FILE == 0)
    return len(pages) == last - first + 1 and not own.any()
