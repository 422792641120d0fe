"""Blob files that nothing names any more, kept for a round to be written over.

A round's files have the sizes of the last round's. Writing over one takes a third of the time of
writing a new one, or less, since its memory pages and its blocks on the disk are there already.
"""

import fcntl
import functools
import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

PREFIX = "spare-"


def set_aside(path: Path) -> None:
    with suppress(OSError):
        status = path.stat()
        path.rename(path.with_name(f"{PREFIX}{status.st_size}-{status.st_ino}"))


class Spares:
    """The spare files of a folder, as they are when the first is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def take(self, size: int, target: Path) -> bool:
        """Move a file of this size, which nobody else can be reading, to `target`."""
        names = self._names_by_size[str(size)]
        while names:
            spare = self._folder / names.pop()
            with suppress(OSError):
                _require_unused(spare)
                spare.rename(target)  # of two takers, only one gets past this
                return True
        return False

    def forget(self) -> None:
        vars(self).pop("_names_by_size", None)

    @functools.cached_property
    def _names_by_size(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in os.listdir(self._folder):
            if name.startswith(PREFIX):
                names[name.split("-")[1]].append(name)
        return names


def _require_unused(path: Path) -> None:
    """A step may still hold an array that maps the file, and a backup may have linked to it."""
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_nlink > 1:
            raise BlockingIOError
        # An open by someone else during the lease sends a signal, and the usual one is fatal.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        # The kernel grants this only if no process has the file open or mapped.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
