"""What the Director does for Envoys."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from convoyfl.director.hub import Hub
from convoyfl.director.incoming import IncomingCall
from convoyfl.director.transfers import Transfers
from convoyfl.disk.blobs import BlobFolder
from convoyfl.disk.faults import damaged_state, set_aside_damaged
from convoyfl.errors import ConvoyError, NameInUse, StorageError, Unreachable
from convoyfl.node import crashpoints
from convoyfl.node.supervisor.output import OutputMeter
from convoyfl.protocol.events import Notice, Printed
from convoyfl.protocol.messages import (
    Assignment,
    Blob,
    Fetch,
    Heartbeat,
    Load,
    Offer,
    Orders,
    Output,
    Settlement,
    Task,
    TaskId,
    TaskResult,
    files_of,
)
from convoyfl.text import bounded
from convoyfl.transport.transfer import Corrupt, is_sound, together

log = logging.getLogger("convoyfl")

_DUPLICATE_WAIT = 3.0  # for a connected Envoy to show that it is alive
_UNSENT_ORDERS = 100  # beyond these, a site that does not read its orders is not answered
_NOTICES = 1000  # on one stream; further ones are metered as output


@dataclass
class Session:
    """A site's `get_tasks` stream. A site has at most one, and a newer one replaces it."""

    incoming: IncomingCall
    instance: str
    orders: asyncio.Queue[Orders] = field(default_factory=asyncio.Queue)
    sign_of_life: asyncio.Event = field(default_factory=asyncio.Event)


class SiteCalls:
    """Each public method serves the call of its name in `transport/calls.py`."""

    def __init__(self, hub: Hub) -> None:
        self.sessions: dict[str, Session] = {}
        self.versions: dict[str, str] = {}
        self.loads: dict[str, Load] = {}
        self.transfers = Transfers()
        self._uploads: dict[str, IncomingCall] = {}
        self._hub = hub
        self._core = hub.core

    async def get_tasks(self, incoming: IncomingCall) -> None:
        """Heartbeats come up this stream, and orders are pushed down it."""
        site = incoming.caller.name
        hub = self._hub
        first: Heartbeat = await incoming.receive()
        await self._make_way(site, first.instance)
        session = self.sessions[site] = Session(incoming, first.instance)
        hub.outboxes[site] = session.orders.put_nowait
        self.versions[site] = incoming.caller.version
        log.info("connected", extra={"site": site})

        def take(beat: Heartbeat) -> None:
            if beat.load:
                self.loads[site] = beat.load
            self._core.heartbeat(site, beat, hub.now(), self._settled(site, beat.unsettled))
            hub.act()

        async def listen() -> None:
            while self.sessions.get(site) is session:
                beat = await incoming.receive(timeout=None)
                session.sign_of_life.set()
                if self.sessions.get(site) is session and session.orders.qsize() < _UNSENT_ORDERS:
                    take(beat)

        async def speak() -> None:
            while True:
                orders = await session.orders.get()
                await incoming.send(orders)
                if orders.details:
                    crashpoints.reach("director.after_send_task")

        try:
            take(first)
            await together(listen(), speak())
        finally:
            if self.sessions.get(site) is session:
                self._drop(site)

    async def _make_way(self, site: str, instance: str) -> None:
        """Tell a second Envoy from a restarted one, by whether the first still answers."""
        old = self.sessions.get(site)
        if old and old.instance != instance:
            old.sign_of_life.clear()
            self._hub.commit()
            self._hub.send(site, replace(self._core.orders(site), answer=True))
            with suppress(TimeoutError):
                await asyncio.wait_for(old.sign_of_life.wait(), _DUPLICATE_WAIT)
            current = self.sessions.get(site)
            if current and (current is not old or old.sign_of_life.is_set()):
                log.warning("refused a second Envoy with this name", extra={"site": site})
                raise NameInUse(
                    f"An Envoy named {site} is already connected to this Director. Stop that one "
                    "first, or invite this site under another name."
                )
        if old := self.sessions.get(site):
            self._drop(site)
            old.incoming.end(Unreachable("A newer connection has replaced this one."))

    def _drop(self, site: str) -> None:
        self.sessions.pop(site).sign_of_life.set()
        del self._hub.outboxes[site]
        self._core.disconnected(site)
        log.info("disconnected", extra={"site": site})

    def _settled(self, site: str, runs: list[str]) -> list[Settlement]:
        ended = (run for run in runs if not self._core.find(run))
        return [each for run in ended if (each := self._hub.journal.settlement(run, site))]

    async def send_task_results(self, incoming: IncomingCall) -> None:
        """Results and output come up this stream. Nothing is acknowledged."""
        site = incoming.caller.name
        hub = self._hub

        def show(text: str, kind: type[Notice | Printed] = Printed) -> None:
            if run := self._core.run_of(site):
                hub.note(run.state, kind, text, site)

        meter = OutputMeter(show)  # the site has one too, but we do not rely on that
        notices = 0
        while True:
            message: TaskResult | Output = await incoming.receive(timeout=None)
            if isinstance(message, TaskResult):
                await self._take_result(site, message)
            elif (run := self._core.run_of(site)) and run.state.id == message.run:
                if message.kind == "notice" and (notices := notices + 1) < _NOTICES:
                    show(bounded(message.text, 2000), Notice)
                else:
                    meter.feed(f"{message.text}\n".encode())

    async def _take_result(self, site: str, result: TaskResult) -> None:
        """Tell the core of a result, once the files that it names are safe on disk."""
        hub = self._hub
        files = files_of(result.state)
        if (result.state is None) == (result.failure is None):
            raise ValueError("A result holds either a state or a failure.")
        if files and (task := self._task(site, result.task)):
            folder = hub.files.blobs(result.task.run, site)
            if self._lacking(folder, files, task):
                return  # the Envoy sends both again when it is next asked
            try:
                await folder.sync([digest for digest, blob in files.items() if folder.has(blob)])
            except StorageError as error:
                hub.storage_failed(result.task.run, error)
        if result.state and self._may_drop_older_results(site, result.task):
            hub.files.blobs(result.task.run, site).sweep(files)
        crashpoints.reach("director.before_result")
        self._core.result(site, result, hub.now())
        hub.act()

    async def get_experiment(self, incoming: IncomingCall) -> None:
        assignment: Assignment = await incoming.receive()
        run = self._core.run_of(incoming.caller.name)
        if run is None or run.state.assignment != assignment:
            raise PermissionError(f"{incoming.caller.name} is not invited to this run now.")
        try:
            await incoming.send(self._hub.recorder.experiment(assignment.run))
        except StorageError as error:
            self._hub.storage_failed(assignment.run, error)
            raise ConvoyError("The run has failed.") from None

    async def get_blobs(self, incoming: IncomingCall) -> None:
        """Send files of the site's present task, each from the byte that it asks for."""
        site = incoming.caller.name
        fetch: Fetch = await incoming.receive()
        blobs = self._require_task(site, fetch.task).files()
        folder = self._hub.files.blobs(fetch.task.run)
        if not all(digest in blobs for digest, _ in fetch.wanted):
            raise PermissionError("A site can fetch only what its task names.")
        try:
            if fetch.suspect:
                await _require_sound(folder, [blobs[digest] for digest, _ in fetch.wanted])
            files = [(folder.path / digest, at, blobs[digest].size) for digest, at in fetch.wanted]
            silence = self._core.lost_after(site)
            await self.transfers.send_to_site(
                incoming, files, fetch.chunk, silence, on_chunk=lambda: self._heard(site)
            )
        except StorageError as error:
            if self._asked(site, fetch.task):  # else the round has moved on, and its files with it
                self._hub.storage_failed(fetch.task.run, error)
            raise ConvoyError("The task is over.") from None

    async def put_blobs(self, incoming: IncomingCall, offer: Offer) -> None:
        """Take the files of a result for the site's present task. The result itself follows."""
        site = incoming.caller.name
        task = self._require_task(site, offer.task)
        folder = self._hub.files.blobs(task.id.run, site)
        blobs = self._lacking(folder, {blob.digest: blob for blob in offer.blobs}, task)

        def on_turn() -> None:
            self._require_task(site, task.id)  # again, as the wait for a turn may be long
            if self._may_drop_older_results(site, task.id):
                folder.make_spares({blob.digest for blob in offer.blobs})

        def on_chunk() -> None:
            self._heard(site)
            if not self._asked(site, task.id):
                raise ConvoyError("The task is over.")

        # An Envoy gives a stalled upload up before we do, and two must not write one file.
        if stale := self._uploads.get(site):
            stale.end(Unreachable("A newer upload has replaced this one."))
        self._uploads[site] = incoming
        try:
            silence = self._core.lost_after(site)
            await self.transfers.receive_from_site(
                incoming, folder, blobs, silence, on_turn, on_chunk
            )
        except Corrupt:
            raise
        except StorageError as error:
            if self._asked(site, task.id):
                self._hub.storage_failed(task.id.run, error)
            raise ConvoyError("The task is over.") from None
        finally:
            if self._uploads.get(site) is incoming:
                del self._uploads[site]

    def _may_drop_older_results(self, site: str, task: TaskId) -> bool:
        """Whether the files of the site's earlier results are of no more use.

        That is so once it has a new task, which went out only after their join was committed.
        """
        run = self._core.run_of(site)
        return run is not None and run.state.task_of(site) == task and not run.state.keep_steps

    def _lacking(self, folder: BlobFolder, blobs: dict[str, Blob], task: Task) -> dict[str, Blob]:
        """Those that the site must upload. What it hands back unchanged, we have already."""
        sent = files_of(task.state)
        return {
            digest: blob
            for digest, blob in blobs.items()
            if sent.get(digest) != blob and not folder.has(blob)
        }

    def _heard(self, site: str) -> None:
        self._core.heard(site, self._hub.now())
        self._hub.act()

    def _asked(self, site: str, task: TaskId) -> bool:
        return self._core.task_of(site) == task

    def _task(self, site: str, task: TaskId | None) -> Task | None:
        run = self._core.run_of(site)
        return run.state.task_details(site) if run and task and self._asked(site, task) else None

    def _require_task(self, site: str, wanted: TaskId | None) -> Task:
        task = self._task(site, wanted)
        if task is None:
            raise PermissionError(f"This is not the present task of {site}.")
        return task


async def _require_sound(folder: BlobFolder, blobs: list[Blob]) -> None:
    for blob in blobs:
        path = folder.path / blob.digest
        if not await is_sound(path, blob):
            set_aside_damaged(path)
            raise StorageError(damaged_state(blob.digest, "fails its checksum"))
