"""A connection to the Director, as Envoys and users make it."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
import msgspec
from grpc import aio

from convoyfl import limits
from convoyfl.disk.files import write_private
from convoyfl.errors import ConvoyError, Unreachable
from convoyfl.protocol.messages import Certificate, encode
from convoyfl.text import duration, printable
from convoyfl.transport import calls, certificates
from convoyfl.transport.calls import Call
from convoyfl.transport.diagnosis import diagnose, unreachable
from convoyfl.transport.dialling import open_channel
from convoyfl.transport.identity import CERTIFICATE, Credentials, Identity
from convoyfl.transport.proxy import Proxy, proxy_for
from convoyfl.version import PROTOCOL, __version__

T = TypeVar("T")

_TOO_LARGE = "A message to or from the Director is over the limit of 64 MiB."
_ON_ITS_WAY = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)


class Backoff:
    """Pauses that double up to a cap, with jitter so that sites do not return all at once."""

    def __init__(self, cap: Callable[[], float], first: float = 0.1) -> None:
        self._cap = cap
        self._next = first / 2

    async def pause(self) -> None:
        self._next = min(self._next * 2, self._cap())
        await asyncio.sleep(self._next * random.SystemRandom().uniform(0.5, 1))


class Stream:
    """One call. Every call is a stream in both directions; a simple one has one message in each.

    If the Director refuses the call, each method raises what it raised (see `calls.ERRORS`). A
    broken or silent connection raises `Unreachable`.
    """

    def __init__(
        self, call: Call, rpc: "aio.StreamStreamCall[bytes, bytes]", connection: "Connection"
    ) -> None:
        self._call = call
        self._rpc = rpc
        self._connection = connection

    async def send(self, message: object) -> None:
        data = encode(message)
        if len(data) > limits.MESSAGE_BYTES:
            raise ValueError(_TOO_LARGE)
        await self.send_bytes(data)

    async def send_bytes(self, data: bytes) -> None:
        try:
            await self._rpc.write(data)
        except (aio.AioRpcError, asyncio.InvalidStateError):
            raise await self._why_ended() from None

    async def receive(self, timeout: float | None) -> Any:
        """The next message, of the type that `calls` gives."""
        try:
            return self._call.read_reply(await self.receive_bytes(timeout))
        except msgspec.DecodeError as error:
            raise ConvoyError(
                f"The Director's reply to {self._call.name} is malformed: {error}"
            ) from None

    async def receive_bytes(self, timeout: float | None) -> bytes:
        try:
            async with asyncio.timeout(timeout):
                data = await self._rpc.read()
        except TimeoutError:
            raise self._connection.unreachable(
                f"it was silent for {duration(timeout or 0)}"
            ) from None
        except aio.AioRpcError:
            data = aio.EOF
        if not isinstance(data, bytes):
            raise await self._why_ended()
        return data

    async def _why_ended(self) -> Exception:
        code = await self._rpc.code()
        details = printable(await self._rpc.details() or "")
        for kind, known in calls.ERRORS:
            if code is known:
                return kind(details)
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
            return ValueError(_TOO_LARGE)
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return ConvoyError(
                f"What listens at {self._connection.identity.address} is no Director."
            )
        return self._connection.unreachable("the connection broke")


class Connection:
    """Carries any number of calls at once. Get one from `connect`."""

    def __init__(self, identity: Identity, proxy: Proxy | None, channel: aio.Channel) -> None:
        self.identity = identity
        self._proxy = proxy
        self._channel = channel
        self._metadata = (
            ("convoy-protocol", str(PROTOCOL)),
            ("convoy-version", __version__),
            ("convoy-name", quote(identity.name)),
        )

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[Stream]:
        """Begin a call. It is cancelled on leaving the block."""
        rpc: Any = self._channel.stream_stream(call.path)(metadata=self._metadata)
        try:
            yield Stream(call, rpc, self)
        finally:
            rpc.cancel()

    async def ask(self, call: Call, request: object, timeout: float | None = 60) -> Any:
        """Make a call of one request and one reply."""
        async with self.open(call) as stream:
            await stream.send(request)
            return await stream.receive(timeout)

    def unreachable(self, cause: str) -> Unreachable:
        return unreachable(self.identity, self._proxy, cause)

    async def renew_certificate(self) -> None:
        """Get a fresh certificate once half of this one's life has passed."""
        identity = self.identity
        old = identity.credentials
        if identity.folder is None or old is None:
            return  # our own authority did not issue it
        current = certificates.read(old.certificate)
        if current.renew_from >= datetime.now(UTC):
            return
        request = Certificate(certificates.signing_request(old.key))
        new = (await self.ask(calls.RENEW, request)).pem
        if certificates.read(new).expires < current.expires:
            return  # the Director's clock is far behind, and this one may have expired already
        identity.credentials = Credentials(old.root, old.key, new)
        with suppress(OSError):  # a read-only folder: this process still has the new one
            write_private(identity.folder / CERTIFICATE, new)


@asynccontextmanager
async def connect(identity: Identity, timeout: float) -> AsyncIterator[Connection]:
    """A new connection. Raises `Unreachable`, naming the cause, rather than trying again."""
    proxy = proxy_for(identity)
    channel = open_channel(identity, proxy)
    try:
        connection = Connection(identity, proxy, channel)
        try:
            async with asyncio.timeout(timeout):
                while (state := channel.get_state(try_to_connect=True)) in _ON_ITS_WAY:
                    await channel.wait_for_state_change(state)
        except TimeoutError:
            raise connection.unreachable("it does not answer") from None
        if state is not grpc.ChannelConnectivity.READY:
            # A proxy may take seconds to answer, as it looks up names and checks passwords.
            patience = min(timeout, 5 if proxy else 1)
            raise await asyncio.to_thread(diagnose, identity, proxy, patience)
        yield connection
    finally:
        await channel.close()


async def persist(
    identity: Identity,
    work: Callable[[Connection], Awaitable[T]],
    patience: float | None,
    notify: Callable[[str], None] | None = None,
    has_connected: bool = False,
) -> T:
    """Try `work`, which must be harmless to repeat, for `patience` seconds or for ever.

    A lasting cause, such as a wrong certificate, is raised at once unless `has_connected`.
    """
    backoff = Backoff(lambda: 0.5)
    started = time.monotonic()
    told = False  # whether `notify` knows that the Director is away
    while True:
        try:
            async with connect(identity, patience or 10) as connection:
                if told and notify:
                    notify("The Director is back.")
                told = False
                await connection.renew_certificate()
                return await work(connection)
        except Unreachable as error:
            out_of_time = patience is not None and time.monotonic() - started >= patience
            if out_of_time or (error.lasting and not has_connected):
                raise
            if notify and not told:
                notify(f"{error} Trying again until it is back; a stored run is not lost.")
            told = True
        await backoff.pause()
