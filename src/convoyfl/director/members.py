"""Who belongs to the federation: the Director's authority, its invitations and its register."""

import json
import shlex
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from convoyfl.director.journal import Journal
from convoyfl.director.records import INVITATIONS, MEMBERS, Invited, Membership
from convoyfl.disk.files import make_private, write_private
from convoyfl.errors import ConvoyError
from convoyfl.node.folder import operator_name, ring
from convoyfl.protocol.names import check_name, lookalike
from convoyfl.text import nearest
from convoyfl.transport import certificates
from convoyfl.transport.certificates import Authority, Subject
from convoyfl.transport.identity import (
    AUTHORITY_KEY,
    CARD,
    ROOT,
    Card,
    Credentials,
    InvitationFile,
    split_address,
)

INVITATION_HOURS = 72.0

_ADDRESS = "address"


@dataclass(frozen=True)
class Home:
    """A folder that `convoy director init` has made."""

    folder: Path
    address: str
    authority: Authority

    @staticmethod
    def is_at(folder: Path) -> bool:
        return (folder / _ADDRESS).exists()

    @classmethod
    def create(cls, folder: Path, address: str) -> "Home":
        """Make a certificate authority and a journal. A folder that is set up is refused."""
        host, _ = split_address(address)
        if host in ("0.0.0.0", "::"):
            raise ValueError(f"--address is what sites will dial, so give a name and not {host}.")
        if cls.is_at(folder) or (folder / CARD).exists():
            raise ConvoyError(f"{folder} is already set up, and was left as it is. Use another.")
        authority = Authority.create()
        Journal(make_private(folder)).close()  # first, as it refuses a folder that has lost its own
        write_private(folder / AUTHORITY_KEY, authority.key)
        write_private(folder / ROOT, authority.certificate)
        write_private(folder / _ADDRESS, f"{address}\n".encode())
        return cls(folder, address, authority)

    @classmethod
    def open(cls, folder: Path) -> "Home":
        try:
            address = (folder / _ADDRESS).read_text().strip()
            authority = Authority(
                (folder / ROOT).read_bytes(), (folder / AUTHORITY_KEY).read_bytes()
            )
        except FileNotFoundError:
            raise ConvoyError(
                f"{folder} is not a Director's folder. Make one with: "
                f"convoy director init {folder} --address HOST:PORT"
            ) from None
        if not authority.is_sound():
            raise ConvoyError(
                f"{folder / ROOT} or {folder / AUTHORITY_KEY} is damaged. Restore both from a copy."
            )
        return cls(folder, address, authority)

    def server_credentials(self) -> Credentials:
        """A new key and certificate for the Director itself. They are never written to disk."""
        key = certificates.new_key()
        host, _ = split_address(self.address)
        request = certificates.signing_request(key)
        certificate = self.authority.issue(request, "director", "director", host=host)
        return Credentials(self.authority.certificate, key, certificate)

    def invite(self, name: str, role: str, out: Path, hours: float = INVITATION_HOURS) -> list[str]:
        """Write a file with which `name` can enrol, once, within `hours`.

        Returns what the operator should know before sending it. Raises `ConvoyError`, and changes
        nothing, if `out` is some other file or the name could be taken for another member's.
        """
        check_name(name)
        if not 0 < hours <= 24 * 365:
            raise ValueError(f"An invitation lasts from a moment to a year, not {hours} hours.")
        key = certificates.new_key()
        request = certificates.signing_request(key)
        certificate = self.authority.issue(request, name, "invited", timedelta(hours=hours))
        parts = (pem.decode() for pem in (self.authority.certificate, key, certificate))
        invitation = InvitationFile(Card(self.address, name, role), *parts)
        with closing(Journal(self.folder)) as journal, journal.transaction():
            held = journal.get(MEMBERS, name)
            if held and not held.revoked and (held.role == "envoy") != (role == "envoy"):
                raise ConvoyError(f"{name} is enrolled as {held.role}. Choose another name.")
            unused = [each for each in journal.all(INVITATIONS).values() if each.used_by is None]
            roles = {each.name: each.role for each in unused} | _roles(journal.all(MEMBERS))
            if clash := _clash(name, role, roles):
                raise ConvoyError(clash)
            warnings = self._make_way(journal, name, out)
            if held and not held.revoked:
                warnings.append(
                    f"{name} is already enrolled. Whoever joins with this invitation replaces its "
                    f"key, and the present {name} is shut out at that moment. If you meant a new "
                    f"member, delete {out} and invite another name."
                )
            # Only a name's latest invitation is good.
            for old_key, old in _invitations_of(journal, name).items():
                if old.used_by is None:
                    journal.remove(INVITATIONS, old_key)
                    warnings.append(f"This replaces the earlier, unused invitation of {name}.")
            journal.put(INVITATIONS, Invited(name, role), certificates.read(certificate).key)
            journal.audit(operator_name(), "invited", f"{name} as {role}")
            # In ASCII, which every mail program leaves as it is.
            text = json.dumps(msgspec.to_builtins(invitation), indent=2)
            write_private(out, f"{text}\n".encode())
        return warnings

    def _make_way(self, journal: Journal, name: str, out: Path) -> list[str]:
        """See that writing to `out` loses nothing, and say what was done to that end.

        Scripts write one invitation after another to the same file, so one that somebody may still
        need is moved aside and not refused.
        """
        if not out.exists() or (out.is_file() and out.stat().st_size == 0):
            return []
        try:
            content = out.read_bytes() if out.is_file() else b""
            old = msgspec.json.decode(content, type=InvitationFile)
            subject = certificates.read(old.certificate.encode())
        except certificates.MALFORMED:
            raise ConvoyError(
                f"{out} already exists and is no invitation, so it was not overwritten. Give "
                "another --out."
            ) from None
        if old.root.encode() == self.authority.certificate:
            invited = journal.get(INVITATIONS, subject.key)
            if invited is None or invited.used_by or invited.name == name:
                return []
        aside = out.with_name(f"{out.name}.{subject.key[:8]}")
        out.replace(aside)
        return [f"{out} already held an invitation for {subject.name}, which is kept as {aside}."]


def _roles(members: dict[str, Membership]) -> dict[str, str]:
    return {name: each.role for name, each in members.items() if not each.revoked}


def _clash(name: str, role: str, roles: dict[str, str]) -> str | None:
    """Why a new site's name is too like another site's, or a new user's like another user's."""
    peers = (other for other, its in roles.items() if (its == "envoy") == (role == "envoy"))
    if name in roles or not (other := lookalike(name, peers)):
        return None
    return (
        f"The name {name!r} differs only in case from {other!r}, which is taken. Write {other!r} "
        "if that is who you mean, and else choose another name. If that one was a slip, the "
        f"Director's operator frees it with: convoy director revoke DIR {shlex.quote(other)}"
    )


def revoke(folder: Path, name: str) -> None:
    """Shut a member out, and void its invitations. A running Director ends its calls at once."""
    with closing(open_journal(folder)) as journal, journal.transaction():
        member = journal.get(MEMBERS, name)
        invitations = _invitations_of(journal, name)
        if not (member or invitations):
            names = list(journal.all(MEMBERS))
            raise ConvoyError(f"Nobody named {name!r} is enrolled.{nearest(name, names)}")
        if member:
            member.revoked = True
            journal.put(MEMBERS, member, name)
        for key in invitations:
            journal.remove(INVITATIONS, key)
        journal.audit(operator_name(), "revoked", name)
    ring(folder)


def _invitations_of(journal: Journal, name: str) -> dict[str, Invited]:
    return {key: each for key, each in journal.all(INVITATIONS).items() if each.name == name}


def open_journal(folder: Path) -> Journal:
    if not (folder / "journal.sqlite").exists():
        Home.open(folder)  # raises the error that says how to set a folder up
    return Journal(folder)


@dataclass(frozen=True)
class Caller:
    """Who a call is from. `subject` is its certificate's, and None over plaintext."""

    name: str
    role: str
    subject: Subject | None
    version: str


class Register:
    """Decides who a call is from, and whether they may make it.

    With no `home`, certificates are from the operator's own authority, or absent. They then name no
    role, and a name keeps the role in which it first calls.
    """

    def __init__(self, journal: Journal, home: Home | None, users: list[str] | None) -> None:
        self.home = home
        self._journal = journal
        self._users = users
        self.reload()

    def reload(self) -> None:
        self._members: dict[str, Membership] = self._journal.all(MEMBERS)

    def sites(self) -> list[str]:
        members = self._members.items()
        return sorted(name for name, each in members if each.role == "envoy" and not each.revoked)

    def identify(
        self, subject: Subject | None, claimed: str, roles: tuple[str, ...], version: str
    ) -> Caller:
        """Raises PermissionError unless the caller is a member in one of `roles`."""
        if self.home and subject:
            caller = Caller(subject.name, subject.role, subject, version)
        else:
            caller = self._first_come(subject, claimed, roles, version)
        self.confirm(caller)
        if caller.role not in roles:
            raise PermissionError(
                f"{caller.name} has the role {caller.role!r}, and this needs {roles[0]!r}. Use an "
                f"identity that was invited with --role {roles[0]}."
            )
        return caller

    def confirm(self, caller: Caller) -> None:
        """Raise unless the caller still belongs. A connection can outlive its certificate."""
        if caller.subject and caller.subject.expires < datetime.now(UTC):
            raise PermissionError(
                f"The certificate of {caller.name} has expired. Ask for a new invitation."
            )
        if caller.role == "invited":
            return
        member = self._members.get(caller.name)
        if (
            member is None
            or member.revoked
            or member.role != caller.role
            or (member.key and caller.subject and member.key != caller.subject.key)
        ):
            raise PermissionError(
                f"This certificate of {caller.name} has been revoked or replaced. Ask the "
                "Director's operator for a new invitation."
            )
        if caller.role == "user" and self._users is not None and caller.name not in self._users:
            raise PermissionError(f"{caller.name} is not in the Director's `users` setting.")

    def enrol(self, caller: Caller, request: bytes) -> bytes:
        """Use up the caller's invitation, and return a certificate for the key in `request`."""
        assert self.home and caller.subject
        with self._journal.transaction():
            invited = self._journal.get(INVITATIONS, caller.subject.key)
            if invited is None:
                raise PermissionError(
                    "This invitation was withdrawn or replaced. Ask for a new one."
                )
            certificate = self.home.authority.issue(request, caller.name, invited.role)
            key = certificates.read(certificate).key
            if invited.used_by not in (None, key):  # the same key means that our reply was lost
                raise PermissionError("This invitation has already been used. Ask for a new one.")
            if invited.used_by is None:
                invited.used_by = key
                self._journal.put(INVITATIONS, invited, caller.subject.key)
                self._add(caller.name, invited.role, key)
        return certificate

    def renew(self, caller: Caller, request: bytes) -> bytes:
        if self.home is None or caller.subject is None:
            raise ConvoyError("This Director has no authority of its own to renew certificates.")
        certificate = self.home.authority.issue(request, caller.name, caller.role)
        if certificates.read(certificate).key != caller.subject.key:
            raise PermissionError("A certificate is renewed only for its own key.")
        return certificate

    def _first_come(
        self, subject: Subject | None, claimed: str, roles: tuple[str, ...], version: str
    ) -> Caller:
        """Identify a caller that we did not invite, and enrol it if its name is new."""
        name = claimed
        if subject:
            # A certificate for "host.example.org" also stands for the name "host".
            full_names = (subject.name, *subject.other_names)
            held = {*full_names, *(each.partition(".")[0] for each in full_names)}
            name = claimed or subject.name
            if name not in held:
                raise PermissionError(
                    f"The certificate is for {subject.name!r}, not {claimed!r}. Use that name."
                )
            others = map(self._members.get, held)
            if "envoy" not in roles and any(each and each.role == "envoy" for each in others):
                raise PermissionError(f"The certificate of {subject.name} belongs to a site.")
        if name not in self._members:
            if len(roles) > 2:  # a call that sites and users share says nothing about the role
                roles = ("user",)
            if roles[0] == "invited":
                raise PermissionError("This Director issues no certificates.")
            if clash := _clash(check_name(name), roles[0], _roles(self._members)):
                raise PermissionError(clash)
            self._add(name, roles[0], None)
        return Caller(name, self._members[name].role, subject, version)

    def _add(self, name: str, role: str, key: str | None) -> None:
        with self._journal.transaction():
            self._journal.put(MEMBERS, Membership(role, key), name)
            self._journal.audit(name, "joined", f"as {role}")
        self._members[name] = Membership(role, key)
