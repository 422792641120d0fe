"""A 5 GB state with one tensor over 2 GB, to two sites and back, while the Director is asked."""

import io
import time
from contextlib import redirect_stderr

import numpy as np

from benchmarks.flows import Averaging, peak_bytes
from benchmarks.rounds import sites
from convoyfl import aggregator, collaborator
from convoyfl.testing import Federation

LENGTHS = [550_000_000] + [100_000_000] * 7


class Huge(Averaging):
    def first_model(self):
        return {index: np.full(length, index, np.float32) for index, length in enumerate(LENGTHS)}

    @collaborator
    def train(self):
        for name in self.model:  # one at a time, or two sites and their copies would not fit
            self.model[name] = self.model[name] + np.float32(int(self.input[-1]) + 1)
        self.next(self.join)

    @aggregator
    def end(self):
        assert all(array.min() == array.max() == index + 1.5 for index, array in self.model.items())
        del self.model


def measure():
    with Federation(sites(2)) as federation, redirect_stderr(io.StringIO()):
        flow = Huge(0, 1, federation.folder / "marks")
        flow.runtime = federation.runtime()
        started, slowest, status = time.monotonic(), 0, "queued"
        run = flow.run(mode="async")
        while status in ("queued", "running"):
            time.sleep(0.2)
            asked, status = time.monotonic(), run.status
            slowest = max(slowest, time.monotonic() - asked)
        assert status == "completed" and not run.failures, run.failures
        return {
            "run_s": time.monotonic() - started,
            "slowest_status_s": slowest,
            "director_mb": peak_bytes(federation.director.pid) / 1e6,
            "envoy_mb": max(peak_bytes(each.pid) for each in federation.envoys.values()) / 1e6,
        }
