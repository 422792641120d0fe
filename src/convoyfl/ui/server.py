"""The dashboard's server. It listens on loopback, and calls the Director as the user.

Every path starts with a secret token. A cookie would not do, since browsers send those to every
port of localhost, and so to other users' servers.
"""

import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import parse_qsl, quote, unquote

from convoyfl.client.calls import Client
from convoyfl.errors import ConvoyError, UnknownRun, Unreachable
from convoyfl.ui import pages
from convoyfl.ui.feed import Feed

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# The status that answers an error. The first match decides.
_STATUS = [
    (Unreachable, HTTPStatus.SERVICE_UNAVAILABLE),
    (UnknownRun, HTTPStatus.NOT_FOUND),
    (PermissionError, HTTPStatus.FORBIDDEN),
    (Exception, HTTPStatus.CONFLICT),
]


class Dashboard(ThreadingHTTPServer):
    """Serves the pages at `url`. Whoever has that address acts as the client's user."""

    # On Windows this would let two servers share a port, and so the requests that hold the token.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, client: Client, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise ConvoyError(
                f"The dashboard cannot listen on port {port}: {error.strerror}. Give another."
            ) from None
        self.client = client
        self.feed = Feed(client, patience=0)  # the page itself tries again, and says so meanwhile
        self.token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_port}/{self.token}/"

    def server_bind(self) -> None:
        """Without the search for this machine's name, which can take half a minute on macOS."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


class _Handler(BaseHTTPRequestHandler):
    """One request: GET shows a page, and POST stops or resumes a run."""

    server: Dashboard
    timeout = 30

    def do_GET(self) -> None:
        self._guarded(self._show)

    def do_POST(self) -> None:
        self._guarded(self._act)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, as each path holds the token."""

    def _guarded(self, answer: Callable[[list[str], dict[str, str]], None]) -> None:
        """Call `answer` with the route and the query, if the request has the token."""
        path, _, query = self.path.partition("?")
        token, *route = path.removeprefix("/").split("/")
        # Any other host is a web page that has pointed its own name at this machine (DNS
        # rebinding). Any port will do, so that an SSH tunnel works.
        is_local = self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")
        if not (is_local and secrets.compare_digest(token.encode(), self.server.token.encode())):
            refusal = "Open the address that `convoy ui` printed. It is new at each start.\n"
            self._send(HTTPStatus.FORBIDDEN, refusal, "text/plain")
            return
        try:
            answer([unquote(each) for each in route], dict(parse_qsl(query)))
        except (ConvoyError, PermissionError, ValueError) as error:
            status = next(status for kind, status in _STATUS if isinstance(error, kind))
            self._send(status, pages.problem(str(error), keeps_trying=self.command == "GET"))

    # Every page is one level below the token, so that the same relative links serve them all.

    def _show(self, route: list[str], query: dict[str, str]) -> None:
        match route:
            case []:
                self._send(HTTPStatus.SEE_OTHER, "", Location=f"/{self.server.token}/")
            case [""]:
                self._send(HTTPStatus.OK, pages.overview(*self.server.feed.federation(), query))
            case ["live.js"]:
                self._send(HTTPStatus.OK, pages.static("live.js"), "text/javascript")
            case [run]:
                with self.server.feed.run(run) as (info, history):
                    page = pages.run(info, history, query)
                self._send(HTTPStatus.OK, page)
            case _:
                self._send(HTTPStatus.NOT_FOUND, "There is no such page.\n", "text/plain")

    def _act(self, route: list[str], query: dict[str, str]) -> None:
        client = self.server.client
        match route, query.get("do"):
            case [run], "stop":
                client.stop(run)
            case [run], "resume":
                client.resume(run)
            case _:
                self._send(HTTPStatus.NOT_FOUND, "There is no such action.\n", "text/plain")
                return
        self._send(HTTPStatus.SEE_OTHER, "", Location=f"/{self.server.token}/{quote(run)}")

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/html", **more: str) -> None:
        """Answer with a text of this media type. `more` are further headers."""
        body = text.encode()
        more |= {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        with suppress(ConnectionError):  # the reader has gone to another page
            self.send_response(status)
            for name, value in (_HEADERS | more).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
