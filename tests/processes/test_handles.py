"""Running in the background, stopping, and the commands that do the same."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
from flows.scripted import Scripted
from support import (
    ROOT,
    convoy,
    convoy_json,
    family,
    finish,
    is_alive,
    kinds,
    paths_under,
    python,
    start,
    until,
    until_all_wait,
    until_gone,
    write,
)
from support.services import running

from convoyfl import ExperimentStopped, FederatedRuntime, Policy


def test_a_background_run_can_be_asked_while_it_goes_on(federation, tmp_path):
    flow = Scripted(tmp_path, {"a:3": "hold"})
    run = start(federation, flow)
    until(lambda: run.round == 2)
    assert run.status == "running" and run.state()["model"][0] == 4 and flow.model[0] == 0
    with pytest.raises(TimeoutError, match="waiting for a"):
        run.wait(0.2)
    flow.release("a")
    assert [event.kind for event in run.events()][-1] == "completed"
    assert run.wait(0) is run and flow.model[0] == 6
    frame = pd.DataFrame(run.metrics())
    assert frame[frame.origin == "aggregator"]["first"].tolist() == [2, 4, 6]
    assert frame[frame.origin == "c"][["round", "gain"]].values.tolist() == [[1, 3], [2, 3], [3, 3]]
    flow.model = "mine"
    run.stop()
    assert (run.status, flow.model) == ("completed", "mine")


def test_runs_work_inside_an_event_loop_and_can_be_awaited(federation, tmp_path):
    async def notebook_cell():
        blocking = Scripted(tmp_path)
        held = Scripted(tmp_path, {"a:1": "hold"})
        blocking.runtime = federation.runtime()
        blocking.run()
        run = start(federation, held)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run, 0.2)
        asyncio.get_running_loop().call_soon(held.release, "a")
        await run
        return blocking.finished, held.finished

    assert asyncio.run(notebook_cell()) == (True, True)


SUBMIT = """
    import sys
    from pathlib import Path
    from flows.scripted import Scripted
    from convoyfl import FederatedRuntime

    flow = Scripted(Path(sys.argv[1]), {"a:2": "hold"})
    flow.runtime = FederatedRuntime()
    print(flow.run(mode=sys.argv[2]).id)
"""


def environment(federation):
    return os.environ | {
        "CONVOY_IDENTITY": str(federation.identity),
        "PYTHONPATH": str(ROOT / "tests"),
    }


def test_a_run_outlives_the_process_that_submitted_it(federation, tmp_path):
    python(write(tmp_path / "submit.py", SUBMIT), tmp_path, "async", env=environment(federation))
    runtime = FederatedRuntime(identity=federation.identity)
    run = runtime.attach(runtime.runs()[-1].id)
    Scripted(tmp_path).release("a")
    assert run.wait(60).state()["joined"] == ["abc"] * 3
    with pytest.raises(LookupError, match=f"Did you mean '{run.id}'"):
        runtime.attach(run.id[:-1])
    with pytest.raises(LookupError, match="`convoy runs` lists them"):
        runtime.attach(f"{run.id[:9]}zzzzzzzz")
    with pytest.raises(ValueError, match="No event is a 'complete'"):
        run.history(["complete"])


def test_ctrl_c_stops_a_blocking_run_and_says_how_to_resume(federation, tmp_path):
    line = [sys.executable, write(tmp_path / "submit.py", SUBMIT), tmp_path, "sync"]
    with running(
        # A shell's background job ignores SIGINT, and so would all that it starts.
        ["env", "--default-signal=INT", *line],
        env=environment(federation),
        stderr=subprocess.PIPE,
        text=True,
    ) as user:
        until(lambda: Scripted(tmp_path).calls("a", 2))
        user.send_signal(signal.SIGINT)
        told = user.communicate(timeout=60)[1]
    run = federation.runtime().runs()[-1]
    assert run.status == "stopped" and f"flow.run(resume='{run.id}')" in told


@pytest.mark.parametrize("where", ["a", "aggregator"])
def test_stop_ends_a_stubborn_step_and_all_that_it_started(federation, tmp_path, where):
    flow = Scripted(tmp_path, {f"{where}:2": "stubborn"})
    run = start(federation, flow)
    processes = family(tmp_path, where)
    flow.stop()
    assert run.status == "stopped" and flow.joined == ["abc"]
    until_gone(processes)
    with pytest.raises(ExperimentStopped):
        run.wait(60)
    assert finish(federation, following := Scripted(tmp_path, rounds=1)).failures == []
    assert following.joined == ["abc"]


class HoldsGpuMemory(Scripted):
    def act(self, name):
        import torch

        self._held = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
        super().act(name)


def test_stop_frees_the_gpu_memory_of_a_stubborn_step(federation, tmp_path):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    run = start(federation, HoldsGpuMemory(tmp_path, {"a:1": "stubborn"}), ["a"])
    family(tmp_path, "a")
    free_meanwhile, _ = torch.cuda.mem_get_info()
    run.stop()
    until(lambda: torch.cuda.mem_get_info()[0] >= free_meanwhile + (1 << 30))


def test_a_queued_run_can_be_stopped(federation, tmp_path):
    first = start(federation, Scripted(tmp_path, {"a:1": "hold"}))
    queued = start(federation, flow := Scripted(tmp_path))
    queued.stop()
    assert (queued.status, flow.round) == ("stopped", 1)
    flow.release("a")
    assert first.wait(60).status == "completed"


@pytest.mark.parametrize("direction", ["bytes_down", "bytes_up"])
def test_stop_works_in_the_middle_of_a_transfer(federation, tmp_path, direction):
    link = federation.envoys["a"].link
    flow = Scripted(tmp_path, {"a:1": "hold"}, size=5_000_000)
    link.bytes_per_second = 1e6 if direction == "bytes_down" else None
    before = getattr(link, direction)
    run = start(federation, flow, ["a"])
    if direction == "bytes_up":
        until(lambda: flow.calls("a", 1))
        link.bytes_per_second = 1e6
        flow.release("a")
    until(lambda: getattr(link, direction) - before > 1.5e6)
    run.stop()
    until_all_wait(federation)
    assert getattr(link, direction) - before < 30e6
    until(lambda: not paths_under(federation.folder, f"{run.id}/*/*.part"))


def test_a_site_that_was_offline_learns_of_the_stop_on_its_return(federation, tmp_path):
    run = start(federation, Scripted(tmp_path, {"a:1": "stubborn"}), policy=Policy(lost_after=2))
    processes = family(tmp_path, "a")
    federation.envoys["a"].cut()
    run.stop()
    assert is_alive(processes[0])
    federation.envoys["a"].restore()
    until_gone(processes)


def test_a_site_that_the_round_needs_cannot_be_skipped(federation, tmp_path):
    run = start(federation, flow := Scripted(tmp_path, {"a:1": "hold"}, require="all"))
    until(lambda: flow.calls("a", 1))
    with pytest.raises(ValueError, match="cannot be joined without a"):
        run.skip("a")


def test_the_commands_follow_a_run_from_start_to_deletion(federation, tmp_path):
    def user(*words, **options):
        return convoy(*words, "--identity", federation.identity, **options)

    flow = Scripted(tmp_path, {"a:1": "hold", "b:2": "hold", "c:1": "raise"})
    run = start(federation, flow, policy=Policy(min_collaborators=1))
    until(lambda: run.info().reported == ["b"] and run.failures)
    assert "waiting for a (running step train)" in user("status", run.id)
    envoys = convoy_json("envoys", "--identity", federation.identity)
    assert [(each["name"], each["run"]) for each in envoys] == [(name, run.id) for name in "abc"]
    assert "Stop it first" in user("delete", run.id, status=1)
    user("skip", run.id, "a")
    until(lambda: flow.calls("b", 2))
    assert json.loads(user("stop", run.id, "--json"))["status"] == "stopped"
    flow.release("b")
    user("resume", run.id)
    logs = user("logs", run.id, "-f")
    assert "> joined round 3" in logs and "stopped by user" in logs and "| ValueError" in logs
    listed = convoy_json("runs", "--identity", federation.identity)[-1]
    assert (listed["id"], listed["status"], listed["round"]) == (run.id, "completed", 3)
    assert kinds(run) == [("c", "exception", 1), ("a", "straggler", 1)]
    user("delete", run.id)
    assert "There is no run" in user("status", run.id, status=1)
    until(lambda: not list(federation.director.folder.glob("runs/" + run.id)))


def test_wrong_usage_exits_with_2():
    assert "CONVOY_IDENTITY" in convoy("runs", status=2, env={})
    assert "HOST:PORT" in convoy("director", "init", "x", "--address", "nowhere", status=2)


def test_with_checkpoint_every_steps_state_can_be_read_afterwards(federation, tmp_path):
    run = finish(federation, Scripted(tmp_path, rounds=2, size=200_000, checkpoint=True), ["b"])
    steps = [
        (each.origin, each.step, each.state()["model"][0], each.output) for each in run.steps()
    ]
    assert steps == [
        ("aggregator", "start", 0, ""),
        ("b", "train", 2, ""),
        ("aggregator", "join", 2, "joined round 1\n"),
        ("b", "train", 4, ""),
        ("aggregator", "join", 4, "joined round 2\n"),
        ("aggregator", "end", 4, ""),
    ]


def test_stopping_an_earlier_run_that_has_ended_leaves_the_flow_alone(federation, tmp_path):
    first = start(federation, flow := Scripted(tmp_path, rounds=1))
    until(lambda: first.status == "completed")
    flow.rounds = 2
    flow.run()
    first.stop()
    assert flow.joined == ["abc"] * 2


def test_a_steps_record_has_no_output_from_a_round_that_its_site_missed(new_federation, tmp_path):
    federation = new_federation("ab", envoy_settings={"share_output": True})
    flow = Scripted(tmp_path, {"a:1": "print and raise"}, rounds=2, checkpoint=True)
    run = finish(federation, flow)
    assert "last words" in [event.text for event in run.history("output")]
    assert [(step.round, step.output) for step in run.steps() if step.origin == "a"] == [(2, "")]
