"""Keeps a flow's source from starting runs while a worker imports it.

`driver` leaves such lines out of a script, but another module may have one. This is apart from
`load` so that the runtimes can ask without importing all that loading needs.
"""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from convoyfl.errors import FlowError

_imports: list[Collection[str]] = []  # for each import under way, the bundle's file names


@contextmanager
def importing(filenames: Collection[str]) -> Iterator[None]:
    """Within this block, `refuse_during_import` raises, and blames a line of these files."""
    _imports.append(filenames)
    try:
        yield
    finally:
        _imports.pop()


def refuse_during_import(action: str) -> None:
    """Raise `FlowError` if a bundle is being imported. `action` completes "this line ..."."""
    if not _imports:
        return
    where = ""
    for frame in traceback.extract_stack():  # the last match is the module that is to blame
        if frame.filename in _imports[-1] and frame.name == "<module>":
            where = f"{frame.filename}:{frame.lineno}: "
    raise FlowError(
        f"{where}this line {action}, and it runs whenever a node imports the file. "
        'Move it under `if __name__ == "__main__":`.'
    )
