"""Tells the Director how busy this machine is."""

import asyncio
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from convoyfl.protocol.messages import Heartbeat, Load

_PERIOD = 3.0


def _read_load() -> Load | None:
    """The load is only shown, so a kernel that does not tell it must not cost the Envoy."""
    try:
        readings = psutil.cpu_percent(), psutil.virtual_memory().percent
        return Load(*(min(max(round(each), 0), 100) for each in readings))
    except Exception:
        return None


class LoadMeter:
    """Samples on a timer of its own, so that quick rounds neither measure nor carry the load."""

    def __init__(self, heartbeat: Callable[[bool], Heartbeat]) -> None:
        self._heartbeat = heartbeat
        self._unsent: Load | None = None

    async def keep_sampling(self) -> None:
        _read_load()  # each reading covers the time since the one before
        while True:
            await asyncio.sleep(_PERIOD)
            self._unsent = _read_load()

    def heartbeat(self, first: bool) -> Heartbeat:
        load, self._unsent = self._unsent, None
        return replace(self._heartbeat(first), load=load) if load else self._heartbeat(first)
