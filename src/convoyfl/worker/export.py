"""Writes a node's changed private attributes to a file that needs no convoyfl to load.

This imports the run's source, so the `export` commands run it as a process of its own:
`python -m convoyfl.worker.export BLOBS OUT`, with the bundle and the saved state on stdin.
"""

import sys
import tempfile
from pathlib import Path

import cloudpickle
import msgspec

from convoyfl.bundle.load import install, vocabulary_of
from convoyfl.codec.buffers import Shelf
from convoyfl.messages import Bundle, OwnState
from convoyfl.store.folder import write_private
from convoyfl.worker.own_state import BIRTH, PRIVATE, read_parts


def export(bundle: Bundle, own: OwnState, blobs: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        install(bundle, Path(folder))
        # Data sets, loaders and handles were never saved, so None stands in their place.
        read = read_parts(
            own, Shelf(blobs, mapped=False), vocabulary_of(bundle, []), lambda key: None
        )
        read(BIRTH)
        attributes = read(PRIVATE)
        for module in bundle.modules:
            if module.name in sys.modules:
                cloudpickle.register_pickle_by_value(sys.modules[module.name])
        write_private(out, cloudpickle.dumps(attributes))


if __name__ == "__main__":
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[Bundle, OwnState])
    export(*given, *map(Path, sys.argv[1:]))
