"""Tries out whether values can be loaded, in a new process that may crash or hang harmlessly.

That process stands for another node, so it starts with nothing imported. It never imports the
user's modules, whose top level may do anything, and is handed their classes by value instead.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from convoyfl.codec.blob_store import Bytes
from convoyfl.codec.closures import Definition, Reference
from convoyfl.codec.decoder import Decoder
from convoyfl.codec.encoder import Encoder
from convoyfl.codec.vocabulary import Vocabulary

_PATIENCE = 120  # seconds, most of which a slow machine needs to import a large library
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import load; load()"


def arrive(values: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
    """Whether a node with this vocabulary was seen to load the values. Never raises."""
    path = [str(Path(each).absolute()) for each in sys.path]
    try:
        with tempfile.TemporaryDirectory(prefix="convoy-trial-") as folder:
            subprocess.run(
                [sys.executable, "-c", _PROGRAM, *path],
                input=_parcel(values, vocabulary),
                capture_output=True,
                cwd=folder,
                timeout=_PATIENCE,
                check=True,
            )
    except Exception:
        return False
    return True


def load() -> None:
    """The other process's whole life. It exits with an error if anything goes wrong."""
    tree, buffers, terms = pickle.load(sys.stdin.buffer)
    Decoder(buffers.__getitem__, _Handed(*terms)).attributes(tree)


class _Buffers(list[Bytes]):
    def add(self, data: Bytes) -> int:
        self.append(np.array(data))
        return len(self) - 1


def _parcel(values: Mapping[str, Any], vocabulary: Vocabulary) -> bytes:
    buffers = _Buffers()
    tree = Encoder(buffers, vocabulary).attributes(values)
    found = vocabulary.found()
    modules = {module for module, _ in found}
    own = {
        (vocabulary.spell(module), name): value
        for (module, name), value in found.items()
        if vocabulary.is_own(module)
    }
    own_modules = {name for name in list(sys.modules) if vocabulary.is_own(name)}
    # Before submission there is no list of imports. It will have all that the state names.
    imports = vocabulary.imports or modules - own_modules
    terms = own, own_modules | {*map(vocabulary.spell, own_modules)}, imports, vocabulary.trusted
    with ExitStack() as stack:
        for name in own_modules - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return bytes(cloudpickle.dumps((tree, list(buffers), terms)))


class _Handed(Vocabulary):
    """One that has been given the user's classes and functions, and not their modules."""

    def __init__(
        self,
        own: dict[tuple[str, str], Any],
        own_modules: set[str],
        imports: Iterable[str],
        trusted: list[str],
    ) -> None:
        is_own = own_modules.__contains__
        theirs = [name for name in trusted if not is_own(name.rpartition(".")[0])]
        super().__init__("", is_own, imports, theirs)
        self._own = own

    def find(self, module: str, name: str) -> Any:
        if self.is_own(module):
            return self._own.get((module, name), object)  # which stands in for a lambda
        return super().find(module, name)

    def definition(self, reference: Reference) -> Definition:
        if self.is_own(reference.module):
            raise LookupError(reference.name)
        return super().definition(reference)

    def may_call(self, make: Any) -> bool:
        return any(make is each for each in self._own.values()) or super().may_call(make)
