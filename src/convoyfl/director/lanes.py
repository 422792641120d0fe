"""Lets a few large transfers run at a time, so that the Director's memory does not grow with them.

A transfer that is faster than the Director fills gRPC's buffers, tens of megabytes each. One that
mostly waits for its link fills nothing and must not hold the others up, so it soon gives its lane
away. Speed alone could not tell them apart: a distant site may outrun a slow disk.

So each transfer that holds a lane is reviewed ten times a second. It gives the lane away, and goes
on without one, if it spent most of that time waiting for its link, and either the Director had CPU
to spare or the transfer has been slow for a while.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from convoyfl import limits

T = TypeVar("T")

_LANES = 2
_SMALL = 4 * limits.MIB  # a transfer up to this size needs no lane
_PERIOD = 0.1  # seconds between reviews
_MOSTLY = 0.8  # of its time, spent waiting for the link
_BUSY = 0.3  # of a core: a Director that works this hard is itself what its transfers wait for
_SLOW = 20  # chunks a second: below this the link is to blame, however busy the Director is


class Lane:
    """A transfer's place among the few, or with no `taken_from` the lack of one."""

    def __init__(self, taken_from: asyncio.Semaphore | None, cpu: Callable[[], float]) -> None:
        self._taken_from = taken_from
        self._cpu = cpu
        self._loop = asyncio.get_running_loop()
        self._waited = 0.0  # seconds in all, without a wait that is still going on
        self._chunks_behind = 0.0  # compared with a transfer that is just not `_SLOW`
        self._waiting_since: float | None = None
        self._review_soon()

    async def wait_for_link(self, sending_or_receiving: Awaitable[T]) -> T:
        """Await one chunk's sending or receiving, and count that time as the link's."""
        self._waiting_since = self._loop.time()
        try:
            return await sending_or_receiving
        finally:
            self._chunks_behind -= 1
            self._waited = self._waited_by(self._loop.time())
            self._waiting_since = None

    def _waited_by(self, now: float) -> float:
        return self._waited + (0 if self._waiting_since is None else now - self._waiting_since)

    def _review_soon(self) -> None:
        if self._taken_from:
            now = self._loop.time()
            self._loop.call_later(_PERIOD, self._review, now, self._waited_by(now), self._cpu())

    def _review(self, since: float, waited: float, cpu: float) -> None:
        """The arguments are the time, the waiting and the CPU time at the last review."""
        now = self._loop.time()
        elapsed = now - since
        self._chunks_behind = max(self._chunks_behind + _SLOW * elapsed, 0)
        mostly_waited = self._waited_by(now) - waited > _MOSTLY * elapsed
        is_slow = self._chunks_behind > _SLOW / 2
        has_cpu_to_spare = self._cpu() - cpu < _BUSY * elapsed
        if mostly_waited and (is_slow or has_cpu_to_spare):
            self.give_away()
        self._review_soon()

    def give_away(self) -> None:
        if self._taken_from:
            self._taken_from.release()
        self._taken_from = None


class Lanes:
    """The Director's lanes. `cpu` reads the seconds of CPU that it has used."""

    def __init__(self, cpu: Callable[[], float] = time.process_time) -> None:
        self._cpu = cpu
        self._free = asyncio.Semaphore(_LANES)

    @asynccontextmanager
    async def take(self, size: int, patience: float) -> AsyncIterator[Lane]:
        """Wait for a lane for `size` bytes. After `patience` seconds, go on without one."""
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
