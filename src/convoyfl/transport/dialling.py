"""Dials the Director, directly or through a proxy: with gRPC, or with a plain socket.

The two stand side by side because they must take the same way. gRPC carries the calls, and the
socket is for finding out what is wrong when it cannot.
"""

import http.client
import socket
from http import HTTPStatus

import grpc
from grpc import aio

from convoyfl.text import one_line
from convoyfl.transport import calls
from convoyfl.transport.identity import Identity, join_address, split_address
from convoyfl.transport.proxy import Proxy

# For a wrong password the standard has the first, and Tinyproxy answers the second.
LOGIN_REFUSED = (HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, HTTPStatus.UNAUTHORIZED)


class ProxyFault(Exception):
    """A proxy gave no way through. The text is a cause and its cure, with no full stop.

    `status` is the proxy's answer in HTTP, or None if it gave none.
    """

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def open_channel(identity: Identity, proxy: Proxy | None) -> aio.Channel:
    """A channel to the Director, which dials when it is first used."""
    target = identity.address
    options: list[tuple[str, int | str]] = [*calls.CLIENT_OPTIONS, ("grpc.enable_http_proxy", 0)]
    if proxy:
        # What gRPC would set by itself, had it chosen this proxy. Its option `grpc.http_proxy`
        # would not do, as gRPC then still has its own say on `no_proxy`.
        director = _in_ascii(identity.address)
        target = f"dns:///{proxy.address}"
        options.append(("grpc.http_connect_server", director))
        options.append(("grpc.default_authority", director))  # the name that TLS verifies
        if proxy.user:
            options.append(("grpc.http_connect_headers", f"Proxy-Authorization:{proxy.login}"))
    if own := identity.credentials:
        secrets = grpc.ssl_channel_credentials(own.root, own.key, own.certificate)
        return aio.secure_channel(target, secrets, options)
    return aio.insecure_channel(target, options)


def open_socket(address: str, proxy: Proxy | None, timeout: float) -> socket.socket:
    """A TCP connection to HOST:PORT. Raises `ProxyFault` with a proxy, and else `OSError`."""
    if proxy is None:
        return socket.create_connection(split_address(address), timeout)
    try:
        connection = socket.create_connection((proxy.host, proxy.port), timeout)
    except (socket.gaierror, UnicodeError):
        raise ProxyFault("the proxy's name was not found. Check its spelling") from None
    except OSError as error:
        cause = error.strerror or error
        raise ProxyFault(
            f"the proxy takes no connection ({cause}). Check its address and port"
        ) from None
    try:
        _ask_for_tunnel(connection, address, proxy)
    except BaseException:
        connection.close()
        raise
    return connection


def _ask_for_tunnel(connection: socket.socket, address: str, proxy: Proxy) -> None:
    director = _in_ascii(address)
    request = f"CONNECT {director} HTTP/1.0\r\nHost: {director}\r\n"
    if proxy.user:
        request += f"Proxy-Authorization: {proxy.login}\r\n"
    with http.client.HTTPResponse(connection, method="CONNECT") as answer:
        try:
            connection.sendall(f"{request}\r\n".encode())
            answer.begin()
        except TimeoutError:
            raise ProxyFault(
                "the proxy does not answer. Ask whether it can reach the Director"
            ) from None
        except (OSError, http.client.HTTPException):
            raise ProxyFault(
                "what listens there does not answer as an HTTP proxy does. Check its port"
            ) from None
        if not 200 <= answer.status < 300:
            said = one_line(f"{answer.status} {answer.reason[:80]}".strip())
            cure = _cure(answer, address, proxy)
            raise ProxyFault(f"the proxy answered {said}. {cure}", answer.status)


def _cure(answer: http.client.HTTPResponse, address: str, proxy: Proxy) -> str:
    if answer.status in LOGIN_REFUSED:
        logins = answer.getheader("Proxy-Authenticate", "Basic")
        if "basic" not in logins.lower():
            return (
                f"It takes only {one_line(logins[:80])} logins. Ask its operator to allow Basic "
                "authentication, or go through a local proxy that logs in for you"
            )
        if proxy.user:
            return f"Check the user name {proxy.user!r} and its password"
        return (
            "It needs a user name and a password. Write http://USER@HOST:PORT, and name a file "
            "with the password in proxy_password_file or CONVOY_PROXY_PASSWORD_FILE"
        )
    if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return (
            "Ask whether the Director is running. If it is inside your network, add "
            f"{split_address(address)[0]} to NO_PROXY, or set CONVOY_PROXY=none"
        )
    return f"Ask its operator to allow CONNECT to {address}; many proxies allow only port 443"


def _in_ascii(address: str) -> str:
    host, port = split_address(address)
    return join_address(host.encode("idna").decode(), port)
