"""Sites that are slow, cut off or gone, on real processes and sockets."""

import asyncio
import shutil
import signal
from contextlib import closing
from unittest.mock import Mock

import grpc
import numpy as np
import pytest
from flows.scripted import Scripted
from support import convoy, failure_of, finish, is_alive, kinds, start, until, until_all_wait

from convoyfl import (
    Collaborator,
    CutoffTimePolicy,
    ExperimentFailed,
    PercentagePolicy,
    Policy,
    aggregator,
    fedavg,
)
from convoyfl.envoy.link import Link
from convoyfl.errors import Unreachable
from convoyfl.testing.relay import Relay
from convoyfl.transport.calls import CLIENT_OPTIONS
from convoyfl.transport.identity import Identity, split_address

MEGABYTE = 125_000  # elements of the model


def waits(run):
    return [(wait.names, wait.reason) for wait in run.info().waits]


def silence_noticed(node, since):
    return "fallen silent" in node.log.read_text()[since:]


def test_a_missing_site_is_named_and_the_wait_ends_at_its_deadline(federation, tmp_path, capsys):
    federation.envoys["b"].kill()
    run = start(federation, Scripted(tmp_path), ["a", "b"], policy=Policy(start_timeout=3))
    until(lambda: waits(run) == [(["b"], "offline")])
    with pytest.raises(ExperimentFailed, match=r"start_timeout\) for b \(offline\)") as caught:
        run.wait(60)
    assert (caught.value.origin, caught.value.kind) == ("b", "lost")
    assert "waiting for b (offline)" in capsys.readouterr().err


def test_a_run_starts_when_its_last_site_comes_online(federation, tmp_path):
    federation.envoys["b"].kill()
    run = start(federation, flow := Scripted(tmp_path))
    until(lambda: waits(run) == [(["b"], "offline")])
    federation.envoys["b"].start()
    assert run.wait(60).failures == [] and flow.joined == ["abc"] * 3


def test_a_name_that_was_never_enrolled_is_refused_with_the_nearest(new_federation, tmp_path):
    federation = new_federation([Collaborator("portland")])
    with pytest.raises(ValueError, match=r"'portlnd' is enrolled. Did you mean 'portland'\?"):
        start(federation, Scripted(tmp_path), ["portlnd"])
    assert federation.runtime().runs() == []


def test_an_envoy_that_starts_first_says_why_it_waits_and_joins_later(new_federation, tmp_path):
    federation = new_federation("ab")
    federation.director.stop()
    for envoy in federation.envoys.values():
        envoy.stop()
        envoy.log.unlink()
        envoy.start()
        until(lambda envoy=envoy: "the connection was refused" in envoy.log.read_text())
    assert "The Director at 127.0.0.1:" in federation.envoys["a"].log.read_text()
    federation.envoys["b"].signal(signal.SIGINT)
    assert federation.envoys["b"].wait() == 0
    federation.director.start()
    assert finish(federation, Scripted(tmp_path), ["a"]).status == "completed"


def test_an_envoys_pauses_between_tries_double_up_to_a_second(monkeypatch):
    pauses = []

    class LoopThatNeverWaits(asyncio.SelectorEventLoop):
        def call_later(self, delay, *arguments, **options):
            pauses.append(delay)
            return super().call_later(0, *arguments, **options)

    longest = [0.1, 0.2, 0.4, 0.8, 1, 1, 1, 1]
    answers = [Unreachable("Nothing listens.")] * len(longest) + [PermissionError()]
    monkeypatch.setattr("convoyfl.envoy.link.connect", Mock(side_effect=answers))
    with asyncio.Runner(loop_factory=LoopThatNeverWaits) as runner, pytest.raises(PermissionError):
        runner.run(Link(Mock(), Mock(), Mock()).hold())
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, longest, strict=True))
    assert len(set(pauses[4:])) > 1, "without jitter, all sites return at once"


def test_a_killed_site_is_waited_for_once_and_rejoins_by_itself(federation, tmp_path):
    flow = Scripted(tmp_path, {"c:1": "once hold", "a:3": "hold"}, rounds=4)
    run = start(federation, flow, policy=Policy(lost_after=2))
    until(lambda: flow.calls("c", 1))
    federation.envoys["c"].kill()
    until(lambda: flow.calls("a", 3))
    assert flow.runtime.status().envoys["c"] == "offline"
    federation.envoys["c"].start()
    flow.release("a")
    assert kinds(run.wait(60)) == [("c", "lost", 1)]
    assert flow.joined == ["ab", "ab", "abc", "abc"] and flow.absent[1] == {"c": "lost"}


def test_the_timer_alone_closes_a_round_whose_other_site_died(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:1": "hold"}, rounds=1)
    run = start(federation, flow, ["a", "b"], policy=Policy(lost_after=2, min_collaborators=1))
    until(lambda: run.info().reported == ["a"] and flow.calls("b", 1))
    federation.envoys["b"].kill()
    assert kinds(run.wait(60)) == [("b", "lost", 1)] and flow.joined == ["a"]


def test_a_round_that_needs_a_lost_site_says_so_and_gives_up_at_its_deadline(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:2": "hold"}, require="all")
    run = start(federation, flow, policy=Policy(lost_after=2, quorum_timeout=3))
    until(lambda: flow.calls("b", 2))
    federation.envoys["b"].cut()
    until(lambda: waits(run) == [(["b"], "offline, and needed for the join")])
    with pytest.raises(ExperimentFailed, match="quorum_timeout") as caught:
        run.wait(60)
    assert (caught.value.origin, caught.value.kind, flow.joined) == ("b", "lost", ["abc"])


def test_a_step_goes_on_while_the_link_is_cut_and_its_result_counts_once(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:2": "hold"}, require="all")
    run = start(federation, flow, policy=Policy(lost_after=2))
    until(lambda: flow.calls("b", 2))
    federation.envoys["b"].cut()
    flow.release("b")
    until(lambda: flow.runtime.status().envoys["b"] == "offline")
    federation.envoys["b"].restore()
    assert kinds(run.wait(60)) == [("b", "lost", 2)]
    assert flow.joined == ["abc"] * 3 and len(flow.calls("b", 2)) == 1 and flow.model[0] == 6


def test_a_site_that_is_back_within_lost_after_loses_nothing(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:2": "hold"})
    envoy = federation.envoys["b"]
    run = start(federation, flow, policy=Policy(lost_after=8))
    until(lambda: flow.calls("b", 2))
    since = len(envoy.log.read_text())
    envoy.cut()
    flow.release("b")
    until(lambda: silence_noticed(envoy, since))
    envoy.restore()
    assert run.wait(60).failures == [] and flow.joined == ["abc"] * 3


def test_a_link_cut_while_no_run_is_active_shows_offline_and_returns(new_federation):
    federation = new_federation("a", faulty_links=True)
    federation.director.stop()
    federation.director.start({"CONVOY_ENVOY_HEALTH_CHECK_PERIOD": "1"})
    runtime = federation.runtime()
    envoy = federation.envoys["a"]
    until(lambda: runtime.status().envoys == {"a": "waiting"})
    envoy.cut()
    until(lambda: runtime.status().envoys == {"a": "offline"})
    envoy.restore()
    until(lambda: runtime.status().envoys == {"a": "waiting"})


def test_a_link_cut_before_the_run_shows_offline_and_the_run_follows_its_return(
    federation, tmp_path
):
    federation.envoys["b"].cut()
    run = start(federation, flow := Scripted(tmp_path), policy=Policy(lost_after=2))
    until(lambda: flow.runtime.status().envoys["b"] == "offline")
    federation.envoys["b"].restore()
    assert run.wait(60).failures == [] and flow.joined == ["abc"] * 3


def test_a_link_cut_after_the_source_and_before_the_task_loses_nothing(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:1": "hold"}, require="all")
    run = start(federation, flow, policy=Policy(lost_after=2))
    until(lambda: flow.calls("aggregator", 1))
    federation.envoys["b"].cut()
    flow.release("aggregator")
    until(lambda: run.failures)
    federation.envoys["b"].restore()
    run.wait(60)
    assert flow.joined == ["abc"] * 3 and flow.tasks["b"] == [1, 2, 3]


def test_connections_closed_while_a_step_holds_the_gil_change_nothing(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "gil"}, rounds=1)
    run = start(federation, flow, ["a"], policy=Policy(lost_after=2))
    until(lambda: flow.calls("a", 1))
    federation.envoys["a"].link.reset()
    assert run.wait(60).failures == [] and len(flow.calls("a", 1)) == 1


def test_the_fastest_heartbeats_never_get_a_site_dropped(federation, tmp_path):
    before = federation.director.log.read_text().count("disconnected")
    flow = Scripted(tmp_path, {"a:1": "child"}, rounds=1)
    finish(federation, flow, ["a"], policy=Policy(lost_after=0.5))
    assert federation.director.log.read_text().count("disconnected") == before


def test_the_fastest_keepalive_never_gets_a_quiet_connection_dropped(federation):
    identity = Identity.load(federation.identity)
    states = []
    own = identity.credentials
    ready = grpc.ChannelConnectivity.READY
    secrets = grpc.ssl_channel_credentials(own.root, own.key, own.certificate)
    options = list((dict(CLIENT_OPTIONS) | {"grpc.keepalive_time_ms": 100}).items())
    with (
        closing(Relay(split_address(identity.address)[1])) as relay,
        grpc.secure_channel(f"127.0.0.1:{relay.port}", secrets, options) as channel,
    ):
        channel.subscribe(states.append, try_to_connect=True)
        until(lambda: ready in states)
        for _ in range(6):  # left to itself, a gRPC server hangs up at the fourth ping
            answered = relay.bytes_down
            until(lambda seen=answered: relay.bytes_down > seen or states[-1] is not ready)
        channel.unsubscribe(states.append)
        assert states[states.index(ready) :] == [ready]


@pytest.mark.parametrize("direction", ["bytes_down", "bytes_up"])
def test_a_broken_transfer_goes_on_from_where_it_broke(federation, tmp_path, direction):
    link = federation.envoys["a"].link
    link.bytes_per_second = 20e6
    before = getattr(link, direction)
    run = start(federation, flow := Scripted(tmp_path, rounds=1, size=40 * MEGABYTE), ["a"])
    until(lambda: getattr(link, direction) - before > 25e6)
    link.reset()
    link.bytes_per_second = None
    assert run.wait(60).failures == [] and flow.model[-1] == 40 * MEGABYTE
    assert getattr(link, direction) - before < 50e6


def test_a_slow_transfer_that_outlasts_lost_after_ends_well(federation, tmp_path):
    federation.envoys["a"].link.bytes_per_second = 300e3
    flow = Scripted(tmp_path, rounds=1, size=int(1.2 * MEGABYTE))
    assert finish(federation, flow, ["a"], policy=Policy(lost_after=2)).failures == []


def test_a_stalled_transfer_is_tried_again_on_a_new_connection(federation, tmp_path):
    envoy = federation.envoys["a"]
    envoy.link.bytes_per_second = 10e6
    before = envoy.link.bytes_down
    flow = Scripted(tmp_path, rounds=1, size=20 * MEGABYTE)
    run = start(federation, flow, ["a"], policy=Policy(lost_after=2))
    until(lambda: envoy.link.bytes_down - before > 5e6)
    since = len(envoy.log.read_text())
    envoy.cut()
    until(lambda: "transfer was interrupted" in envoy.log.read_text()[since:])
    envoy.link.bytes_per_second = None
    envoy.restore()
    assert run.wait(60).status == "completed" and flow.model[-1] == 20 * MEGABYTE


@pytest.mark.parametrize("rule", [CutoffTimePolicy(0.5, 2), PercentagePolicy(0.6, 2)])
def test_a_straggler_is_cancelled_and_takes_part_in_the_next_round(federation, tmp_path, rule):
    plan = {"a:1": "hold", "c:1": "spin", "b:2": "hold"}
    run = start(federation, flow := Scripted(tmp_path, plan, 2), policy=Policy(stragglers=rule))
    until(lambda: flow.calls("c", 1))
    flow.release("a")
    assert kinds(run.wait(60)) == [("c", "straggler", 1), ("b", "straggler", 2)]
    assert flow.joined == ["ab", "ac"] and flow.tasks["c"] == [2]
    assert not is_alive(*flow.calls("c", 1))


class KeepsAVariate(Scripted):
    def act(self, name):
        if name != "aggregator":
            self.variate[self.round] += 1
            self.variate_now = self.variate.tolist()
        super().act(name)

    @aggregator
    def join(self, inputs):
        self.variates = {each.input: each.variate_now for each in inputs}
        self.joined.append("".join(each.input for each in inputs))
        self.tasks |= {each.input: each.counted for each in inputs}
        self.round += 1
        if self.round <= self.rounds:
            self.next(self.train, foreach="sites", require=self.require)
        else:
            self.next(self.end)


def test_a_site_that_finishes_too_late_goes_on_from_its_last_counted_state(
    new_federation, tmp_path
):
    private = {"gain": 1, "variate": np.zeros(4)}
    sites = [Collaborator(name, private_attributes=private) for name in "ac"]
    federation = new_federation(sites, faulty_links=True)
    flow = KeepsAVariate(tmp_path, {"c:2": "hold", "a:3": "hold"}, require=["a"])
    late = federation.envoys["c"]
    run = start(federation, flow)
    until(lambda: flow.calls("c", 2))
    late.cut()
    flow.release("c")
    until(lambda: f"run={run.id} round=2 site=c task finished" in late.log.read_text())
    run.skip("c")
    until(lambda: flow.calls("a", 3))
    late.restore()
    flow.release("a")
    assert kinds(run.wait(60)) == [("c", "straggler", 2)]
    assert flow.joined == ["ac", "a", "ac"] and flow.tasks["c"] == [1, 3]
    assert flow.variates == {"a": [0, 1, 1, 1], "c": [0, 1, 0, 1]}


def test_a_far_slower_site_is_pointed_out(federation, tmp_path):
    run = start(federation, Scripted(tmp_path, {"c:2": "hold"}))
    notice = next(e for e in run.events() if e.kind == "notice" and e.round == 2)
    assert notice.site == "c" and "far slower" in notice.text
    (wait,) = run.info().waits
    assert (wait.names, wait.left) == (["c"], None) and wait.waited >= 2


class WeightsByPosition(Scripted):
    @aggregator
    def join(self, inputs):
        pairs = list(zip(inputs, [1, 2, 7], strict=False))
        self.model = fedavg([each.model for each, _ in pairs], [weight for _, weight in pairs])
        self.next(self.end)


def test_no_site_is_averaged_under_anothers_weight(federation, tmp_path, capsys):
    error = failure_of(federation, WeightsByPosition(tmp_path, {"a:1": "raise"}))
    assert error.origin == "a" and "needs all its sites" in capsys.readouterr().err


def test_a_second_envoy_with_a_live_name_is_refused(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "hold"})
    run = start(federation, flow)
    until(lambda: flow.calls("a", 1))
    first = federation.envoys["a"].folder
    assert "already running on" in convoy("envoy", "start", first, status=1)
    (tmp_path / "copy").mkdir()
    for name in ("ca.pem", "key.pem", "certificate.pem", "identity.json"):
        shutil.copy(first / name, tmp_path / "copy")
    assert "named a is already connected" in convoy("envoy", "start", tmp_path / "copy", status=1)
    flow.release("a")
    assert run.wait(60).failures == [] and len(flow.calls("a", 1)) == 1


def test_a_restart_is_accepted_while_the_old_connection_still_seems_open(new_federation, tmp_path):
    federation = new_federation("a", faulty_links=True)
    envoy = federation.envoys["a"]
    envoy.cut()
    envoy.kill()
    port = (federation.director.folder / "address").read_text().split(":")[1].strip()
    envoy.start({"CONVOY_DIRECTOR_PORT": port})
    assert finish(federation, Scripted(tmp_path)).failures == []


def test_runs_on_other_sites_go_at_once_and_the_rest_queue_in_order(federation, tmp_path):
    flows = []
    for index, plan in enumerate(({"a:1": "hold"}, {"c:1": "raise"}, {}, {})):
        (folder := tmp_path / str(index)).mkdir()
        flows.append(Scripted(folder, plan, rounds=1))
    sites = ["a"], ["c"], ["a", "b"], ["b"]
    first, failing, second, third = (
        start(federation, *each) for each in zip(flows, sites, strict=True)
    )
    with pytest.raises(ExperimentFailed):
        failing.wait(60)
    until(lambda: flows[0].calls("a", 1))
    assert [run.status for run in (first, second, third)] == ["running", "queued", "queued"]
    assert waits(second) == [(["a"], f"taken by run {first.id}")]
    flows[0].release("a")
    third.wait(60)
    assert [(run.status, run.failures) for run in (first, second)] == [("completed", [])] * 2
    until_all_wait(federation)


def test_a_paused_director_blames_no_site(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "hold"}, rounds=1)
    envoy = federation.envoys["a"]
    run = start(federation, flow, ["a"], policy=Policy(lost_after=2))
    until(lambda: flow.calls("a", 1))
    since = len(envoy.log.read_text())
    federation.director.signal(signal.SIGSTOP)
    until(lambda: "does not answer" in envoy.log.read_text()[since:])
    federation.director.signal(signal.SIGCONT)
    flow.release("a")
    assert run.wait(60).failures == []
