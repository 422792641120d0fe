"""The Envoy's connections to the Director: one for orders and results, one for bulk bytes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from convoyfl.disk.blobs import BlobFolder
from convoyfl.errors import ConvoyError, NameInUse, StorageError, Unreachable
from convoyfl.node import crashpoints
from convoyfl.protocol.messages import (
    Assignment,
    Experiment,
    Fetch,
    Heartbeat,
    Offer,
    Orders,
    Output,
    Task,
    TaskResult,
    files_of,
    heartbeat_period,
)
from convoyfl.transport import calls, transfer
from convoyfl.transport.connection import Backoff, Connection, Stream, connect
from convoyfl.transport.identity import Identity

log = logging.getLogger("convoyfl")

_RENEWAL_CHECK = 6 * 3600.0


class Link:
    def __init__(
        self,
        identity: Identity,
        heartbeat: Callable[[bool], Heartbeat],
        on_orders: Callable[[Orders], None],
    ) -> None:
        self.lost_after = 30.0
        self.connected = asyncio.Event()
        self._identity = identity
        self._heartbeat = heartbeat
        self._on_orders = on_orders
        self._beat_now = asyncio.Event()
        self._outbox: asyncio.Queue[TaskResult | Output] = asyncio.Queue()
        self._heard = 0.0
        self._chunk = transfer.CHUNK
        self._bulk: Connection | None = None
        self._bulk_owner = AsyncExitStack()
        self._bulk_lock = asyncio.Lock()

    def beat(self) -> None:
        self._beat_now.set()

    def send(self, message: TaskResult | Output) -> None:
        """A result that is lost is asked for again. Output may be lost while the link is down."""
        if isinstance(message, TaskResult) or self._outbox.qsize() < 1000:
            self._outbox.put_nowait(message)

    def drop_results(self) -> None:
        """Take back those that are still waiting for the link."""
        for message in [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]:
            if not isinstance(message, TaskResult):
                self._outbox.put_nowait(message)

    async def hold(self) -> None:
        """Stay connected for ever. Raises only if the Director will not have this Envoy."""
        backoff, last_problem = self._backoff(), ""
        try:
            while True:
                try:
                    await self._session()
                except (PermissionError, NameInUse):
                    raise
                except (ConvoyError, ValueError) as error:
                    if self.connected.is_set():
                        backoff, last_problem = self._backoff(), ""
                    if str(error) != last_problem:
                        log.warning(f"{error} Trying again.")
                    last_problem = str(error)
                self.connected.clear()
                await backoff.pause()
        finally:
            await self._bulk_owner.aclose()

    def _backoff(self) -> Backoff:
        return Backoff(lambda: min(self.lost_after / 10, 1.0))

    async def _session(self) -> None:
        async with (
            connect(self._identity, self._patience()) as connection,
            connection.open(calls.GET_TASKS) as tasks,
            connection.open(calls.SEND_TASK_RESULTS) as results,
        ):
            self._heard = time.monotonic() + 4  # the Director may first ask after an earlier self
            await transfer.together(
                self._listen(tasks),
                self._beat(tasks, connection),
                self._send_results(results),
                self._notice_end(results),
                self._renew(connection),
            )

    def _patience(self) -> float:
        """Short enough that a new connection can be up before the Director gives us up."""
        return max(self.lost_after / 2, 1.0)

    async def _listen(self, tasks: Stream) -> None:
        while True:
            orders: Orders = await tasks.receive(None)
            self._heard = time.monotonic()
            if not self.connected.is_set():
                log.info(f"Connected to the Director at {self._identity.address}.")
                self.connected.set()
            if orders.lost_after != self.lost_after:
                self.lost_after = orders.lost_after
                self.beat()
            self._on_orders(orders)

    async def _beat(self, tasks: Stream, connection: Connection) -> None:
        first, loop = True, asyncio.get_running_loop()
        while True:
            self._beat_now.clear()
            asked = time.monotonic()
            try:
                async with asyncio.timeout(self.lost_after + 4):
                    await tasks.send(self._heartbeat(first))
            except TimeoutError:
                raise connection.unreachable("it takes nothing from us") from None
            first, timer = False, loop.call_later(heartbeat_period(self.lost_after), self.beat)
            await self._beat_now.wait()
            timer.cancel()
            if asked - self._heard > self._patience():
                raise connection.unreachable("it has fallen silent")

    async def _send_results(self, results: Stream) -> None:
        await self.connected.wait()  # not before the Director has accepted this Envoy
        while True:
            message = await self._outbox.get()
            await results.send(message)
            if isinstance(message, TaskResult):
                crashpoints.reach("envoy.after_send")

    async def _notice_end(self, results: Stream) -> None:
        await results.receive(None)

    async def _renew(self, connection: Connection) -> None:
        await self.connected.wait()
        while True:
            await connection.renew_certificate()
            await asyncio.sleep(_RENEWAL_CHECK)

    # Bulk bytes

    async def get_experiment(self, assignment: Assignment) -> Experiment:
        found: list[Experiment] = []

        async def attempt(connection: Connection) -> None:
            # One message, so it may take longer on each try in place of being cut smaller.
            patience = self.lost_after * transfer.CHUNK / self._chunk
            found.append(await connection.ask(calls.GET_EXPERIMENT, assignment, patience))

        await self._persist(attempt)
        return found[0]

    async def download(self, task: Task, folder: BlobFolder) -> None:
        blobs, suspect = task.files(), False

        async def attempt(connection: Connection) -> None:
            nonlocal suspect
            wanted = folder.wanted(blobs.values())
            async with connection.open(calls.GET_BLOBS) as stream:

                async def next_chunk() -> bytes:
                    data = await stream.receive_bytes(None if suspect else self.lost_after)
                    self._note_life()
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
        offer = Offer(result.task.run, result.task, list(files_of(result.state).values()))
        await self._persist(
            lambda connection: transfer.upload(
                connection, offer, folder.path, self.lost_after, self._chunk, self._note_life
            )
        )

    def _note_life(self) -> None:
        self._heard = time.monotonic()

    async def _persist(self, attempt: Callable[[Connection], Awaitable[None]]) -> None:
        """Try until it works or new orders cancel it. No fault of the link is raised."""
        backoff = self._backoff()
        while True:
            await self.connected.wait()
            started = time.monotonic()
            try:
                await attempt(await self._bulk_connection())
            except StorageError:
                raise
            except ValueError as error:  # past a limit, so no further try would do better
                raise StorageError(str(error)) from None
            except (ConvoyError, PermissionError) as error:
                if getattr(error, "errno", None):  # our own disk's refusal, not the Director's
                    raise
                log.info(f"A transfer was interrupted: {error}")
                if time.monotonic() - started >= self.lost_after:
                    self._chunk = transfer.smaller(self._chunk)
                self._bulk = None
                await backoff.pause()
            else:
                if time.monotonic() - started < self.lost_after / 8:
                    self._chunk = min(2 * self._chunk, transfer.CHUNK)
                return

    async def _bulk_connection(self) -> Connection:
        async with self._bulk_lock:
            if self._bulk is None:
                await self._bulk_owner.aclose()
                opening = connect(self._identity, self._patience())
                self._bulk = await self._bulk_owner.enter_async_context(opening)
            return self._bulk
