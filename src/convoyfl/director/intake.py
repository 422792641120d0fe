"""Takes uploads, and shares out how far they may run ahead of the Director's disk."""

import time
from collections.abc import Callable

from convoyfl import limits
from convoyfl.director.exchange import Exchange
from convoyfl.director.lanes import Lane
from convoyfl.disk.blobs import BlobFolder
from convoyfl.protocol.messages import Blob, Wanted, heartbeat_period
from convoyfl.transport.transfer import receive_files

_AHEAD = 32 * limits.MIB  # for all uploads together: gRPC holds in memory what we have yet to take
_LEAST, _MOST = limits.MIB, limits.UPLOAD_WINDOW_BYTES


class Intake:
    def __init__(self) -> None:
        self._uploads = 0

    def _share(self) -> int:
        return min(max(_AHEAD // self._uploads, _LEAST), _MOST)

    async def accept(
        self,
        exchange: Exchange,
        folder: BlobFolder,
        blobs: dict[str, Blob],
        silence: float,
        on_chunk: Callable[[], None] = lambda: None,
        lane: Lane | None = None,
    ) -> None:
        """The Director's side of `transfer.upload`."""
        wanted, received, reported = folder.wanted(blobs.values()), 0, time.monotonic()
        allowed = 0

        async def next_chunk() -> bytes:
            nonlocal allowed, received, reported
            arrival = exchange.receive_bytes(2 * silence)
            data = await (lane.wait_for_link(arrival) if lane else arrival)
            on_chunk()
            received += len(data)
            is_due = time.monotonic() - reported > heartbeat_period(silence)
            if is_due or allowed - received <= 0.75 * self._share():
                allowed, reported = max(allowed, received + self._share()), time.monotonic()
                await exchange.send_bytes(b".%d" % allowed)
            return data

        self._uploads += 1
        try:
            allowed = self._share()
            await exchange.send(Wanted(wanted, allowed))
            await receive_files(folder, blobs, wanted, next_chunk, True, lambda: self._share() // 2)
        finally:
            self._uploads -= 1
        await exchange.send_bytes(b"!")
