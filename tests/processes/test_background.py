"""Nothing in a node fails unseen, and no deadline depends on what a kernel happens to tell."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from flows.scripted import Scripted
from flows.sharing import Shares
from support import failure_of, finish, is_alive, kinds, start, until
from support.injection import restart_with

from convoyfl import Policy
from convoyfl.core.watchdog import Usage, Vitals, Watchdog
from convoyfl.protocol.rules import Rules

ODD_KERNELS = {
    "no I/O counters": "import psutil; del psutil.Process.io_counters",
    "all but the status refused": """
        import psutil
        def refuse(*arguments):
            raise NotImplementedError
        for name in "io_counters threads cpu_times num_ctx_switches memory_info".split():
            setattr(psutil.Process, name, refuse)
        psutil.cpu_percent = psutil.virtual_memory = refuse
    """,
}


@pytest.mark.parametrize("kernel", ODD_KERNELS)
def test_deadlines_hold_and_spare_the_healthy_where_readings_are_missing(
    new_federation, tmp_path, kernel
):
    federation = new_federation("a")
    restart_with(federation.envoys["a"], tmp_path, ODD_KERNELS[kernel])
    for action, limit in [
        ("SIGSTOP", "lost_after"),
        ("deadlock", "stall_timeout"),
        ("spin", "step_timeout"),
    ]:
        (tmp_path / action).mkdir()
        flow = Scripted(tmp_path / action, {"a:1": f"once {action}"}, rounds=1)
        run = finish(federation, flow, policy=Policy(**{limit: 1.5}))
        assert kinds(run) == [("a", "unresponsive", 1)] and limit in run.failures[0].error_traceback
    healthy = Scripted(tmp_path, {"a:1": "gil", "a:2": "child"}, rounds=2)
    assert not finish(
        federation, healthy, policy=Policy(lost_after=1.5, stall_timeout=1.5)
    ).failures


def test_with_no_reading_at_all_only_step_timeout_ends_a_worker():
    watchdog = Watchdog(Rules(lost_after=2, stall_timeout=2, step_timeout=10))
    blind = Vitals(beats=1, work=Usage(None, None), steps_begun=1, in_step=True, busy=True)
    *early, last = (watchdog.judge(blind, 1) for _ in range(11))
    assert early == [None] * 10 and "step_timeout" in last


@pytest.mark.parametrize(
    "fault",
    [
        "from convoyfl.core.watchdog import Watchdog; fails(Watchdog, 'judge')",
        "from convoyfl.node.supervisor import process; fails(process, '_decode_reply')",
        "from convoyfl.node.supervisor.output import OutputMeter; fails(OutputMeter, 'flush')",
    ],
    ids=["watchdog", "reply", "output"],
)
def test_a_fault_in_watching_a_worker_fails_its_step(new_federation, tmp_path, fault):
    federation = new_federation("a")
    flow = Scripted(tmp_path, {"a:1": "once hold"}, rounds=1)
    envoy = federation.envoys["a"]
    restart_with(envoy, tmp_path, fault)
    run = start(federation, flow)
    (worker,) = until(lambda: flow.calls("a", 1))
    (tmp_path / "fault").touch()
    if "Watchdog" not in fault:
        flow.release("a")
    assert kinds(run.wait(60)) == [("a", "crash", 1)] and not is_alive(worker)
    assert "RuntimeError: planted" in envoy.log.read_text() and envoy.is_running


@pytest.mark.parametrize(
    ("role", "fault"),
    [
        ("director", "from convoyfl.director.event_log import EventLog; fails(EventLog, 'flush')"),
        (
            "director",
            "from convoyfl.director.aggregators import Aggregators; fails(Aggregators, 'drive')",
        ),
        ("director", "from convoyfl.director.files import RunFiles; fails(RunFiles, 'tidy')"),
        ("director", "from convoyfl.director.server import Gate; fails(Gate, 'members_changed')"),
        ("envoy", "from convoyfl.envoy.shell import Envoy; fails(Envoy, '_decided')"),
        ("envoy", "from convoyfl.envoy.files import SiteFiles; fails(SiteFiles, 'tidy')"),
        ("envoy", "import socketserver; fails(socketserver.BaseServer, 'service_actions')"),
    ],
    ids=["timer", "call", "tidying", "doorbell", "review", "turn", "thread"],
)
def test_any_other_fault_stops_the_node_and_its_next_start_goes_on(
    new_federation, tmp_path, role, fault
):
    federation = new_federation("a", envoy_settings={"monitoring_port": 0})
    node = federation.director if role == "director" else federation.envoys["a"]
    flow = Scripted(tmp_path, {"a:1": "hold"}, rounds=2)
    restart_with(node, tmp_path, fault)
    if "_decided" in fault:
        (tmp_path / "fault").touch()
    run = start(federation, flow)
    if "_decided" not in fault:
        until(lambda: flow.calls("a", 1))
        (tmp_path / "fault").touch()
    if "Gate" in fault:
        (node.folder / "doorbell").write_bytes(b"!")
    flow.release("a")
    until(lambda: not node.is_running)
    assert node.wait() == 1 and "RuntimeError('planted')" in node.log.read_text()
    node.start()
    assert run.wait(60).state()["model"][0] == 2


def test_a_fault_in_a_sites_call_fails_its_run_and_not_the_director(new_federation, tmp_path):
    federation = new_federation("a")
    flow = Scripted(tmp_path, rounds=1)
    fault = "from convoyfl.core.director.rounds import Rounds; fails(Rounds, 'take')"
    restart_with(federation.director, tmp_path, fault)
    (tmp_path / "fault").touch()
    error = failure_of(federation, flow)
    assert (error.origin, error.kind) == ("aggregator", "crash") and "Its log" in str(error)
    assert flow.run(resume=error.run_id).status == "completed"


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        ("joblib", "stop"),
        ("joblib", "worker"),
        ("shared_memory", "stop"),
        ("shared_memory", "reaper"),
        ("shared_memory", "envoy"),
        ("torch", "worker"),
    ],
)
def test_nothing_stays_in_shared_memory(federation, tmp_path, how, ending):
    run = start(federation, Shares(how, tmp_path), ["a"], policy=Policy(retries=0))
    until((tmp_path / "shared").exists)
    worker = psutil.Process(int((tmp_path / "worker").read_text()))
    rows = Path((tmp_path / "shared").read_text())
    semaphores = list(Path("/dev/shm").glob(f"sem.loky-{worker.pid}-*"))
    assert rows.exists() and bool(semaphores) == (how == "joblib")
    if ending == "stop":
        run.stop()
    elif ending == "envoy":
        federation.envoys["a"].kill()
    else:
        os.kill(worker.pid if ending == "worker" else worker.ppid(), signal.SIGKILL)
    until(lambda: not any(path.exists() for path in (rows, *semaphores)))
    run.stop()
