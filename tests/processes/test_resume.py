"""Going on with a failed or stopped run, from corrected source."""

import importlib
import itertools
import sys

import pytest
from support import failure_of, finish, write

from convoyfl import Aggregator, ExperimentFailed, FlowError, Policy

SOURCE = """
    from convoyfl import FLSpec, aggregator, collaborator

    class Total:
        def __init__(self):
            self.value = 0

    class Counting(FLSpec):
        @aggregator
        def start(self):
            self.sites, self.round, self.total = self.runtime.collaborators, 1, Total()
            self.next(self.train, foreach="sites")

        @collaborator
        def train(self):
            with open(self.folder / "tasks", "a") as file:
                file.write(f"{self.input}{self.round} ")
            self._tasks = getattr(self, "_tasks", 0) + 1
            self.part = self.rate * self._tasks  # train
            self.next(self.join)

        @aggregator
        def join(self, inputs):
            self.total.value += sum(each.part for each in inputs)
            assert self.round != 2
            self.round += 1
            if self.round <= 3:
                self.next(self.train, foreach="sites")
            else:
                self.next(self.end)

        @aggregator
        def end(self):
            pass
"""
FIXED = SOURCE.replace("assert self.round != 2", "# fixed\n")
_versions = itertools.count()


@pytest.fixture
def flow_from(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        name = f"counting_{next(_versions)}"
        write(tmp_path / f"{name}.py", source)
        importlib.invalidate_caches()
        flow = importlib.import_module(name).Counting()
        flow.folder = tmp_path
        flow.rate = 1
        return flow

    yield load
    for name in [name for name in sys.modules if name.startswith("counting_")]:
        del sys.modules[name]


def resume(federation, flow, run_id, policy=None, **options):
    flow.runtime = federation.runtime(["a", "b"], policy=policy)
    return flow.run(resume=run_id, **options)


def tasks(folder):
    return sorted((folder / "tasks").read_text().split())


def test_a_corrected_join_uses_the_stored_results(federation, flow_from, tmp_path):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    run = resume(federation, flow := flow_from(FIXED), error.run_id)
    assert (run.id, run.round, flow.total.value) == (error.run_id, 3, 12)
    assert tasks(tmp_path) == ["a1", "a2", "a3", "b1", "b2", "b3"]
    sources = [
        (event.round, event.data["source"]) for event in run.history(["submitted", "resumed"])
    ]
    assert [round_ for round_, _ in sources] == [0, 1] and sources[0][1] != sources[1][1]


@pytest.mark.parametrize(
    ("source", "options", "total"),
    [
        (FIXED.replace("  # train", " * 10"), {}, 2 + 40 + 60),
        (FIXED, {"update": {"rate": 100}}, 2 + 400 + 600),
        (FIXED, {"redo": True}, 12),
    ],
    ids=["edit", "update", "redo"],
)
def test_anything_else_runs_the_open_round_again(
    federation, flow_from, tmp_path, source, options, total
):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    resume(federation, flow := flow_from(source), error.run_id, **options)
    assert flow.total.value == total
    assert tasks(tmp_path) == ["a1", "a2", "a2", "a3", "b1", "b2", "b2", "b3"]


def test_a_subclass_that_corrects_only_the_join_uses_the_stored_results(
    federation, flow_from, tmp_path
):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    join = FIXED[FIXED.index("        @aggregator\n        def join") :]
    source = f"{SOURCE.replace('Counting', 'Broken')}\n    class Counting(Broken):\n{join}"
    resume(federation, flow := flow_from(source), error.run_id)
    assert flow.total.value == 12 and tasks(tmp_path) == ["a1", "a2", "a3", "b1", "b2", "b3"]


def test_a_resume_can_fail_and_be_resumed_again_after_restarts(federation, flow_from):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    with pytest.raises(ExperimentFailed):
        resume(federation, flow_from(SOURCE), error.run_id, redo=True)
    for node in (federation.director, federation.envoys["a"]):
        node.kill()
        node.start()
    run = resume(federation, flow := flow_from(FIXED), error.run_id)
    assert flow.total.value == 12 and len(run.failures) == 2


def test_a_resume_takes_todays_policy(federation, flow_from):
    source = FIXED.replace("  # train", ' / ((self.input, self.round) != ("b", 2))')
    error = failure_of(
        federation, flow_from(source), ["a", "b"], policy=Policy(min_collaborators=2)
    )
    resume(federation, flow := flow_from(source), error.run_id, Policy(min_collaborators=1))
    assert flow.total.value == 2 + 2 + (3 + 2)


def test_a_run_that_failed_in_its_first_step_can_be_updated(federation, flow_from):
    source = FIXED.replace("1, Total()", "1 // self.rate, Total()")
    flow = flow_from(source)
    flow.rate = 0
    error = failure_of(federation, flow, ["a", "b"])
    resume(federation, flow, error.run_id, update={"rate": 1})
    assert flow.total.value == 12


def test_a_completed_run_cannot_be_resumed(federation, flow_from):
    run = finish(federation, flow := flow_from(FIXED), ["a", "b"])
    with pytest.raises(ValueError, match="is completed"):
        resume(federation, flow, run.id)


def test_a_process_without_the_flows_classes_can_still_read_its_state(federation, flow_from):
    run = finish(federation, flow := flow_from(FIXED), ["a", "b"])
    del sys.modules[type(flow).__module__]
    with pytest.warns(UserWarning, match="stand-ins"):
        state = federation.runtime().attach(run.id).state()
    assert (state["round"], state["total"].value) == (4, 12)


def test_code_without_the_step_that_the_run_is_at_is_refused_and_not_stored(federation, flow_from):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    with pytest.raises(FlowError, match="is at the step 'train', which Counting does not have"):
        resume(federation, flow_from(FIXED.replace("train", "fit")), error.run_id)
    assert federation.runtime().attach(error.run_id).history("resumed") == []


def test_an_update_that_does_not_load_can_be_replaced(federation, flow_from):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    flow = flow_from(FIXED + "\n    class Broken:\n        def __setstate__(self, state): 1 / 0")
    broken = sys.modules[type(flow).__module__].Broken()
    broken.value = 1
    with pytest.raises(ExperimentFailed, match=r"self\.rate could not be loaded"):
        resume(federation, flow, error.run_id, update={"rate": broken})
    resume(federation, flow := flow_from(FIXED), error.run_id, update={"rate": 100})
    assert flow.total.value == 2 + 400 + 600


def test_a_site_step_cannot_start_to_need_an_underscore_attribute(federation, flow_from):
    error = failure_of(federation, flow_from(SOURCE), ["a", "b"])
    flow = flow_from(FIXED.replace("  # train", ' * getattr(self, "_scale", 1)'))
    flow._scale = 5
    flow._tasks = 0
    with pytest.raises(ValueError, match="now names _scale, but"):
        resume(federation, flow, error.run_id)


def test_an_update_reaches_a_private_attribute_and_is_not_broadcast(new_federation, flow_from):
    federation = new_federation(aggregator=Aggregator(private_attributes={"limit": 1}))
    source = SOURCE.replace("self.round != 2", "self.round <= self.limit")
    source = source.replace("  # train", ' * getattr(self, "limit", 1)')
    error = failure_of(federation, flow_from(source), ["a", "b"])
    resume(federation, flow := flow_from(source), error.run_id, update={"limit": 7})
    assert flow.total.value == 12 and not hasattr(flow, "limit")
