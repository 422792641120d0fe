"""Knows which arrays still mirror a blob file, so that a join can stream over any number of them.

Linux counts a mapped page as the process's memory from its first use. Dropping it is safe only if
nobody wrote to it. Only workers map files, so anywhere else no array is known here, and `origin`
and `release` do nothing.
"""

import mmap
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convoyfl.linux import pages

_BLOCK_BITS = 20


class _Map(NamedTuple):
    memory: weakref.ref[mmap.mmap]
    size: int
    digest: str


class _Place(NamedTuple):
    """Where in a mapped blob an array lies."""

    memory: mmap.mmap
    digest: str
    offset: int


# For each MiB of address space, the maps that touch it, by the address at which they start.
_maps: dict[int, dict[int, _Map]] = {}


def track(memory: mmap.mmap, digest: str) -> NDArray[np.uint8]:
    """The bytes of a mapped blob file. They are known here for as long as the map lives."""
    data = np.frombuffer(memory, np.uint8)
    start = data.ctypes.data
    blocks = range(start >> _BLOCK_BITS, ((start + data.size) >> _BLOCK_BITS) + 1)

    def forget(_: object) -> None:
        for block in blocks:
            _maps[block].pop(start, None)
            if not _maps[block]:
                del _maps[block]

    entry = _Map(weakref.ref(memory, forget), data.size, digest)
    for block in blocks:
        _maps.setdefault(block, {})[start] = entry
    return data


def origin(array: NDArray[np.generic]) -> tuple[str, int] | None:
    """The blob and offset whose bytes a contiguous array still equals, if any."""
    place = _place_if_unwritten(array)
    return (place.digest, place.offset) if place else None


def release(array: NDArray[np.generic]) -> None:
    """Give back a contiguous array's pages if they can be read from their file again."""
    if place := _place_if_unwritten(array):
        pages.give_back(place.memory, place.offset, array.nbytes)


def _place_if_unwritten(array: NDArray[np.generic]) -> _Place | None:
    if not _maps or array.nbytes < mmap.PAGESIZE:
        return None
    address = array.ctypes.data
    # A copy, since the garbage collector may end a map in the middle of the loop.
    for start, known in list(_maps.get(address >> _BLOCK_BITS, {}).items()):
        memory = known.memory()
        if memory is not None and start <= address <= start + known.size - array.nbytes:
            if not pages.are_unwritten(address, array.nbytes):
                return None
            return _Place(memory, known.digest, address - start)
    return None
