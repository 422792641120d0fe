"""Where an encoded graph's raw bytes go, and how they come back."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from convoyfl import limits
from convoyfl.codec.blob_store import ALIGNMENT, BlobStore, Bytes
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import Blob, Packed, encode

Place = tuple[int, int, int]  # blob, offset, size

IN_SKELETON = 256  # a smaller buffer costs less to repeat than to keep track of
OWN_FILE = limits.MIB  # smaller buffers share a file, or its sync would cost more than its bytes
SHARED_FILE = 4 * limits.MIB
COMPRESS_FROM = 32 * limits.KIB


class Packer:
    """Gathers one graph's buffers into blobs.

    Small buffers share a blob, and those that did not change are kept apart from those that did,
    so the frozen part of a model has the same hash in each round and is not sent again.
    """

    def __init__(self, blob_store: BlobStore) -> None:
        self.blobs: list[Blob] = []
        self._blob_store = blob_store
        self._places: list[Place] = []
        # The shared blobs being filled, by whether their buffers are unchanged: bytes and numbers.
        self._groups: dict[bool, tuple[bytearray, list[int]]] = {}

    def add(self, data: Bytes) -> int:
        """Take a buffer, and return the number by which the skeleton names it."""
        number = len(self._places)
        if data.size >= OWN_FILE:
            self._places.append((len(self.blobs), 0, data.size))
            self.blobs.append(self._blob_store.put(data.data, self._blob_store.digest(data)))
            return number
        unchanged = self._blob_store.seen_before(data)
        group, members = self._groups.setdefault(unchanged, (bytearray(), []))
        group += bytes(-len(group) % ALIGNMENT)
        self._places.append((-1, len(group), data.size))  # `_close` fills in the blob
        members.append(number)
        group += data.data
        if len(group) >= SHARED_FILE:
            self._close(unchanged)
        return number

    def flush(self) -> None:
        """Close the shared blobs, so that later buffers share none with earlier ones."""
        for unchanged in list(self._groups):
            self._close(unchanged)

    def finish(self, tree: object) -> Packed:
        """Store the skeleton. Its first byte says whether it is compressed (z) or not (m)."""
        self.flush()
        skeleton = encode((self._places, tree))
        if len(skeleton) > limits.SKELETON_BYTES:
            raise StorageError(
                "The state holds over 2 GiB outside its arrays and tensors. Put long runs of "
                "numbers in arrays, whose size has no such limit."
            )
        if len(skeleton) >= COMPRESS_FROM:
            return Packed(self._blob_store.put(b"z" + zlib.compress(skeleton, 1)), self.blobs)
        return Packed(self._blob_store.put(b"m" + skeleton), self.blobs)

    def _close(self, unchanged: bool) -> None:
        group, members = self._groups.pop(unchanged)
        for number in members:
            self._places[number] = (len(self.blobs), *self._places[number][1:])
        self.blobs.append(self._blob_store.put(memoryview(group)))


_read_skeleton = msgspec.msgpack.Decoder(tuple[list[Place], msgspec.Raw]).decode


def unpack(
    packed: Packed, blob_store: BlobStore, first: Path | None = None, content: Any = None
) -> tuple[Any, Callable[[int], Bytes]]:
    """The graph's tree, and a function that hands out each of its buffers once.

    `content` is a hasher for what the graph says, however its buffers were gathered into blobs.
    """
    skeleton = blob_store.get(packed.skeleton, first).data
    body: bytes | memoryview = skeleton[1:]
    if bytes(skeleton[:1]) == b"z":
        body = zlib.decompressobj().decompress(body, limits.SKELETON_BYTES)
    places, tree = _read_skeleton(body)
    if content:
        content.update(tree)
    _check_places(places, packed.buffers)
    unclaimed = dict(enumerate(places))
    loaded: dict[int, Bytes] = {}

    def buffer(number: int) -> Bytes:
        index, offset, size = unclaimed.pop(number)
        if index not in loaded:
            loaded[index] = blob_store.get(packed.buffers[index], first)
        data = loaded[index][offset : offset + size]
        if size < OWN_FILE and first is None:  # a join's inputs stay unread until it uses them
            blob_store.seen_before(data)
        if content:
            is_blob = size >= OWN_FILE
            content.update(
                (packed.buffers[index].digest if is_blob else blob_store.digest(data)).encode()
            )
        return data if data.flags.writeable else data.copy()

    return msgspec.msgpack.decode(tree), buffer


def _check_places(places: list[Place], blobs: Sequence[Blob]) -> None:
    """Buffers that overlapped would share memory, and could multiply a few bytes into many."""
    ends: dict[int, int] = {}
    for index, offset, size in places:
        if not (0 <= index < len(blobs) and ends.get(index, 0) <= offset):
            raise ValueError("its buffers overlap")
        ends[index] = offset + size
        if not offset <= ends[index] <= blobs[index].size:
            raise ValueError("a buffer is declared larger than its bytes")
