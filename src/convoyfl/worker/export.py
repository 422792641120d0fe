"""Writes a node's changed private attributes to a file that needs no convoyfl to load.

This imports the run's source, so the `export` commands run it as a process of its own:
`python -m convoyfl.worker.export BLOBS OUT`, with the bundle and the saved state on stdin.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from convoyfl.bundle.load import install, vocabulary_of
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.codec.shelf import Shelf
from convoyfl.errors import StorageError
from convoyfl.messages import Bundle, OwnState
from convoyfl.recovery.keeper import saved_private_attributes
from convoyfl.store.folder import write_private


def export(bundle: Bundle, own: OwnState, blobs: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        install(bundle, Path(folder))
        sys.path += [*own.import_path, os.getcwd()]
        attributes = saved_private_attributes(
            own, Shelf(blobs, at_node=False), vocabulary_of(bundle)
        )
        finder = ModuleFinder()
        for name, module in list(sys.modules.items()):
            if name != "__main__" and finder.is_own(name):
                cloudpickle.register_pickle_by_value(module)
        write_private(out, cloudpickle.dumps({k: _portable(k, v) for k, v in attributes.items()}))


def _portable(name: str, value: Any) -> Any:
    """Some objects that a restart can patch refuse to be pickled, such as a parametrized module."""
    try:
        with open(os.devnull, "wb") as nowhere:
            cloudpickle.dump(value, nowhere)
    except Exception as error:
        has_state = callable(getattr(value, "state_dict", None))
        instead = "its state_dict()" if has_state else "None"
        print(f"self.{name} cannot be pickled ({error}), so {instead} stands in its place.")
        return value.state_dict() if has_state else None
    return value


if __name__ == "__main__":
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[Bundle, OwnState])
    try:
        export(*given, *map(Path, sys.argv[1:]))
    except StorageError as error:
        sys.exit(
            f"{error} {error.__cause__ or ''} Run the command in a folder that has its module."
        )
