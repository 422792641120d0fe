"""Keeps a flow's source from starting runs while a worker imports it."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from convoyfl.errors import FlowError

_files: list[Collection[str]] = []


@contextmanager
def importing(filenames: Collection[str]) -> Iterator[None]:
    _files.append(filenames)
    try:
        yield
    finally:
        _files.pop()


def refuse_during_import(action: str) -> None:
    if not _files:
        return
    frames = [frame for frame in traceback.extract_stack() if frame.filename in _files[-1]]
    outermost = [frame for frame in frames if frame.name == "<module>"][-1:]
    where = "".join(f"{frame.filename}:{frame.lineno}: " for frame in outermost)
    raise FlowError(
        f"{where}this line {action}, and it runs whenever a node imports the file. "
        'Move it under `if __name__ == "__main__":`.'
    )
