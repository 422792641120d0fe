"""Open files. Their position is state; their content lies outside the process."""

import csv
import gc
import io
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convoyfl import limits
from convoyfl.messages import new_hash
from convoyfl.recovery.kinds.base import Kind, Unsavable, cannot_be_saved

HASHED_UP_TO = 1024 * limits.MIB  # a larger file of data is known by its size and time instead


def fingerprint_of_file(path: str | os.PathLike[str]) -> object:
    try:
        status = os.stat(path)
        if status.st_size > HASHED_UP_TO:
            return status.st_size, status.st_mtime_ns
        hasher = new_hash()
        with open(path, "rb") as file:
            while chunk := file.read(limits.MIB):
                hasher.update(chunk)
        return hasher.digest()
    except OSError:
        return None


def path_of(file: Any) -> Path | None:
    """Where an open regular file lies now, whatever name it was opened by."""
    try:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_nlink:
            return Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
    except (OSError, ValueError):
        pass
    return None


def raw_file(file: Any) -> io.FileIO | None:
    """The descriptor's own object, unless something like gzip lies in between."""
    if type(file) is io.TextIOWrapper:
        file = file.buffer
    if type(file) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom):
        file = file.raw
    return file if type(file) is io.FileIO else None


def position_of(file: Any) -> int:
    try:
        return int(file.tell())
    except OSError:
        if not isinstance(file, io.TextIOWrapper):
            raise
    return _position_after_next(file)


def _position_after_next(file: "io.TextIOWrapper[Any]") -> int:
    """Text that is iterated over stops keeping its position, until it reads its next chunk.

    So read on to there, and find the place from which the same text leads to the same end.
    """
    file.flush()  # which has it keep track again
    chunk_end, ahead = file.buffer.tell(), ""
    while file.buffer.tell() == chunk_end and (line := file.readline()):
        ahead += line
    end = file.tell()
    size = len(ahead.encode(file.encoding.removesuffix("-sig"), file.errors or "strict"))
    for start in (end - size, end - size - ahead.count("\n")):  # the second is for \r\n
        try:
            file.seek(start)
            if file.read(len(ahead)) == ahead and file.tell() == end:
                return file.seek(start)
        except (OSError, ValueError, OverflowError):
            continue
    # Line ends are mixed, or the encoding keeps state: count characters from the start.
    file.seek(end)
    left = len(ahead) + _skip(file, None)
    file.seek(0)
    wanted = _skip(file, None) - left
    file.seek(0)
    _skip(file, wanted)
    return file.tell()


def _skip(file: io.TextIOWrapper, count: int | None) -> int:
    skipped = 0
    while text := file.read(limits.MIB if count is None else min(count - skipped, limits.MIB)):
        skipped += len(text)
    return skipped


class File(Kind):
    """A file as `open` returns it, or a compressed one that is being read."""

    name = "file"
    is_patchable = True
    is_always_saved = True
    is_handle = True
    is_output = True

    def fingerprint(self, value: Any) -> object:
        path = None if value.closed or value.writable() else path_of(value)
        return path and fingerprint_of_file(path)

    def arguments(self, value: Any) -> Sequence[Any]:
        if value.closed:
            return [os.devnull, "r"]
        raw, path = raw_file(value), path_of(value)
        if raw is None or path is None or path.is_relative_to(os.environ.get("TMPDIR", "/\0")):
            raise cannot_be_saved(value)
        if not isinstance(value, io.TextIOWrapper):
            return [str(path), raw.mode]
        texts = (each for each in gc.get_referents(value) if type(each) is str)
        newline = next((each for each in texts if not each.strip()), None)  # it has no attribute
        return [str(path), raw.mode.replace("b", ""), -1, value.encoding, value.errors, newline]

    def filling(self, value: Any) -> Sequence[Any]:
        return [None if value.closed else position_of(value)]

    def make(self, *arguments: Any) -> Any:
        def keeping_content(name: str, flags: int) -> int:
            return os.open(name, flags & ~(os.O_TRUNC | os.O_EXCL | os.O_CREAT))

        return open(*arguments, opener=keeping_content)  # type: ignore[call-overload]

    def fill(self, value: Any, filling: list[Any]) -> None:
        if filling[0] is None:
            value.close()
        else:
            value.seek(filling[0])


class Stream(Kind):
    """A pipe, a terminal or a compressor: it cannot be moved to a position."""

    name = "stream"
    has_signature = True
    is_handle = True
    is_output = True

    def signature(self, value: Any) -> object:
        try:
            return value.tell()
        except (OSError, ValueError):
            return None

    def fingerprint(self, value: Any) -> object:
        return None

    def doubt(self, value: Any) -> Unsavable | None:
        is_read = not value.closed and value.readable() and self.signature(value) is None
        return cannot_be_saved(value) if is_read else None

    def arguments(self, value: Any) -> Sequence[Any]:
        raise cannot_be_saved(value)


class Rows(Kind):
    """A csv reader or writer, whose position is its file's."""

    name = "csv"
    is_handle = True

    def held(self, value: Any) -> Sequence[Any]:
        parts = gc.get_referents(value)
        return [next(each for each in parts if _is_source(each, value))]

    def arguments(self, value: Any) -> Sequence[Any]:
        (source,) = self.held(value)
        options = {name: getattr(value.dialect, name) for name in _DIALECT}
        is_reader = hasattr(value, "line_num")
        return [is_reader, source if is_reader else source.__self__, options]

    def make(self, *arguments: Any) -> Any:
        is_reader, source, options = arguments
        return csv.reader(source, **options) if is_reader else csv.writer(source, **options)


def _is_source(part: Any, rows: Any) -> bool:
    return part is not rows.dialect and not isinstance(part, type | list)


_DIALECT = (
    *("delimiter", "doublequote", "escapechar", "lineterminator"),
    *("quotechar", "quoting", "skipinitialspace", "strict"),
)


def choose(value: Any) -> Kind:
    try:
        is_movable = value.closed or (
            value.seekable() and (raw_file(value) is not None or not value.writable())
        )
    except (OSError, ValueError):
        is_movable = False
    return FILE if is_movable else STREAM


FILE = File()
STREAM = Stream()
ROWS = Rows()
