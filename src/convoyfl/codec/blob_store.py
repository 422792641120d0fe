"""A folder of blob files, from the side of the process that encodes and decodes."""

import mmap
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convoyfl import limits
from convoyfl.codec import mapped
from convoyfl.disk.faults import cause_and_cure, damaged_state, missing_state, set_aside_damaged
from convoyfl.disk.spares import Spares
from convoyfl.errors import StorageError
from convoyfl.linux.writeback import start_writeback
from convoyfl.protocol.messages import Blob, Packed, new_hash

Bytes = NDArray[np.uint8]

IN_MESSAGE = 32 * limits.KIB
ALIGNMENT = 64  # as torch allocates: some kernels round differently on other alignments
_WINDOW = 256 * limits.KIB  # read and hashed at a time, while it is in the processor's cache


class BlobStore:
    """Files are mapped, but for the first `copy_up_to` bytes of each round's new ones.

    Those are what a site is about to train, and writing to a map costs four times as much.
    """

    def __init__(self, folder: Path, *, at_node: bool = True, copy_up_to: int = 0) -> None:
        self.folder = folder
        self._at_node = at_node  # elsewhere files are temporary: never synced, and read, not mapped
        self._copy_up_to, self._copied = copy_up_to, 0
        self._spares = Spares(folder)
        self._sound: dict[Path, tuple[int, int]] = {}
        self._hashed: dict[tuple[int, int], tuple[str, Bytes]] = {}
        self._small_now: set[str] = set()
        self._small_before: set[str] = set()

    def settle(self) -> None:
        """Call before steps run. The small buffers seen so far become the last round's."""
        self.release()
        self._copied = 0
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
                with suppress(OSError):
                    draft.unlink()
                raise StorageError(
                    f"The state could not be written to {self.folder}: {cause_and_cure(error)}"
                ) from None
            self._sound[path] = _mark(path.stat())
        return blob

    def get(self, blob: Blob, first: Path | None = None) -> Bytes:
        """The blob's checked bytes. Each call gives memory of its own, copied on write."""
        if blob.data is not None:
            if new_hash(blob.data).hexdigest() != blob.digest:
                raise StorageError(damaged_state(blob.digest, "fails its checksum"))
            return np.frombuffer(blob.data, np.uint8)
        path, copy = self._path(blob, first), None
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
            while files:
                blob, first = files.pop()
                self._is_sound(self._path(blob, first), blob)

        if not files:
            yield
            return
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check)
            try:
                yield
            finally:
                files.clear()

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
                if _digest_of(path, blob.size, copy) != blob.digest:
                    return False
            except OSError as error:
                raise StorageError(f"{path} could not be read: {cause_and_cure(error)}") from None
            self._sound[path] = _mark(status)
        return True


def _digest_of(path: Path, size: int, copy: Bytes | None) -> str:
    hasher, memory = new_hash(), (aligned_memory(_WINDOW) if copy is None else copy).data
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, _WINDOW):
            window = memory if copy is None else memory[start : start + _WINDOW]
            hasher.update(window[: file.readinto(window)])
    return hasher.hexdigest()


def aligned_memory(size: int) -> Bytes:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def _mark(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_ctime_ns
