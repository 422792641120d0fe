"""Sites and users reach a Director whose name only the proxy knows."""

import asyncio
import json
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
from flows.scripted import Scripted
from support import command, convoy, until, write
from support.proxy import DIRECTOR, clear_proxy_variables, running_proxy
from support.services import hold_port, running

from convoyfl import FederatedRuntime
from convoyfl.client.calls import Client, in_background
from convoyfl.director.members import Home
from convoyfl.envoy import link
from convoyfl.errors import Unreachable
from convoyfl.transport import connection
from convoyfl.transport.enrolment import join
from convoyfl.transport.identity import Identity

PASSWORD = "s3cr@t/:"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    clear_proxy_variables(monkeypatch)


@pytest.fixture
def proxy():
    with running_proxy() as proxy:
        yield proxy


@pytest.fixture(scope="module")
def director(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxied")
    with ExitStack() as stack:
        home = Home.create(folder / "director", f"{DIRECTOR}:{hold_port(stack)}")
        write(home.folder / "director.yaml", "settings: {listen_host: 127.0.0.1}")
        log = stack.enter_context((folder / "log").open("w"))
        stack.enter_context(running(command("director", "start", home.folder), stderr=log))
        until(lambda: "is listening" in (folder / "log").read_text())
        home.invite("ann", "user", folder / "invitation")
        with running_proxy() as proxy:
            in_background(join(folder / "invitation", folder / "ann", proxy=proxy.address)).result()
        yield SimpleNamespace(home=home, user=folder / "ann")


def refusal(identity, **changes):
    with pytest.raises(Unreachable) as caught:
        Client(replace(identity, **changes)).federation(patience=0)
    return caught.value


def test_a_site_joins_is_checked_and_takes_part_through_its_proxy(
    director, proxy, tmp_path, monkeypatch
):
    proxy.login = f"north:{PASSWORD}"
    site = tmp_path / "north"
    password = write(tmp_path / "password", "wrong-s3cr\n")
    write(site / "data.py", "private = {'gain': 1}")
    write(
        site / "envoy.yaml",
        f"""
        settings:
          approval: auto
          proxy: http://north@{proxy.address}
          proxy_password_file: {password}
        north: {{private_attributes: data.private}}
        """,
    )
    monkeypatch.setenv("no_proxy", ".test")  # gRPC would obey it, and the setting must win
    director.home.invite("north", "envoy", tmp_path / "invitation")
    said = convoy("join", tmp_path / "invitation", site, status=1)
    assert proxy.address in said and "407" in said and "s3cr" not in said
    write(password, f"{PASSWORD}\n")
    convoy("join", tmp_path / "invitation", site)
    found = json.loads(convoy("envoy", "check", site, "--json"))
    assert {each["verdict"] for each in found} == {"ok"} and proxy.address in found[1]["text"]

    write(password, "wrong-s3cr\n")
    said = convoy("envoy", "check", site, status=1)
    assert "407" in said and "DNS" not in said and "s3cr" not in said
    log = tmp_path / "log"
    with log.open("w") as file, running(command("envoy", "start", site), stderr=file):
        until(lambda: "407" in log.read_text())
        write(password, PASSWORD)
        until(lambda: "Connected" in log.read_text())
        monkeypatch.delenv("no_proxy")
        monkeypatch.setenv("HTTPS_PROXY", f"http://north:{PASSWORD}@{proxy.address}")
        flow = Scripted(tmp_path, {})
        flow.runtime = FederatedRuntime(identity=director.user, collaborators=["north"])
        run = flow.run(mode="async")
        run.wait(90)
    assert flow.calls("north", 1) and run.failures == []
    assert "s3cr" not in log.read_text() and set(proxy.asked_for) == {director.home.address}


@pytest.mark.parametrize(
    ("answer", "words", "lasting"),
    [
        ("HTTP/1.1 407 Who?", "answered 407 Who?. It needs a user name", True),
        ("HTTP/1.1 407 No\r\nProxy-Authenticate: NTLM", "only NTLM logins", True),
        ("HTTP/1.0 401 Unauthorized", "answered 401 Unauthorized. It needs a user name", True),
        ("HTTP/1.1 403 Forbidden", "answered 403 Forbidden. Ask its operator to allow", True),
        ("HTTP/1.1 503 Unavailable", "answered 503 Unavailable. Ask whether the Director", False),
        ("SSH-2.0-Server", "does not answer as an HTTP proxy does", False),
    ],
)
def test_an_error_names_the_proxy_and_its_answer(
    director, proxy, monkeypatch, answer, words, lasting
):
    proxy.answer = answer
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
    error = refusal(Identity.load(director.user))
    assert f"through the proxy {proxy.address} (from HTTPS_PROXY)" in str(error)
    assert words in str(error) and error.lasting == lasting


def test_a_proxy_that_is_down_is_blamed_and_not_the_director(director, stack):
    error = refusal(Identity.load(director.user), proxy=f"127.0.0.1:{hold_port(stack)}")
    assert "the proxy takes no connection" in str(error)


def test_the_directors_name_is_verified_through_a_proxy(director, proxy):
    user = Identity.load(director.user)
    error = refusal(user, proxy=proxy.address, address=user.address.replace(DIRECTOR, "other.test"))
    assert "wrong host name" in str(error)


def test_loopback_is_dialled_directly_whatever_the_variables_say(federation, proxy, monkeypatch):
    for name in "http_proxy", "https_proxy", "HTTPS_PROXY", "grpc_proxy":
        monkeypatch.setenv(name, f"http://{proxy.address}")
    assert federation.runtime().status().envoys.keys() == {"a", "b", "c"}
    assert proxy.asked_for == []


def test_an_envoy_whose_password_is_refused_tries_ever_more_rarely(director, proxy, monkeypatch):
    proxy.login = "ann:right"
    identity = replace(Identity.load(director.user), proxy=f"ann:wrong@{proxy.address}")
    paused = []

    async def note_pause(seconds):
        paused.append(seconds)
        if len(proxy.asked_for) >= 20:
            raise TimeoutError

    virtual = SimpleNamespace(**vars(asyncio) | {"sleep": note_pause})
    monkeypatch.setattr(connection, "asyncio", virtual)
    with pytest.raises(TimeoutError):
        in_background(link.Link(identity, None, None).hold()).result()
    assert sum(paused) > 120
