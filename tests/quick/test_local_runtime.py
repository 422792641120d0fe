"""What is particular to `LocalRuntime` in one process."""

import asyncio
import copy
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
from flows.semantics_flows import Base, Horizontal, Model, participants

from convoyfl import (
    Aggregator,
    Collaborator,
    ExperimentStopped,
    FlowError,
    LocalRuntime,
    log_metrics,
)


def flow_of(compute, runtime=None, combine=None, **attributes):
    members = {"compute": compute} | ({"combine": combine} if combine else {})
    flow = type("Flow", (Base,), members)(**attributes)
    flow.runtime = runtime or LocalRuntime(**participants())
    return flow


def results(*arguments, **attributes):
    return flow_of(*arguments, **attributes).run().state()["results"][-1]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("error", [KeyError("row"), SystemExit(3)], ids=repr)
def test_a_steps_exception_reaches_the_caller_unchanged(error, mode):
    def fail(flow):
        if (flow.input, flow.round) == ("b", 1):
            raise error

    flow = flow_of(fail, rounds=3)
    with pytest.raises(type(error)) as caught:
        flow.run(mode).wait()
    assert caught.value is error
    (run,) = flow.runtime.runs()
    (failure,) = run.failures
    assert (run.status, flow.round) == ("failed", 1)
    assert (failure.origin, failure.step, failure.round) == ("b", "work", 2)


def test_no_private_attribute_is_left_on_the_flow_after_a_failed_join():
    flow = flow_of(lambda flow: None, combine=lambda flow, inputs: flow.number / 0)
    with pytest.raises(ZeroDivisionError):
        flow.run()
    assert not hasattr(flow, "number")


def test_a_background_run_leaves_the_flow_alone_until_it_is_waited_for():
    entered = threading.Event()
    go = threading.Event()
    flow = flow_of(lambda flow: entered.set() or go.wait(), rounds=2)
    run = flow.run(mode="async")
    entered.wait()
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.01)
    assert (run.status, run.state()["round"], hasattr(flow, "round")) == ("running", 0, False)
    assert flow.runtime.attach(run.id) is run
    go.set()
    assert [event.kind for event in run.events()][-2:] == ["round_joined", "completed"]
    assert (run.wait().round, flow.round) == (2, 2)
    run.stop()
    assert run.status == "completed"


def test_stop_ends_an_endless_join_and_gives_the_state_from_before_it():
    entered = threading.Event()
    left = threading.Event()

    def spin(flow, inputs):
        flow.model += 1
        try:
            while flow.round == 2:
                entered.set()
        finally:
            if flow.round == 2:
                left.set()

    flow = flow_of(lambda flow: None, combine=spin, rounds=5, model=np.zeros(100_000))
    run = flow.run(mode="async")
    entered.wait()
    flow.stop()
    assert left.wait(60)
    assert (run.status, flow.round, set(flow.model)) == ("stopped", 2, {2})
    with pytest.raises(ExperimentStopped):
        run.wait()


def test_two_runs_of_one_class_can_be_awaited_at_once():
    both = threading.Barrier(2)

    def meet(flow):
        both.wait()
        return flow.label

    first = flow_of(meet, label="first", rounds=2)
    second = copy.copy(first)
    second.label = "second"
    second.runtime = first.runtime

    async def main():
        return await asyncio.gather(first.run(mode="async"), second.run(mode="async"))

    assert [run.status for run in asyncio.run(main())] == ["completed"] * 2
    assert (first.results[-1], second.results[-1]) == (["first"] * 3, ["second"] * 3)


def test_overlapping_runs_with_checkpoints_each_record_only_their_own_output():
    both = threading.Barrier(2)
    streams = (sys.stdout, sys.stderr)

    def talk(flow):
        both.wait()
        print(flow.label)
        both.wait()

    runs = [flow_of(talk, checkpoint=True, label=label).run(mode="async") for label in "xy"]
    printed = ["".join(step.output for step in run.wait().steps()) for run in runs]
    assert printed == ["x\n" * 3, "y\n" * 3]
    assert (sys.stdout, sys.stderr) == streams


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"prohibited_data_types": [np.ndarray]}, r"self.result\['m'\].weights is a numpy.ndarray"),
        ({"prohibited_data_types": ["numpy.ndarary"]}, "not a class.*'ndarray'"),
        ({"allowed_data_types": [int, str, list, dict]}, r"self.result\['m'\] is a .*Model"),
        ({"prohibited_data_types": ["list"]}, "self.sites is a builtins.list"),
    ],
)
def test_a_forbidden_type_is_refused_with_its_path(rule, message):
    with pytest.raises(FlowError, match=message):
        results(lambda flow: {"m": Model()}, LocalRuntime(**participants(), **rule))


def test_type_rules_leave_private_and_underscore_attributes_alone():
    def keep(flow):
        flow._mean = flow.rows.mean(axis=0)
        return len(flow._mean)

    runtime = LocalRuntime(**participants(), prohibited_data_types=["numpy.ndarray"])
    assert results(keep, runtime) == [2, 2, 2]


def test_a_private_object_is_refused_as_a_policy_failure_but_a_copy_may_leave():
    flow = flow_of(lambda flow: [flow.diary])
    with pytest.raises(FlowError, match=r"self.result\[0\] is the private attribute self.diary"):
        flow.run()
    assert [(f.origin, f.kind) for f in flow.runtime.runs()[0].failures] == [("a", "policy")]
    assert results(lambda flow: (flow.diary.copy(), flow.number)) == [([], 1), ([], 2), ([], 3)]


def test_the_aggregators_private_object_may_not_be_sent_out():
    runtime = LocalRuntime(Aggregator(private_attributes={"held": [1]}), [Collaborator("a")])
    with pytest.raises(FlowError, match=r"is the private attribute self\.held"):
        results(lambda flow: None, runtime, lambda flow, inputs: flow.held, rounds=2)


def test_changes_to_a_private_dict_show_and_last_into_the_next_run():
    def count(flow):
        flow.count += 1
        return flow.lock.locked()

    site = Collaborator("a")
    site.private_attributes = {"count": 0, "lock": threading.Lock()}
    flow = flow_of(count, LocalRuntime(collaborators=[site]), rounds=2)
    flow.run()
    flow.run()
    assert site.private_attributes["count"] == 4


def test_a_callable_runs_at_every_run_and_wins_over_a_dict():
    calls = []
    site = Collaborator("a", lambda word: calls.append(word) or {"word": word}, word="called")
    site.private_attributes = {"word": "given"}
    runtime = LocalRuntime(collaborators=[site])
    assert calls == []
    for _ in range(2):
        with pytest.warns(UserWarning, match="using the callable"):
            assert results(lambda flow: flow.word, runtime) == ["called"]
    assert len(calls) == 2


def test_a_tensor_kept_at_a_site_keeps_its_graph_while_the_join_gets_a_leaf():
    import torch

    def forward_then_backward(flow):
        if flow.round == 0:
            flow.weight = torch.ones(1, requires_grad=True)
            flow.output = flow.weight * flow.number
            return None
        flow.output.backward(flow.gradient)
        return flow.weight.grad.item()

    def differentiate(flow, inputs):
        (inputs[0].output * 10).backward()
        flow.gradient = inputs[0].output.grad
        return [each.result for each in inputs]

    assert results(forward_then_backward, None, differentiate, rounds=2) == [10, 20, 30]


def test_a_parameters_gradient_reaches_the_join():
    import torch

    def differentiate(flow):
        (flow.model.weight.sum() * flow.number).backward()
        return flow.model

    models = results(differentiate, model=torch.nn.Linear(1, 1))
    assert [model.weight.grad.item() for model in models] == [1, 2, 3]


def test_an_attribute_that_cannot_be_copied_may_reach_a_join_but_is_named_at_a_fan_out():
    def hold(flow):
        return {"lock": threading.Lock()}

    assert not results(hold)[0]["lock"].locked()
    with pytest.raises(FlowError, match=r"self\.results is a builtins.list that cannot be copied"):
        results(hold, rounds=2)


def test_log_metrics_takes_numbers_inside_a_step():
    with pytest.raises(FlowError, match="only inside a running step"):
        log_metrics(loss=1)
    with pytest.raises(FlowError, match="numbers only, and name is a str"):
        results(lambda flow: log_metrics(name=flow.input))


def test_a_finished_flow_can_be_pickled_and_is_not_kept_alive_by_its_runtime():
    flow = Horizontal()
    flow.runtime = runtime = LocalRuntime(**participants())
    flow.run()
    assert pickle.loads(pickle.dumps(flow)).model.tolist() == flow.model.tolist()
    model = weakref.ref(flow.model)
    del flow
    gc.collect()
    assert (model(), runtime.runs()) == (None, [])


def test_the_runtime_gives_names_and_takes_participants():
    runtime = LocalRuntime()
    runtime.aggregator = Aggregator("centre")
    runtime.collaborators = [Collaborator("b", num_gpus=0.5), Collaborator("a", num_cpus=999)]
    runtime.collaborators.clear()
    assert (runtime.aggregator, runtime.backend) == ("centre", "single_process")
    assert results(lambda flow: flow.input, runtime) == runtime.collaborators == ["b", "a"]


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: LocalRuntime(backend="dask"), ValueError, "single_process"),
        (lambda: LocalRuntime(collaborators=["a"]), TypeError, r"Collaborator\('a'\)"),
        (lambda: LocalRuntime(num_actor=2), TypeError, "'num_actor'.*mean 'num_actors'"),
        (lambda: LocalRuntime([Collaborator("a")]), TypeError, "collaborators="),
        (lambda: Base(checkpoint="yes"), ValueError, "True or False"),
        (lambda: setattr(Base(), "runtime", "local"), TypeError, "LocalRuntime"),
        (lambda: Base().run(), FlowError, "no runtime"),
        (lambda: flow_of(id).run(resume="1"), ValueError, "nothing to resume"),
        (
            lambda: results(id, LocalRuntime(collaborators=[Collaborator("a")] * 2)),
            ValueError,
            "2 collaborators are named 'a'",
        ),
    ],
)
def test_wrong_use_is_refused_with_the_cure(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_each_call_of_log_metrics_is_one_row():
    def compute(self):
        log_metrics(epoch=0, loss=0.5)
        log_metrics(accuracy=0.9, epoch=1)

    rows = [row for row in flow_of(compute).run().metrics() if "epoch" in row]
    assert [(row["epoch"], row.get("accuracy")) for row in rows] == [(0, None), (1, 0.9)] * 3


def test_a_finished_runs_state_is_not_the_next_runs():
    flow = flow_of(lambda self: None, rate=1)
    first = flow.run()
    flow.rate = 2
    flow.run()
    assert first.state()["rate"] == 1


def test_stopping_an_earlier_run_that_has_ended_leaves_the_flow_alone():
    flow = flow_of(lambda self: None, rate=1)
    first = flow.run(mode="async")
    list(first.events())
    flow.rate = 2
    flow.run()
    first.stop()
    assert flow.rate == 2
