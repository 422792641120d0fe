"""The user's calls to the Director.

They run on one background event loop, so they work the same from a script, a thread or a notebook.
"""

import asyncio
import atexit
import functools
import os
import queue
import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from convoyfl.client.progress import say
from convoyfl.protocol.events import Event
from convoyfl.protocol.messages import ENDED, Empty, Experiment, Packed, Resumption
from convoyfl.protocol.reports import FederationInfo, Progress, RunInfo, RunQuery
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection, persist
from convoyfl.transport.identity import Identity

T = TypeVar("T")

BRIEFLY = 5.0  # how long a question waits for a Director that may be restarting
SILENCE = 30.0  # how long a call may hear nothing before its connection counts as broken


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """This process's loop. It is cached by `pid` because its thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="convoyfl", daemon=True)
    thread.start()

    @atexit.register
    def stop() -> None:
        if os.getpid() == pid:
            loop.call_soon_threadsafe(loop.stop)
            thread.join(1)

    return loop


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the background loop."""
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def user_identity(folder: str | os.PathLike[str] | None) -> Identity:
    """The identity in this folder, or else in the one that `$CONVOY_IDENTITY` names."""
    folder = folder or os.environ.get("CONVOY_IDENTITY")
    if not folder:
        raise ValueError(
            "No identity was given. Name the folder that `convoy join` made, with identity= or "
            "--identity, or in CONVOY_IDENTITY."
        )
    return Identity.load(Path(folder))


def resume_request(
    run_id: str,
    redo: bool = False,
    *,
    experiment: Experiment | None = None,
    update: Packed | None = None,
    seeded: Iterable[str] = (),
) -> Resumption:
    """A request to go on with a run: with its stored code and policy, or a new `experiment`.

    Make it once, and send that same request at every try. The Director knows it again by its
    token, and so does not resume a second time a run that has failed anew in between.
    """
    return Resumption(run_id, secrets.token_hex(8), experiment, update, redo, list(seeded))


class Client:
    """Blocking calls to the Director, as one user. Each dials anew, so there is nothing to close.

    `patience` is for how many seconds a call tries again while the Director is out of reach, before
    it raises `Unreachable`. With None it tries for ever, and tells the user that it does.
    """

    def __init__(self, identity: Identity) -> None:
        self.identity = identity

    def do(self, work: Callable[[Connection], Awaitable[T]], patience: float | None = BRIEFLY) -> T:
        """Run `work` on a connection. If that breaks it starts again, so it must be repeatable."""
        notify = say if patience is None else None
        future = in_background(persist(self.identity, work, patience, notify))
        try:
            while not future.done():
                wait([future], 0.1)  # in turns, since on Windows Ctrl+C does not end a wait
            return future.result()
        finally:
            future.cancel()  # after Ctrl+C, the work must not go on in the background

    def ask(self, call: calls.Call, request: object, patience: float | None = BRIEFLY) -> Any:
        """Make a call that has one request and one reply, and return the reply."""
        timeout = SILENCE if patience is None else max(patience, 10)
        return self.do(lambda connection: connection.ask(call, request, timeout), patience)

    def federation(self, patience: float | None = BRIEFLY) -> FederationInfo:
        """What the Director and each enrolled site are doing."""
        info: FederationInfo = self.ask(calls.GET_FEDERATION, Empty(), patience)
        return info

    def info(self, run_id: str, patience: float | None = BRIEFLY) -> RunInfo:
        """Where a run stands. Raises `UnknownRun` if there is none of this id."""
        progress: Progress = self.ask(calls.GET_RUN, RunQuery(run_id, kinds=[]), patience)
        return progress.run

    def stop(self, run_id: str, patience: float | None = BRIEFLY) -> RunInfo:
        """Stop a run, unless it has ended."""
        info: RunInfo = self.ask(calls.STOP, RunQuery(run_id), patience)
        return info

    def skip(self, run_id: str, site: str) -> RunInfo:
        """Stop waiting for a site in the open round."""
        info: RunInfo = self.ask(calls.SKIP, RunQuery(run_id, site=site))
        return info

    def resume(self, run_id: str, redo: bool = False) -> None:
        """Go on with a failed or stopped run, with its stored code and policy."""
        # The Director cannot decode a request with a malformed id. A question gets a clear answer.
        self.info(run_id)
        self.ask(calls.RESUME, resume_request(run_id, redo))

    def runs(self) -> list[RunInfo]:
        """The runs that this user may see, oldest first."""

        async def pages(connection: Connection) -> list[RunInfo]:
            runs: list[RunInfo] = []
            async with connection.open(calls.LIST_RUNS) as stream:
                await stream.send(Empty())
                while page := await stream.receive(SILENCE):
                    runs += page
            return runs

        return self.do(pages)

    def history(self, query: RunQuery) -> list[Event]:
        """All the events so far that match the query."""

        async def pages(connection: Connection) -> list[Event]:
            events: list[Event] = []
            while True:
                after = events[-1].number if events else query.after
                page = await connection.ask(calls.GET_RUN, replace(query, after=after), SILENCE)
                events += page.events
                if not page.more:
                    return events

        return self.do(pages)

    def watch(self, query: RunQuery) -> Generator[Progress | None, None, None]:
        """The run's progress until it ends, through any outage.

        When there is no news for 0.1 s it yields None, so that the caller can look at its clock.
        """
        # From the background loop come progress, notices of an outage, and None once it is done.
        items: queue.SimpleQueue[Progress | str | None] = queue.SimpleQueue()

        async def follow(connection: Connection) -> None:
            nonlocal query
            async with connection.open(calls.WATCH_RUN) as stream:
                await stream.send(query)
                while True:
                    progress: Progress = await stream.receive(SILENCE)
                    items.put(progress)
                    if progress.events:
                        query = replace(query, after=progress.events[-1].number)
                    if progress.run.status in ENDED and not progress.more:
                        return

        future = in_background(persist(self.identity, follow, None, items.put, has_connected=True))
        future.add_done_callback(lambda _: items.put(None))
        try:
            while True:
                try:
                    item = items.get(timeout=0.1)
                except queue.Empty:
                    yield None
                    continue
                if item is None:
                    return future.result()
                if isinstance(item, str):
                    say(item)
                else:
                    yield item
        finally:
            future.cancel()
