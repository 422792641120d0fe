"""The user's calls to the Director.

They run on one background event loop, so they work the same from a script, a thread or a notebook.
"""

import asyncio
import atexit
import functools
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from convoyfl.client.progress import say
from convoyfl.protocol.messages import ENDED, Empty
from convoyfl.protocol.reports import Event, Progress, RunInfo, RunQuery
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection, persist
from convoyfl.transport.identity import Identity

T = TypeVar("T")

BRIEFLY = 5.0  # how long a question waits for a Director that may be restarting
SILENCE = 30.0


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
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
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def user_identity(folder: str | os.PathLike[str] | None) -> Identity:
    folder = folder or os.environ.get("CONVOY_IDENTITY")
    if not folder:
        raise ValueError(
            "No identity was given. Name the folder that `convoy join` made, with identity= or "
            "--identity, or in CONVOY_IDENTITY."
        )
    return Identity.load(Path(folder))


class Client:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity

    def do(self, work: Callable[[Connection], Awaitable[T]], patience: float | None = BRIEFLY) -> T:
        """Block on `persist`. A wait with no end is announced."""
        future = in_background(
            persist(self.identity, work, patience, say if patience is None else None)
        )
        try:
            return future.result()
        finally:
            future.cancel()

    def ask(self, call: calls.Call, request: object, patience: float | None = BRIEFLY) -> Any:
        timeout = SILENCE if patience is None else max(patience, 10)
        return self.do(lambda connection: connection.ask(call, request, timeout), patience)

    def runs(self) -> list[RunInfo]:
        async def pages(connection: Connection) -> list[RunInfo]:
            runs: list[RunInfo] = []
            async with connection.open(calls.LIST_RUNS) as stream:
                await stream.send(Empty())
                while page := await stream.receive(SILENCE):
                    runs += page
            return runs

        return self.do(pages)

    def history(self, query: RunQuery) -> list[Event]:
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
        """The run's progress until it ends, through any outage, and None at least every 0.1 s."""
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
