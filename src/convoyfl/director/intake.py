"""Takes uploads, and shares out how far they may run ahead of the Director's disk.

gRPC holds in memory all that has arrived and that we have yet to take. So an upload may send only
up to an *allowance*, which we raise as we take its chunks.
"""

import time
from collections.abc import Callable

from convoyfl import limits
from convoyfl.director.incoming import IncomingCall
from convoyfl.director.lanes import Lane
from convoyfl.disk.blobs import BlobFolder
from convoyfl.protocol.messages import Blob, Wanted, heartbeat_period
from convoyfl.transport.transfer import ALLOWANCE, UPLOAD_DONE, receive_files

_AHEAD = 32 * limits.MIB  # for all uploads together
_LEAST_SHARE = limits.MIB
_MOST_SHARE = limits.UPLOAD_WINDOW_BYTES


class Intake:
    """All the uploads that are under way."""

    def __init__(self) -> None:
        self._uploads = 0

    def _share(self) -> int:
        """How far each may run ahead just now."""
        return min(max(_AHEAD // self._uploads, _LEAST_SHARE), _MOST_SHARE)

    async def accept(
        self,
        incoming: IncomingCall,
        folder: BlobFolder,
        blobs: dict[str, Blob],
        silence: float,
        on_chunk: Callable[[], None] = lambda: None,
        lane: Lane | None = None,
    ) -> None:
        """The Director's side of `transfer.upload`. Afterwards the folder has all the blobs."""
        wanted = folder.wanted(blobs.values())
        allowed = 0
        received = 0
        reported_at = time.monotonic()

        async def next_chunk() -> bytes:
            nonlocal allowed, received, reported_at
            # Twice as long, so that the sender gives up first, and tries smaller chunks.
            arrival = incoming.receive_bytes(2 * silence)
            data = await (lane.wait_for_link(arrival) if lane else arrival)
            on_chunk()
            received += len(data)
            is_running_low = allowed - received <= 0.75 * self._share()
            # A report is also the sender's sign that we are alive.
            is_due = time.monotonic() - reported_at > heartbeat_period(silence)
            if is_running_low or is_due:
                allowed = max(allowed, received + self._share())
                reported_at = time.monotonic()
                await incoming.send_bytes(ALLOWANCE % allowed)
            return data

        self._uploads += 1
        try:
            allowed = self._share()
            await incoming.send(Wanted(wanted, allowed))
            await receive_files(
                folder,
                blobs,
                wanted,
                next_chunk,
                to_keep=True,
                batch_bytes=lambda: self._share() // 2,
            )
        finally:
            self._uploads -= 1
        await incoming.send_bytes(UPLOAD_DONE)
