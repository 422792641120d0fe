"""Keeps what counted rounds wrote to files, through a crash and through the rebuild after it.

Three things would lose it. Bytes may still lie in a handle's buffer, so handles are flushed and
synced with each task. The callable runs again, and may open its log with "w" again, so files that
it made and steps then changed are copied aside and put back. And a round that did not count may
have appended more, which is cut off again where the file is the run's own.
"""

import filecmp
import gc
import io
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from convoyfl.errors import StorageError
from convoyfl.recovery import rebuilding
from convoyfl.recovery.kinds.files import path_of

_KEPT = ".kept-by-convoyfl"
_CHANGED = (-1, -1)  # in place of a size and time, which no file then matches


class Outputs:
    """Paths are relative to `folder`, the run's working folder, if they lie in it.

    `built` has the size and time of each file as the build left it, and `sizes` the size of each
    that was being written when the last task ended.
    """

    def __init__(
        self, folder: Path, built: dict[str, tuple[int, int]], sizes: dict[str, int]
    ) -> None:
        self.built = built
        self.sizes = sizes
        self._folder = folder.resolve()
        self._synced: dict[Path, tuple[int, int]] = {}

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Around a build. Afterwards files are as the last counted task left them."""
        changed = [
            name
            for name in self.built.keys() | self.sizes.keys()
            if _mark(self._folder / name) not in (None, self.built.get(name))
        ]
        with _storage_errors():
            for name in changed:
                _copy_aside(self._folder / name)
        try:
            yield
        finally:
            with _storage_errors():
                if changed:
                    self._put_back([self._folder / name for name in changed])
                for name, size in self.sizes.items():
                    _cut(self._folder / name, size)
        files = (Path(at, name) for at, _, names in os.walk(self._folder) for name in names)
        self.built = {self._name(path): _mark(path) or _CHANGED for path in files}
        self.built |= dict.fromkeys(changed, _CHANGED)

    def begin(self, handles: Iterable[Any], record: Path) -> None:
        """After a build with no saved state: cut off what an earlier try of round 1 appended."""
        self.settle(handles)
        with _storage_errors():
            if record.exists():
                with suppress(ValueError):  # a crash cut the record short, before any step ran
                    for name, size in json.loads(record.read_text()).items():
                        _cut(self._folder / name, size)
            elif self.sizes:
                record.write_text(json.dumps(self.sizes))

    def settle(self, handles: Iterable[Any]) -> None:
        """Put all that has been written on the disk, and note how much that is."""
        self.sizes = {}
        with _storage_errors():
            rebuilding.flush_all()
            for handle in (*handles, *_log_files()):
                if not hasattr(handle, "closed"):
                    handle.flush()
                elif not handle.closed and handle.writable():
                    handle.flush()
                    if path := path_of(handle):
                        self._settle(handle, path)

    def _settle(self, handle: Any, path: Path) -> None:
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

    def _put_back(self, paths: list[Path]) -> None:
        """Into the file as it now stands, which the new handles have open."""
        ours = [each for each in gc.get_objects() if type(each) in _PLAIN_FILES]
        handles = [(handle, path) for handle in ours if (path := path_of(handle))]
        foreign = _open_paths(but={handle.fileno() for handle, _ in handles})
        for path in paths:
            writers = [each for each, at in handles if at == path and each.writable()]
            for writer in writers:
                writer.flush()
            kept = _aside(path)
            if not path.exists():
                kept.replace(path)
            elif path in foreign:
                # A database or the like has it open, and would not survive other bytes in it.
                if path.stat().st_size < kept.stat().st_size:
                    kept.replace(_free_name(path))
            elif not filecmp.cmp(path, kept, shallow=False):
                with kept.open("rb") as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                    target.flush()
                    os.fsync(target.fileno())
                for writer in writers:
                    writer.seek(0, os.SEEK_END)
            kept.unlink(missing_ok=True)


_PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"A file that the steps write could not be kept safe: {error.strerror}."
        ) from None


def _mark(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if path.is_file() else None


def _aside(path: Path) -> Path:
    return path.with_name(f".{path.name}{_KEPT}")


def _copy_aside(path: Path) -> None:
    """A copy that is there already is from a rebuild that crashed, and is the better one."""
    if not _aside(path).exists():
        draft = path.with_name(f".{path.name}{_KEPT}.draft")
        with path.open("rb") as source, draft.open("wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target.fileno())
        draft.replace(_aside(path))


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.before-restart-{count}") for count in itertools.count(1))
    return next(name for name in names if not name.exists())


def _cut(path: Path, size: int) -> None:
    if (_mark(path) or _CHANGED)[0] > size:
        os.truncate(path, size)


def _open_paths(but: set[int]) -> set[Path]:
    paths = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if int(descriptor) not in but:
                paths.add(Path(os.readlink(f"/proc/self/fd/{descriptor}")))
    return paths


def _log_files() -> list[Any]:
    handlers = (each() for each in logging._handlerList)  # type: ignore[attr-defined]
    return [
        each.stream for each in handlers if isinstance(each, logging.FileHandler) and each.stream
    ]
