"""Copies of a local run's state, kept on disk with each unchanged buffer stored once."""

import tempfile
from pathlib import Path
from typing import Any

from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.buffers import Packer, unpack
from convoyfl.codec.local import LocalDecoder, LocalEncoder
from convoyfl.codec.refusal import leaving_out
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.protocol.messages import Packed, files_of


class Snapshot:
    def __init__(self, store: "Snapshots", packed: Packed, uncopied: dict[str, Any]) -> None:
        self.packed = packed
        self._store = store
        self._uncopied = uncopied

    def load(self) -> dict[str, Any]:
        tree, buffer = unpack(self.packed, BlobStore(self._store.folder, at_node=False))
        decoder = LocalDecoder(buffer, self._store.vocabulary, lambda key: None)
        return decoder.attributes(tree) | self._uncopied


class Snapshots:
    def __init__(self, main: str) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="convoy-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self.vocabulary = Vocabulary(main, lambda module: False)
        self._blob_store = BlobStore(self.folder, at_node=False)

    def take(self, attributes: dict[str, Any]) -> Snapshot:
        """An attribute that cannot be copied, such as a lock, is kept as it is."""
        uncopied: dict[str, str] = {}

        def encode() -> Packed:
            packer = Packer(self._blob_store)
            kept = {name: value for name, value in attributes.items() if name not in uncopied}
            encoder = LocalEncoder(packer, self.vocabulary, careful=True)
            return packer.finish(encoder.attributes(kept))

        try:
            packed = leaving_out(encode, uncopied)
        finally:
            self._blob_store.settle()
        return Snapshot(self, packed, {name: attributes[name] for name in uncopied})

    def keep_only(self, snapshot: Snapshot) -> None:
        needed = files_of(snapshot.packed)
        for path in self.folder.iterdir():
            if path.name not in needed:
                path.unlink()
