"""Tells the Director how busy this machine is."""

import asyncio
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from convoyfl.messages import Heartbeat, Load

_PERIOD = 3.0


class LoadMeter:
    """Samples on a timer of its own, so that quick rounds neither measure nor carry the load."""

    def __init__(self, heartbeat: Callable[[bool], Heartbeat]) -> None:
        self._heartbeat = heartbeat
        self._unsent: Load | None = None

    async def keep_sampling(self) -> None:
        psutil.cpu_percent()  # each reading covers the time since the one before
        while True:
            await asyncio.sleep(_PERIOD)
            self._unsent = Load(round(psutil.cpu_percent()), round(psutil.virtual_memory().percent))

    def heartbeat(self, first: bool) -> Heartbeat:
        load, self._unsent = self._unsent, None
        return replace(self._heartbeat(first), load=load) if load else self._heartbeat(first)
