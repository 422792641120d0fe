"""Any process may die at any moment, and the result stays the same bit for bit."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import chaos
import psutil
import pytest
from flows.scripted import Scripted
from flows.stateful import Stateful, participants
from support import (
    family,
    finish,
    is_alive,
    kinds,
    paths_under,
    start,
    until,
    until_all_wait,
    until_gone,
)

from convoyfl import ExperimentFailed
from convoyfl.envoy.operator import Site
from convoyfl.testing import Federation

EVERY_TASK = sorted(f"{site}{round_}" for site in "ab" for round_ in (1, 2, 3, 4))


@pytest.fixture(scope="module")
def stateful():
    members = participants()
    with Federation(members["sites"], members["aggregator"]) as federation:
        yield federation


@pytest.fixture(scope="module")
def undisturbed(stateful, tmp_path_factory):
    finish(stateful, flow := Stateful(tmp_path_factory.mktemp("undisturbed")))
    return flow.model.tobytes()


def run_through_crash(federation, node, point, flow, meanwhile=lambda: None):
    until_all_wait(federation)
    node.stop()
    node.start({"CONVOY_CRASH_AT": point})
    until_all_wait(federation)

    def restart():
        # Not `node.wait`, whose SIGKILL at its timeout would pass for the crash.
        until(lambda: not node.is_running, problem="the crash point was never reached")
        try:
            assert node.wait() == -signal.SIGKILL
            meanwhile()
        finally:
            node.start()

    before = len(federation.runtime().runs())
    with ThreadPoolExecutor(1) as pool:
        restarted = pool.submit(restart)
        run = finish(federation, flow)
        restarted.result()
    assert len(federation.runtime().runs()) == before + 1
    return run


@pytest.mark.parametrize(
    "point",
    [
        "after_submit",
        *(f"{name}:{n}" for name in ("before_commit", "after_commit") for n in (1, 2, 3, 4, 5, 7)),
        *(f"before_sync:{n}" for n in (1, 3, 6)),
        *(f"{name}:{n}" for name in ("after_send_task", "before_result") for n in (1, 4)),
    ],
)
def test_the_director_may_die_at_any_point(stateful, undisturbed, tmp_path, point):
    flow = Stateful(tmp_path)
    run = run_through_crash(stateful, stateful.director, f"director.{point}", flow)
    assert flow.model.tobytes() == undisturbed and run.failures == []
    assert flow.tasks_run() == EVERY_TASK, "a finished task ran twice"


@pytest.mark.parametrize(
    ("point", "repeated"),
    [
        ("after_task:1", []),
        ("after_task:3", []),
        ("before_sync:1", ["a1"]),
        ("before_sync:3", ["a3"]),
        ("before_commit:3", ["a2"]),
        ("after_commit:3", []),
        ("after_upload:2", []),
        ("after_send:2", []),
    ],
)
def test_an_envoy_may_die_at_any_point(stateful, undisturbed, tmp_path, point, repeated):
    flow = Stateful(tmp_path)
    run = run_through_crash(stateful, stateful.envoys["a"], f"envoy.{point}", flow)
    assert flow.model.tobytes() == undisturbed and run.failures == []
    assert flow.tasks_run() == sorted(EVERY_TASK + repeated)


@pytest.mark.parametrize(
    ("point", "repeated"),
    [
        ("director.before_sync:1", []),
        ("director.before_sync:4", []),
        ("envoy.before_sync:1", ["a1"]),
        ("envoy.before_sync:3", ["a3"]),
    ],
)
def test_a_half_written_checkpoint_is_never_used(stateful, undisturbed, tmp_path, point, repeated):
    node = stateful.director if point.startswith("director") else stateful.envoys["a"]
    flow = Stateful(tmp_path)
    torn = []

    def tear_the_newest_blobs():
        """The model and the node's own state, just written and not yet named by the journal."""
        blobs = paths_under(node.folder / "runs", "*/*/" + "[0-9a-f]" * 32)
        blobs.sort(key=lambda path: path.stat().st_mtime_ns)
        torn.extend(path for path in blobs[-2:] if path.parent == blobs[-1].parent)
        for path in torn:
            os.truncate(path, path.stat().st_size // 2)

    run = run_through_crash(stateful, node, point, flow, tear_the_newest_blobs)
    assert {path.parent.parent.name for path in torn} == {run.id}
    assert flow.model.tobytes() == undisturbed and run.failures == []
    assert flow.tasks_run() == sorted(EVERY_TASK + repeated)


def test_everything_may_die_at_once(stateful, undisturbed, tmp_path):
    run = start(stateful, flow := Stateful(tmp_path))
    until(lambda: "a2" in flow.tasks_run())
    everything = [stateful.director, *stateful.envoys.values()]
    for node in everything:
        node.kill()
    for node in reversed(everything):
        node.start()
    assert run.wait(60).failures == [] and flow.model.tobytes() == undisturbed


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_sites_train_on_while_the_director_is_away(federation, tmp_path, capsys, how):
    flow = Scripted(tmp_path, {"a:2": "hold"})
    run = start(federation, flow)
    (tmp_path / "queued").mkdir()
    queued = start(federation, Scripted(tmp_path / "queued"))
    until(lambda: flow.calls("a", 2))
    getattr(federation.director, how)()
    until(lambda: not is_alive(*flow.calls("aggregator", 1)))
    flow.release("a")
    until(
        lambda: f"{run.id} round=2 site=a task finished" in federation.envoys["a"].log.read_text()
    )
    with pytest.raises(TimeoutError):
        run.wait(1)
    assert "the connection was refused" in capsys.readouterr().err
    federation.director.start()
    assert run.wait(60).failures == [] and len(flow.calls("a", 2)) == 1
    assert queued.wait(60).status == "completed"


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_an_envoys_workers_die_with_it(federation, tmp_path, how):
    flow = Scripted(tmp_path, {"a:2": "once stubborn"})
    run = start(federation, flow)
    processes = family(tmp_path, "a")
    getattr(federation.envoys["a"], how)()
    until_gone(processes)
    federation.envoys["a"].start()
    assert run.wait(60).failures == [] and flow.tasks["a"] == [1, 2, 3]


def test_a_node_ends_its_leftovers_when_it_starts(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:1": "once stubborn"})
    envoy = federation.envoys["a"]
    start(federation, flow, ["a"])
    worker, *descendants = family(tmp_path, "a")
    reaper = psutil.Process(worker).ppid()
    for pid in (envoy.pid, reaper):
        os.kill(pid, signal.SIGSTOP)
    os.kill(reaper, signal.SIGKILL)
    envoy.kill()
    assert is_alive(descendants[-1])
    envoy.start()
    until_gone(descendants)


def test_a_site_that_lost_its_state_fails_by_name_and_never_starts_afresh(federation, tmp_path):
    flow = Scripted(tmp_path, {"b:2": "once hold"}, require="all")
    envoy = federation.envoys["b"]
    run = start(federation, flow)
    until(lambda: flow.calls("b", 2))
    envoy.kill()
    with closing(Site(envoy.folder)) as site:
        site.delete(run.id)
    envoy.start()
    with pytest.raises(ExperimentFailed, match="b lacks its own state from round 1"):
        run.wait(60)
    assert kinds(run) == [("b", "storage", 2)] and len(flow.calls("b", 2)) == 1


def test_a_vanished_source_fails_the_run_and_no_node(federation, tmp_path):
    federation.envoys["b"].kill()
    run = start(federation, Scripted(tmp_path))
    with (
        closing(sqlite3.connect(federation.director.folder / "journal.sqlite")) as journal,
        journal,
    ):
        journal.execute("DELETE FROM experiments WHERE run = ?", (run.id,))
    federation.envoys["b"].start()
    with pytest.raises(ExperimentFailed, match=r"stored source .* is missing"):
        run.wait(60)
    assert finish(federation, Scripted(tmp_path)).status == "completed"


def test_random_faults_on_real_processes_change_nothing():
    met, resumes = chaos.play(seeds=[0], faults=12)
    assert met.keys() >= set(chaos.FAULTS)
    assert resumes >= met["fill-disk"]  # which is left out where nothing can be mounted
