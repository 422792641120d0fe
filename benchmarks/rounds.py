"""Time per round, time to the first round's end, and the coordinator's memory."""

import copy
import io
import os
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.flows import Averaging, peak_bytes
from convoyfl import Collaborator, LocalRuntime, fedavg
from convoyfl.testing import Federation


def sites(count):
    return [Collaborator(f"site-{index}") for index in range(count)]


def times(marks):
    return [float(line) for line in marks.read_text().split()] if marks.exists() else []


def time_flow(runtime, megabytes, rounds, flow_class=Averaging):
    with tempfile.TemporaryDirectory() as folder:
        marks = Path(folder, "marks")
        flow = flow_class(megabytes, rounds, marks)
        flow.runtime = runtime
        submitted = time.time()
        with redirect_stderr(io.StringIO()):
            run = flow.run()
        assert not run.failures, run.failures
        flow.check()
        ends = times(marks)
    return flow, {
        "round_s": statistics.median(b - a for a, b in pairwise(ends)),
        "first_round_s": ends[0] - submitted,
    }


def deployed(count, megabytes, rounds, flow_class=Averaging):
    with Federation(sites(count)) as federation:
        flow, figures = time_flow(federation.runtime(), megabytes, rounds, flow_class)
        director = peak_bytes(federation.director.pid)
    peaks = {"coordinator_peak_mb": flow.peak_bytes + director, "director_peak_mb": director}
    return figures | {name: peak / 1e6 for name, peak in peaks.items()}


def on_torch(count, megabytes, rounds):
    from benchmarks.models import Network

    return deployed(count, megabytes, rounds, Network)


def simulated(count, megabytes, rounds, **options):
    return time_flow(LocalRuntime(collaborators=sites(count), **options), megabytes, rounds)[1]


def on_ray(count, megabytes, rounds):
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray probes cloud metadata addresses, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        return simulated(count, megabytes, rounds, backend="ray", num_actors=2)


def plain_loop(count, megabytes, rounds):
    """The copies and sums that `LocalRuntime` makes, with no framework."""
    model, ends = Averaging(megabytes, rounds, "").first_model(), []
    kept = [None] * count
    for _ in range(rounds):
        inputs = []
        for site in range(count):
            kept[site] = copy.deepcopy(model)
            kept[site] = {name: array + np.float32(site + 1) for name, array in kept[site].items()}
            inputs.append(copy.deepcopy(kept[site]))
        model = fedavg(inputs)
        ends.append(time.time())
    return {"round_s": statistics.median(b - a for a, b in pairwise(ends))}


def heart_study(folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "heart_disease"))
    from train import HOSPITALS, HeartDisease, load

    sites = [Collaborator(name, load, folder=Path(folder), hospital=name) for name in HOSPITALS]
    with Federation(sites) as federation, redirect_stderr(io.StringIO()):
        flow = HeartDisease(0)
        flow.runtime = federation.runtime()
        ends = [event.time for event in flow.run().history(["round_joined"])]
    return {"round_s": statistics.median(b - a for a, b in pairwise(ends))}
