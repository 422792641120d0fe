"""Whether a Director and an Envoy stay the same size over many runs and many rounds."""

import io
import statistics
from contextlib import redirect_stderr, suppress
from itertools import pairwise

import psutil

from benchmarks.faults import begin, until
from benchmarks.flows import Averaging
from benchmarks.rounds import sites, times
from convoyfl import ExperimentFailed, Policy
from convoyfl.client.federated import FederationStatus
from convoyfl.disk.files import files_under
from convoyfl.testing import Federation

RUNS, ROUNDS = 500, 20_000
IDLE = FederationStatus("waiting", {"site-0": "waiting"})
ENDINGS = [(None, None), ("exception", "aggregator"), ("SIGKILL", "site-0"), ("endless", "site-0")]


def footprint(federation):
    figures = []
    for node in (federation.director, federation.envoys["site-0"]):
        process = psutil.Process(node.pid)
        disk = sum(size for name, size in files_under(node.folder) if name != "log")
        figures.append(
            f"{process.memory_info().rss / 1e6:.0f} MB, {process.num_fds()}, {disk / 1e6:.0f} MB"
        )
    return figures


def measure():
    rows = []
    with Federation(sites(1)) as federation, redirect_stderr(io.StringIO()):
        marks, runtime = federation.folder / "marks", federation.runtime()
        for number in range(1, RUNS + 1):
            fault, where = ENDINGS[number % len(ENDINGS)]
            run = begin(federation, fault, where, marks, Policy(retries=0))
            if fault == "endless":
                until(marks.exists)
                run.stop()
            else:
                with suppress(ExperimentFailed):
                    run.wait()
            if number in (RUNS // 5, RUNS):
                until(lambda: runtime.status() == IDLE)
                rows.append([f"{number} runs of mixed endings", *footprint(federation), ""])
        marks.unlink(missing_ok=True)
        flow = Averaging(0.001, ROUNDS, marks)
        flow.runtime = runtime
        for event in flow.run(mode="async").events():
            if event.kind == "round_joined" and event.round in (ROUNDS // 10, ROUNDS):
                if event.round == ROUNDS:
                    until(lambda: runtime.status() == IDLE)
                ends = times(marks)[event.round - 1000 : event.round]
                pace = statistics.median(b - a for a, b in pairwise(ends))
                rows.append(
                    [
                        f"then {event.round:,} rounds",
                        *footprint(federation),
                        f"{1000 * pace:.2f} ms",
                    ]
                )
    return rows
