"""Runs coroutines one after another, so that a worker is gone before what follows it begins."""

import asyncio
from collections.abc import Awaitable, Callable

from convoyfl.node import background


class Turns:
    """A queue of work. `on_idle` is called whenever the last of it has ended."""

    def __init__(self, on_idle: Callable[[], object] = lambda: None) -> None:
        self._tasks: set[asyncio.Future[None]] = set()
        self._on_idle = on_idle

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def add(self, work: Callable[[], Awaitable[None]]) -> asyncio.Future[None]:
        """Run `work` once all that was added before has ended. If it raises, the node stops.

        Cancelling the task that is returned ends that work, and leaves the order of the rest.
        """
        earlier = set(self._tasks)

        async def in_turn() -> None:
            if earlier:
                await asyncio.wait(earlier)
            await work()

        task = background.start(in_turn())
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def wait(self) -> None:
        """Until no work is left, also of what is added meanwhile."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        """Cancel all the work, and wait until it has ended."""
        for task in self._tasks:
            task.cancel()
        await self.wait()

    def _finished(self, task: asyncio.Future[None]) -> None:
        self._tasks.remove(task)
        if not self._tasks:
            self._on_idle()
