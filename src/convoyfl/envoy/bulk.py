"""The Envoy's second connection to the Director, for experiments and blob files."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from convoyfl.disk.blobs import BlobFolder
from convoyfl.envoy.link import Link
from convoyfl.errors import ConvoyError, StorageError, Unreachable
from convoyfl.protocol.messages import (
    Assignment,
    Experiment,
    Fetch,
    Offer,
    Task,
    TaskResult,
    files_of,
)
from convoyfl.transport import calls, transfer
from convoyfl.transport.connection import Connection, connect
from convoyfl.transport.identity import Identity

log = logging.getLogger("convoyfl")

T = TypeVar("T")


class BulkLink:
    """Each call tries until it works or is cancelled, and raises no fault of the network.

    It dials when first needed, and only while `link` is connected. Chunks shrink after a stall and
    grow again after a quick transfer, so that a slow network is not taken for a dead one.
    """

    def __init__(self, identity: Identity, link: Link) -> None:
        self._identity = identity
        self._link = link
        self._chunk = transfer.CHUNK
        self._connection: Connection | None = None
        self._connection_owner = AsyncExitStack()
        self._dialling = asyncio.Lock()

    async def close(self) -> None:
        await self._connection_owner.aclose()

    async def get_experiment(self, assignment: Assignment) -> Experiment:
        async def attempt(connection: Connection) -> Experiment:
            # It is one message, which cannot be cut smaller. So it gets more time after a stall.
            patience = self._link.lost_after * transfer.CHUNK / self._chunk
            experiment: Experiment = await connection.ask(
                calls.GET_EXPERIMENT, assignment, patience
            )
            return experiment

        return await self._persist(attempt)

    async def download(self, task: Task, folder: BlobFolder) -> None:
        """Get the task's files that the folder lacks, going on from any bytes that it has.

        A file that fails its checksum is asked for once more, as suspect. The Director then checks
        its own copy first, which takes as long as it takes. A second failure is raised.
        """
        blobs = task.files()
        suspect = False

        async def attempt(connection: Connection) -> None:
            nonlocal suspect
            wanted = folder.wanted(blobs.values())
            async with connection.open(calls.GET_BLOBS) as stream:

                async def next_chunk() -> bytes:
                    data = await stream.receive_bytes(None if suspect else self._link.lost_after)
                    self._link.note_life()
                    return data

                await stream.send(Fetch(task.id, wanted, self._chunk, suspect))
                try:
                    await transfer.receive_files(folder, blobs, wanted, next_chunk)
                except transfer.Corrupt:
                    if suspect:
                        raise
                    suspect = True
                    raise Unreachable("A file failed its checksum.") from None

        await self._persist(attempt)

    async def upload(self, result: TaskResult, folder: BlobFolder) -> None:
        """Send the result's files that the Director lacks."""
        link = self._link
        offer = Offer(result.task.run, result.task, list(files_of(result.state).values()))

        async def attempt(connection: Connection) -> None:
            await transfer.upload(
                connection, offer, folder.path, link.lost_after, self._chunk, link.note_life
            )

        await self._persist(attempt)

    async def _persist(self, attempt: Callable[[Connection], Awaitable[T]]) -> T:
        backoff = self._link.new_backoff()
        while True:
            await self._link.connected.wait()
            started = time.monotonic()
            try:
                outcome = await attempt(await self._connect())
            except StorageError:
                raise
            except ValueError as error:  # past a limit, so no further try would do better
                raise StorageError(str(error)) from None
            except (ConvoyError, PermissionError) as error:
                if getattr(error, "errno", None):  # our own disk's refusal, not the Director's
                    raise
                log.info(f"A transfer was interrupted: {error}")
                if time.monotonic() - started >= self._link.lost_after:
                    self._chunk = transfer.smaller(self._chunk)
                self._connection = None
                await backoff.pause()
            else:
                if time.monotonic() - started < self._link.lost_after / 8:
                    self._chunk = min(2 * self._chunk, transfer.CHUNK)
                return outcome

    async def _connect(self) -> Connection:
        async with self._dialling:
            if self._connection is None:
                await self._connection_owner.aclose()  # the one that broke
                opening = connect(self._identity, self._link.patience())
                self._connection = await self._connection_owner.enter_async_context(opening)
            return self._connection
