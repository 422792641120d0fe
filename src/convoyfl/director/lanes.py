"""Lets a few large transfers run at a time, so that the Director's memory does not grow with them.

A transfer that is faster than the Director fills gRPC's buffers, tens of megabytes each. One that
mostly waits for its link fills nothing and must not hold the others up, so it soon gives its lane
away. Speed alone could not tell them apart: a distant site may outrun a slow disk.

`Intake` bounds uploads alone. Lanes cover downloads too, and rounds are quicker with them.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from convoyfl import limits

T = TypeVar("T")

_LANES = 2
_SMALL = 4 * limits.MIB
_PERIOD = 0.1
_MOSTLY = 0.8  # of its time, spent waiting for the link
_BUSY = 0.3  # of a core: a Director that works this hard is itself what its transfers wait for
_SLOW = 20  # chunks a second: below this the link is to blame, however busy the Director is


class Lane:
    """A transfer's place among the few, or with no `taken_from` the lack of one."""

    def __init__(self, taken_from: asyncio.Semaphore | None, cpu: Callable[[], float]) -> None:
        self._taken_from = taken_from
        self._cpu = cpu
        self._loop = asyncio.get_running_loop()
        self._waited = self._chunks_behind = 0.0
        self._waiting_since: float | None = None
        self._review_soon()

    async def wait_for_link(self, sending_or_receiving: Awaitable[T]) -> T:
        self._waiting_since = self._loop.time()
        try:
            return await sending_or_receiving
        finally:
            self._chunks_behind -= 1
            self._waited, self._waiting_since = self._waited_by(self._loop.time()), None

    def _waited_by(self, now: float) -> float:
        return self._waited + (0 if self._waiting_since is None else now - self._waiting_since)

    def _review_soon(self) -> None:
        if self._taken_from:
            now = self._loop.time()
            self._loop.call_later(_PERIOD, self._review, now, self._waited_by(now), self._cpu())

    def _review(self, since: float, waited: float, cpu: float) -> None:
        now = self._loop.time()
        mostly_waited = self._waited_by(now) - waited > _MOSTLY * (now - since)
        self._chunks_behind = max(self._chunks_behind + _SLOW * (now - since), 0)
        is_slow = self._chunks_behind > _SLOW / 2
        if mostly_waited and (is_slow or self._cpu() - cpu < _BUSY * (now - since)):
            self.give_away()
        self._review_soon()

    def give_away(self) -> None:
        if self._taken_from:
            self._taken_from.release()
        self._taken_from = None


class Lanes:
    def __init__(self, cpu: Callable[[], float] = time.process_time) -> None:
        self._cpu = cpu
        self._free = asyncio.Semaphore(_LANES)

    @asynccontextmanager
    async def take(self, size: int, patience: float) -> AsyncIterator[Lane]:
        """After `patience` seconds the transfer goes on without one."""
        held = False
        if size > _SMALL:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    held = await self._free.acquire()
        lane = Lane(self._free if held else None, self._cpu)
        try:
            yield lane
        finally:
            lane.give_away()
