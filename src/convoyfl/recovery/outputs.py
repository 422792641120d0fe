"""Keeps what counted rounds wrote to files, through a crash and through the rebuild after it.

Three things would lose it. Bytes may still lie in a handle's buffer, so handles are flushed and
synced with each task. The callable runs again, and may open its log with "w" again, so a
`Shelter` keeps the files meanwhile. And a round that did not count may
have appended more, which is cut off again where the file is the run's own.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from convoyfl.disk.files import files_under
from convoyfl.errors import StorageError
from convoyfl.recovery import rebuilding
from convoyfl.recovery.kinds.base import Kind
from convoyfl.recovery.kinds.files import flushed, lasting_path_of
from convoyfl.recovery.shelter import SQLITE_OWN, Shelter

_CHANGED = (-1, -1)  # in place of a size and time, which no file then matches


class Outputs:
    """Paths are relative to `folder`, the run's working folder, if they lie in it.

    `built` has the size and time of each file as the build left it, and `sizes` the size of each
    that was being written when the last task ended. `deleted` are those that were gone by then.
    """

    def __init__(
        self,
        folder: Path,
        built: dict[str, tuple[int, int]],
        sizes: dict[str, int],
        deleted: list[str],
    ) -> None:
        self.built = built
        self.sizes = sizes
        self._deleted = deleted
        self._by_folder: dict[str, set[str]] = {}  # the names of all that a build has left
        self._folder = folder.resolve()
        self._synced: dict[Path, tuple[int, int]] = {}

    def take_all_as_written(self) -> None:
        self.built = dict.fromkeys(self._files(), _CHANGED)

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Around a build. Afterwards files are as the last counted task left them."""
        changed = [
            name
            for name in self.built.keys() | self.sizes.keys()
            if _mark(self._folder / name) not in (None, self.built.get(name))
        ]
        gone = [name for name in self._deleted if not (self._folder / name).exists()]
        shelter = Shelter(self._folder)
        with _storage_errors():
            shelter.take_in(changed, others=self._files())
        try:
            yield
        finally:
            with _storage_errors():
                changed = shelter.give_back()
                for name, size in self.sizes.items():
                    _cut(self._folder / name, size)
                for name in gone:
                    (self._folder / name).unlink(missing_ok=True)
        self.built = {name: _mark(self._folder / name) or _CHANGED for name in self._files()}
        self.built |= dict.fromkeys(changed, _CHANGED)
        for name in filter(lambda name: not os.path.isabs(name), [*self.built, *self._deleted]):
            folder, file = os.path.split(name)
            if not file.endswith(SQLITE_OWN):
                self._by_folder.setdefault(folder, set()).add(file)

    def deleted(self) -> list[str]:
        """The files that a build has left in the working folder, and that are gone now."""
        found: list[str] = []
        for folder, files in self._by_folder.items():
            try:
                missing = files.difference(os.listdir(self._folder / folder))
            except OSError:
                missing = files
            found += (os.path.join(folder, file) for file in sorted(missing))
        return found

    def begin(self, handles: Sequence[tuple[Kind, Any]], record: Path) -> None:
        """After a build with no saved state: cut off what an earlier try of round 1 appended."""
        self.settle(handles)
        if not (self.sizes or record.exists()):
            return
        import json  # few workers get here

        with _storage_errors():
            if record.exists():
                with suppress(ValueError):  # a crash cut the record short, before any step ran
                    for name, size in json.loads(record.read_text()).items():
                        _cut(self._folder / name, size)
            else:
                record.write_text(json.dumps(self.sizes))

    def settle(self, handles: Sequence[tuple[Kind, Any]]) -> None:
        """Put all that has been written on the disk, and note how much that is."""
        self.sizes = {}
        logs = _log_files()
        if not (handles or logs or rebuilding.any_alive()):
            return
        with _storage_errors():
            rebuilding.flush_all()
            files = [kind.flush(value) for kind, value in handles]
            files += map(flushed, (*rebuilding.files(), *logs))
            for file in filter(None, files):
                self._settle(file)

    def _settle(self, handle: Any) -> None:
        path = lasting_path_of(handle)
        if path is None:
            return
        status = os.fstat(handle.fileno())
        mark = status.st_size, status.st_mtime_ns
        if self._synced.get(path) != mark:
            os.fsync(handle.fileno())
            self._synced[path] = mark
        # Elsewhere others may be appending to the same file, and their lines must stay.
        if path.is_relative_to(self._folder) or "a" not in str(getattr(handle, "mode", "a")):
            self.sizes[self._name(path)] = status.st_size

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)

    def _files(self) -> list[str]:
        return [name for name, _ in files_under(self._folder)]


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"A file that the steps write, {str(error.filename)!r}, could not be kept safe: "
            f"{error.strerror}."
        ) from None


def _mark(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if path.is_file() else None


def _cut(path: Path, size: int) -> None:
    if (_mark(path) or _CHANGED)[0] > size:
        os.truncate(path, size)


def _log_files() -> list[Any]:
    handlers = (each() for each in logging._handlerList)  # type: ignore[attr-defined]
    return [
        each.stream for each in handlers if isinstance(each, logging.FileHandler) and each.stream
    ]
