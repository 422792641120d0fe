"""The one way in which a blob file is written, and in which it is hashed.

A blob is written as a *draft*, under another name, and takes its digest as its name only once it
is whole. So no reader ever sees half a blob, and an older file of that name, which a step may still
have mapped, is replaced and never changed.
"""

import errno
import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from xxhash import xxh3_128

from convoyfl import limits
from convoyfl.disk.spares import Spares
from convoyfl.linux import page_cache
from convoyfl.protocol.messages import Blob, new_hash

_WINDOW = 256 * limits.KIB  # read and hashed at a time, while it is in the processor's cache


class BlobWriter:
    """Starts the drafts of one folder. Faults are raised as `OSError`, for the caller to explain.

    Two things make large rounds quicker, and neither ever happens outside a node:

    - A draft is written over one of the node's spare files, if one fits (see `spares`).
    - With `to_keep`, which says that the files will be synced, each is set on its way to the disk
      as soon as it is whole. The disk then works while the next is made, and the sync finds little
      left to do.
    """

    def __init__(self, folder: Path, *, to_keep: bool) -> None:
        self._to_keep = to_keep
        self._spares = Spares(folder)

    def draft(self, blob: Blob, path: Path, filled: int = 0) -> "Draft":
        """A draft at `path`, in this folder, of which an earlier try may have `filled` some."""
        # A file that is there may be another transfer's, which a spare must not replace.
        is_in_spare = not filled and not path.exists() and self._spares.take(blob.size, path)
        return Draft(blob, path, filled, is_in_spare, self._to_keep)

    def look_for_new_spares(self) -> None:
        """Call when the node may have swept the folder since the last draft."""
        self._spares.forget()


@dataclass
class Draft:
    """A blob file that is being written, from front to back."""

    blob: Blob
    path: Path
    filled: int  # the bytes written so far
    is_in_spare: bool  # if so, the file has its full size from the start
    to_keep: bool

    def append(self, parts: Iterable[bytes | memoryview]) -> None:
        """Write the next bytes. This blocks."""
        # Opened for each call, since a cancelled transfer cannot stop a thread that is writing.
        with open(self.path, "wb", buffering=0, opener=self._open_as_it_is) as file:
            self.filled = _write_all(file.fileno(), parts, self.filled)
            if self.to_keep and self.filled == self.blob.size:
                page_cache.start_writeback(file.fileno())

    def publish(self) -> None:
        """Give the file its digest as its name. The caller vouches for its bytes."""
        self.path.replace(self.path.with_name(self.blob.digest))

    def abandon(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _open_as_it_is(self, name: str, flags: int) -> int:
        flags &= ~os.O_TRUNC
        if self.filled:  # one that was swept away must not come back with a hole at its front
            flags &= ~os.O_CREAT
        return os.open(name, flags, 0o600)


def _write_all(descriptor: int, parts: Iterable[bytes | memoryview], offset: int) -> int:
    """Returns the offset after the last byte.

    A write may stop short for many reasons. If that is a fault, the next one raises it.
    """
    pending = deque(memoryview(part) for part in parts)
    while pending:
        some = list(islice(pending, page_cache.MOST_PARTS))
        written = page_cache.write_some(descriptor, some, offset)
        if not written:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        offset += written
        while pending and written >= len(pending[0]):
            written -= len(pending.popleft())
        if written:
            pending[0] = pending[0][written:]
    return offset


def hash_file(path: Path, size: int, into: memoryview | None = None) -> xxh3_128:
    """The hash of a file's first `size` bytes, to which more can be added. This blocks.

    With `into`, the bytes are left there too, so that one pass both loads and checks them.
    """
    hasher = new_hash()
    memory = memoryview(bytearray(min(size, _WINDOW))) if into is None else into
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, _WINDOW):
            start = 0 if into is None else offset
            window = memory[start : start + min(_WINDOW, size - offset)]
            hasher.update(window[: file.readinto(window)])
    return hasher
