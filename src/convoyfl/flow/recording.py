"""Keeps what a step prints, in a process where other threads print too."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_copies: dict[int, list[str]] = {}  # by thread
_lock = threading.Lock()


class _Tee:
    def __init__(self, stream: Any) -> None:
        self.unrecorded = stream

    def write(self, text: str) -> Any:
        _copies.get(threading.get_ident(), []).append(text)
        return self.unrecorded.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unrecorded, name)


@contextmanager
def recording(wanted: bool) -> Iterator[Callable[[], str]]:
    """Lets prints through, and gives a function that returns those of this thread."""
    if not wanted:
        yield str
        return
    copy: list[str] = []
    try:
        with _lock:
            _copies[threading.get_ident()] = copy
            for name in ("stdout", "stderr"):
                if not isinstance(stream := getattr(sys, name), _Tee):
                    setattr(sys, name, _Tee(stream))
        yield lambda: "".join(copy)
    finally:
        with _lock:
            _copies.pop(threading.get_ident(), None)
            for name in () if _copies else ("stdout", "stderr"):
                if isinstance(stream := getattr(sys, name), _Tee):
                    setattr(sys, name, stream.unrecorded)
