"""Asks about, and gives back, the memory pages of a file that is mapped copy-on-write."""

import mmap

import numpy as np

# /proc/self/pagemap has one 64-bit entry for each page, with these flags.
_ENTRY_BYTES = 8
_PRESENT = np.uint64(1 << 63)
_SWAPPED = np.uint64(1 << 62)
_OF_A_FILE = np.uint64(1 << 61)


def are_unwritten(address: int, size: int) -> bool:
    """Whether these mapped bytes are still the file's own. False if the kernel will not say.

    The first write to a page, however it is made, gives the process a copy that is no file's.
    """
    first = address // mmap.PAGESIZE
    count = (address + size - 1) // mmap.PAGESIZE - first + 1
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            file.seek(first * _ENTRY_BYTES)
            entries = np.frombuffer(file.read(count * _ENTRY_BYTES), np.uint64)
    except OSError:
        return False
    is_loaded = entries & (_PRESENT | _SWAPPED) != 0
    is_copy = is_loaded & (entries & _OF_A_FILE == 0)
    return len(entries) == count and not is_copy.any()


def give_back(memory: mmap.mmap, offset: int, size: int) -> None:
    """Drop each page that these bytes touch. The next use reads the file, so writes are lost."""
    slack = offset % mmap.PAGESIZE
    memory.madvise(mmap.MADV_DONTNEED, offset - slack, size + slack)
