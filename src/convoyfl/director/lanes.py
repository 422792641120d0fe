"""Lets a few large transfers run at a time, so that the Director's memory does not grow with them.

A transfer that is faster than the Director fills gRPC's buffers, tens of megabytes each. One that
is slower fills nothing and must not hold the others up, so it soon gives its lane away.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from convoyfl import limits

_LANES = 2
_SMALL = 4 * limits.MIB
_FAST = 30e6  # bytes a second
_GRACE = 0.25


class Lanes:
    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_LANES)

    @asynccontextmanager
    async def take(self, size: int, patience: float) -> AsyncIterator[Callable[[int], None]]:
        """Gives a function to tell of bytes moved. After `patience` seconds it goes on laneless."""
        loop, held = asyncio.get_running_loop(), False
        if size > _SMALL:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    held = await self._free.acquire()
        due = loop.time() + _GRACE

        def moved(count: int) -> None:
            nonlocal due
            due += count / _FAST

        def check(finished: bool = False) -> None:
            nonlocal held
            if held and (finished or loop.time() >= due):
                held = False
                self._free.release()
            elif held:
                loop.call_later(_GRACE, check)

        check()
        try:
            yield moved
        finally:
            check(finished=True)
