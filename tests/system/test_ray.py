"""The Ray backend, on a cluster of two nodes. `test_semantics.py` covers the rules of flows."""

import importlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from flows.ray_cluster import cluster, quiet_environment
from flows.semantics_flows import Base, Drawing, participants
from support import until, write
from support.services import hold_port

from convoyfl import Collaborator, ConvoyError, FlowError, LocalRuntime


@pytest.fixture(scope="module", autouse=True)
def two_nodes():
    with cluster({"num_cpus": 1}, {"num_cpus": 1, "num_gpus": 1}):
        yield


@pytest.fixture(scope="module")
def runtime(two_nodes):
    return LocalRuntime(**participants(), backend="ray", num_actors=2)


def results(runtime, compute, **attributes):
    class Flow(Base):
        def compute(self):
            return compute(self)

    flow = Flow(**attributes)
    flow.runtime = runtime
    flow.run()
    return flow.results[-1]


def placement(flow):
    import ray

    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_assigned_resources()


def test_actors_reserve_their_largest_request_and_spread_over_the_nodes():
    sites = [Collaborator(f"s{n}", num_cpus=0.25) for n in range(18)]
    sites += [Collaborator("big", num_cpus=1), Collaborator("gpu", num_cpus=1, num_gpus=0.5)]
    runtime = LocalRuntime(collaborators=sites, backend="ray", num_actors=2)
    pids, nodes, reserved = zip(*results(runtime, placement), strict=True)
    runtime.close()
    assert len(set(pids) - {os.getpid()}) == len(set(nodes)) == 2
    assert reserved[-2:] == ({"CPU": 1}, {"CPU": 1, "GPU": 0.5})
    assert {pid for pid, *_ in results(runtime, placement)}.isdisjoint(pids)


@pytest.mark.parametrize(
    ("needs", "actors", "message"),
    [
        ({"num_cpus": 2}, 1, "needs 2 CPUs, and Ray's largest node has 1"),
        ({"num_cpus": 1}, 3, "3 actors need 3 CPUs, and Ray has 2"),
        ({"num_gpus": 0.6}, 2, "2 actors need 1.2 GPUs, and Ray has 1"),
        ({}, 0, "num_actors must be 1 or more"),
    ],
)
def test_asking_for_more_than_exists_fails_at_construction(needs, actors, message):
    sites = [Collaborator(name, **needs) for name in "abc"]
    with pytest.raises(ValueError, match=message):
        LocalRuntime(collaborators=sites, backend="ray", num_actors=actors)


def test_private_attributes_live_in_their_actor_and_a_dict_lasts_across_runs():
    def count(flow):
        flow.count += 1
        return flow.count, getattr(flow, "built_in", None) == os.getpid()

    def build():
        return {"count": 0, "lock": threading.Lock(), "built_in": os.getpid()}

    runtime = LocalRuntime(backend="ray")
    runtime.collaborators = sites = [Collaborator("dict"), Collaborator("callable", build)]
    sites[0].private_attributes = {"count": 10}
    assert results(runtime, count) == [(11, False), (1, True)]
    assert results(runtime, count) == [(12, False), (1, True)]
    assert sites[0].private_attributes == {"count": 10}
    sites[0].private_attributes = {"count": 10}
    assert results(runtime, count)[0] == (11, False)
    sites[0].private_attributes["count"] = 20
    assert results(runtime, count)[0] == (21, False)


def test_placement_does_not_change_random_draws(runtime):
    def draws(runtime, seed=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        return results(runtime, lambda flow: (random.random(), np.random.rand()), rounds=2)

    packed = LocalRuntime(**participants(), backend="ray", num_actors=1)
    first = draws(runtime, seed=1)
    assert draws(packed, seed=1) == first
    assert len({number for pair in [*first, *draws(packed)] for number in pair}) == 12
    one, two = Drawing(), Drawing()
    one.runtime = packed
    two.runtime = runtime
    assert one.run().state()["results"] == two.run().state()["results"]


def test_the_broadcast_is_stored_once_a_round_and_each_site_gets_its_own_copy(runtime, monkeypatch):
    import ray

    def add(flow):
        flow.model += flow.number
        return flow.model

    stored = []
    put = ray.put
    monkeypatch.setattr(ray, "put", lambda parcel: stored.append(parcel) or put(parcel))
    models = results(runtime, add, model=np.zeros(100_000))
    assert [[each.nbytes for each in parcel.buffers] for parcel in stored] == [[800_000]]
    assert [(set(model), model.flags.writeable) for model in models] == [
        ({number}, True) for number in (1, 2, 3)
    ]


def test_a_torch_model_and_its_optimizer_travel_together_and_draw_per_site(runtime):
    import torch

    def train(flow):
        loss = flow.model(torch.ones(1)).sum()
        flow.optimizer.zero_grad()
        loss.backward()
        flow.optimizer.step()
        return flow.model, loss, torch.rand(1).item()

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
    one_actor = ["a", "c"]

    def in_order(names):
        class Flow(Base):
            def prepare(self):
                self.sites = names

            compute = train

        torch.manual_seed(0)
        flow = Flow(rounds=2, **state)
        flow.runtime = runtime
        flow.run()
        return flow.results[-1]

    (trained, loss, first), (_, _, second) = in_order(one_actor)
    assert (trained.weight.item(), trained.weight.grad) == (-1, None)
    assert loss.is_leaf and loss.requires_grad
    assert first != second
    assert [draw for *_, draw in in_order(one_actor[::-1])] == [second, first]


class Picky(Exception):
    def __init__(self, site, *, code):
        super().__init__(f"{site} failed with {code}")
        self.code = code
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "make", [KeyError, SystemExit, lambda site: Picky(site, code=7)], ids=["key", "exit", "custom"]
)
def test_the_first_failing_sites_exception_reaches_the_caller(runtime, make):
    def fail(flow):
        if flow.input != "a":
            raise make(flow.input)

    with pytest.raises(type(expected := make("b"))) as caught:
        results(runtime, fail)
    assert type(caught.value) is type(expected)
    assert str(caught.value) == str(expected)
    assert getattr(caught.value, "code", None) == getattr(expected, "code", None)
    assert "raise make(flow.input)" in str(caught.value.__cause__)
    assert results(runtime, lambda flow: flow.input) == ["a", "b", "c"]


def test_an_exception_in_a_callable_names_its_site():
    sites = [Collaborator("a"), Collaborator("b", lambda: 1 / 0)]
    flow = Base()
    flow.runtime = LocalRuntime(collaborators=sites, backend="ray")
    with pytest.raises(ZeroDivisionError):
        flow.run()
    assert [each.origin for each in flow.runtime.runs()[0].failures] == ["b"]


def test_an_attribute_that_cannot_be_pickled_is_named(runtime):
    with pytest.raises(FlowError, match=r"self\.result is a _thread\.lock that cannot be sent"):
        results(runtime, lambda flow: threading.Lock())
    with pytest.raises(FlowError, match=r"self\.lock is a _thread\.lock that cannot be sent"):
        results(runtime, lambda flow: None, lock=threading.Lock())


def test_a_dead_actor_fails_the_run_and_is_replaced(runtime):
    with pytest.raises(ConvoyError, match="actor that ran b died"):
        results(runtime, lambda flow: flow.input == "b" and os.kill(os.getpid(), signal.SIGKILL))
    assert results(runtime, lambda flow: flow.number) == [1, 2, 3]


def test_the_source_that_a_killed_actor_left_is_removed(runtime):
    def where(flow):
        return os.getpid(), next(path for path in sys.path if "convoy-actor" in path)

    (_, kept), (pid, left), _ = results(runtime, where)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))
    assert os.listdir(left)
    results(LocalRuntime(**participants(), backend="ray", num_actors=1), where)
    assert os.path.exists(kept) and not os.path.exists(left)
    with pytest.raises(ConvoyError, match="died"):
        results(runtime, where)


def test_stop_ends_a_site_that_is_mid_step(runtime, tmp_path):
    os.mkfifo(pipe := tmp_path / "pid")

    class Endless(Base):
        def compute(self):
            if self.input == "b":
                pipe.write_text(str(os.getpid()))
                time.sleep(600)

    flow = Endless()
    flow.runtime = runtime
    run = flow.run(mode="async")
    actor = psutil.Process(int(pipe.read_text()))
    run.stop()
    actor.wait(60)
    assert (run.status, flow.round) == ("stopped", 0)
    assert results(runtime, lambda flow: flow.number) == [1, 2, 3]


def test_own_modules_are_shipped_and_an_edit_is_seen(runtime, tmp_path, monkeypatch):
    # The actors are running already, so this folder is on no path of theirs.
    results(runtime, lambda flow: None)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_helper.py").write_text("WORD = 'late'\n")
    source = "class Box:\n    def word(self):\n        import late_helper\n        return {}\n"
    (tmp_path / "boxes.py").write_text(source.format("late_helper.WORD"))
    boxes = importlib.import_module("boxes")
    word, box = results(runtime, lambda flow: (flow.box.word(), boxes.Box()), box=boxes.Box())[0]
    assert (word, type(box)) == ("late", boxes.Box)
    (tmp_path / "boxes.py").write_text(source.format("'edited'"))
    importlib.reload(boxes)
    assert results(runtime, lambda flow: boxes.Box().word()) == ["edited"] * 3
    del sys.modules["boxes"]


def test_modules_and_files_that_are_named_reach_the_actors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "word.txt", "sent")
    source = "import pathlib\nHERE = pathlib.Path(__file__).parent\n"
    write(tmp_path / "by_name.py", source + "def read(): return (HERE / 'word.txt').read_text()")

    def read(flow):
        module = importlib.import_module("_".join(["by", "name"]))
        return module.read(), str(module.HERE)

    runtime = LocalRuntime(**participants(), backend="ray", modules="by_name", files="word.txt")
    words, folders = zip(*results(runtime, read), strict=True)
    runtime.close()
    sys.modules.pop("by_name", None)
    assert set(words) == {"sent"} and str(tmp_path) not in folders


def test_an_unguarded_script_starts_its_own_ray_and_keeps_its_classes(tmp_path, stack):
    script = """
        import os, sys
        from convoyfl import *

        LocalRuntime()
        assert "ray" not in sys.modules
        seen = []

        class Note:
            def file(self):
                seen.append(self.home)

        class Flow(FLSpec):
            @aggregator
            def start(self):
                self.sites = self.runtime.collaborators
                self.next(self.work, foreach="sites")

            @collaborator
            def work(self):
                self.note = Note()
                self.note.home = os.environ["HOME"] + self.suffix
                self.next(self.end)

            @aggregator
            def end(self, inputs):
                assert type(inputs[0].note) is Note
                inputs[0].note.file()

        collaborator = Collaborator("a", lambda: {"suffix": SUFFIX})
        flow = Flow()
        flow.runtime = LocalRuntime(collaborators=[collaborator], backend="ray")
        for SUFFIX in "!?":
            flow.run()
        assert seen == [os.environ["HOME"] + suffix for suffix in "!?"], seen

        import psutil, ray
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        services = [p for p in psutil.Process().children() if "dashboard.py" in str(p.cmdline())]
        (environment,) = [each.environ() for each in services]
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
        assert environment["HOME"] != os.environ["HOME"]
        assert os.listdir(environment["HOME"]).count("ray_bootstrap_config.yaml")
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        environment = os.environ | quiet_environment(home)
        del environment["RAY_ADDRESS"]
        # As a cluster leaves it when it is killed. It must not keep a new one from starting.
        write(Path(home, "ray", "ray_current_cluster"), f"127.0.0.1:{hold_port(stack)}")
        command = [sys.executable, "script.py"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
