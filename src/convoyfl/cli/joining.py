"""`convoy join`, with which a site or a user turns an invitation into an identity."""

import asyncio
import hashlib
from argparse import Namespace
from pathlib import Path

from convoyfl.disk.files import write_private
from convoyfl.errors import Unreachable
from convoyfl.text import printable
from convoyfl.transport import enrolment
from convoyfl.transport.identity import CARD

# In DIR: the fingerprint of the invitation that it joined with.
_USED_INVITATION = "invitation.sha256"


def join(options: Namespace) -> None:
    had_joined = (options.dir / CARD).exists()
    may_stay = options.if_new and had_joined
    used = options.dir / _USED_INVITATION
    if may_stay and not _is_new(options.file, used):
        print(f"{options.dir} has already joined.")
        return
    proxy, password_file = _proxy_settings(options)
    try:
        card = asyncio.run(
            enrolment.join(
                options.file, options.dir, proxy=proxy, proxy_password_file=password_file
            )
        )
    except (PermissionError, Unreachable) as error:
        if not may_stay:
            raise
        # A spent invitation, or a Director that is away, must not keep a member from starting.
        print(printable(f"{options.dir} keeps the identity that it has. {error}"))
        return
    write_private(used, _fingerprint(options.file) or b"")
    if had_joined:
        print(f"The new key replaces the one that {options.dir} had, and every copy of that.")
    if card.role == "envoy":
        print(f"Joined as the site {card.name}. Start it: convoy envoy start {options.dir}")
    else:
        folder = options.dir.as_posix()  # in Python's text, Windows's backslashes would be escapes
        print(f'Joined as {card.name}. Use it: FederatedRuntime(identity="{folder}")')


def _proxy_settings(options: Namespace) -> tuple[str | None, str | None]:
    """`proxy` and `proxy_password_file`, if the site has its settings already."""
    path = options.config or options.dir / "envoy.yaml"
    if not (options.config or path.exists()):
        return None, None
    from convoyfl.node.settings import ConfigFile, EnvoySettings  # only a site gets here

    settings = ConfigFile(path).settings(EnvoySettings)
    return settings.proxy, settings.proxy_password_file


def _is_new(invitation: Path, used: Path) -> bool:
    """Whether there is an invitation, and it is not the one that the folder joined with."""
    fingerprint = _fingerprint(invitation)
    if fingerprint is None:
        return False
    return not used.exists() or used.read_bytes() != fingerprint


def _fingerprint(path: Path) -> bytes | None:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode() if path.is_file() else None
