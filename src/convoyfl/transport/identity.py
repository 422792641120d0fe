"""Who a site or user is, and where its Director listens."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from convoyfl.errors import ConvoyError
from convoyfl.transport import certificates

# The files of an identity's folder.
ROOT = "ca.pem"
KEY = "key.pem"
CERTIFICATE = "certificate.pem"
CARD = "identity.json"
AUTHORITY_KEY = "authority-key.pem"  # only a Director's folder has it


class Card(Struct, frozen=True):
    """What identity.json holds: the Director's address, and this member's name and role."""

    address: str
    name: str
    role: str


class InvitationFile(Struct, frozen=True):
    """Holds a short-lived certificate whose one use is to ask for a lasting one."""

    card: Card
    root: str
    key: str
    certificate: str


@dataclass(frozen=True)
class Credentials:
    """All that mutual TLS needs, as PEM: the authority's certificate, our key and ours."""

    root: bytes
    key: bytes
    certificate: bytes

    @classmethod
    def read(cls, root: Path, key: Path, certificate: Path) -> "Credentials":
        """Raises `ConvoyError` if a file is unreadable or malformed, or the key is another's."""
        try:
            found = cls(root.read_bytes(), key.read_bytes(), certificate.read_bytes())
            certificates.read(found.root)
            certificates.read(found.certificate)
            matches = certificates.belongs_to(found.certificate, found.key)
        except OSError as error:
            raise ConvoyError(f"{error.filename} cannot be read: {error.strerror}.") from None
        except certificates.MALFORMED:
            raise ConvoyError(
                f"{root} and {certificate} must be PEM certificates, and {key} a PEM key with no "
                "password. One of them is not."
            ) from None
        if not matches:
            raise ConvoyError(f"{key} is not the key of {certificate}. Give a matching pair.")
        return found


@dataclass
class Identity:
    """All that a site or user needs to connect. Plaintext is refused beyond loopback."""

    address: str
    name: str
    credentials: Credentials | None  # None for plaintext
    folder: Path | None = None  # where a renewed certificate goes, if our own authority issued it
    role: str = ""
    # A site's settings of these names. The first may hold a password.
    proxy: str | None = field(default=None, repr=False)
    proxy_password_file: str | None = None

    def __post_init__(self) -> None:
        host, _ = split_address(self.address)
        if self.credentials is None:
            require_loopback(host)

    @classmethod
    def load(cls, folder: Path) -> "Identity":
        """Read a folder that `convoy join` made. Raises `ConvoyError` if it is not a sound one."""
        folder = folder.expanduser().absolute()
        try:
            card = msgspec.json.decode((folder / CARD).read_bytes(), type=Card)
        except (OSError, msgspec.DecodeError):
            raise ConvoyError(
                f"{folder} holds no identity. Ask the Director's operator for an invitation, and "
                f"run: convoy join INVITATION {folder}"
            ) from None
        credentials = Credentials.read(folder / ROOT, folder / KEY, folder / CERTIFICATE)
        if (name := certificates.read(credentials.certificate).name) != card.name:
            raise ConvoyError(
                f"{folder} is damaged: {CARD} names {card.name!r}, and {CERTIFICATE} {name!r}. "
                "Restore it from a copy, or join again with a new invitation."
            )
        return cls(card.address, card.name, credentials, folder, card.role)


def split_address(address: str) -> tuple[str, int]:
    """The host and port of HOST:PORT. An IPv6 host is given in brackets, and returned without."""
    host, _, port = address.rpartition(":")
    bare = host.strip("[]")
    lacks_brackets = ":" in host and bare == host
    is_host = bool(bare) and "/" not in host and not lacks_brackets
    is_port = port.isdecimal() and int(port) <= 65535
    if not (is_host and is_port):
        raise ValueError(f"An address is HOST:PORT, such as fl.example.org:50051, not {address!r}.")
    return bare, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_loopback(host: str) -> None:
    if not is_loopback(host):
        raise ValueError(
            f"Without TLS anyone who can reach {host} could read the models and run code at the "
            "sites, so that is allowed only on localhost. Use certificates: `convoy director "
            "init` makes them."
        )
