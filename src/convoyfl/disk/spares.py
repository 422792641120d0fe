"""Spares: blob files that nothing names any more, kept for the next round to write over.

A round's files have the sizes of the last round's. Writing over one is much quicker than writing a
new one, since its memory pages and its blocks on the disk are there already.

A spare is named `spare-SIZE-INODE`. A node's sweep makes them, and only `BlobWriter` takes them.
"""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from convoyfl.linux.files import is_unused

PREFIX = "spare-"


def set_aside(path: Path) -> None:
    """Turn a blob file into a spare."""
    with suppress(OSError):
        status = path.stat()
        path.rename(path.with_name(f"{PREFIX}{status.st_size}-{status.st_ino}"))


class Spares:
    """The spare files of a folder, as they are when the first is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names_by_size: dict[str, list[str]] | None = None

    def take(self, size: int, target: Path) -> bool:
        """Move a spare of this size to `target`. False if there is none that may be written."""
        if self._names_by_size is None:
            self._names_by_size = self._list()
        names = self._names_by_size[str(size)]
        while names:
            spare = self._folder / names.pop()
            # A step may still hold an array that maps the file, and a backup may have linked to it.
            if is_unused(spare):
                with suppress(OSError):
                    spare.rename(target)  # of two takers, only one gets past this
                    return True
        return False

    def forget(self) -> None:
        """List the folder again when the next one is asked for."""
        self._names_by_size = None

    def _list(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in os.listdir(self._folder):
            if name.startswith(PREFIX):
                names[name.split("-")[1]].append(name)
        return names
