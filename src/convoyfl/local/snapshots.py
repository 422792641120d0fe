"""Copies of a local run's state, kept on disk with each unchanged buffer stored once."""

import tempfile
from pathlib import Path
from typing import Any

from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.buffers import Packer, unpack
from convoyfl.codec.local import LocalDecoder, LocalEncoder
from convoyfl.codec.refusal import skipping_refused
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.protocol.messages import Packed, files_of


class Snapshot:
    """The flow's attributes at one moment."""

    def __init__(self, store: "Snapshots", packed: Packed, uncopied: dict[str, Any]) -> None:
        self.packed = packed
        self._store = store
        self._uncopied = uncopied

    def load(self) -> dict[str, Any]:
        """New copies each time, but for the attributes that could not be copied."""
        tree, buffer = unpack(self.packed, BlobStore(self._store.folder, at_node=False))
        decoder = LocalDecoder(buffer, self._store.vocabulary, lambda key: None)
        return decoder.attributes(tree) | self._uncopied


class Snapshots:
    """A temporary folder of snapshots, which goes with this object. `main` is the flow's module."""

    def __init__(self, main: str) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="convoy-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self.vocabulary = Vocabulary(main, lambda module: False)
        self._blob_store = BlobStore(self.folder, at_node=False)

    def take(self, attributes: dict[str, Any]) -> Snapshot:
        """An attribute that cannot be copied, such as a lock, is kept as it is."""
        try:
            packed, uncopied = skipping_refused(attributes, self._encode)
        finally:
            self._blob_store.settle()
        return Snapshot(self, packed, {name: attributes[name] for name in uncopied})

    def _encode(self, attributes: dict[str, Any]) -> Packed:
        packer = Packer(self._blob_store)
        encoder = LocalEncoder(packer, self.vocabulary, careful=True)
        return packer.finish(encoder.attributes(attributes))

    def keep_only(self, snapshot: Snapshot) -> None:
        """Delete every file that this snapshot does not need."""
        needed = files_of(snapshot.packed)
        for path in self.folder.iterdir():
            if path.name not in needed:
                path.unlink()
