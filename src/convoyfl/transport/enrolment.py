"""Turns an invitation into an identity."""

from pathlib import Path

import msgspec

from convoyfl.disk.files import make_private, write_private
from convoyfl.errors import ConvoyError
from convoyfl.protocol.messages import Certificate
from convoyfl.text import listing
from convoyfl.transport import calls, certificates
from convoyfl.transport.connection import persist
from convoyfl.transport.identity import (
    AUTHORITY_KEY,
    CARD,
    CERTIFICATE,
    KEY,
    ROOT,
    Card,
    Credentials,
    Identity,
)
from convoyfl.transport.invitation import read_invitation


async def join(
    invitation_path: Path,
    folder: Path,
    patience: float = 15,
    proxy: str | None = None,
    proxy_password_file: str | None = None,
) -> Card:
    """Make `folder` the identity that the invitation offers, and return its card.

    The key is made in the folder and never leaves it. This is safe to repeat after a lost reply.
    """
    invitation = read_invitation(invitation_path)
    card = invitation.card
    root = invitation.root.encode()
    _require_free(folder, card.name, root)
    make_private(folder)
    # An identity that is being replaced stays whole until the Director has accepted the new key.
    next_key = folder / f"next-{KEY}"
    if not next_key.exists():
        write_private(next_key, certificates.new_key())
    request = Certificate(certificates.signing_request(next_key.read_bytes()))
    borrowed = Credentials(root, invitation.key.encode(), invitation.certificate.encode())
    identity = Identity(
        card.address, card.name, borrowed, proxy=proxy, proxy_password_file=proxy_password_file
    )
    issued = await persist(identity, lambda link: link.ask(calls.ENROL, request), patience)
    write_private(folder / ROOT, root)
    write_private(folder / CERTIFICATE, issued.pem)
    next_key.replace(folder / KEY)
    write_private(folder / CARD, msgspec.json.format(msgspec.json.encode(card)))
    return card


def _require_free(folder: Path, name: str, root: bytes) -> None:
    """Raise unless joining overwrites nothing but this same member's files."""
    if (folder / AUTHORITY_KEY).exists():
        raise ConvoyError(f"{folder} belongs to a Director. Join with a folder of your own.")
    if (folder / CARD).exists():
        current = Identity.load(folder)
        if current.name != name or (folder / ROOT).read_bytes() != root:
            raise ConvoyError(
                f"{folder} already holds the identity of {current.name}. Use another."
            )
        return
    taken = [file for file in (ROOT, CERTIFICATE, KEY) if (folder / file).exists()]
    # A join that was cut short has left this federation's root, which it writes first.
    if taken and not (ROOT in taken and (folder / ROOT).read_bytes() == root):
        raise ConvoyError(
            f"Joining would overwrite {listing(taken)} in {folder}, so nothing was done. Join with "
            "a new folder; the invitation is still good."
        )
