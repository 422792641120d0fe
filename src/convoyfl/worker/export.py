"""Writes a node's changed private attributes to a file that needs no convoyfl to load.

This imports the run's source, so the `export` commands run it as a process of its own:
`python -m convoyfl.worker.export BLOBS OUT`, with the bundle and the saved state on stdin.
"""

import os
import sys
import tempfile
from pathlib import Path

import cloudpickle
import msgspec

from convoyfl.bundle.load import install, vocabulary_of
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.codec.shelf import Shelf
from convoyfl.errors import StorageError
from convoyfl.messages import Bundle, OwnState
from convoyfl.store.folder import write_private
from convoyfl.worker.own_state import BIRTH, PRIVATE, read_parts


def export(bundle: Bundle, own: OwnState, blobs: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        install(bundle, Path(folder))
        sys.path += [*own.import_path, os.getcwd()]
        # Data sets, loaders and handles were never saved, so None stands in their place.
        read = read_parts(own, Shelf(blobs, at_node=False), vocabulary_of(bundle), lambda key: None)
        read(BIRTH)
        attributes = read(PRIVATE)
        finder = ModuleFinder()
        for name, module in list(sys.modules.items()):
            if name != "__main__" and finder.is_own(name):
                cloudpickle.register_pickle_by_value(module)
        write_private(out, cloudpickle.dumps(attributes))


if __name__ == "__main__":
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[Bundle, OwnState])
    try:
        export(*given, *map(Path, sys.argv[1:]))
    except StorageError as error:
        sys.exit(
            f"{error} {error.__cause__ or ''} Run the command in a folder that has its module."
        )
