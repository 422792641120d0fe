"""Who may join, and who may do what."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import grpc
import msgspec
import pytest
from flows.scripted import Scripted
from support import (
    convoy,
    convoy_json,
    is_alive,
    start,
    until,
)

from convoyfl import ConvoyError, FederatedRuntime, Policy, limits
from convoyfl.client.calls import in_background
from convoyfl.director.members import Home
from convoyfl.errors import Unreachable
from convoyfl.protocol import messages as m
from convoyfl.protocol.reports import RunQuery
from convoyfl.transport import calls, certificates, connection
from convoyfl.transport.identity import Credentials, Identity


def ask(identity, call, request):
    async def once():
        async with connection.connect(identity, 10) as link:
            return await link.ask(call, request)

    return in_background(once()).result()


def invitation_identity(path):
    content = json.loads(path.read_text())
    credentials = Credentials(*(content[key].encode() for key in ("root", "key", "certificate")))
    return Identity(content["card"]["address"], content["card"]["name"], credentials)


def invite(federation, name, out, *options):
    convoy("director", "invite", federation.director.folder, name, "--out", out, *options)
    return out


def reissue(federation, folder, lifetime):
    identity = Identity.load(folder)
    request = certificates.signing_request(identity.credentials.key)
    authority = Home.open(federation.director.folder).authority
    (folder / "certificate.pem").write_bytes(
        authority.issue(request, identity.name, identity.role, lifetime)
    )


def test_every_call_refuses_every_wrong_role(federation, tmp_path):
    identities = {
        "envoy": Identity.load(federation.envoys["a"].folder),
        "user": Identity.load(federation.identity),
        "admin": Identity.load(federation.add_user("boss", "admin")),
        "invited": invitation_identity(invite(federation, "guest", tmp_path / "invitation")),
    }
    site_calls = {"get_tasks", "send_task_results", "get_experiment", "get_blobs", "get_time"}
    for call in calls.ALL:
        if call.name in ("put_blobs", "renew"):
            wrong = ["invited"]
        elif call.name == "enrol":
            wrong = ["envoy", "user", "admin"]
        else:
            wrong = (
                ["invited", "user", "admin"] if call.name in site_calls else ["invited", "envoy"]
            )
        for role in wrong:
            with pytest.raises(PermissionError, match="has the role"):
                ask(identities[role], call, m.Empty())


def test_a_site_cannot_submit(federation, tmp_path):
    with pytest.raises(PermissionError, match="--role user"):
        start(federation, Scripted(tmp_path), identity=federation.envoys["a"].folder)


def test_a_site_cannot_touch_anothers_task_or_what_its_own_does_not_name(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "hold"}, rounds=1)
    flow._secret = bytes(range(256)) * 10_000
    run = start(federation, flow, ["a"])
    until(lambda: flow.calls("a", 1))
    task = m.TaskId(run.id, 1, 1, 1)
    insider, outsider = (Identity.load(federation.envoys[name].folder) for name in "ab")
    outsider.name = "a"
    (secret,) = (federation.director.folder / "runs" / run.id / "aggregator").iterdir()
    for identity, call, request in [
        (outsider, calls.GET_EXPERIMENT, m.Assignment(run.id, 1, "user")),
        (outsider, calls.GET_BLOBS, m.Fetch(task, [], 1024)),
        (outsider, calls.PUT_BLOBS, m.Offer(run.id, task, [])),
        (insider, calls.GET_BLOBS, m.Fetch(task, [(secret.name, 0)], 1024)),
    ]:
        with pytest.raises(PermissionError):
            ask(identity, call, request)

    async def report_as_a():
        async with (
            connection.connect(outsider, 10) as link,
            link.open(calls.SEND_TASK_RESULTS) as stream,
        ):
            await stream.send(
                m.TaskResult(task, failure=m.Failure("a", "policy", None, 1, "forged"))
            )
            await stream.send(m.TaskResult(task))  # malformed: its refusal shows the first was read
            await stream.receive(30)

    with pytest.raises(ValueError, match="either a state or a failure"):
        in_background(report_as_a()).result()
    flow.release("a")
    assert run.wait(60).failures == []


def test_a_user_has_only_their_own_runs_and_an_administrator_has_all(federation, tmp_path):
    run = start(federation, Scripted(tmp_path, {"a:1": "hold"}))
    other = federation.add_user("other")
    assert FederatedRuntime(identity=other).runs() == []
    queries = (
        calls.GET_RUN,
        calls.WATCH_RUN,
        calls.GET_FLOW_STATE,
        calls.GET_RESULTS,
        calls.STOP,
        calls.SKIP,
        calls.DELETE,
    )
    for call, request in [
        *((call, RunQuery(run.id)) for call in queries),
        (calls.RESUME, m.Resumption(run.id, "t")),
    ]:
        with pytest.raises(PermissionError, match="belongs to another user"):
            ask(Identity.load(other), call, request)
    boss = federation.add_user("boss", "admin")
    FederatedRuntime(identity=boss).attach(run.id).stop()
    assert run.status == "stopped"
    flow = Scripted(tmp_path)
    flow.runtime = federation.runtime(identity=boss)
    with pytest.raises(PermissionError, match="Only user may change"):
        flow.run(resume=run.id)
    trail = [
        (e["who"], e["action"])
        for e in convoy_json("director", "audit", federation.director.folder)
    ]
    assert {("a", "joined"), ("user", "submitted"), ("boss", "stopped")} <= set(trail)


def test_an_invitation_works_once_and_keys_are_the_owners_alone(federation, tmp_path):
    invitation = invite(federation, "alice", tmp_path / "invitation", "--role", "user")
    convoy("join", invitation, tmp_path / "alice")
    assert "already been used" in convoy("join", invitation, tmp_path / "thief", status=1)
    assert FederatedRuntime(identity=tmp_path / "alice").collaborators == ["a", "b", "c"]
    for path in (
        invitation,
        tmp_path / "alice" / "key.pem",
        federation.director.folder / "authority-key.pem",
    ):
        assert path.stat().st_mode & 0o777 == 0o600


def test_an_expired_or_damaged_invitation_is_explained(federation, tmp_path):
    invitation = invite(federation, "late", tmp_path / "invitation", "--hours", "0.0000001")
    assert "expired" in convoy("join", invitation, tmp_path / "late", status=1)
    invitation.write_text(invitation.read_text()[:200])
    assert "is not an invitation" in convoy("join", invitation, tmp_path / "late", status=1)


@pytest.mark.parametrize("name", ["../up", "two\nlines", "aggregator", "x" * 65, "\x1b[2J"])
def test_a_name_that_could_forge_or_escape_is_refused(federation, tmp_path, name):
    with pytest.raises(ValueError, match="letters and digits"):
        Home.open(federation.director.folder).invite(name, "envoy", tmp_path / "invitation")


def test_revoking_cuts_a_live_site_and_a_waiting_user(new_federation, tmp_path):
    federation = new_federation("ab")
    flow = Scripted(tmp_path, {"b:1": "hold", "a:2": "hold"})
    run = start(federation, flow, policy=Policy(lost_after=2))
    until(lambda: flow.calls("b", 1))
    convoy("director", "revoke", federation.director.folder, "b")
    assert (
        federation.envoys["b"].wait(60) == 1 and "revoked" in federation.envoys["b"].log.read_text()
    )
    assert not is_alive(*flow.calls("b", 1)) and list(flow.runtime.status().envoys) == ["a"]
    with pytest.raises(PermissionError, match="revoked"):
        for event in run.events():
            if event.kind == "round_joined":
                convoy("director", "revoke", federation.director.folder, "user")


def test_certificates_renew_themselves(federation):
    envoy = federation.envoys["a"]
    user = federation.add_user("renewer")
    envoy.stop()
    for folder in (envoy.folder, user):
        reissue(federation, folder, timedelta(hours=1))
    envoy.start()
    FederatedRuntime(identity=user).status()

    def days_left(folder):
        subject = certificates.read((folder / "certificate.pem").read_bytes())
        return (subject.expires - datetime.now(UTC)).days

    until(lambda: days_left(envoy.folder) > 300 and days_left(user) > 300)


def test_connection_errors_name_the_address_and_the_cause(federation, tmp_path):
    good = Identity.load(federation.identity)
    key = good.credentials.key
    port = good.address.split(":")[1]
    stranger = certificates.Authority.create()
    forged = stranger.issue(certificates.signing_request(key), "user", "user")
    shutil.copytree(federation.identity, tmp_path / "old")
    reissue(federation, tmp_path / "old", timedelta(hours=-1))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for identity, cause in [
            (Identity(f"127.0.0.1:{unused.getsockname()[1]}", "", good.credentials), "refused"),
            (Identity(f"localhost:{port}", "", good.credentials), "wrong host name"),
            (
                Identity(good.address, "", replace(good.credentials, root=stranger.certificate)),
                "wrong CA",
            ),
            (Identity(good.address, "", replace(good.credentials, certificate=forged)), "wrong CA"),
            (Identity.load(tmp_path / "old"), "expired"),
            (Identity(good.address, "user", None), "TLS"),
        ]:
            with pytest.raises(Unreachable, match=f"^The Director at {identity.address} .*{cause}"):
                ask(identity, calls.GET_FEDERATION, m.Empty())


def test_a_directors_expired_certificate_is_reported_as_such(federation):
    own = Identity.load(federation.identity).credentials
    key = certificates.new_key()
    expired = Home.open(federation.director.folder).authority.issue(
        certificates.signing_request(key), "director", "director", timedelta(hours=-1), "127.0.0.1"
    )
    # A stand-in, since a Director with its own authority renews its certificate in time.
    server = grpc.server(ThreadPoolExecutor(1))
    secrets = grpc.ssl_server_credentials([(key, expired)], own.root, require_client_auth=True)
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', secrets)}"
    server.start()
    try:
        with pytest.raises(Unreachable, match=f"{address} .*its certificate has expired") as caught:
            ask(Identity(address, "user", own), calls.GET_FEDERATION, m.Empty())
    finally:
        server.stop(None).wait()
    assert caught.value.lasting


def test_another_protocol_version_gets_a_message_that_names_both(federation, monkeypatch):
    monkeypatch.setattr(connection, "PROTOCOL", 99)
    with pytest.raises(ConvoyError, match=r"protocol 99 .* the Director protocol 2 "):
        federation.runtime().status()


def test_plaintext_is_refused_beyond_loopback(tmp_path):
    (tmp_path / "director.yaml").write_text("settings: {listen_host: 0.0.0.0}")
    assert "only on localhost" in convoy(
        "director", "start", "--disable-tls", cwd=tmp_path, status=1
    )
    assert "TLS needs" in convoy("director", "start", cwd=tmp_path, status=2)
    with pytest.raises(ValueError, match="only on localhost"):
        Identity("director.example:1", "user", None)


def submission(**bundle):
    state = m.Packed(m.Blob("0" * 32, 0, b""), [])
    experiment = m.Experiment(
        m.Bundle(**bundle, main="flow", flow_class="Flow"), ["a"], m.Rules(), ""
    )
    return m.Submission("run", experiment, state, None)


def test_requests_past_a_limit_or_outside_their_folder_are_refused(federation):
    user = Identity.load(federation.identity)
    fine = submission(modules=[])
    for call, request, words in [
        (
            calls.SUBMIT,
            submission(modules=[m.Module("../../evil", "f", "")]),
            "modules\\[0\\].name",
        ),
        (calls.SUBMIT, msgspec.structs.replace(fine, run="../evil"), "\\$.run"),
        (
            calls.SUBMIT,
            submission(modules=[m.Module("flow", "f", "#" * limits.SOURCE_BYTES)]),
            "16 MiB",
        ),
        (calls.SUBMIT, bytes(limits.MESSAGE_BYTES), "64 MiB"),
        (calls.PUT_BLOBS, m.Offer("run", None, [m.Blob("../" + "0" * 29, 1)]), "blobs\\[0\\]"),
        (calls.PUT_BLOBS, m.Offer("run", None, [m.Blob("0" * 32, limits.BLOB_BYTES + 1)]), "<="),
        (
            calls.PUT_BLOBS,
            m.Offer("run", None, [m.Blob(f"{n:032}", 1 << 40) for n in range(999)]),
            "free",
        ),
    ]:
        with pytest.raises((ValueError, ConvoyError), match=words):
            ask(user, call, request)
