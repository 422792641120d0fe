"""Finds out why a connection failed. gRPC's own texts are long and change between releases."""

import socket
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

from convoyfl.errors import Unreachable
from convoyfl.transport import certificates
from convoyfl.transport.dialling import LOGIN_REFUSED, ProxyFault, open_socket
from convoyfl.transport.identity import Credentials, Identity, split_address
from convoyfl.transport.proxy import Proxy

# OpenSSL's reasons for refusing a certificate.
_NOT_YET_VALID = 9
_EXPIRED = 10
_WRONG_HOST = 62
_WRONG_ADDRESS = 64


class LoginRefused(Unreachable):
    """The proxy does not take our user name and password."""


def diagnose(identity: Identity, proxy: Proxy | None, timeout: float) -> Unreachable:
    """Try the connection once more, step by step. Blocks for up to a few times `timeout`."""
    try:
        return unreachable(identity, proxy, *_cause(identity, proxy, timeout))
    except ProxyFault as fault:
        if fault.status in LOGIN_REFUSED:
            return LoginRefused(_sentence(identity, proxy, str(fault)), lasting=True)
        return unreachable(identity, proxy, str(fault), fault.status == HTTPStatus.FORBIDDEN)


def unreachable(
    identity: Identity, proxy: Proxy | None, cause: str, lasting: bool = False
) -> Unreachable:
    return Unreachable(_sentence(identity, proxy, cause), lasting)


def _sentence(identity: Identity, proxy: Proxy | None, cause: str) -> str:
    way = f" through {proxy}" if proxy else ""
    return f"The Director at {identity.address} cannot be reached{way}: {cause}."


def _cause(identity: Identity, proxy: Proxy | None, timeout: float) -> tuple[str, bool]:
    """The cause, and whether it is lasting, so that trying again is unlikely to help."""
    host, _ = split_address(identity.address)
    credentials = identity.credentials
    if credentials:
        expiry = certificates.read(credentials.certificate).expires
        if expiry < datetime.now(UTC):
            cure = "Ask the Director's operator for a new invitation"
            return f"our own certificate expired on {expiry:%Y-%m-%d %H:%M} UTC. {cure}", True
    try:
        with open_socket(identity.address, proxy, timeout) as connection:
            if credentials:
                return _handshake(connection, host, credentials, proxy)
        return "the connection broke. If the Director uses TLS, give certificates", False
    except socket.gaierror:
        return f"the host name {host} was not found", False
    except ConnectionRefusedError:
        return "the connection was refused, so it is not running there", False
    except TimeoutError:
        return "it does not answer", False
    except OSError as error:
        return f"the connection broke ({error.strerror or type(error).__name__})", False


def _handshake(
    connection: socket.socket, host: str, credentials: Credentials, proxy: Proxy | None
) -> tuple[str, bool]:
    """As `_cause`, for a port that takes connections."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=credentials.root.decode("ascii", "ignore"))
    context.set_alpn_protocols(["h2"])
    with tempfile.TemporaryDirectory() as folder:  # the ssl module reads keys only from files
        path = Path(folder, "own.pem")
        path.write_bytes(credentials.certificate + b"\n" + credentials.key)
        context.load_cert_chain(path)
    try:
        with (
            context.wrap_socket(connection, server_hostname=host) as secured,
            suppress(TimeoutError),
        ):
            secured.recv(1)  # in TLS 1.3 a refusal of our certificate comes only now
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in (_WRONG_HOST, _WRONG_ADDRESS):
            return (
                f"wrong host name, as its certificate is not for {host}. Use the name in it",
                True,
            )
        if error.verify_code == _EXPIRED:
            return "its certificate has expired, or this machine's clock is wrong", True
        if error.verify_code == _NOT_YET_VALID:
            return "its certificate is not valid yet. Check this machine's clock", True
        cause = "wrong CA, as its certificate was not signed by the authority that we trust"
        if proxy:
            cause += f". If the proxy inspects TLS, ask its operator to exempt {host}"
        return cause, True
    except ssl.SSLError as error:
        if "UNKNOWN_CA" in (error.reason or "") or "CERTIFICATE" in (error.reason or ""):
            return "it refused our certificate, which has expired or is from the wrong CA", True
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return "what listens there does not speak TLS", True
    if not certificates.is_signed_by(credentials.certificate, credentials.root):
        return "our own certificate is from the wrong CA", True
    return "the connection broke", False
