"""Workers that cannot report their own failure."""

import os
import signal

import psutil
import pytest
from flows.loading_data import ForksLoadersEachRound, LoadsInWorkers
from flows.scripted import Scripted
from support import failure_of, family, finish, is_alive, kinds, start, until_gone

from convoyfl import ExperimentFailed, FLSpec, Policy, aggregator, collaborator


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("segfault", ["SIGSEGV", "scripted.py", "in misbehave", "in train"]),
        ("SIGKILL", ["SIGKILL", "out of memory"]),
        ("_exit", ["exited with status 7"]),
    ],
)
def test_a_crash_is_reported_and_the_task_tried_again(federation, tmp_path, action, words):
    flow = Scripted(tmp_path, {"b:2": f"once {action}"})
    run = finish(federation, flow)
    assert kinds(run) == [("b", "crash", 2)] and run.failures[0].step == "train"
    assert [word for word in words if word not in run.failures[0].error_traceback] == []
    assert flow.joined == ["abc"] * 3 and flow.tasks["b"] == [1, 2, 3]


def test_a_site_that_crashes_on_every_try_is_absent(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:1": "segfault"}, rounds=2)
    run = finish(federation, flow, policy=Policy(retries=2))
    assert kinds(run) == [("b", "crash", 1)] * 3 and flow.absent == [{"b": "crash"}, {}]


def test_a_crashed_aggregator_joins_the_same_inputs_again(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:2": "once segfault", "b:2": "raise"})
    run = finish(federation, flow)
    assert kinds(run) == [("b", "exception", 2), ("aggregator", "crash", 2)]
    assert flow.joined == ["abc", "ac", "abc"] and len(flow.calls("a", 2)) == 1


def test_an_aggregator_out_of_tries_fails_the_run_with_the_last_known_state(federation, tmp_path):
    flow = Scripted(tmp_path, {"aggregator:2": "segfault"})
    error = failure_of(federation, flow)
    assert str(error).startswith("Origin: [aggregator]\nExperiment could not run due to error: The")
    assert (error.kind, error.step, flow.joined) == ("crash", "join", ["abc"])
    assert len(flow.calls("aggregator", 2)) == 2


def test_an_aggregator_that_dies_for_good_ends_the_sites_mid_step(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:2": "stubborn"})
    run = start(federation, flow, policy=Policy(retries=0))
    processes = family(tmp_path, "a")
    os.kill(*flow.calls("aggregator", 1), signal.SIGKILL)
    with pytest.raises(ExperimentFailed, match=r"Origin: \[aggregator\]"):
        run.wait(60)
    until_gone(processes)


@pytest.mark.parametrize("where", ["a", "aggregator"])
@pytest.mark.parametrize(
    ("action", "limit", "stack"),
    [
        ("SIGSTOP", "lost_after", False),
        ("frozen", "lost_after", True),
        ("deadlock", "stall_timeout", True),
        ("spin", "step_timeout", True),
    ],
)
def test_an_unresponsive_worker_is_killed_and_replaced(
    federation, tmp_path, where, action, limit, stack
):
    flow = Scripted(tmp_path, {f"{where}:1": f"once {action}"}, rounds=1)
    run = finish(federation, flow, ["a"], policy=Policy(**{limit: 1.5}))
    assert kinds(run) == [(where, "unresponsive", 1)] and flow.joined == ["a"]
    text = run.failures[0].error_traceback
    assert limit in text and ("in misbehave" in text) == stack
    assert not is_alive(flow.calls(where, 1)[0])


@pytest.mark.parametrize("action", ["gil", "child"])
def test_a_silent_worker_that_is_working_is_left_alone(federation, tmp_path, action):
    policy = Policy(lost_after=1.5, stall_timeout=1.5)
    run = finish(federation, Scripted(tmp_path, {"a:1": action}, 1), ["a"], policy=policy)
    assert run.failures == []


def test_a_workers_family_is_ended_even_if_its_reaper_is_killed(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "once stubborn"}, rounds=1)
    run = start(federation, flow, ["a"])
    processes = family(tmp_path, "a")
    psutil.Process(processes[0]).parent().kill()
    assert kinds(run.wait(60)) == [("a", "crash", 1)] and not any(map(is_alive, processes))


def test_a_step_may_use_a_data_loader_with_worker_processes(federation):
    flow = LoadsInWorkers()
    run = finish(federation, flow, ["a"])
    assert run.failures == [] and flow.totals == [120.0] * 3 and len(flow.loaders) == 2
    until_gone(flow.loaders)
    (notice,) = run.history(["notice"])
    assert notice.text.startswith("A restart of a would fail just now: self._loader._iterator ")


def test_a_data_loader_may_fork_anew_each_round_after_multithreaded_work(federation):
    run = finish(federation, flow := ForksLoadersEachRound(), ["a"])
    assert run.failures == [] and flow.totals == [4 * 256 * 256] * 3 and len(flow.loaders) == 6
    until_gone(flow.loaders)


class Scheduled(FLSpec):
    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.policies = [os.sched_getscheduler(0)]
        self.next(self.look, foreach="sites")

    @collaborator
    def look(self):
        self.policy = os.sched_getscheduler(0)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.policies += [each.policy for each in inputs]
        self.next(self.end)

    @aggregator
    def end(self):
        pass


def test_steps_do_not_inherit_their_nodes_scheduling_policy(federation):
    finish(federation, flow := Scheduled())
    assert flow.policies == [os.sched_getscheduler(0)] * 4
    assert os.sched_getscheduler(federation.director.pid) != os.SCHED_OTHER
