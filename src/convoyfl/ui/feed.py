"""Asks the Director for what the pages show, and for each event only once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

from convoyfl.client.calls import SILENCE, Client
from convoyfl.protocol.messages import Empty
from convoyfl.protocol.reports import FederationInfo, Progress, RunInfo, RunQuery
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection
from convoyfl.ui.history import KINDS, History


@dataclass
class _Followed:
    """What has been read of one run. Each request has a thread of its own, hence the lock."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    history: History | None = None


class Feed:
    """Keeps the histories of the latest few runs. `patience` is for a Director that is away."""

    def __init__(self, client: Client, patience: float) -> None:
        self._client = client
        self._patience = patience
        self._followed = lru_cache(8)(lambda run: _Followed())

    def federation(self) -> tuple[FederationInfo, list[RunInfo]]:
        federation = self._client.ask(calls.GET_FEDERATION, Empty(), self._patience)
        return federation, self._client.runs()

    @contextmanager
    def run(self, run: str) -> Iterator[tuple[RunInfo, History]]:
        """The run as it stands. Its history does not change while the block lasts."""
        followed = self._followed(run)

        async def catch_up(connection: Connection) -> tuple[RunInfo, History]:
            while True:
                after = followed.history.last_event if followed.history else 0
                query = RunQuery(run, after, KINDS)
                page: Progress = await connection.ask(calls.GET_RUN, query, SILENCE)
                if followed.history is None:
                    followed.history = History(len(page.run.sites))
                for event in page.events:
                    followed.history.add(event)
                if not page.more:
                    return page.run, followed.history

        with followed.lock:
            yield self._client.do(catch_up, self._patience)
