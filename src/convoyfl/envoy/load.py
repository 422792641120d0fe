"""Measures how busy this machine is, for the Director to show."""

import asyncio

import psutil

from convoyfl.protocol.messages import Load

_PERIOD = 3.0


class LoadMeter:
    """Samples on a timer of its own, so that quick rounds neither measure nor carry the load."""

    def __init__(self) -> None:
        self._unsent: Load | None = None

    async def keep_sampling(self) -> None:
        _read_load()  # each reading covers the time since the one before
        while True:
            await asyncio.sleep(_PERIOD)
            self._unsent = _read_load()

    def take(self) -> Load | None:
        """The latest sample, unless it has been taken before."""
        load = self._unsent
        self._unsent = None
        return load


def _read_load() -> Load | None:
    """The load is only shown, so a kernel that does not tell it must not stop the Envoy."""
    try:
        cpu = _whole_percent(psutil.cpu_percent())
        memory = _whole_percent(psutil.virtual_memory().percent)
    except Exception:
        return None
    return Load(cpu, memory)


def _whole_percent(reading: float) -> int:
    """Within 0 to 100, since the Director refuses a heartbeat with any other."""
    return min(max(round(reading), 0), 100)
