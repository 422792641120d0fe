"""Reads an invitation, also after it has been through mail, a chat or an editor.

It is written as JSON. On its way it may be wrapped at any column, quoted, given typographic
quotation marks, put between a greeting and a signature, and saved in another encoding. None of its
parts needs a space or a quoting mark, so all of those are dropped. Its certificate then shows that
it came through whole, and has the name as it was.
"""

import email
import json
import quopri
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from convoyfl.errors import ConvoyError
from convoyfl.transport import certificates
from convoyfl.transport.identity import Card, InvitationFile, split_address

_QUOTATION_MARKS = re.compile("[\u201c-\u201f]")
_QUOTING = re.compile(r"^[\s>|]+", re.MULTILINE)
# Spaces, and characters that are invisible or could not be decoded.
_ADDED = re.compile("[\\s\xad\u200b-\u200f\u2060\ufeff\ufffd]")
_LINK = re.compile(r'<(https?|mailto):[^">]*>?')  # which mail puts after a host's name
_PEM_MARK = re.compile(r"(?<=-----)(BEGIN|END)(PRIVATE)?(?=(CERTIFICATE|KEY)-----)")


def read_invitation(path: Path) -> InvitationFile:
    """Raises `ConvoyError` unless the file holds exactly one invitation, and all of it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConvoyError(f"{path} cannot be read: {error.strerror}.") from None
    found = {}  # by key, since a reply may quote the same one twice
    for text in _readings(content):
        for each in _within(text):
            found[certificates.read(each.certificate.encode()).key] = each
    if not found:
        raise ConvoyError(
            f"{path} is not an invitation as `convoy director invite` wrote it, or a part of it "
            "is lost. Save all from the first { to the last } as plain text, or ask for the file "
            "again, as an attachment."
        )
    if len(found) > 1:
        names = ", ".join(each.card.name for each in found.values())
        raise ConvoyError(
            f"{path} holds {len(found)} invitations ({names}). Keep only your newest in it."
        )
    (invitation,) = found.values()
    return invitation


def _readings(content: bytes) -> Iterator[str]:
    """The file as a mail's source, as it is, and as each part of a saved mail. The best is last."""
    parts = (part.get_payload(decode=True) for part in email.message_from_bytes(content).walk())
    for data in (quopri.decodestring(content), content, *parts):
        if isinstance(data, bytes):
            yield data.decode(json.detect_encoding(data), "replace")


def _within(text: str) -> Iterator[InvitationFile]:
    text = _LINK.sub("", _ADDED.sub("", _QUOTING.sub("", text)))
    text = _QUOTATION_MARKS.sub('"', text)
    for start in re.finditer(r'\{"', text):
        with suppress(*certificates.MALFORMED):
            value, _ = json.JSONDecoder().raw_decode(text, start.start())
            yield _mended(msgspec.convert(value, InvitationFile))


def _mended(bare: InvitationFile) -> InvitationFile:
    """With its spaces put back. Raises one of `MALFORMED` if its parts do not fit together."""

    def spaced(pem: str) -> str:
        return _PEM_MARK.sub(lambda mark: f"{mark[1]} {'PRIVATE ' if mark[2] else ''}", pem)

    root, key, certificate = map(spaced, (bare.root, bare.key, bare.certificate))
    own = certificate.encode()
    if not (
        certificates.belongs_to(own, key.encode()) and certificates.is_signed_by(own, root.encode())
    ):
        raise ValueError("The invitation's parts do not fit together.")
    split_address(bare.card.address)
    card = Card(bare.card.address, certificates.read(own).name, bare.card.role)
    return InvitationFile(card, root, key, certificate)
