"""Starts the Director: its folder, its port, and the guard in front of every call."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from grpc import aio

from convoyfl.director.event_log import EventLog
from convoyfl.director.files import RunFiles
from convoyfl.director.hub import Hub
from convoyfl.director.incoming import IncomingCall
from convoyfl.director.journal import Journal
from convoyfl.director.members import Caller, Home, Register
from convoyfl.director.site_calls import SiteCalls
from convoyfl.director.user_calls import UserCalls
from convoyfl.errors import ConvoyError
from convoyfl.node import background
from convoyfl.node.folder import doorbell, locked
from convoyfl.node.settings import DirectorSettings
from convoyfl.node.supervisor import leftovers
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.protocol.messages import Certificate, Clock
from convoyfl.text import bounded
from convoyfl.transport import calls, certificates
from convoyfl.transport.identity import Credentials, split_address
from convoyfl.transport.listening import why_not_listening
from convoyfl.transport.transfer import together
from convoyfl.version import PROTOCOL, __version__

log = logging.getLogger("convoyfl")

_read_certificate = functools.lru_cache(4096)(certificates.read)


@dataclass(frozen=True)
class DirectorPlan:
    """All that a Director is started with."""

    folder: Path
    work_root: Path
    listen: str
    trust: Home | Credentials | None  # our own authority, the operator's, or plaintext
    settings: DirectorSettings
    private: PrivateSource


async def serve(plan: DirectorPlan, on_ready: Callable[[], None]) -> None:
    """Run until cancelled. Unfinished runs go on at the next start, however this one ends."""
    with locked(plan.folder, "Director"), closing(Journal(plan.folder, is_node=True)) as journal:
        leftovers.sweep(plan.folder / "workers")
        hub = Hub(journal, RunFiles(plan.folder, plan.work_root), plan.settings, plan.private)
        event_log = EventLog()
        hub.recorder.observers.append(event_log.add)
        home = plan.trust if isinstance(plan.trust, Home) else None
        register = Register(journal, home, plan.settings.users)
        gate = Gate(hub, register)
        listening = asyncio.Event()
        server = aio.server(handlers=[gate.handlers()], options=calls.SERVER_OPTIONS)
        _listen(server, plan)
        try:
            with (
                doorbell(plan.folder, gate.members_changed),
                _monitored(plan, hub, register, listening),
            ):
                hub.recover()
                await server.start()
                log.info(f"The Director is listening on {plan.listen}.")
                listening.set()
                on_ready()
                await together(hub.keep_time(), journal.keep_scrubbing())
        finally:
            await server.stop(None)
            event_log.flush()
            await hub.close()


def _monitored(
    plan: DirectorPlan, hub: Hub, register: Register, listening: asyncio.Event
) -> AbstractContextManager[None]:
    """Serves metrics and probes while the block lasts, if the settings give a port."""
    if plan.settings.monitoring_port is None:
        return nullcontext()
    # Imported here, so that a Director without the port does not load the library.
    from convoyfl.director.metrics import DirectorMetrics
    from convoyfl.node.monitoring.metrics import node_registry
    from convoyfl.node.monitoring.port import operators_port

    registry = node_registry("director", plan.folder)
    hub.recorder.observers.append(DirectorMetrics(hub, register, registry).observe)
    return operators_port(
        plan.settings.monitoring_host,
        plan.settings.monitoring_port,
        registry,
        lambda: None if listening.is_set() else "The Director is not listening yet.",
    )


def _listen(server: aio.Server, plan: DirectorPlan) -> None:
    try:
        if plan.trust is None:
            server.add_insecure_port(plan.listen)
        else:
            server.add_secure_port(plan.listen, _server_credentials(plan.trust))
    except RuntimeError:
        cause = why_not_listening(*split_address(plan.listen), "listen")
        raise ConvoyError(f"The Director cannot listen on {plan.listen}: {cause}.") from None


def _is_due(own: Credentials) -> bool:
    """Whether to renew the Director's own certificate.

    That is also so if it was made while the clock was ahead, as it would last far too long.
    """
    subject = _read_certificate(own.certificate)
    return not subject.renew_from - certificates.LIFETIME <= datetime.now(UTC) < subject.renew_from


def _server_credentials(trust: Home | Credentials) -> grpc.ServerCredentials:
    def configuration(own: Credentials) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(own.key, own.certificate)], own.root)

    current = trust.server_credentials() if isinstance(trust, Home) else trust

    @background.vital()  # gRPC would only print the error, and go on until the certificate expires
    def renewed() -> Any:  # gRPC's stubs do not allow for None, though gRPC does
        """gRPC asks before each handshake. None keeps the certificate that it has."""
        nonlocal current
        if isinstance(trust, Home) and _is_due(current):
            current = trust.server_credentials()
            return configuration(current)
        return None

    return grpc.dynamic_ssl_server_credentials(configuration(current), renewed, True)


class Gate:
    """Checks each call's protocol, certificate and role, and turns errors into replies."""

    def __init__(self, hub: Hub, register: Register) -> None:
        self._hub = hub
        self._register = register
        self._sites = SiteCalls(hub)
        self._users = UserCalls(hub, register, self._sites)
        self._live: set[IncomingCall] = set()

    def handlers(self) -> grpc.GenericRpcHandler:
        """Each call goes to the method of its name: here, or else among the sites' or users'."""
        owners = (self, self._sites, self._users)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {}
        for call in calls.ALL:
            owner = next(each for each in owners if hasattr(each, call.name))
            handle = functools.partial(self._handle, call, getattr(owner, call.name))
            methods[call.name] = grpc.stream_stream_rpc_method_handler(handle)
        return grpc.method_handlers_generic_handler(calls.SERVICE, methods)

    def members_changed(self) -> None:
        """Read the members again, and end the calls of any who have been revoked."""
        self._register.reload()
        for incoming in list(self._live):
            try:
                self._register.confirm(incoming.caller)
            except PermissionError as error:
                incoming.end(error)

    async def enrol(self, incoming: IncomingCall) -> None:
        issued = self._register.enrol(incoming.caller, (await incoming.receive()).pem)
        log.info(f"{incoming.caller.name} has joined.")
        self.members_changed()  # an earlier key of this name is now void
        await incoming.send(Certificate(issued))

    async def renew(self, incoming: IncomingCall) -> None:
        request = await incoming.receive()
        await incoming.send(Certificate(self._register.renew(incoming.caller, request.pem)))

    async def get_time(self, incoming: IncomingCall) -> None:
        await incoming.receive()
        await incoming.send(Clock(time.time()))

    async def put_blobs(self, incoming: IncomingCall) -> None:
        calls_of_role = self._sites if incoming.caller.role == "envoy" else self._users
        await calls_of_role.put_blobs(incoming, await incoming.receive())

    async def _handle(
        self,
        call: calls.Call,
        method: Callable[[IncomingCall], Awaitable[None]],
        _: Any,
        context: Any,
    ) -> None:
        incoming = None
        try:
            incoming = IncomingCall(call, self._identify(call, context), context)
            self._live.add(incoming)
            await method(incoming)
            return
        except asyncio.CancelledError:
            if incoming is None or incoming.ended_by is None:
                raise
            error = incoming.ended_by
        except Exception as raised:
            error = raised
        finally:
            self._live.discard(incoming)
        if incoming is None:
            # gRPC's client loses our reason if the call ends while it is writing its request.
            with suppress(TimeoutError):
                await asyncio.wait_for(context.read(), 5)
        code, text = self._explain(call, incoming, error)
        context.set_code(code)
        # The text travels in a header, percent-encoded, and gRPC drops those over 8 KiB.
        context.set_details(bounded(text, 2000 if text.isascii() else 600))

    def _explain(
        self, call: calls.Call, incoming: IncomingCall | None, error: Exception
    ) -> tuple[grpc.StatusCode, str]:
        """What the caller is told. An error that was not meant for it stays in the log."""
        code = next((code for kind, code in calls.ERRORS if isinstance(error, kind)), None)
        # With an errno it is the system's, such as a disk's PermissionError, and not a refusal.
        if code is not None and not getattr(error, "errno", None):
            return code, str(error)
        log.error(f"{call.name} failed.", exc_info=error)
        text = f"The Director failed in {call.name}. Its log has the cause."
        if incoming and not background.is_stopping_for(error):
            self._hub.site_call_failed(incoming.caller.name, text)
        return grpc.StatusCode.FAILED_PRECONDITION, text

    def _identify(self, call: calls.Call, context: Any) -> Caller:
        metadata = dict(context.invocation_metadata())
        protocol = metadata.get("convoy-protocol", "unknown")[:40]
        version = metadata.get("convoy-version", "unknown")[:40]
        if protocol != str(PROTOCOL):
            raise ConvoyError(
                f"This node speaks protocol {protocol} (convoyfl {version}), and the Director "
                f"protocol {PROTOCOL} (convoyfl {__version__}). Upgrade the older of the two."
            )
        pems = context.auth_context().get("x509_pem_cert")
        subject = _read_certificate(pems[0]) if pems else None
        claimed = unquote(metadata.get("convoy-name", ""))
        return self._register.identify(subject, claimed, call.roles, version)
