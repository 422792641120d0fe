"""A small file beside the journal that says which journal it is, and how far it had come.

A journal that was put back from a copy, or that has lost its write-ahead log, is sound in itself.
Only something outside it can tell that it is not the latest.

The file is written after each commit and is not synced, so that it costs next to nothing. After a
power cut it may lag behind the journal, which is harmless, but it is never ahead.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

NAME = "commits"


class Seen(NamedTuple):
    journal: bytes
    commits: int


def read(folder: Path) -> Seen | None:
    """None if the file is missing or damaged. The next opening of the journal writes it anew."""
    with suppress(OSError, ValueError):
        line = (folder / NAME).read_bytes()
        journal, commits, _ = line.split()
        seen = Seen(bytes.fromhex(journal.decode()), int(commits))
        if line == _line(seen):
            return seen
    return None


def write(folder: Path, seen: Seen) -> None:
    with suppress(OSError):  # the commit stands, also on a disk too full for this
        descriptor = os.open(folder / NAME, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, _line(seen))
        finally:
            os.close(descriptor)


def start(folder: Path, seen: Seen) -> None:
    """Write the file anew, for the folder's owner, whoever runs the command."""
    with suppress(OSError):
        (folder / NAME).unlink(missing_ok=True)
        write(folder, seen)
        owner = folder.stat()
        os.chown(folder / NAME, owner.st_uid, owner.st_gid)


def _line(seen: Seen) -> bytes:
    """Always of one length, so that each covers the last."""
    text = f"{seen.journal.hex()} {seen.commits:020}".encode()
    return b"%s %s\n" % (text, xxh3_64_hexdigest(text).encode())
