"""One call, from the Director's side."""

import asyncio
from typing import Any

import msgspec
from grpc import aio

from convoyfl.director.members import Caller
from convoyfl.errors import Unreachable
from convoyfl.protocol.messages import encode
from convoyfl.transport.calls import Call


class IncomingCall:
    """The messages of one call. A broken or silent connection raises `Unreachable`."""

    def __init__(
        self, call: Call, caller: Caller, context: "aio.ServicerContext[bytes, bytes]"
    ) -> None:
        self.call = call
        self.caller = caller
        self.ended_by: Exception | None = None  # see `end`
        self._context = context
        self._task = asyncio.current_task()

    async def receive(self, timeout: float | None = 600) -> Any:
        """The next message, of the type that `calls` gives. Any other raises `ValueError`."""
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
        except Exception:  # as in `send_bytes`
            raise Unreachable("The connection broke.") from None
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
