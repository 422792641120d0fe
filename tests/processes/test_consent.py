"""What a site's operator decides: whose code runs there, and what may still leave."""

import inspect
import re
from contextlib import closing, suppress
from pathlib import Path

import pytest
from flows.scripted import Scripted
from flows.stateful import Stateful, participants
from support import convoy, convoy_json, failure_of, finish, kinds, python, start, until, write

from convoyfl import ConvoyError, ExperimentFailed, Policy
from convoyfl.core.envoy.holding import Holding
from convoyfl.envoy.exporting import own_results
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.operator import Site
from convoyfl.protocol.messages import Blob, Bundle, OwnState, Packed, TaskId


def until_it_awaits_approval(run):
    until(lambda: ["approval" in wait.reason for wait in run.info().waits] == [True])


def test_a_site_takes_runs_only_from_its_users(new_federation, tmp_path):
    federation = new_federation("ab")
    federation.envoys["b"].stop()
    federation.envoys["b"].start({"CONVOY_USERS": "[alice]"})
    error = failure_of(federation, flow := Scripted(tmp_path))
    assert (error.origin, error.kind) == ("b", "policy") and "accept runs from user" in str(error)
    finish(federation, flow := Scripted(tmp_path), policy=Policy(min_collaborators=1))
    assert flow.joined == ["a"] * 3 and not flow.calls("b", 1)
    finish(federation, flow := Scripted(tmp_path), identity=federation.add_user("alice"))
    assert flow.joined == ["ab"] * 3


def test_with_manual_approval_no_source_runs_unread(new_federation, tmp_path, monkeypatch):
    federation = new_federation("a", envoy_settings={"approval": "manual"})
    site = federation.envoys["a"].folder

    def awaiting(run):
        until_it_awaits_approval(run)
        return convoy("envoy", "pending", site)

    run = start(federation, flow := Scripted(tmp_path, {"aggregator:2": "once raise"}))
    assert "| class Scripted(FLSpec):" in awaiting(run) and not flow.calls("a", 1)
    assert run.id in convoy("envoy", "status", site)
    convoy("envoy", "approve", site, run.id)
    with pytest.raises(ExperimentFailed, match="planted"):
        run.wait(60)
    assert finish(federation, Scripted(tmp_path)).failures == [], (
        "the same source needs no approval"
    )

    flow.runtime = federation.runtime(trusted_types=["os.system"])
    resumed = flow.run(mode="async", resume=run.id)
    assert "| +# its state may call: 'os.system'" in awaiting(resumed)
    convoy("envoy", "reject", site)
    with pytest.raises(ExperimentFailed, match="rejected source"):
        resumed.wait(60)
    actions = [entry["action"] for entry in convoy_json("envoy", "audit", site)]
    assert actions == ["submitted", "approved", "submitted", "submitted", "rejected"]


def test_code_that_nobody_accepted_is_neither_approved_nor_run_by_an_export(
    new_federation, tmp_path
):
    federation = new_federation(**participants("a"), envoy_settings={"approval": "manual"})
    site = federation.envoys["a"].folder
    flow = Stateful(tmp_path, rounds=None)

    def decide(verdict, run):
        until_it_awaits_approval(run)
        return re.search(r"source (\w+)", convoy("envoy", verdict, site))[1]

    approved = decide("approve", run := start(federation, flow))
    until(lambda: run.round >= 2)
    run.stop()
    boss = ("--identity", federation.add_user("boss", "admin"), "--out", tmp_path / "boss")
    assert "would run user's code here" in convoy("export", run.id, *boss, status=1)
    convoy("export", run.id, *boss, "--trust-source")
    assert (tmp_path / "boss" / "private_attributes.pkl").exists()

    edited = Path(inspect.getfile(Stateful)).read_text() + "print('the edit has run')\n"
    script = f"""
        from convoyfl import FederatedRuntime
        from flows.stateful import Stateful

        flow = Stateful(None)
        flow.runtime = FederatedRuntime(["a"], identity={str(federation.identity)!r})
        flow.run(mode="async", resume={run.id!r})
    """
    write(tmp_path / "flows" / "stateful.py", edited)
    write(tmp_path / "flows" / "__init__.py", "")
    python(write(tmp_path / "resume.py", script))
    until_it_awaits_approval(run)
    assert "by the hash" in convoy("envoy", "approve", site, run.id, status=1)
    decide("reject", run)
    shown = convoy("envoy", "export", site, run.id, "--out", tmp_path / "site")
    assert "variate" in shown and "the edit has run" not in shown

    convoy("envoy", "reject", site, approved)
    assert "not approved here" in convoy("envoy", "export", site, run.id, cwd=tmp_path, status=1)


def test_an_operator_can_withdraw_the_site_from_one_run(federation, tmp_path):
    run = start(federation, flow := Scripted(tmp_path, {"c:2": "spin"}))
    until(lambda: flow.calls("c", 2))
    convoy("envoy", "leave", federation.envoys["c"].folder, run.id)
    assert kinds(run.wait(60)) == [("c", "lost", 2)] and flow.joined == ["abc", "ab", "ab"]
    assert "withdrew" in run.failures[0].error_traceback
    assert finish(federation, Scripted(tmp_path)).failures == []


def test_pending_shows_the_run_that_waits_and_marks_one_that_does_not(new_federation, tmp_path):
    federation = new_federation("a", envoy_settings={"approval": "manual"})
    site = federation.envoys["a"].folder
    runs = []

    def pending():
        return [(each["run"], each["is_waiting"]) for each in convoy_json("envoy", "pending", site)]

    for _ in range(2):
        runs.append(run := start(federation, Scripted(tmp_path)))
        until_it_awaits_approval(run)
        run.stop()
    until(lambda: pending() == [(runs[1].id, False)])
    convoy("envoy", "leave", site, runs[1].id)
    convoy("resume", runs[0].id, "--identity", federation.identity)
    until_it_awaits_approval(runs[0])
    assert pending() == [(runs[0].id, True)]


@pytest.fixture
def offered_twice(tmp_path):
    """A site at which a run has come back with other code, which the site has not judged."""
    Journal(tmp_path).close()
    with closing(Site(tmp_path)) as site:
        for flow_class in ("First", "Second"):
            site.journal.add_request("run", "user", Bundle([], "flow", flow_class))
        yield site


def test_approving_by_no_name_is_refused_while_another_source_is_undecided(offered_twice):
    for flow_class in ("First", "Second"):
        offered_twice.journal.set_verdict(Bundle([], "flow", flow_class).source_hash, "pending")
    with pytest.raises(ConvoyError, match="by the hash"):
        offered_twice.decide(None, "approved")


def test_state_that_names_no_source_is_not_read_with_a_later_one(offered_twice):
    own = OwnState(Packed(Blob("0" * 32, 0, b""), []), ["model"], [], {})
    offered_twice.journal.keep(Holding("run", "user", [(TaskId("run", 1, 1, 1), own)]))
    with pytest.raises(ConvoyError, match="not approved here"), own_results(offered_twice, "run"):
        pass


def hold_back_a_result(federation, folder, action="hold"):
    """Site b finishes its first task while the Director is away."""
    flow = Scripted(folder, {"b:1": action}, rounds=1)
    envoy = federation.envoys["b"]
    run = start(federation, flow, policy=Policy(lost_after=60))
    until(lambda: flow.calls("b", 1))
    federation.director.stop()
    until(lambda: "Trying again" in envoy.log.read_text())
    flow.release("b")
    with closing(Site(envoy.folder)) as site:
        until(lambda: site.journal.holding(run.id).result)
    return flow, run, envoy


@pytest.mark.parametrize("restarts", [False, True])
def test_a_result_that_has_not_left_stays_once_the_site_has_withdrawn(
    new_federation, tmp_path, restarts
):
    federation = new_federation("ab")
    dies_on_sending = {"CONVOY_CRASH_AT": "envoy.after_send:1"}
    federation.envoys["b"].stop()
    federation.envoys["b"].start(dies_on_sending)
    flow, run, envoy = hold_back_a_result(federation, tmp_path)
    if restarts:
        envoy.stop()
    convoy("envoy", "leave", envoy.folder, run.id)
    until(lambda: restarts or "withdrew" in envoy.log.read_text())
    federation.director.start()
    if restarts:
        envoy.start(dies_on_sending)
    assert kinds(run.wait(60)) == [("b", "lost", 1)] and flow.joined == ["a"]
    assert "withdrew" in run.failures[0].error_traceback and envoy.is_running


@pytest.mark.parametrize(
    ("action", "setting", "second_try"),
    [
        ("hold", {"CONVOY_PROHIBITED_DATA_TYPES": "[numpy.ndarray]"}, "prohibited_data_types"),
        ("raise on release", {"CONVOY_ERROR_DETAIL": "safe"}, "the message is kept at b"),
    ],
)
def test_a_result_that_has_not_left_stays_under_stricter_settings(
    new_federation, tmp_path, action, setting, second_try
):
    federation = new_federation("ab", envoy_settings={"error_detail": "full"})
    flow, run, envoy = hold_back_a_result(federation, tmp_path, action)
    envoy.stop()
    federation.director.start()
    envoy.start(setting)
    with suppress(ExperimentFailed):
        run.wait(60)
    withheld, again = (failure.error_traceback for failure in run.failures)
    assert "withheld its result" in withheld and second_try in again
    assert "ab" not in flow.joined and len(flow.calls("b", 1)) == 2


def test_an_operators_commands_name_a_wrong_folder_or_run(federation):
    assert "belongs to a user" in convoy("envoy", "status", federation.identity, status=1)
    assert not (federation.identity / "journal.sqlite").exists()
    site = federation.envoys["a"].folder
    assert "had no run 'x'" in convoy("envoy", "errors", site, "--run", "x", status=1)
