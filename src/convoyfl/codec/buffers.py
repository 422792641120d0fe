"""Where an encoded graph's raw bytes go, and how they come back."""

import mmap
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from convoyfl import limits
from convoyfl.codec import mapped
from convoyfl.errors import StorageError
from convoyfl.messages import Blob, Packed, encode, new_hash
from convoyfl.spares import Spares
from convoyfl.writeback import start_writeback

Bytes = NDArray[np.uint8]
Place = tuple[int, int, int]  # blob, offset, size

IN_SKELETON = 256  # a smaller buffer costs less to repeat than to keep track of
IN_MESSAGE = 32 * limits.KIB
OWN_FILE = limits.MIB  # smaller buffers share a file, or its sync would cost more than its bytes
SHARED_FILE = 4 * limits.MIB
ALIGNMENT = 64  # as torch allocates: some kernels round differently on other alignments
COMPRESS_FROM = 32 * limits.KIB


class Shelf:
    """A folder of blob files, from the side of the process that encodes and decodes."""

    def __init__(self, folder: Path, *, at_node: bool = True) -> None:
        self.folder = folder
        self._at_node = at_node  # elsewhere files are temporary: never synced, and read, not mapped
        self._spares = Spares(folder)
        self._sound: dict[Path, tuple[int, int]] = {}
        self._hashed: dict[tuple[int, int], tuple[str, Bytes]] = {}
        self._small_now: set[str] = set()
        self._small_before: set[str] = set()

    def settle(self) -> None:
        """Call before steps run. The small buffers seen so far become the last round's."""
        self.release()
        self._small_before, self._small_now = self._small_now, set()
        if len(self._sound) > 4096:
            self._sound = {path: mark for path, mark in self._sound.items() if path.exists()}

    def release(self) -> None:
        """Forget what was hashed, as its memory may change from here on."""
        self._hashed.clear()
        self._spares.forget()

    def digest(self, data: Bytes) -> str:
        key = data.ctypes.data, data.size
        if key not in self._hashed:
            # Holding the array keeps another from taking its address.
            self._hashed[key] = new_hash(data.data).hexdigest(), data
        return self._hashed[key][0]

    def seen_before(self, data: Bytes) -> bool:
        """Whether the last round's state held a small buffer with these bytes."""
        digest = self.digest(data)
        self._small_now.add(digest)
        return digest in self._small_before

    def put(self, data: bytes | memoryview, digest: str | None = None) -> Blob:
        digest = digest or new_hash(data).hexdigest()
        if len(data) <= IN_MESSAGE:
            return Blob(digest, len(data), bytes(data))
        blob, path = Blob(digest, len(data)), self.folder / digest
        if not self._is_sound(path, blob):
            # Renamed into place, since an older file of this name may still be mapped.
            draft = self.folder / f"{digest}.{os.getpid()}.{threading.get_ident()}"
            try:
                self._spares.take(blob.size, draft)
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(data)
                    if self._at_node:
                        start_writeback(file.fileno())
                draft.replace(path)
            except OSError as error:
                draft.unlink(missing_ok=True)
                raise StorageError(
                    f"The state could not be written to {self.folder}: {error.strerror}. "
                    "Make room there."
                ) from None
            self._sound[path] = _mark(path)
        return blob

    def get(self, blob: Blob, first: Path | None = None) -> Bytes:
        """The blob's checked bytes. Each call gives memory of its own, copied on write."""
        if blob.data is not None:
            if new_hash(blob.data).hexdigest() != blob.digest:
                raise StorageError(f"Stored state is damaged: {blob.digest} fails its checksum.")
            return np.frombuffer(blob.data, np.uint8)
        path = self.folder / blob.digest
        if first and (first / blob.digest).exists():
            path = first / blob.digest
        if not self._is_sound(path, blob):
            problem = "fails its checksum" if path.exists() else "is missing"
            path.unlink(missing_ok=True)  # so that it is sent again, not taken as held
            raise StorageError(f"Stored state is damaged: {path} {problem}. It was not loaded.")
        if not self._at_node:
            return np.fromfile(path, np.uint8)
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), blob.size, access=mmap.ACCESS_COPY)
        return mapped.track(memory, blob.digest)

    def _is_sound(self, path: Path, blob: Blob) -> bool:
        try:
            mark = _mark(path)
        except FileNotFoundError:
            return False
        if path.stat().st_size != blob.size:
            return False
        if self._sound.get(path) != mark:
            hasher, window = new_hash(), memoryview(bytearray(256 * limits.KIB))
            with path.open("rb", buffering=0) as file:
                while count := file.readinto(window):
                    hasher.update(window[:count])
            if hasher.hexdigest() != blob.digest:
                return False
            self._sound[path] = mark
        return True


def _mark(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_ctime_ns


class Packer:
    """Gathers one graph's buffers into blobs.

    Small buffers share a blob, and those that did not change are kept apart from those that did,
    so the frozen part of a model has the same hash in each round and is not sent again.
    """

    def __init__(self, shelf: Shelf) -> None:
        self.blobs: list[Blob] = []
        self._shelf = shelf
        self._places: list[Place] = []
        self._groups: dict[bool, tuple[bytearray, list[int]]] = {}

    def add(self, data: Bytes) -> int:
        number = len(self._places)
        if data.size >= OWN_FILE:
            self._places.append((len(self.blobs), 0, data.size))
            self.blobs.append(self._shelf.put(data.data, self._shelf.digest(data)))
            return number
        unchanged = self._shelf.seen_before(data)
        group, members = self._groups.setdefault(unchanged, (bytearray(), []))
        group += bytes(-len(group) % ALIGNMENT)
        self._places.append((-1, len(group), data.size))
        members.append(number)
        group += data.data
        if len(group) >= SHARED_FILE:
            self._close(unchanged)
        return number

    def flush(self) -> None:
        for unchanged in list(self._groups):
            self._close(unchanged)

    def finish(self, tree: object) -> Packed:
        self.flush()
        skeleton = encode((self._places, tree))
        if len(skeleton) > limits.SKELETON_BYTES:
            raise StorageError(
                "The state holds over 2 GiB outside its arrays and tensors. Put long runs of "
                "numbers in arrays, whose size has no such limit."
            )
        if len(skeleton) >= COMPRESS_FROM:
            return Packed(self._shelf.put(b"z" + zlib.compress(skeleton, 1)), self.blobs)
        return Packed(self._shelf.put(b"m" + skeleton), self.blobs)

    def _close(self, unchanged: bool) -> None:
        group, members = self._groups.pop(unchanged)
        for number in members:
            self._places[number] = (len(self.blobs), *self._places[number][1:])
        self.blobs.append(self._shelf.put(memoryview(group)))


_read_skeleton = msgspec.msgpack.Decoder(tuple[list[Place], Any]).decode


def unpack(
    packed: Packed, shelf: Shelf, first: Path | None = None
) -> tuple[Any, Callable[[int], Bytes]]:
    """The graph's tree, and a function that hands out each of its buffers once."""
    skeleton = shelf.get(packed.skeleton, first).data
    body: bytes | memoryview = skeleton[1:]
    if bytes(skeleton[:1]) == b"z":
        body = zlib.decompressobj().decompress(body, limits.SKELETON_BYTES)
    places, tree = _read_skeleton(body)
    _check_places(places, packed.buffers)
    unclaimed = dict(enumerate(places))
    loaded: dict[int, Bytes] = {}

    def buffer(number: int) -> Bytes:
        index, offset, size = unclaimed.pop(number)
        if index not in loaded:
            loaded[index] = shelf.get(packed.buffers[index], first)
        data = loaded[index][offset : offset + size]
        if size < OWN_FILE:
            shelf.seen_before(data)
        return data if data.flags.writeable else data.copy()

    return tree, buffer


def _check_places(places: list[Place], blobs: Sequence[Blob]) -> None:
    ends: dict[int, int] = {}
    for index, offset, size in places:
        if not (0 <= index < len(blobs) and ends.get(index, 0) <= offset):
            raise ValueError("its buffers overlap")
        ends[index] = offset + size
        if not offset <= ends[index] <= blobs[index].size:
            raise ValueError("a buffer is declared larger than its bytes")
