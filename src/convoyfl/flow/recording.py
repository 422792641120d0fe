"""Keeps what a step prints, in a process where other threads print too.

`sys.stdout` belongs to the whole process, so one wrapper serves every thread that records. The
first such thread puts it in place, and the last takes it away.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

_STREAMS = ("stdout", "stderr")

_printed_by_thread: dict[int, list[str]] = {}
_lock = threading.Lock()


class _Tee:
    """Writes to a stream, and keeps a copy if the writing thread is recording."""

    def __init__(self, stream: TextIO) -> None:
        self.unrecorded = stream

    def write(self, text: str) -> int:
        printed = _printed_by_thread.get(threading.get_ident())
        if printed is not None:
            printed.append(text)
        return self.unrecorded.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.unrecorded, name)


@contextmanager
def recording(wanted: bool) -> Iterator[Callable[[], str]]:
    """Let prints through, and give a function that returns those of this thread, if `wanted`."""
    if not wanted:
        yield lambda: ""
        return
    printed: list[str] = []
    try:
        with _lock:
            _printed_by_thread[threading.get_ident()] = printed
            _wrap_streams()
        yield lambda: "".join(printed)
    finally:
        with _lock:
            _printed_by_thread.pop(threading.get_ident(), None)
            if not _printed_by_thread:
                _unwrap_streams()


def _wrap_streams() -> None:
    for name in _STREAMS:
        if not isinstance(stream := getattr(sys, name), _Tee):
            setattr(sys, name, _Tee(stream))


def _unwrap_streams() -> None:
    for name in _STREAMS:
        if isinstance(stream := getattr(sys, name), _Tee):
            setattr(sys, name, stream.unrecorded)
