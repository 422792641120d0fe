"""Open files. Their position is state; their content lies outside the process."""

import csv
import gc
import hashlib
import io
import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from convoyfl import limits
from convoyfl.linux import descriptors
from convoyfl.protocol.messages import new_hash
from convoyfl.recovery.kinds.base import Kind, Unsavable, cannot_be_saved

HASHED_UP_TO = 1024 * limits.MIB  # a larger file of data is known by its size and time instead

_LINE_END = re.compile(r"\r\n|\r|\n")
_RAW_LINES = re.compile(rb"(\r\n|\r|\n)")


def fingerprint_of_file(path: str | os.PathLike[str]) -> object:
    try:
        status = os.stat(path)
        if status.st_size > HASHED_UP_TO:
            return status.st_size, status.st_mtime_ns
        with open(path, "rb") as file:
            return hashlib.file_digest(file, new_hash).digest()
    except OSError:
        return None


def path_of(file: Any) -> Path | None:
    """Where an open regular file lies now, whatever name it was opened by."""
    try:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_nlink:
            return descriptors.path_of(file.fileno())
    except (OSError, ValueError):
        pass
    return None


def is_lasting(path: Path) -> bool:
    """Whether it outlasts the worker, whose temporary folder does not."""
    return not path.is_relative_to(os.environ.get("TMPDIR", "/\0"))


def lasting_path_of(file: Any) -> Path | None:
    path = path_of(file)
    return path if path and is_lasting(path) else None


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
    """Text that is iterated over stops keeping its position, and is decoded a chunk ahead.

    So take what is left of that chunk, and find as many lines before the chunk's end.
    """
    if not "\r\n".encode(file.encoding).endswith(b"\r\n"):
        raise cannot_be_saved(file)  # as in UTF-16, where bytes do not show the ends of lines
    decoder = next(each for each in gc.get_referents(file) if hasattr(each, "getstate"))
    undecoded, flags = decoder.getstate()
    holds_return = isinstance(decoder, io.IncrementalNewlineDecoder) and flags & 1
    chunk_end = file.buffer.tell()
    ahead = []
    end = chunk_end - len(undecoded) - holds_return
    with suppress(UnicodeError):  # in the next chunk, which is for the flow to meet
        while (character := file.read(1)) and file.buffer.tell() == chunk_end:
            ahead.append(character)
        if file.buffer.tell() == chunk_end:  # the file's end, where nothing is held back
            end = chunk_end
    start = file.buffer.seek(max(end - 4 * len(ahead) - limits.KIB, 0))
    first, *others = _LINE_END.split("".join(ahead))
    lines = _RAW_LINES.split(file.buffer.read(end - start))
    rest = lines[len(lines) - 2 * len(others) :]
    line = lines[len(lines) - 2 * len(others) - 1]
    encoding = file.encoding.removesuffix("-sig")
    errors = file.errors or "strict"
    is_whole_line = line.decode(encoding, "replace" if errors == "strict" else errors) == first
    size = len(line) if is_whole_line else len(first.encode(encoding, errors))
    return file.seek(end - sum(map(len, rest)) - size)


def flushed(file: Any) -> Any:
    """Returns it if it is being written, and is a file rather than a pipe or a socket."""
    if file.closed or not file.writable() or path_of(file) is None:
        return None
    file.flush()
    return file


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
        raw = raw_file(value)
        path = lasting_path_of(value)
        if raw is None or path is None:
            raise cannot_be_saved(value)
        if not isinstance(value, io.TextIOWrapper):
            return [str(path), raw.mode]
        texts = (each for each in gc.get_referents(value) if type(each) is str)
        newline = next((each for each in texts if not each.strip()), None)  # it has no attribute
        return [str(path), raw.mode.replace("b", ""), -1, value.encoding, value.errors, newline]

    def filling(self, value: Any) -> Sequence[Any]:
        if value.closed:
            return [None, None, None]
        if not value.writable():
            return [position_of(value), None, None]
        value.flush()
        if path := lasting_path_of(value):
            return [position_of(value), str(path), None]
        # A temporary file goes with its process, so its content is state.
        return [position_of(value), None, descriptors.alias_of(value.fileno()).read_bytes()]

    def make(self, *arguments: Any) -> Any:
        def keeping_content(name: str, flags: int) -> int:
            return os.open(name, flags & ~(os.O_TRUNC | os.O_EXCL | os.O_CREAT))

        return open(*arguments, opener=keeping_content)  # type: ignore[call-overload]

    def fill(self, value: Any, filling: list[Any]) -> None:
        position, path, content = filling
        if position is None:
            value.close()
            return
        value.flush()
        if content is not None:
            descriptors.alias_of(value.fileno()).write_bytes(content)
        elif path and path != str(path_of(value)) and os.path.exists(path):
            # The callable has chosen another name this time, such as one with the time in it.
            descriptors.redirect(value.fileno(), path)
        value.seek(position)

    def flush(self, value: Any) -> Any:
        return flushed(value)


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
        if path_of(value) is None:
            raise cannot_be_saved(value)
        raise Unsavable(
            "is a compressed file that is being written, which cannot be taken up again.",
            'Open it with "a" in each step that writes to it, and close it there.',
        )

    def flush(self, value: Any) -> Any:
        return flushed(value)


class Rows(Kind):
    """A csv reader or writer, whose position is its file's."""

    name = "csv"
    has_signature = True
    is_handle = True

    def held(self, value: Any) -> Sequence[Any]:
        source = next(each for each in gc.get_referents(value) if _is_source(each, value))
        return [source.lines if type(source) is _AfterBlanks else source]

    def signature(self, value: Any) -> object:
        return getattr(value, "line_num", None)

    def arguments(self, value: Any) -> Sequence[Any]:
        (source,) = self.held(value)
        options = {name: getattr(value.dialect, name) for name in _DIALECT}
        count = self.signature(value)
        return [count, source.__self__ if count is None else source, options]

    def make(self, *arguments: Any) -> Any:
        count, source, options = arguments
        if count is None:
            return csv.writer(source, **options)
        reader = csv.reader(_AfterBlanks(count, source), **options)
        for _ in itertools.islice(reader, count):  # the only way to set its `line_num`
            pass
        return reader


class _AfterBlanks(Iterator[str]):
    def __init__(self, blanks: int, lines: Iterator[str]) -> None:
        self.lines = lines
        self._blanks = blanks

    def __next__(self) -> str:
        self._blanks -= 1
        return "" if self._blanks >= 0 else next(self.lines)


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
