"""How long it takes from a fault to the user knowing, to stop a run, and to recover."""

import io
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr
from pathlib import Path

import psutil

from benchmarks.flows import Averaging, Faulty
from benchmarks.rounds import sites, times
from convoyfl import Policy
from convoyfl.testing import Federation

LIMIT = 3.0
POLICY = Policy(lost_after=LIMIT, stall_timeout=LIMIT, retries=0)
FAULTS = [
    ("a site's step raises", "exception", "site-0"),
    ("an aggregator step raises", "exception", "aggregator"),
    ("a site's worker segfaults", "segfault", "site-0"),
    ("the Aggregator is killed", "SIGKILL", "aggregator"),
    (f"a worker freezes (lost_after={LIMIT:g})", "SIGSTOP", "site-0"),
    (f"a step deadlocks (stall_timeout={LIMIT:g})", "deadlock", "site-0"),
]


def until(condition):
    while not condition():
        time.sleep(0.002)


def begin(federation, fault, where, marks, policy=POLICY):
    marks.unlink(missing_ok=True)
    flow = Faulty(fault, where, marks)
    flow.runtime = federation.runtime(policy=policy)
    return flow.run(mode="async")


def first_failure(run):
    next(event for event in run.events() if event.failure)
    known = time.time()
    run.stop()
    return known


def measure():
    """Seconds for each, once."""
    figures = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Federation(sites(2), faulty_links=True) as federation,
        redirect_stderr(io.StringIO()),
    ):
        marks, envoy = Path(folder, "marks"), federation.envoys["site-0"]
        for label, fault, where in FAULTS:
            figures[label] = first_failure(begin(federation, fault, where, marks)) - times(marks)[0]

        for label, strike, mend in [
            (f"a link is cut (lost_after={LIMIT:g})", envoy.cut, envoy.restore),
            (f"an Envoy is killed (lost_after={LIMIT:g})", envoy.kill, envoy.start),
        ]:
            run = begin(federation, "endless", "site-0", marks)
            until(marks.exists)
            struck = time.time()
            strike()
            figures[label] = first_failure(run) - struck
            mend()

        run = begin(federation, "endless", "site-0", marks, Policy())
        until(marks.exists)
        nodes = [
            psutil.Process(each.pid) for each in (federation.director, *federation.envoys.values())
        ]
        asked = time.time()
        run.stop()
        until(lambda: not any(node.children() for node in nodes))
        figures["stop(), until no worker is left"] = time.time() - asked

        marks.unlink()
        flow = Averaging(0.001, 10**9, marks)
        flow.runtime = federation.runtime()
        run = flow.run(mode="async")
        until(marks.exists)
        federation.director.kill()
        time.sleep(5)  # so that the Envoys are at their longest pause between tries
        joined, restarted = len(times(marks)), time.time()
        federation.director.start()
        until(lambda: len(times(marks)) >= joined + 2)  # the first may only repeat a join
        figures["the Director's restart, until the run advances"] = time.time() - restarted
        run.stop()
    return figures


def under_overload(minutes, burners):
    """A run on default settings while other processes fight for every core."""
    spin = [sys.executable, "-c", "while True: pass"]
    with ExitStack() as stack:
        marks = Path(stack.enter_context(tempfile.TemporaryDirectory()), "marks")
        for _ in range(burners):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        flow = Averaging(4, 10**9, marks)
        flow.runtime = stack.enter_context(Federation(sites(4))).runtime()
        run = flow.run(mode="async")
        time.sleep(60 * minutes)
        run.stop()
        return {"rounds": run.round, "failures": len(run.failures)}
