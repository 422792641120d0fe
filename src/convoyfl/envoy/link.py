"""The Envoy's connection to the Director, for heartbeats, orders, results and output.

The Envoy always dials, so a site needs no open port. Files travel on a connection of their own
(`bulk`), so that a large transfer cannot hold a heartbeat up.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from convoyfl.errors import ConvoyError, NameInUse
from convoyfl.node import crashpoints
from convoyfl.protocol.messages import Heartbeat, Orders, Output, TaskResult, heartbeat_period
from convoyfl.transport import calls, transfer
from convoyfl.transport.connection import Backoff, Connection, Stream, connect
from convoyfl.transport.diagnosis import LoginRefused
from convoyfl.transport.identity import Identity

log = logging.getLogger("convoyfl")

_RENEWAL_CHECK = 6 * 3600.0  # seconds between looks at the certificate's expiry
_OUTPUT_BACKLOG = 1000  # messages that may wait for the link before output is dropped
_LOGIN_PAUSE = 60.0  # at most, after a proxy has refused our password
# Before it answers a new connection, the Director may wait almost this long to hear whether an
# earlier Envoy of the same name is still alive.
_ADMISSION_SECONDS = 4


class Link:
    """Keeps a connection up, and dials again whenever it breaks or falls silent.

    `heartbeat(first)` makes each heartbeat at the moment of sending, so none is ever out of date.
    `first` says that it opens a connection.
    """

    def __init__(
        self,
        identity: Identity,
        heartbeat: Callable[[bool], Heartbeat],
        on_orders: Callable[[Orders], None],
    ) -> None:
        self.lost_after = 30.0  # seconds of silence until the Director gives the site up
        self.connected = asyncio.Event()  # set once the Director has answered on this connection
        self._identity = identity
        self._heartbeat = heartbeat
        self._on_orders = on_orders
        self._beat_now = asyncio.Event()
        self._outbox: asyncio.Queue[TaskResult | Output] = asyncio.Queue()
        self._last_heard = 0.0

    def beat(self) -> None:
        """Send a heartbeat soon. Several calls in a row make only one."""
        self._beat_now.set()

    def send(self, message: TaskResult | Output) -> None:
        """Queue a message. A lost result is asked for again, but lost output is gone."""
        if isinstance(message, TaskResult) or self._outbox.qsize() < _OUTPUT_BACKLOG:
            self._outbox.put_nowait(message)

    def drop_results(self) -> None:
        """Take back the results that are still waiting for the link. Output keeps its order."""
        for _ in range(self._outbox.qsize()):
            message = self._outbox.get_nowait()
            if not isinstance(message, TaskResult):
                self._outbox.put_nowait(message)

    def note_life(self) -> None:
        """Something has come from the Director, on this connection or on the other."""
        self._last_heard = time.monotonic()

    def patience(self) -> float:
        """Seconds to bear silence: so few that a new connection is up before the site is lost."""
        return max(self.lost_after / 2, 1.0)

    def new_backoff(self) -> Backoff:
        """Pauses between tries, which stay far shorter than `lost_after`."""
        return Backoff(lambda: min(self.lost_after / 10, 1.0))

    async def hold(self) -> None:
        """Stay connected for ever. Raises only if the Director will not have this Envoy."""
        backoff = self.new_backoff()
        # Wrong passwords in quick succession would have the proxy's operator lock the account.
        after_refusal = Backoff(lambda: _LOGIN_PAUSE, first=_LOGIN_PAUSE / 32)
        last_problem = ""  # so that a long outage is logged once
        while True:
            try:
                await self._converse()
            except (PermissionError, NameInUse):
                raise
            except (ConvoyError, ValueError) as error:
                if self.connected.is_set():  # a new outage
                    backoff = self.new_backoff()
                    last_problem = ""
                if str(error) != last_problem:
                    log.warning(f"{error} Trying again.")
                last_problem = str(error)
                if isinstance(error, LoginRefused):
                    await after_refusal.pause()
            self.connected.clear()
            await backoff.pause()

    async def _converse(self) -> None:
        """One connection, from dialling until the error that ends it."""
        async with (
            connect(self._identity, self.patience()) as connection,
            connection.open(calls.GET_TASKS) as tasks,
            connection.open(calls.SEND_TASK_RESULTS) as results,
        ):
            self._last_heard = time.monotonic() + _ADMISSION_SECONDS
            await transfer.together(
                self._receive_orders(tasks),
                self._send_heartbeats(tasks, connection),
                self._send_results(results),
                self._notice_end(results),
                self._keep_certificate_fresh(connection),
            )

    async def _receive_orders(self, tasks: Stream) -> None:
        while True:
            orders: Orders = await tasks.receive(None)
            self.note_life()
            if not self.connected.is_set():
                log.info(f"Connected to the Director at {self._identity.address}.")
                self.connected.set()
            if orders.lost_after != self.lost_after:
                self.lost_after = orders.lost_after
                self.beat()  # the timer that is running may be too slow for the new limit
            self._on_orders(orders)

    async def _send_heartbeats(self, tasks: Stream, connection: Connection) -> None:
        first = True
        while True:
            self._beat_now.clear()
            sent_at = time.monotonic()
            try:
                async with asyncio.timeout(self.lost_after + _ADMISSION_SECONDS):
                    await tasks.send(self._heartbeat(first))
            except TimeoutError:
                raise connection.unreachable("it takes nothing from us") from None
            first = False
            await self._until_next_heartbeat()
            # Silence is counted only up to the last heartbeat, which has had time for its answer.
            # So a pause of this process is not blamed on the Director.
            if sent_at - self._last_heard > self.patience():
                raise connection.unreachable("it has fallen silent")

    async def _until_next_heartbeat(self) -> None:
        timer = asyncio.get_running_loop().call_later(heartbeat_period(self.lost_after), self.beat)
        await self._beat_now.wait()
        timer.cancel()

    async def _send_results(self, results: Stream) -> None:
        await self.connected.wait()  # not before the Director has accepted this Envoy
        while True:
            message = await self._outbox.get()
            await results.send(message)
            if isinstance(message, TaskResult):
                crashpoints.reach("envoy.after_send")

    async def _notice_end(self, results: Stream) -> None:
        """The Director sends nothing on this stream, but only a reader learns that it has ended."""
        await results.receive(None)

    async def _keep_certificate_fresh(self, connection: Connection) -> None:
        await self.connected.wait()
        while True:
            await connection.renew_certificate()
            await asyncio.sleep(_RENEWAL_CHECK)
