"""The Director's side of bulk transfers, in bounded memory however many there are.

Two things bound it, and the calls see neither:

- `Intake` tells each upload how far it may run ahead of the disk.
- `Lanes` lets only a few large transfers of sites run at a time. That covers downloads too, and
  with many sites it makes rounds quicker.
"""

from collections.abc import Callable
from pathlib import Path

from convoyfl.director.incoming import IncomingCall
from convoyfl.director.intake import Intake
from convoyfl.director.lanes import Lanes
from convoyfl.disk.blobs import BlobFolder
from convoyfl.protocol.messages import Blob
from convoyfl.transport.transfer import read_chunks

_USER_SILENCE = 60.0


class Transfers:
    """In each method, `silence` is the time after which the site takes a transfer for stalled.

    A transfer waits for its turn for half of that at most. `on_chunk` is called after each chunk,
    and may raise to end the transfer.
    """

    def __init__(self) -> None:
        self._intake = Intake()
        self._lanes = Lanes()

    async def send_to_site(
        self,
        incoming: IncomingCall,
        files: list[tuple[Path, int, int]],
        chunk: int,
        silence: float,
        on_chunk: Callable[[], None],
    ) -> None:
        """Send the bytes of each (path, start, end)."""
        size = sum(end - start for _, start, end in files)
        async with self._lanes.take(size, silence / 2) as lane:
            async for data in read_chunks(files, chunk):
                await lane.wait_for_link(incoming.send_bytes(data))
                on_chunk()

    async def receive_from_site(
        self,
        incoming: IncomingCall,
        folder: BlobFolder,
        blobs: dict[str, Blob],
        silence: float,
        on_turn: Callable[[], None],
        on_chunk: Callable[[], None],
    ) -> None:
        """`on_turn` is called once the wait is over, before anything is written. It may raise."""
        size = sum(blob.size for blob in blobs.values())
        async with self._lanes.take(size, silence / 2) as lane:
            on_turn()
            await self._intake.accept(incoming, folder, blobs, silence, on_chunk, lane)

    async def receive_from_user(
        self, incoming: IncomingCall, folder: BlobFolder, blobs: dict[str, Blob]
    ) -> None:
        """Users upload seldom, and somebody is waiting, so this takes no turn."""
        await self._intake.accept(incoming, folder, blobs, _USER_SILENCE)
