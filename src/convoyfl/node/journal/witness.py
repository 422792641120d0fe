"""A small file beside the journal that says which journal it is, and how far it had come.

A journal that was put back from a copy, or that has lost its write-ahead log, is sound in itself.
Only something outside it can tell that it is not the latest.

The file is written after each commit and is not synced, so that it costs next to nothing. After a
power cut it may lag behind the journal, which is harmless, but it is never ahead.
"""

import os
from binascii import hexlify
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from convoyfl.linux.files import give_to_owner_of, write_start

NAME = "commits"


class Seen(NamedTuple):
    """What the file says: the journal's id, and how many commits it had."""

    journal: bytes
    commits: int


def read(folder: Path) -> Seen | None:
    """None if the file is missing or damaged. The next opening of the journal writes it anew."""
    with suppress(OSError, ValueError):
        line = (folder / NAME).read_bytes()
        journal, commits, _ = line.split()
        seen = Seen(bytes.fromhex(journal.decode()), int(commits))
        if line == _line(*seen):
            return seen
    return None


class Witness:
    """Keeps the file open. Errors are ignored: a commit stands on a disk too full for this."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def write(self, journal: bytes, commits: int) -> None:
        line = _line(journal, commits)
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._folder / NAME, os.O_WRONLY | os.O_CREAT, 0o600)
                os.ftruncate(self._descriptor, len(line))  # a damaged one may be longer
                # A command run as root must not take the file from the node's user.
                give_to_owner_of(self._folder, self._descriptor)
            write_start(self._descriptor, line)
        except OSError:
            pass

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def _line(journal: bytes, commits: int) -> bytes:
    """The id, the count and a checksum. Always of one length, so that each covers the last."""
    text = b"%s %020d" % (hexlify(journal), commits)
    return b"%s %016x\n" % (text, xxh3_64_intdigest(text))
