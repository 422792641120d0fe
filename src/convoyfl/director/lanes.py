"""Lets a few large transfers run at a time, so that the Director's memory does not grow with them.

A transfer that is faster than the Director fills gRPC's buffers, tens of megabytes each. One that
mostly waits for its link fills nothing and must not hold the others up, so it soon gives its lane
away. No speed in bytes a second could tell them apart: a distant site may outrun a slow disk.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from convoyfl import limits

T = TypeVar("T")

_LANES = 2
_SMALL = 4 * limits.MIB
_GRACE = 0.1
_WAIT_PER_WORK = 4  # seconds that a lane's holder may wait for its link, for each of our own work


class Lane:
    """A transfer's place among the few, or with no `taken_from` the lack of one."""

    def __init__(self, taken_from: asyncio.Semaphore | None = None) -> None:
        self._taken_from = taken_from
        self._loop = asyncio.get_running_loop()
        self._credit = _GRACE
        self._working_since = self._loop.time()

    async def wait_for_link(self, sending_or_receiving: Awaitable[T]) -> T:
        if self._taken_from is None:
            return await sending_or_receiving
        now = self._loop.time()
        due = now + self._credit + _WAIT_PER_WORK * (now - self._working_since)
        timer = self._loop.call_at(due, self.give_away)
        try:
            return await sending_or_receiving
        finally:
            timer.cancel()
            self._working_since = self._loop.time()
            self._credit = due - self._working_since

    def give_away(self) -> None:
        if self._taken_from:
            self._taken_from.release()
        self._taken_from = None


class Lanes:
    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_LANES)

    @asynccontextmanager
    async def take(self, size: int, patience: float) -> AsyncIterator[Lane]:
        """After `patience` seconds the transfer goes on without one."""
        held = False
        if size > _SMALL:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    held = await self._free.acquire()
        lane = Lane(self._free if held else None)
        try:
            yield lane
        finally:
            lane.give_away()
