"""Writes a node's changed private attributes to a file that needs no convoyfl to load.

This imports the run's source, so the `export` commands run it as a process of its own:
`python -m convoyfl.worker.export BLOBS OUT`, with the bundle and the saved state on stdin.
"""

import copy
import io
import os
import pickle
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from convoyfl.bundle.load import install, vocabulary_of
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.working_files import put_in_place
from convoyfl.codec.blob_store import BlobStore
from convoyfl.disk.files import write_private
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import Bundle, OwnState
from convoyfl.recovery.keeper import saved_private_attributes


def export(bundle: Bundle, own: OwnState, blobs: Path, out: Path) -> None:
    """The flow's own classes go into the pickle whole, so that its source is not needed either."""
    with tempfile.TemporaryDirectory() as folder:
        working = Path(folder, "work")  # the top level may read the files that came with it
        working.mkdir()
        put_in_place(bundle.files, working, Path(folder, "sent-files"))
        with chdir(working):
            install(bundle, Path(folder, "source"))
        sys.path += [*own.import_path, os.getcwd()]
        attributes = saved_private_attributes(
            own, BlobStore(blobs, at_node=False), vocabulary_of(bundle)
        )
        finder = ModuleFinder()
        for name, module in list(sys.modules.items()):
            if name != "__main__" and finder.is_own(name):
                cloudpickle.register_pickle_by_value(module)
        write_private(out, pickled(attributes))


def pickled(attributes: dict[str, Any]) -> bytes:
    """All in one pickle, so that an optimizer stays tied to its model's parameters."""
    with suppress(Exception):
        return _checked(attributes, cloudpickle.Pickler)
    portable = {name: _portable(name, value) for name, value in attributes.items()}
    return _checked(portable, _StateDictPickler)


def _portable(name: str, value: object) -> object:
    """The value, or None if not even a `state_dict()` can stand for it. Prints what is lost."""
    problem = _problem(value, cloudpickle.Pickler)
    if problem is None:
        return value
    if _problem(value, _StateDictPickler):
        print(f"self.{name} cannot be pickled ({problem}), so None stands in its place.")
        return None
    print(f"self.{name} cannot be pickled whole ({problem}), so it comes with a state_dict().")
    return value


class _StateDictPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Some objects that a restart can patch cannot be pickled, such as a parametrized module."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "state_dict") and _problem(value, cloudpickle.Pickler):
            return copy.copy, (value.state_dict(),)
        return super().reducer_override(value)


def _problem(value: object, pickler: type[pickle.Pickler]) -> Exception | None:
    try:
        _checked(value, pickler)
    except Exception as error:
        return error
    return None


def _checked(value: object, pickler: type[pickle.Pickler]) -> bytes:
    """A pickle that was also loaded again: Opacus's optimizer makes one that cannot be."""
    file = io.BytesIO()
    pickler(file).dump(value)
    data = file.getvalue()
    pickle.loads(data)
    return data


if __name__ == "__main__":
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[Bundle, OwnState])
    try:
        export(*given, *map(Path, sys.argv[1:]))
    except StorageError as error:
        sys.exit(f"{error} {error.__cause__ or ''}".rstrip())
