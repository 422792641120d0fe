"""A folder of blob files, from the side of the process that encodes and decodes."""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convoyfl import limits
from convoyfl.codec import mapped
from convoyfl.disk.blob_file import BlobWriter, hash_file
from convoyfl.disk.faults import cause_and_cure, damaged_state, missing_state, set_aside_damaged
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import Blob, Packed, new_hash

Bytes = NDArray[np.uint8]

IN_MESSAGE = 32 * limits.KIB  # a blob up to this size rides in its message, and has no file
ALIGNMENT = 64  # as torch allocates: some kernels round differently on other alignments
_FILES_REMEMBERED = 4096


class BlobStore:
    """Turns bytes into blobs and back. Every fault of a file is raised as `StorageError`.

    At a node, files are mapped, but for the first `copy_up_to` bytes of each round's new ones.
    Those are what a site is about to train, and writing to a map is much slower than to a copy.

    Anywhere else, give `at_node=False`. The files are then temporary: they are never synced, and
    are read and not mapped. That needs nothing that only Linux has.
    """

    def __init__(self, folder: Path, *, at_node: bool = True, copy_up_to: int = 0) -> None:
        self.folder = folder
        self._at_node = at_node
        self._writer = BlobWriter(folder, to_keep=at_node)
        self._copy_up_to = copy_up_to
        self._copied = 0  # in this round
        # The files that were written or checked, each with its `_mark` at that time.
        self._sound: dict[Path, tuple[int, int]] = {}
        # The digests of buffers, by address and size.
        self._hashed: dict[tuple[int, int], tuple[str, Bytes]] = {}
        # The digests of this round's small buffers, and of the last round's.
        self._small_now: set[str] = set()
        self._small_before: set[str] = set()

    def settle(self) -> None:
        """Call before steps run. The small buffers seen so far become the last round's."""
        self.release()
        self._copied = 0
        self._small_before = self._small_now
        self._small_now = set()
        if len(self._sound) > _FILES_REMEMBERED:
            self._sound = {path: mark for path, mark in self._sound.items() if path.exists()}

    def release(self) -> None:
        """Forget what was hashed, as its memory may change from here on."""
        self._hashed.clear()
        self._writer.look_for_new_spares()

    def digest(self, data: Bytes) -> str:
        """The buffer's digest. It is computed once until the next `release`."""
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
        """Store the bytes, unless a sound file has them. The node syncs the file later."""
        digest = digest or new_hash(data).hexdigest()
        if len(data) <= IN_MESSAGE:
            return Blob(digest, len(data), bytes(data))
        blob = Blob(digest, len(data))
        path = self.folder / digest
        if not self._is_sound(path, blob):
            try:
                self._write(blob, data)
            except OSError as error:
                raise StorageError(
                    f"The state could not be written to {self.folder}: {cause_and_cure(error)}"
                ) from None
            self._sound[path] = _mark(path.stat())
        return blob

    def _write(self, blob: Blob, data: bytes | memoryview) -> None:
        own_name = f"{blob.digest}.{os.getpid()}.{threading.get_ident()}"
        draft = self._writer.draft(blob, self.folder / own_name)
        try:
            draft.append([data])
            draft.publish()
        except OSError:
            draft.abandon()
            raise

    def get(self, blob: Blob, first: Path | None = None) -> Bytes:
        """The blob's checked bytes, from the folder `first` if that has it, and else from ours.

        For a file, each call gives memory of its own, which may be written. One that fails its
        checksum is set aside, so that it can be sent again.
        """
        if blob.data is not None:
            if new_hash(blob.data).hexdigest() != blob.digest:
                raise StorageError(damaged_state(blob.digest, "fails its checksum"))
            return np.frombuffer(blob.data, np.uint8)
        path = self._path(blob, first)
        copy = None
        is_new = path not in self._sound and self._copied + blob.size <= self._copy_up_to
        if is_new or not self._at_node:
            self._copied += blob.size
            copy = aligned_memory(blob.size)
        if not self._is_sound(path, blob, copy):
            set_aside_damaged(path)
            if path.exists():  # on a disk that allows no renaming
                raise StorageError(damaged_state(path, "fails its checksum"))
            raise StorageError(missing_state(path))
        if copy is not None:
            return copy
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), blob.size, access=mmap.ACCESS_COPY)
        return mapped.track(memory, blob.digest)

    @contextmanager
    def checking_ahead(self, states: list[tuple[Packed, Path]]) -> Iterator[None]:
        """While these states are decoded in order, a thread checks their files from the far end."""
        files = [(blob, first) for state, first in states for blob in state.files()]

        def check() -> None:
            # `get` meets the same fault and reports it. An IndexError is from the `clear` below.
            with suppress(StorageError, OSError, IndexError):
                while files:
                    blob, first = files.pop()
                    self._is_sound(self._path(blob, first), blob)

        if not files:
            yield
            return
        thread = threading.Thread(target=check)
        thread.start()
        try:
            yield
        finally:
            files.clear()
            thread.join()

    def _path(self, blob: Blob, first: Path | None) -> Path:
        if first and (path := first / blob.digest).exists():
            return path
        return self.folder / blob.digest

    def _is_sound(self, path: Path, blob: Blob, copy: Bytes | None = None) -> bool:
        """Whether the file has the blob's bytes. With `copy`, they are also read into that."""
        try:
            status = path.stat()
        except FileNotFoundError:
            return False
        if status.st_size != blob.size:
            return False
        if copy is not None or self._sound.get(path) != _mark(status):
            try:
                hasher = hash_file(path, blob.size, None if copy is None else copy.data)
            except OSError as error:
                raise StorageError(f"{path} could not be read: {cause_and_cure(error)}") from None
            if hasher.hexdigest() != blob.digest:
                return False
            self._sound[path] = _mark(status)
        return True


def aligned_memory(size: int) -> Bytes:
    """Fresh bytes, not cleared, that start at a multiple of `ALIGNMENT`."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def _mark(status: os.stat_result) -> tuple[int, int]:
    """What changes when a file is replaced or written."""
    return status.st_ino, status.st_ctime_ns
