"""Random faults on real processes during a deterministic flow, whose result must not change.

make chaos ARGS="FIRST_SEED RUNS FAULTS_IN_EACH"
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from flows.stateful import Stateful, participants
from support import nodes, paths_under, start, until, until_all_wait, workers

from convoyfl import Policy
from convoyfl.testing import Federation

PATIENT = Policy(lost_after=2, retries=1000)
LEFTOVERS = ["workers/*", "*.part", "discarded-*", "director/runs/*/site-*"]


def strike(federation, chance):
    """One fault and its mending. The sleeps are how long the fault lasts."""
    envoy, seconds = (
        chance.choice(list(federation.envoys.values())),
        chance.choice([0.02, 0.2, 0.6, 3]),
    )
    seconds *= chance.random()
    fault = chance.choice(
        ["kill node", "kill worker", "pause node", "pause worker", "cut", "throttle", "reset"]
    )
    node = chance.choice([federation.director, envoy])
    if fault == "kill node":
        node.kill()
        time.sleep(seconds / 4)
        node.start()
    elif fault == "pause node":
        node.signal(signal.SIGSTOP)
        time.sleep(seconds)
        node.signal(signal.SIGCONT)
    elif fault in ("kill worker", "pause worker"):
        with suppress(psutil.NoSuchProcess):
            victim = chance.choice(until(lambda: workers(federation)))  # or its keeper
            victim.send_signal(signal.SIGKILL if fault == "kill worker" else signal.SIGSTOP)
            if fault == "pause worker":
                time.sleep(seconds)
                victim.resume()
    elif fault == "cut":
        envoy.cut()
        time.sleep(seconds)
        envoy.restore()
    elif fault == "throttle":
        envoy.link.bytes_per_second = 200e3
        time.sleep(seconds)
        envoy.link.bytes_per_second = None
    else:
        envoy.link.reset()
    return fault


def disturbed_run(federation, seed, faults, folder):
    """Goes on until the faults are over, and is then compared with a calm run of as many rounds."""
    chance, met = random.Random(seed), Counter()
    flow = Stateful(folder, rounds=None)
    run = start(federation, flow, policy=PATIENT)
    for _ in range(faults):
        time.sleep(chance.random() * 0.4)
        met[strike(federation, chance)] += 1
    (folder / "enough").touch()
    run.wait(120)
    calm = Stateful(folder, rounds=run.round)
    assert start(federation, calm).wait(120).failures == []
    assert flow.model.tobytes() == calm.model.tobytes(), "the faults changed the result"
    assert {failure.kind for failure in run.failures} <= {"crash", "unresponsive", "lost"}
    (folder / "enough").unlink()
    return met


def play(seeds, faults):
    members, met = participants("abc"), Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        Federation(members["sites"], members["aggregator"], faulty_links=True) as federation,
    ):
        for seed in seeds:
            try:
                met += disturbed_run(federation, seed, faults, Path(folder))
                until_all_wait(federation)
                until(lambda: not any(paths_under(federation.folder, each) for each in LEFTOVERS))
                until(lambda: all(psutil.Process(n.pid).num_fds() < 40 for n in nodes(federation)))
            except BaseException as error:
                error.add_note(f'The same faults again: make chaos ARGS="{seed} 1 {faults}"')
                for node in (federation.director, *federation.envoys.values()):
                    error.add_note(f"--- {node.folder.name}\n{node.log.read_text()[-1500:]}")
                raise
    return met


if __name__ == "__main__":
    first, runs, faults = map(int, sys.argv[1:] or (0, 10, 20))
    met = play(range(first, first + runs), faults)
    print(f"{met.total()} faults passed: {dict(met)}")
