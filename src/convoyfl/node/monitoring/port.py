"""Serves /metrics, /healthz and /readyz."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from convoyfl.errors import ConvoyError
from convoyfl.transport.identity import join_address
from convoyfl.transport.listening import cause_and_cure

log = logging.getLogger("convoyfl")

_STUCK_AFTER = 5.0


@contextmanager
def operators_port(
    host: str, port: int, registry: CollectorRegistry, why_not_ready: Callable[[], str | None]
) -> Iterator[None]:
    """Listen for as long as the block lasts.

    Each answer is made on the node's event loop. So it sees no half-made decision, and a node
    whose loop is stuck is not called healthy.
    """
    loop = asyncio.get_running_loop()

    async def answer(path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(registry)
        if path == "/readyz" and (reason := why_not_ready()):
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}\n".encode()
        if path in ("/healthz", "/readyz"):
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"This port has /metrics, /healthz and /readyz.\n"

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            future = asyncio.run_coroutine_threadsafe(answer(self.path.partition("?")[0]), loop)
            try:
                status, body = future.result(_STUCK_AFTER)
            except TimeoutError:
                status, body = HTTPStatus.SERVICE_UNAVAILABLE, b"The node's event loop is stuck.\n"
            except Exception:
                log.exception("The monitoring port could not answer.")
                status, body = HTTPStatus.INTERNAL_SERVER_ERROR, b"The node's log has the cause.\n"
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds, and would drown the node's own log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        cause = cause_and_cure(error, port, "monitoring")
        raise ConvoyError(
            f"The monitoring port cannot listen on {join_address(host, port)}: {cause}."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        log.info(f"Metrics and health are at http://{join_address(host, server.server_port)}/")
        try:
            yield
        finally:
            server.shutdown()
