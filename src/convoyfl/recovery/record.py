"""A node's own state as storage format 2 lays it out: three pickles of plain data, and buffers."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from convoyfl.codec.blob_store import IN_MESSAGE, BlobStore
from convoyfl.codec.buffers import Packer, unpack
from convoyfl.protocol.messages import Packed
from convoyfl.recovery import constants
from convoyfl.recovery.clock import Period
from convoyfl.recovery.memory import Bytes
from convoyfl.recovery.script import Script

LAYOUT = 2


@dataclass
class Origin:
    """How the first build came about, and what it came to. It seldom changes between tasks."""

    births: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `Chance`
    modules: list[str] = field(default_factory=list)  # the user's, as they were imported
    constants: "constants.Values" = field(default_factory=dict)
    computed: Period | None = None  # when those were
    fingerprints: dict[str, int] = field(default_factory=dict)  # by root, less changed memory
    built_files: dict[str, tuple[int, int]] = field(default_factory=dict)  # see `Outputs`
    salt: bytes = b""  # of all reseedings so far, for generators that are yet to be imported

    def pickled(self) -> bytes:
        return pickle.dumps(vars(self), 5)


@dataclass
class Progress:
    """What steps have done beside changing objects."""

    hidden: list[str]  # private attributes that the aggregator's steps have deleted for now
    process: dict[str, Any]  # see `ProcessState`
    file_sizes: dict[str, int]  # see `Outputs`
    deleted_files: list[str] = field(default_factory=list)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)  # see `Tables`


def pack(packer: Packer, origin: bytes, progress: Progress, script: Script) -> Packed:
    """`origin` is pickled already. A large one gets a file, which is then written only once."""
    stored: bytes | int = origin
    if len(origin) > IN_MESSAGE:
        stored = packer.add(np.frombuffer(origin, np.uint8))
    return packer.finish([stored, pickle.dumps(vars(progress), 5), pickle.dumps([*script], 5)])


class Record:
    """Reads what `pack` made."""

    def __init__(self, graph: Packed, blob_store: BlobStore) -> None:
        self.buffer: Callable[[int], Bytes]
        (self._origin, progress, script), self.buffer = unpack(graph, blob_store)
        self.progress = Progress(**pickle.loads(progress))
        self.script = Script(*pickle.loads(script))

    def origin(self) -> Origin:
        stored = self._origin
        return Origin(**pickle.loads(self.buffer(stored).data if type(stored) is int else stored))
