"""One call, from the Director's side."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec

from convoyfl.director.lanes import Lane
from convoyfl.director.members import Caller
from convoyfl.errors import Unreachable
from convoyfl.messages import Blob, Wanted, encode, heartbeat_period
from convoyfl.store.blobs import BlobFolder
from convoyfl.transport.calls import Call
from convoyfl.transport.transfer import receive_files


class Exchange:
    def __init__(self, call: Call, caller: Caller, context: Any) -> None:
        self.call = call
        self.caller = caller
        self.ended_by: Exception | None = None
        self._context = context
        self._task = asyncio.current_task()

    async def receive(self, timeout: float | None = 600) -> Any:
        try:
            return self.call.read_request(await self.receive_bytes(timeout))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"The {self.call.name} request is not valid: {error}") from None

    async def receive_bytes(self, timeout: float | None) -> bytes:
        try:
            async with asyncio.timeout(timeout):
                data = await self._context.read()
        except TimeoutError:
            data = None
        if not isinstance(data, bytes):
            raise Unreachable("The connection fell silent.")
        return data

    async def send(self, message: object) -> None:
        await self.send_bytes(encode(message))

    async def send_bytes(self, data: bytes) -> None:
        try:
            await self._context.write(data)
        except Exception:  # gRPC has no public type for a write to a call that has gone
            raise Unreachable("The connection broke.") from None

    def end(self, error: Exception) -> None:
        """End the call from outside it, and tell the caller why."""
        if self._task and self.ended_by is None:
            self.ended_by = error
            self._task.cancel()


async def accept_upload(
    exchange: Exchange,
    folder: BlobFolder,
    blobs: dict[str, Blob],
    silence: float,
    on_chunk: Callable[[], None] = lambda: None,
    lane: Lane | None = None,
) -> None:
    """The Director's side of `transfer.upload`."""
    wanted = folder.wanted(blobs.values())
    await exchange.send(Wanted(wanted))
    reported = time.monotonic()

    async def next_chunk() -> bytes:
        nonlocal reported
        arrival = exchange.receive_bytes(2 * silence)
        data = await (lane.wait_for_link(arrival) if lane else arrival)
        on_chunk()
        if time.monotonic() - reported > heartbeat_period(silence):
            reported = time.monotonic()
            await exchange.send_bytes(b".")
        return data

    await receive_files(folder, blobs, wanted, next_chunk, to_keep=True)
    await exchange.send_bytes(b"!")
