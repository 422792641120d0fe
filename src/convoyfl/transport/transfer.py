"""Blob files in chunks, going on from where an earlier try broke off.

The receiver says which blobs it wants, each with the offset up to which it has it. The sender then
sends the rest of each, in that order, as raw chunks with nothing between them. No chunk spans two
blobs. The receiver hashes the bytes as they come, and keeps a file only if its hash is its name.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from convoyfl import limits
from convoyfl.disk.blob_file import BlobWriter, Draft, hash_file
from convoyfl.disk.blobs import BlobFolder, storage_errors
from convoyfl.disk.faults import damaged_state
from convoyfl.errors import StorageError, Unreachable
from convoyfl.linux import page_cache
from convoyfl.protocol.messages import Blob, Offer, Wanted, new_hash
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection

CHUNK = limits.MIB

# What the Director says during an upload: how many bytes it allows in all, and that it has all.
ALLOWANCE = b".%d"
UPLOAD_DONE = b"!"

# Chunks are written by a thread, since a slow disk would hold up the event loop's heartbeats. A
# trip there costs more than a chunk does, so each takes a batch.
_BATCH_BYTES = 8 * CHUNK
_BATCH_SECONDS = 0.05  # or less, so that many slow links do not each keep a batch in memory


class Corrupt(StorageError):
    """The bytes that arrived are not those that their hash names."""


def smaller(chunk: int) -> int:
    """The next try's chunk. On a slow link a large one would look like silence."""
    return max(chunk // 8, 2 * limits.KIB)


# Reading


async def read_chunks(files: Iterable[tuple[Path, int, int]], chunk: int) -> AsyncIterator[bytes]:
    """The bytes of each (path, start, end). Raises `StorageError` if a file cannot give them.

    Only a read that needs the disk goes to a thread, since the trip costs several times as much as
    copying a chunk from the page cache.
    """
    for path, start, end in files:
        for offset in range(start, end, chunk):
            size = min(chunk, end - offset)
            with _reading(path):
                data = _read(path, offset, size, only_if_cached=True)
                if not data:
                    data = await asyncio.to_thread(_read, path, offset, size)
            if len(data) < size:
                raise StorageError(f"Stored state is damaged: {path} is cut short.")
            yield data
            await asyncio.sleep(0)  # a reader that never waits must not hold up the event loop


def _read(path: Path, offset: int, size: int, only_if_cached: bool = False) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if only_if_cached and not page_cache.is_cached(file.fileno(), offset, size):
            return b""
        file.seek(offset)
        return file.read(size)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Stored state is damaged: {path}: {error.strerror}.") from None


async def is_sound(path: Path, blob: Blob) -> bool:
    """Whether the file has the blob's bytes. Raises `StorageError` if it cannot be read."""
    with _reading(path):
        hasher = await asyncio.to_thread(hash_file, path, blob.size)
    return hasher.hexdigest() == blob.digest


# Receiving


async def receive_files(
    folder: BlobFolder,
    blobs: Mapping[str, Blob],
    wanted: list[tuple[str, int]],
    next_chunk: Callable[[], Awaitable[bytes]],
    to_keep: bool = False,
    batch_bytes: Callable[[], int] = lambda: _BATCH_BYTES,
) -> None:
    """Write the `wanted` blobs into the folder. `to_keep` says that a node will sync them.

    After `Unreachable`, what arrived stays for the next try. `Corrupt` is raised only at the end,
    since a sender that is still writing would not hear why.
    """
    writer = BlobWriter(folder.path, to_keep=to_keep)
    damaged = []
    for digest, start in wanted:
        with storage_errors(folder.path):
            draft = writer.draft(blobs[digest], folder.partial(digest), start)
            if draft.is_in_spare:
                folder.filled[digest] = 0
            found = await _fill(draft, folder, next_chunk, batch_bytes)
            folder.filled.pop(digest, None)
            if found == digest:
                draft.publish()
                continue
            draft.abandon()
        if start:  # the fault may lie in the bytes that a crash left, and not with the sender
            raise Unreachable("A broken transfer has to start again.")
        damaged.append(digest)
    if damaged:
        raise Corrupt(damaged_state(damaged[0], "fails its checksum"))


async def _fill(
    draft: Draft,
    folder: BlobFolder,
    next_chunk: Callable[[], Awaitable[bytes]],
    batch_bytes: Callable[[], int],
) -> str:
    """Write the rest of the draft, and return the digest of all that it then holds."""
    blob = draft.blob
    hasher = new_hash()
    if draft.filled:
        with _reading(draft.path):
            hasher = await asyncio.to_thread(hash_file, draft.path, draft.filled)
    while (missing := blob.size - draft.filled) > 0:
        batch: list[bytes] = []
        taken = 0
        due = time.monotonic() + _BATCH_SECONDS
        broken = None
        try:
            while taken < min(missing, batch_bytes()) and time.monotonic() < due:
                data = await next_chunk()
                if not 0 < len(data) <= missing - taken:
                    raise Corrupt(f"More bytes arrived for {blob.digest} than were declared.")
                hasher.update(data)
                batch.append(data)
                taken += len(data)
        except Unreachable as error:
            broken = error  # raised below, once what did arrive is written
        await asyncio.to_thread(draft.append, batch)
        folder.filled[blob.digest] = draft.filled
        if broken:
            raise broken
    return hasher.hexdigest()


# Sending


async def upload(
    connection: Connection,
    offer: Offer,
    folder: Path,
    silence: float,
    chunk: int = CHUNK,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Send what the Director lacks of the offer, no further ahead than it allows.

    Returns once the Director has all. Raises `Unreachable` if it is silent for `silence` seconds.
    """
    sizes = {blob.digest: blob.size for blob in offer.blobs}
    async with connection.open(calls.PUT_BLOBS) as stream:
        await stream.send(offer)
        reply: Wanted = await stream.receive(silence)
        files = [
            (folder / digest, start, sizes[digest])
            for digest, start in reply.wanted
            if digest in sizes
        ]
        total = sum(end - start for _, start, end in files)
        allowed = reply.allowed
        more_is_allowed = asyncio.Event()

        async def send() -> None:
            sent = 0
            async for data in read_chunks(files, chunk):
                await stream.send_bytes(data)
                sent += len(data)
                while allowed <= sent < total:
                    more_is_allowed.clear()
                    await more_is_allowed.wait()

        async def listen() -> None:
            nonlocal allowed
            while (report := await stream.receive_bytes(silence)) != UPLOAD_DONE:
                allowed = int(report[1:])
                more_is_allowed.set()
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
    for task in tasks:
        if task in done and not task.cancelled():
            task.result()
    if any(task.cancelled() for task in done):  # gRPC's way to say that the call is over
        raise Unreachable("The connection broke.")
