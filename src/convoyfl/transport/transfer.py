"""Blob files in chunks, going on from where an earlier try broke off."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from convoyfl import limits
from convoyfl.errors import StorageError, Unreachable
from convoyfl.messages import Blob, Offer, new_hash
from convoyfl.store.blobs import BlobFolder, storage_errors
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection
from convoyfl.writeback import start_writeback

CHUNK = limits.MIB
_BATCH = 4  # chunks read or written in one go: a trip to a thread costs about as much as one chunk


class Corrupt(StorageError):
    """The bytes that arrived are not those that their hash names."""


def smaller(chunk: int) -> int:
    """The next try's chunk. On a slow link a large one would look like silence."""
    return max(chunk // 8, 2 * limits.KIB)


async def read_chunks(files: Iterable[tuple[Path, int, int]], chunk: int) -> AsyncIterator[bytes]:
    """The bytes of each (path, start, end)."""
    for path, start, end in files:
        for at in range(start, end, _BATCH * chunk):
            for data in await asyncio.to_thread(
                _read, path, at, min(at + _BATCH * chunk, end), chunk
            ):
                yield data


def _read(path: Path, start: int, end: int, chunk: int) -> list[bytes]:
    try:
        with path.open("rb", buffering=0) as file:
            pieces = [
                os.pread(file.fileno(), min(chunk, end - at), at) for at in range(start, end, chunk)
            ]
    except OSError as error:
        raise StorageError(f"Stored state is damaged: {path}: {error.strerror}.") from None
    if sum(map(len, pieces)) < end - start:
        raise StorageError(f"Stored state is damaged: {path} is cut short.")
    return pieces


async def receive_files(
    folder: BlobFolder,
    blobs: Mapping[str, Blob],
    wanted: list[tuple[str, int]],
    next_chunk: Callable[[], Awaitable[bytes]],
    to_keep: bool = False,
) -> None:
    """A bad file is reported at the end: a sender that is still writing would not hear why."""
    damaged = []
    for digest, start in wanted:
        path, size, hasher, at = folder.partial(digest), blobs[digest].size, new_hash(), start
        async for held in read_chunks([(path, 0, start)], CHUNK):
            hasher.update(held)
        with storage_errors(folder.path):
            while at < size:
                batch, batch_start = list[bytes](), at
                try:
                    while at < size and len(batch) < _BATCH:
                        data = await next_chunk()
                        if not 0 < len(data) <= size - at:
                            raise Corrupt(f"More bytes arrived for {digest} than were declared.")
                        batch.append(data)
                        at += len(data)
                except Unreachable:
                    await asyncio.to_thread(_write, path, batch_start, batch, hasher.update, False)
                    raise
                to_disk = to_keep and at == size
                await asyncio.to_thread(_write, path, batch_start, batch, hasher.update, to_disk)
            if hasher.hexdigest() == digest:
                path.replace(folder.path / digest)
                continue
            path.unlink()
        if start:  # what was held may be what a power cut left
            raise Unreachable("A broken transfer has to start again.")
        damaged.append(digest)
    if damaged:
        raise Corrupt(
            f"Stored state is damaged: {damaged[0]} fails its checksum. It was not loaded."
        )


def _write(
    path: Path, offset: int, batch: list[bytes], also: Callable[[bytes], object], to_disk: bool
) -> None:
    # Opened for each chunk, since a cancelled transfer cannot stop a thread that is writing.
    with open(os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o600), "wb") as file:
        file.seek(offset)
        file.writelines(batch)
        if to_disk:
            start_writeback(file.fileno())
    for data in batch:
        also(data)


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
    """Send what the Director lacks. It reports progress with b"." and the end with b"!"."""
    sizes = {blob.digest: blob.size for blob in offer.blobs}
    async with connection.open(calls.PUT_BLOBS) as stream:

        async def send(wanted: list[tuple[str, int]]) -> None:
            files = [
                (folder / digest, at, sizes[digest]) for digest, at in wanted if digest in sizes
            ]
            async for data in read_chunks(files, chunk):
                await stream.send_bytes(data)

        async def listen() -> None:
            while await stream.receive_bytes(silence) != b"!":
                on_progress()

        await stream.send(offer)
        wanted = (await stream.receive(silence)).wanted
        await together(send(wanted), listen())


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
