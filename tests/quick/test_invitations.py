"""An invitation survives the mail, and writing or using one destroys nothing."""

import asyncio
import json
import quopri
import re
import textwrap
from contextlib import closing
from email.message import EmailMessage

import msgspec
import pytest
from support import write

from convoyfl.director.members import Caller, Home, Register, open_journal, revoke
from convoyfl.errors import ConvoyError
from convoyfl.transport import certificates
from convoyfl.transport.enrolment import join
from convoyfl.transport.invitation import read_invitation

NAME = "St Mary Z\xfcrich"


@pytest.fixture
def home(tmp_path):
    return Home.create(tmp_path / "director", "localhost:1")


@pytest.fixture
def invitation(home, tmp_path):
    home.invite(NAME, "envoy", tmp_path / "invitation")
    return tmp_path / "invitation"


def enrol(home, invitation):
    subject = certificates.read(read_invitation(invitation).certificate.encode())
    request = certificates.signing_request(certificates.new_key())
    with closing(open_journal(home.folder)) as journal:
        Register(journal, home, None).enrol(Caller(subject.name, "invited", subject, ""), request)


def cut(text, width):
    return "\n".join(re.findall(f".{{1,{width}}}", text))


def letter(text):
    return f'Hello {{name}},\n\nsave {{"this"}}:\n\n{text}\nRegards\n-- \nIT | Z\xfcrich {{\n'


def mail(text, **options):
    message = EmailMessage()
    message["Subject"] = "Your invitation"
    message.set_content(letter(text), **options)
    return bytes(message)


WAYS = {
    "unchanged": str.encode,
    "wrapped at words": lambda text: textwrap.fill(text, 20, break_long_words=False).encode(),
    "cut at 72": lambda text: cut(text, 72).encode(),
    "cut anywhere": lambda text: cut(text, 1).encode(),
    "quoted twice": lambda text: textwrap.indent(cut(letter(text), 70), "> > ").encode(),
    "repeated in a reply": lambda text: (text + textwrap.indent(text, ">")).encode(),
    "in a code block": lambda text: f"```json\n{text}```".encode(),
    "with sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    "typographic": lambda text: re.sub(r'"(.*?)"', "\u201c\\1\u201d", text).encode(),
    "with hard spaces": lambda text: text.replace(" ", "\xa0").encode("cp1252"),
    "with a link": lambda text: text.replace(':1"', ':1<http://localhost:1>"').encode(),
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "from Notepad": lambda text: letter(text).replace("\n", "\r\n").encode("utf-16"),
    "in a code page": lambda text: letter(text.replace("\\u00fc", "\xfc")).encode("cp1252"),
    "a mail's source": lambda text: quopri.encodestring(text.encode()),
    "a saved mail": lambda text: mail(text, cte="quoted-printable"),
    "a saved mail in base64": lambda text: mail(text, cte="base64"),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_invitation_arrives_as_it_was_written(invitation, way):
    text = invitation.read_text()
    invitation.write_bytes(WAYS[way](text))
    assert msgspec.to_builtins(read_invitation(invitation)) == json.loads(text)


def test_an_invitation_that_has_lost_any_line_is_refused(invitation):
    lines = cut("".join(invitation.read_text().split("\n")), 72).split("\n")
    for lost in range(len(lines)):
        invitation.write_text("\n".join(lines[:lost] + lines[lost + 1 :]))
        with pytest.raises(ConvoyError, match="a part of it is lost"):
            read_invitation(invitation)


def test_two_invitations_in_one_mail_are_not_chosen_between(home, invitation, tmp_path):
    home.invite("south", "envoy", tmp_path / "other")
    invitation.write_text(invitation.read_text() + (tmp_path / "other").read_text())
    with pytest.raises(ConvoyError, match=f"2 invitations \\({NAME}, south\\)"):
        read_invitation(invitation)


def test_inviting_a_member_again_warns_that_its_key_is_at_stake(home, invitation):
    enrol(home, invitation)
    (warning,) = home.invite(NAME, "envoy", invitation)
    assert "already enrolled" in warning and "replaces its key" in warning
    revoke(home.folder, NAME)
    assert home.invite(NAME, "envoy", invitation) == []


def test_an_invitation_overwrites_no_other_file_and_voids_nothing_then(home, invitation):
    key = home.folder / "authority-key.pem"
    before = key.read_bytes()
    for out in key, home.folder:
        with pytest.raises(ConvoyError, match="already exists"):
            home.invite(NAME, "envoy", out)
    assert key.read_bytes() == before
    enrol(home, invitation)


def test_one_file_serves_for_many_invitations_and_no_unused_one_is_lost(home, invitation, tmp_path):
    (warning,) = home.invite("south", "envoy", invitation)
    (kept,) = tmp_path.glob("invitation.*")
    assert str(kept) in warning and read_invitation(kept).card.name == NAME
    enrol(home, invitation)
    assert home.invite("west", "envoy", invitation) == []
    assert home.invite("east", "envoy", write(tmp_path / "empty", "")) == []


def test_a_name_that_differs_only_in_case_is_refused(home, invitation, tmp_path):
    def refused():
        with pytest.raises(ConvoyError, match=f"differs only in case from '{NAME}'"):
            home.invite(NAME.upper(), "envoy", tmp_path / "other")

    refused()
    enrol(home, invitation)
    refused()
    revoke(home.folder, NAME)
    assert home.invite(NAME.upper(), "envoy", tmp_path / "other") == []


def test_so_is_one_that_comes_without_an_invitation(home):
    with closing(open_journal(home.folder)) as journal:
        register = Register(journal, None, None)
        register.identify(None, "user", ("user",), "")
        register.identify(None, "User", ("envoy",), "")
        with pytest.raises(PermissionError, match="differs only in case from 'User'"):
            register.identify(None, "USER", ("envoy",), "")
        assert register.sites() == ["User"]


@pytest.mark.parametrize("name", ["key.pem", "ca.pem", "certificate.pem"])
def test_joining_overwrites_nobodys_key(invitation, tmp_path, name):
    theirs = write(tmp_path / "certificates" / name, "precious")
    with pytest.raises(ConvoyError, match=f"would overwrite {name}"):
        asyncio.run(join(invitation, theirs.parent))
    assert list(theirs.parent.iterdir()) == [theirs] and theirs.read_text() == "precious"
