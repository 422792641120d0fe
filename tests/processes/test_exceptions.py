"""Exceptions in steps, on real processes."""

import os
import re

import psutil
import pytest
from flows import scripted
from flows.scripted import Scripted
from support import (
    convoy,
    failure_of,
    finish,
    is_alive,
    kinds,
    nodes,
    paths_under,
    start,
    until,
    until_all_wait,
    until_gone,
)

from convoyfl import Aggregator, Collaborator, ExperimentFailed, Policy
from convoyfl.envoy.files import SiteFiles


def test_a_run_completes_and_the_flow_holds_its_final_state(federation, tmp_path, capsys):
    flow = Scripted(tmp_path)
    flow.runtime = federation.runtime()
    run = flow.run()
    assert (run.status, run.round, run.failures) == ("completed", 3, [])
    assert flow.model.tolist() == [6, 7, 8, 9]
    assert flow.finished and not hasattr(flow, "gain")
    seen = capsys.readouterr()
    assert seen.out.splitlines() == [f"joined round {n}" for n in (1, 2, 3)]
    assert "round 2: joined 3 of 3 sites" in seen.err and "\x1b" not in seen.err


def test_a_failed_join_leaves_the_state_of_the_round_before(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:6": "raise"}, rounds=9)
    error = failure_of(federation, flow)
    assert str(error).startswith(
        "Origin: [aggregator]\n"
        "Experiment could not run due to error: Traceback (most recent call last):\n"
    )
    assert (error.origin, error.kind, error.step, error.round) == (
        "aggregator",
        "exception",
        "join",
        6,
    )
    assert set(re.findall(r'File "(.*)", line', str(error))) == {scripted.__file__}
    assert 'self.act("aggregator")' in str(error) and str(error).endswith("ValueError: planted")
    assert flow.model[0] == 10 and len(flow.joined) == 5


@pytest.mark.parametrize("action", ["exit", "unprintable", "huge"])
def test_any_aggregator_exception_arrives_as_bounded_text(federation, tmp_path, action):
    error = failure_of(federation, Scripted(tmp_path, {"aggregator:1": action}))
    expected = {"exit": "SystemExit: 3", "unprintable": "Unprintable", "huge": "left out"}[action]
    assert error.kind == "exception" and expected in str(error) and len(str(error)) < 40_000


@pytest.mark.parametrize("action", ["raise", "exit"])
def test_a_round_goes_on_without_a_site_that_raised(federation, tmp_path, capsys, action):
    flow = Scripted(tmp_path, {"b:2": action})
    run = finish(federation, flow)
    assert flow.joined == ["abc", "ac", "abc"] and flow.absent[1] == {"b": "exception"}
    assert kinds(run) == [("b", "exception", 2)] and run.failures[0].step == "train"
    assert flow.calls("b", 2) != flow.calls("b", 3), "the worker that raised was used again"
    assert flow.tasks["b"] == [1, 3], "the site did not go back to its last counted state"
    assert "b missed round 2" in capsys.readouterr().err


def test_a_sites_failure_is_known_while_the_round_is_still_open(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "hold", "b:1": "raise"}, rounds=1)
    run = start(federation, flow)
    until(lambda: run.failures)
    until(lambda: flow.runtime.status().envoys["b"] == "waiting")
    status = flow.runtime.status()
    assert (status.director, status.envoys["a"], run.round) == ("running", "running", 0)
    assert not is_alive(*flow.calls("b", 1))


def test_stop_on_error_fails_the_run_even_for_sites_that_are_mid_step(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:2": "spin", "b:2": "raise on release"})
    run = start(federation, flow, policy=Policy(on_collaborator_error="stop"))
    spinning = until(lambda: flow.calls("a", 2))
    flow.release("b")
    with pytest.raises(ExperimentFailed) as caught:
        run.wait(60)
    told = str(caught.value)
    assert told.startswith("Origin: [b]\nExperiment could not run due to error: Traceback")
    assert flow.joined == ["abc"]
    until_gone(spinning)


def test_the_run_fails_as_soon_as_the_minimum_is_out_of_reach(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "raise", "b:1": "raise", "c:1": "spin"})
    error = failure_of(federation, flow)
    assert error.origin in ("a", "b") and (error.step, error.round) == ("train", 1)
    assert "needs 2 of its 3 sites" in str(error) and "lacks a, b" in str(error)
    assert "ValueError" in str(error) and not flow.calls("aggregator", 1)


@pytest.mark.parametrize("require", ["all", ["b"]])
def test_a_required_site_that_raises_fails_the_run(federation, tmp_path, require):
    error = failure_of(federation, Scripted(tmp_path, {"b:1": "raise"}, require=require))
    assert error.origin == "b" and "requires b" in str(error)


@pytest.mark.parametrize("where", ["a", "aggregator"])
def test_a_passing_network_error_is_retried(federation, tmp_path, where):
    flow = Scripted(tmp_path, {f"{where}:2": "once flaky"})
    run = finish(federation, flow)
    assert flow.joined == ["abc"] * 3 and kinds(run) == [(where, "exception", 2)]
    assert len(run.metrics()) == 12, "a step that ran twice logged twice"


def test_a_site_that_keeps_failing_is_invited_at_doubling_intervals(federation, tmp_path):
    flow = Scripted(tmp_path, {"c:*": "raise"}, rounds=9)
    run = finish(federation, flow, policy=Policy(max_failures=2))
    assert [failure.round for failure in run.failures] == [1, 2, 4, 8]
    assert flow.absent == [{"c": "exception"}] * 9


def test_the_message_stays_at_the_site_where_its_operator_can_read_it(federation, tmp_path):
    run = finish(federation, Scripted(tmp_path, {"b:1": "huge"}, rounds=1))
    text = run.failures[0].error_traceback
    assert "ValueError: [the message is kept at b" in text and "xxx" not in text
    assert "ValueError: xxx" in convoy(
        "envoy", "errors", federation.envoys["b"].folder, "--run", run.id
    )


def _failing_callable():
    raise OSError("no data")


def test_an_error_in_a_private_attribute_callable_is_that_nodes_failure(new_federation, tmp_path):
    sites = [
        Collaborator("a", private_attributes={"gain": 1}),
        Collaborator("b", _failing_callable),
    ]
    federation = new_federation(sites, envoy_settings={"error_detail": "full"})
    flow = Scripted(tmp_path, rounds=2)
    run = finish(federation, flow)
    assert kinds(run) == [("b", "exception", 1), ("b", "exception", 2)]
    assert run.failures[0].error_traceback.endswith("OSError: no data")
    assert "in _failing_callable" in run.failures[0].error_traceback and flow.joined == ["a", "a"]


def test_an_error_in_the_aggregators_callable_leaves_the_state_as_submitted(
    new_federation, tmp_path
):
    federation = new_federation("a", aggregator=Aggregator("", _failing_callable))
    flow = Scripted(tmp_path)
    error = failure_of(federation, flow)
    assert (error.origin, error.round) == ("aggregator", 0) and "OSError: no data" in str(error)
    assert flow.round == 1 and not hasattr(flow, "sites")


def test_failing_and_resubmitting_many_times_leaks_no_process_or_descriptor(
    new_federation, tmp_path
):
    federation = new_federation("ab")

    def cycle():
        for plan in ({"aggregator:1": "raise"}, {"a:1": "raise", "b:1": "spin"}):
            failure_of(
                federation, Scripted(tmp_path, plan), policy=Policy(on_collaborator_error="stop")
            )
        assert finish(federation, Scripted(tmp_path, rounds=1)).status == "completed"
        until_all_wait(federation)

    def descriptors():
        pids = [os.getpid(), *(node.pid for node in nodes(federation))]
        return [psutil.Process(pid).num_fds() for pid in pids]

    cycle()
    before = descriptors()
    for _ in range(7):
        cycle()
    until(lambda: all(now <= then for now, then in zip(descriptors(), before, strict=True)))
    assert not paths_under(federation.folder, "workers/*"), "a temporary folder is left"


def test_nodes_log_each_change_with_run_round_and_site(federation, tmp_path):
    run = finish(federation, Scripted(tmp_path, {"b:2": "raise"}))
    assert (
        f"run={run.id} round=2 site=b exception in step train"
        in federation.director.log.read_text()
    )
    assert f"run={run.id} round=3 site=a task finished" in federation.envoys["a"].log.read_text()


def test_output_past_the_limit_is_dropped_and_the_user_is_told(federation, tmp_path, capsys):
    finish(federation, Scripted(tmp_path, {"aggregator:1": "flood"}, rounds=1))
    printed = capsys.readouterr().out
    assert "bytes of output dropped" in printed and len(printed) < 50_000_000


def test_a_sites_output_is_read_whole_after_its_log_has_rotated(tmp_path):
    files = SiteFiles(tmp_path)
    lines = [str(n) * (6 << 20) for n in range(4)]
    (tmp_path / "runs" / "run").mkdir(parents=True)
    for line in lines:
        files.log_output("run", line)
    assert files.read_output("run").decode().split() == lines
