"""Blob files in chunks, going on from where an earlier try broke off."""

import asyncio
import errno
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

from convoyfl import limits
from convoyfl.disk.blobs import BlobFolder, storage_errors
from convoyfl.disk.faults import damaged_state
from convoyfl.disk.spares import Spares
from convoyfl.errors import StorageError, Unreachable
from convoyfl.linux.writeback import start_writeback
from convoyfl.protocol.messages import Blob, Offer, Wanted, new_hash
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection

CHUNK = limits.MIB
_BATCH_BYTES = 8 * CHUNK  # written in one trip to a thread, which costs more than a chunk does
_BATCH_CHUNKS = 1024  # IOV_MAX: the most that one system call takes
_BATCH_SECONDS = 0.05  # or less, so that many slow links do not each keep a batch in memory


class Corrupt(StorageError):
    """The bytes that arrived are not those that their hash names."""


def smaller(chunk: int) -> int:
    """The next try's chunk. On a slow link a large one would look like silence."""
    return max(chunk // 8, 2 * limits.KIB)


async def read_chunks(files: Iterable[tuple[Path, int, int]], chunk: int) -> AsyncIterator[bytes]:
    """The bytes of each (path, start, end). Only a read that needs the disk goes to a thread."""
    for path, start, end in files:
        for at in range(start, end, chunk):
            size = min(chunk, end - at)
            try:
                read = partial(_read, path, at, size)
                data = read(only_if_cached=True) or await asyncio.to_thread(read)
            except OSError as error:
                raise StorageError(f"Stored state is damaged: {path}: {error.strerror}.") from None
            if len(data) < size:
                raise StorageError(f"Stored state is damaged: {path} is cut short.")
            yield data
            await asyncio.sleep(0)  # a reader that never waits must not hold up the event loop


def _read(path: Path, at: int, size: int, only_if_cached: bool = False) -> bytes:
    """A trip to a thread costs several times as much as copying a chunk from the page cache."""
    with open(path, "rb", buffering=0) as file:
        try:
            for edge in (at, at + size - 1) if only_if_cached else ():
                os.preadv(file.fileno(), [bytearray(1)], edge, os.RWF_NOWAIT)
        except (OSError, AttributeError):  # it would wait, or the system cannot tell
            return b""
        return os.pread(file.fileno(), size, at)


async def receive_files(
    folder: BlobFolder,
    blobs: Mapping[str, Blob],
    wanted: list[tuple[str, int]],
    next_chunk: Callable[[], Awaitable[bytes]],
    to_keep: bool = False,
    batch_bytes: Callable[[], int] = lambda: _BATCH_BYTES,
) -> None:
    """A bad file is reported at the end: a sender that is still writing would not hear why."""
    damaged, spares = [], Spares(folder.path)
    for digest, start in wanted:
        path = folder.partial(digest)
        with storage_errors(folder.path):
            if not path.exists() and not start and spares.take(blobs[digest].size, path):
                folder.filled[digest] = 0
            is_whole = await _receive_file(
                folder, blobs[digest], start, next_chunk, to_keep, batch_bytes
            )
            folder.filled.pop(digest, None)
            if is_whole:
                path.replace(folder.path / digest)
                continue
            path.unlink()
        if start:  # what was held may be what a crash left
            raise Unreachable("A broken transfer has to start again.")
        damaged.append(digest)
    if damaged:
        raise Corrupt(damaged_state(damaged[0], "fails its checksum"))


async def _receive_file(
    folder: BlobFolder,
    blob: Blob,
    at: int,
    next_chunk: Callable[[], Awaitable[bytes]],
    to_keep: bool,
    batch_bytes: Callable[[], int],
) -> bool:
    """Fill the partial file from `at` on, and say whether it then has the right hash."""
    path, hasher = folder.partial(blob.digest), new_hash()
    async for held in read_chunks([(path, 0, at)], CHUNK):
        hasher.update(held)
    while at < blob.size:
        batch, start, due, broken = list[bytes](), at, time.monotonic() + _BATCH_SECONDS, None
        try:
            while at < blob.size and at - start < batch_bytes() and time.monotonic() < due:
                data = await next_chunk()
                if not 0 < len(data) <= blob.size - at:
                    raise Corrupt(f"More bytes arrived for {blob.digest} than were declared.")
                hasher.update(data)
                batch.append(data)
                at += len(data)
        except Unreachable as error:
            broken = error
        await asyncio.to_thread(_write, path, start, batch, to_keep and at == blob.size)
        folder.filled[blob.digest] = at
        if broken:
            raise broken
    return hasher.hexdigest() == blob.digest


def _write(path: Path, offset: int, batch: list[bytes], to_disk: bool) -> None:
    # Opened for each batch, since a cancelled transfer cannot stop a thread that is writing.
    descriptor = os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o600)
    try:
        _write_all(descriptor, offset, batch)
        if to_disk:
            start_writeback(descriptor)
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, offset: int, batch: list[bytes]) -> None:
    """A write may stop short for many reasons. If that is a fault, the next one raises it."""
    pending = deque(memoryview(chunk) for chunk in batch)
    while pending:
        written = os.pwritev(descriptor, list(islice(pending, _BATCH_CHUNKS)), offset)
        if not written:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        offset += written
        while pending and written >= len(pending[0]):
            written -= len(pending.popleft())
        if written:
            pending[0] = pending[0][written:]


async def is_sound(path: Path, blob: Blob) -> bool:
    hasher = new_hash()
    async for data in read_chunks([(path, 0, blob.size)], CHUNK):
        hasher.update(data)
    return hasher.hexdigest() == blob.digest


async def upload(
    connection: Connection,
    offer: Offer,
    folder: Path,
    silence: float,
    chunk: int = CHUNK,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Send what the Director lacks, no further ahead than it allows.

    It reports progress with b"." and the new allowance in digits, and the end with b"!".
    """
    sizes = {blob.digest: blob.size for blob in offer.blobs}
    async with connection.open(calls.PUT_BLOBS) as stream:
        await stream.send(offer)
        reply: Wanted = await stream.receive(silence)
        allowed, raised = reply.allowed, asyncio.Event()

        async def send() -> None:
            files = [(folder / d, at, sizes[d]) for d, at in reply.wanted if d in sizes]
            sent, total = 0, sum(end - at for _, at, end in files)
            async for data in read_chunks(files, chunk):
                await stream.send_bytes(data)
                sent += len(data)
                while allowed <= sent < total:
                    raised.clear()
                    await raised.wait()

        async def listen() -> None:
            nonlocal allowed
            while (report := await stream.receive_bytes(silence)) != b"!":
                allowed = int(report[1:])
                raised.set()
                on_progress()

        await together(send(), listen())


async def together(*work: Awaitable[None]) -> None:
    """Run all to their end. The first error cancels the others and is raised as it is."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if any(task.cancelled() for task in done):  # gRPC's way to say that the call is over
        raise next(
            (e for t in done if not t.cancelled() and (e := t.exception())),
            Unreachable("The connection broke."),
        )
    for task in (task for task in tasks if task in done):
        task.result()
