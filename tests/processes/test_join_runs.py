"""A doubtful join waits for its sites or fails, and every cure that the message names works."""

import inspect

import pytest
from flows.scripted import Scripted
from support import failure_of, start, until

from convoyfl import CutoffTimePolicy, ExperimentFailed, Policy, aggregator


class ByCount(Scripted):
    """The gains are 1, 2 and 3, so each whole round adds 2."""

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.train, foreach="sites")

    @aggregator
    def join(self, inputs):
        self.model = sum(each.model for each in inputs) / len(self.sites)
        self.joined.append("".join(each.input for each in inputs))
        self.round += 1
        if self.round <= self.rounds:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)


class Insisting(ByCount):
    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.train, foreach="sites", require="all")


class Allowing(ByCount):
    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.train, foreach="sites", require=[])


class ByPosition(ByCount):
    @aggregator
    def join(self, inputs):
        self.model = inputs[1].model
        self.next(self.end)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_join_runs.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def resume(federation, flow, run_id, **options):
    flow.runtime = federation.runtime()
    return flow.run(resume=run_id, **options)


def tries(flow, round_=1):
    return [len(flow.calls(site, round_)) for site in "abc"]


def test_the_failure_names_the_site_the_line_and_the_cure(federation, tmp_path):
    error = failure_of(federation, ByCount(tmp_path, {"a:1": "raise"}))
    assert (error.origin, error.step, error.round) == ("a", "train", 1)
    assert "'join' was not run without a, because" in str(error)
    assert f"{line_of(ByCount.join, '/ len')} divides by the number of all" in str(error)
    assert line_of(ByCount.start, "foreach") in str(error)
    assert 'require="all"' in str(error) and "require=[]" in str(error)


@pytest.mark.parametrize("corrected", [ByCount, Insisting, Allowing])
def test_a_resume_asks_only_the_absent_site_again(federation, tmp_path, corrected):
    error = failure_of(federation, ByCount(tmp_path, {"a:1": "once raise"}, rounds=2))
    resume(federation, flow := corrected(tmp_path), error.run_id)
    assert flow.joined == ["abc", "abc"] and flow.model[0] == 4
    assert tries(flow) == [2, 1, 1]


@pytest.mark.parametrize("redo", [False, True])
def test_an_added_require_holds_for_the_open_round(federation, tmp_path, redo):
    error = failure_of(federation, ByCount(tmp_path, {"a:1": "raise"}, rounds=1))
    with pytest.raises(ExperimentFailed, match="requires a"):
        resume(federation, Insisting(tmp_path), error.run_id)
    resume(federation, flow := Allowing(tmp_path), error.run_id, redo=redo)
    assert flow.joined == ["bc"] and tries(flow) == [3, 1 + redo, 1 + redo]


def test_one_fan_outs_require_does_not_speak_for_another(federation, tmp_path):
    error = failure_of(federation, Allowing(tmp_path, {"a:*": "raise"}))
    assert error.round == 2 and line_of(ByCount.join, "foreach") in str(error)
    assert line_of(Allowing.start, "foreach") not in str(error)


def test_a_doubtful_join_waits_for_a_straggler(federation, tmp_path):
    flow = ByCount(tmp_path, {"a:1": "hold"}, rounds=2)
    run = start(federation, flow, policy=Policy(stragglers=CutoffTimePolicy(0.2, 2)))
    notice = next(each for each in run.events() if "after all" in each.text)
    assert "divides by the number of all the sites" in notice.text
    flow.release("a")
    run.wait(60)
    assert flow.joined == ["abc", "abc"] and flow.model[0] == 4
    assert tries(flow)[1:] == [1, 1] and tries(flow, 2) == [1, 1, 1]


def test_a_doubtful_join_waits_for_a_lost_site(federation, tmp_path):
    flow = ByCount(tmp_path, {"a:1": "hold"}, rounds=1)
    run = start(federation, flow, policy=Policy(lost_after=2))
    until(lambda: flow.calls("a", 1))
    federation.envoys["a"].cut()
    next(each for each in run.events() if "after all" in each.text)
    flow.release("a")
    federation.envoys["a"].restore()
    run.wait(60)
    assert flow.joined == ["abc"] and flow.model[0] == 2


def test_a_wait_that_runs_out_gives_the_joins_reason(federation, tmp_path):
    flow = ByCount(tmp_path, {"a:1": "hold"})
    run = start(federation, flow, policy=Policy(lost_after=2, quorum_timeout=0.5))
    until(lambda: flow.calls("a", 1))
    federation.envoys["a"].cut()
    with pytest.raises(ExperimentFailed, match=r"(?s)quorum_timeout.*divides by.*require="):
        run.wait(60)


def test_a_join_by_position_is_waited_for_from_the_start(federation, tmp_path, capsys):
    flow = ByPosition(tmp_path, {"a:1": "hold"})
    run = start(federation, flow, policy=Policy(stragglers=CutoffTimePolicy(0.01, 2)))
    until(lambda: run.info().reported == ["b", "c"])
    with pytest.raises(ValueError, match="cannot be joined without a"):
        run.skip("a")
    flow.release("a")
    assert run.wait(60).failures == [] and flow.model[0] == 2
    assert "needs all its sites" in capsys.readouterr().err
