"""Keeps the steps' files safe while the callable runs again, and may write over or delete them.

The files stay where they are, since the callable may also need them. One that it is known to write
is copied. Any other gets a second name, which costs nothing and outlasts its deletion.
"""

import filecmp
import gc
import io
import os
import shutil
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from convoyfl.disk.files import files_under, sync
from convoyfl.errors import StorageError
from convoyfl.linux import descriptors
from convoyfl.recovery.kinds.files import path_of

_SQLITE = b"SQLite format 3\0"
SQLITE_OWN = ("-wal", "-shm", "-journal")
_NAME = ".kept-by-convoyfl"
_PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class Shelter:
    """Names are relative to the working folder, or else absolute.

    What lies in the shelter already is from a rebuild that crashed, and is the better version.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._root = folder / _NAME
        self._links = self._root / "links"
        self._inner_copies = self._root / "inside"
        self._outer_copies = self._root / "outside"

    def take_in(self, written: list[str], others: list[str]) -> None:
        # A database in WAL mode is whole only with its log, and may have changed only there.
        bases = {name.removesuffix("-wal") for name in written}
        both = (name + ending for name in bases for ending in ("", "-wal"))
        for name in filter(lambda name: (self._folder / name).is_file(), both):
            copy = self._copy_of(name)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, self._root / "draft")
                sync(self._root / "draft")
                (self._root / "draft").replace(copy)
        for name in others:
            if not name.startswith(_NAME):
                (self._links / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(OSError):  # it is there already, or the file system has no links
                    (self._links / name).hardlink_to(self._folder / name)

    def give_back(self) -> list[str]:
        """Returns the names of the files that had been copied."""
        written = [name for name, _ in files_under(self._inner_copies)]
        written += [f"/{name}" for name, _ in files_under(self._outer_copies)]
        if written:
            ours = [each for each in gc.get_objects() if type(each) in _PLAIN_FILES]
            handles = [(handle, path) for handle in ours if (path := path_of(handle))]
            foreign = descriptors.open_paths(but={handle.fileno() for handle, _ in handles})
            for name in written:
                path = self._folder / name
                writers = [each for each, at in handles if at == path and each.writable()]
                _put_back(self._copy_of(name), path, writers, path in foreign)
        for name, _ in files_under(self._links):
            if not (self._folder / name).exists() and not name.endswith(SQLITE_OWN):
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._links / name).replace(self._folder / name)
        shutil.rmtree(self._root, ignore_errors=True)
        return written

    def _copy_of(self, name: str) -> Path:
        return self._outer_copies / name[1:] if name[0] == "/" else self._inner_copies / name


def _put_back(copy: Path, path: Path, writers: list[Any], is_foreign: bool) -> None:
    """Into the file as it now stands, which the new handles have open."""
    for writer in writers:
        writer.flush()
    if path.name.endswith(SQLITE_OWN):
        return  # read along with the copy of its database
    if _is_sqlite(copy) and path.exists():
        import sqlite3

        # Through SQLite, so that the callable's connection sees it as another's commit.
        with closing(sqlite3.connect(copy)) as source, closing(sqlite3.connect(path)) as target:
            source.backup(target, progress=_refuse_to_wait)
    elif is_foreign:
        _put_back_under_a_library(copy, path)
    elif not (path.exists() and filecmp.cmp(path, copy, shallow=False)):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(copy, path)
        sync(path)
        for writer in writers:
            writer.seek(0, os.SEEK_END)


def _put_back_under_a_library(copy: Path, path: Path) -> None:
    """C code has the file open, and would not survive other bytes in it."""
    if path.stat().st_size < copy.stat().st_size:
        path.unlink()  # so that the library goes on writing to its own, which nobody will see
        shutil.copyfile(copy, path)
        raise StorageError(
            f"This node's worker was restarted, and its callable started the file {path.name!r} "
            "afresh, though steps had written to it. The file has been put back. Have the "
            'callable open it with "a", or have each step open it.'
        )


def _is_sqlite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def _refuse_to_wait(status: int, remaining: int, total: int) -> None:
    if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED
        raise StorageError(
            "This node's worker was restarted, and its callable has left a transaction open in a "
            "database that steps had written to. Have it call commit()."
        )
