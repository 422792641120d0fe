"""Decides whether the Director is dialled through an HTTP proxy, and through which.

Everything that dials asks `proxy_for`. gRPC is never left to decide: it reads only lower-case
variables, sends loopback to the proxy too, takes `badexample.org` for a part of `example.org`, and
cannot carry a password with an @ in it. The first of these that is not empty counts:

| where the proxy is named | it is used for                                 |
| ------------------------ | ---------------------------------------------- |
| a site's setting `proxy` | any address                                    |
| `$CONVOY_PROXY`          | any but loopback                               |
| one of `_VARIABLES`      | any but loopback and those that no_proxy lists |

The word `none` in place of a proxy means that the Director is dialled directly.

The proxy only passes bytes on (HTTP's CONNECT), so TLS still ends at the Director.
"""

import base64
import ipaddress
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from convoyfl.errors import ConvoyError
from convoyfl.transport.identity import Identity, is_loopback, join_address, split_address

# Each is read in lower case, and then in upper case.
_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy", "all_proxy")
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy")

# The password runs to the last @, so that it may hold any character. `urlsplit` would end it at a
# slash, and then quote its beginning in an error.
_URL = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?"
    r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?/?"
)


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy. As text it is its address and who named it, and never its password."""

    host: str
    port: int
    source: str  # the variable or setting that names it
    user: str = ""
    password: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"the proxy {self.address} (from {self.source})"

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def login(self) -> str:
        """The value of the header Proxy-Authorization, for a proxy that has a `user`."""
        secret = f"{self.user}:{self.password}".encode(errors="surrogateescape")
        return f"Basic {base64.b64encode(secret).decode()}"


def proxy_for(identity: Identity) -> Proxy | None:
    """The proxy through which this identity dials its Director, or None to dial directly.

    The password file is read each time, so a new password needs no restart. Raises `ConvoyError`
    if the proxy is written wrongly or that file cannot be read.
    """
    if identity.proxy:
        source, url = "the setting `proxy`", identity.proxy.strip()
    else:
        source, url = _from_environment(identity.address) or ("", "none")
    if url.lower() == "none":
        return None
    file = identity.proxy_password_file or os.environ.get("CONVOY_PROXY_PASSWORD_FILE")
    proxy = _parse(source, url, Path(file).expanduser() if file else None)
    if identity.credentials is None and not is_loopback(proxy.host):
        raise ConvoyError(f"Without TLS, {proxy} could read all. Remove it, or use certificates.")
    return proxy


def _in_use(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each of these variables that is not empty, with its value."""
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return [(name, value) for name in spellings if (value := os.environ.get(name, "").strip())]


def _from_environment(address: str) -> tuple[str, str] | None:
    """The variable that names a proxy for this address, and its value."""
    host, port = split_address(address)
    host = host.lower().rstrip(".")
    if is_loopback(host):
        return None
    if url := os.environ.get("CONVOY_PROXY", "").strip():
        return "CONVOY_PROXY", url
    exempt = " ".join(value for _, value in _in_use(_EXEMPTIONS))
    entries = re.findall(r"[^\s,;]+", exempt.lower())
    if any(_covers(entry, host, port) for entry in entries):
        return None
    for name, url in _in_use(_VARIABLES):
        # A SOCKS proxy in `all_proxy` is meant for the programs that speak SOCKS.
        if not (name.lower() == "all_proxy" and url.lower().startswith("socks")):
            return name, url
    return None


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of `no_proxy` stands for this host: *, a domain, an address or a network."""
    entry = entry.removesuffix(f":{port}") if entry.count(":") == 1 or "]" in entry else entry
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.lstrip("*").strip(".")
        return entry == "*" or host == domain or host.endswith(f".{domain}")


def _parse(source: str, url: str, password_file: Path | None) -> Proxy:
    """No error quotes the URL, since a malformed one may have its password anywhere."""
    parts = _URL.fullmatch(url)
    if parts is None or int(parts["port"] or 0) > 65535:
        raise ConvoyError(
            f"The proxy in {source} is malformed. Write http://HOST:PORT, or "
            "http://USER:PASSWORD@HOST:PORT."
        )
    scheme = (parts["scheme"] or "http").lower()
    if scheme != "http":
        raise ConvoyError(
            f"The proxy in {source} begins with {scheme}://, and only http:// proxies can be used. "
            "Give its http:// address; the traffic stays encrypted through it. To use no proxy, "
            "set CONVOY_PROXY=none."
        )
    user = unquote(parts["user"] or "")
    password = unquote(parts["password"] or "")
    if password_file:
        if not user:
            raise ConvoyError(
                f"proxy_password_file is set, but {source} names no user. Write "
                "http://USER@HOST:PORT."
            )
        password = _read_password(password_file)
    return Proxy(parts["host"].strip("[]"), int(parts["port"] or 80), source, user, password)


def _read_password(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConvoyError(f"proxy_password_file {path} cannot be read: {error.strerror}.") from None
    return data.decode(json.detect_encoding(data), "surrogateescape").strip("\r\n")
