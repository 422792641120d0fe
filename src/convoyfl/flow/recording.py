"""Stands between steps and the streams of the user's process, where other threads print too.

It keeps what a step prints, and sees to it that a character which the terminal lacks does not fail
the step. `sys.stdout` belongs to the whole process, so one wrapper serves every thread that runs a
step. The first such thread puts it in place, and the last takes it away.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

_STREAMS = ("stdout", "stderr")
_HANDLERS_THAT_RAISE = ("strict", "surrogateescape", "surrogatepass")

_printed_by_thread: dict[int, list[str]] = {}
_open_blocks: set[object] = set()
_lock = threading.Lock()


def write_anyhow(stream: TextIO, text: str) -> None:
    """Write the text. What the stream's encoding lacks is spelt out, as in `\\u2713`."""
    try:
        stream.write(text)
    except UnicodeEncodeError:
        encoding = getattr(stream, "encoding", None) or "ascii"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))


class _Tee:
    """Writes to a stream, and keeps a copy if the writing thread is recording."""

    def __init__(self, stream: TextIO) -> None:
        self.unrecorded = stream

    def write(self, text: str) -> int:
        printed = _printed_by_thread.get(threading.get_ident())
        if printed is not None:
            printed.append(text)
        write_anyhow(self.unrecorded, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> object:
        return getattr(self.unrecorded, name)


@contextmanager
def recording(wanted: bool) -> Iterator[Callable[[], str]]:
    """Let any print through, and give a function that returns those of this thread, if `wanted`."""
    block = object()  # no count would do, as `Run.stop` may raise before this one was counted
    printed: list[str] = []
    try:
        with _lock:
            _open_blocks.add(block)
            if wanted:
                _printed_by_thread[threading.get_ident()] = printed
            _wrap_streams(wanted)
        yield lambda: "".join(printed)
    finally:
        with _lock:
            _open_blocks.discard(block)
            if wanted:
                _printed_by_thread.pop(threading.get_ident(), None)
            if not _open_blocks:
                _unwrap_streams()


def _wrap_streams(to_record: bool) -> None:
    for name in _STREAMS:
        stream = getattr(sys, name)
        if stream is None or isinstance(stream, _Tee):  # None without a console, on Windows
            continue
        if to_record or getattr(stream, "errors", None) in _HANDLERS_THAT_RAISE:
            setattr(sys, name, _Tee(stream))


def _unwrap_streams() -> None:
    for name in _STREAMS:
        if isinstance(stream := getattr(sys, name), _Tee):
            setattr(sys, name, stream.unrecorded)
