"""Random faults on real processes during a deterministic flow, whose result must not change.

make chaos ARGS="FIRST_SEED RUNS FAULTS_IN_EACH [FAULT ...]"

Each FAULT that is named, such as fill-disk, comes that much more often.
"""

import io
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, redirect_stderr, suppress
from pathlib import Path

import psutil
from flows.stateful import Stateful, participants
from support import nodes, paths_under, start, until, until_all_wait, workers
from support.disks import fill, small_disk_at

from convoyfl import ExperimentFailed, Policy
from convoyfl.testing import Federation

PATIENT = Policy(lost_after=2, retries=1000)
LEFTOVERS = ["workers/*", "*.part", "discarded-*", "director/runs/*/site-*"]
FAULTS = ["kill-node", "kill-worker", "pause-node", "pause-worker", "cut", "throttle", "reset"]
DISK_FAULTS = ["fill-disk", "fill-disk-briefly", "kill-node-on-full-disk"]


def is_from_a_full_disk(failure):
    """The flow's steps write files of their own, and then the error is theirs."""
    return failure.kind == "storage" or (
        failure.kind == "exception" and "\nOSError" in failure.error_traceback
    )


class User:
    """Starts an open-ended run, and resumes it whenever a full disk has failed it."""

    def __init__(self, federation, folder):
        self.flow, self.resumes = Stateful(folder, rounds=None), 0
        self.run = start(federation, self.flow, policy=PATIENT)

    def look(self):
        """The run's status. A failure may surface well after the disk has been freed."""
        if self.run.status == "failed":
            try:
                self.run.wait(60)
            except ExperimentFailed as error:
                if not is_from_a_full_disk(error):
                    raise
            self.run = self.flow.run(resume=self.run.id, mode="async")
            self.resumes += 1
        return self.run.status


def strike(fault, federation, user, chance):
    """One fault and its mending. The sleeps are how long the fault lasts."""
    envoy = chance.choice(list(federation.envoys.values()))
    node = chance.choice([federation.director, envoy])
    seconds = chance.choice([0.02, 0.2, 0.6, 3]) * chance.random()
    if fault == "kill-node":
        node.kill()
        time.sleep(seconds / 4)
        node.start()
    elif fault == "pause-node":
        node.signal(signal.SIGSTOP)
        time.sleep(seconds)
        node.signal(signal.SIGCONT)
    elif fault in ("kill-worker", "pause-worker"):
        # Not `choice`, whose number of draws would depend on how many are alive just now.
        place = chance.random()
        with suppress(psutil.NoSuchProcess):
            alive = until(lambda: user.look() and workers(federation))  # or their reapers
            victim = alive[int(place * len(alive))]
            victim.send_signal(signal.SIGKILL if fault == "kill-worker" else signal.SIGSTOP)
            if fault == "pause-worker":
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
    elif fault == "reset":
        envoy.link.reset()
    else:
        filler = fill(node.folder)
        if fault == "fill-disk":
            until(lambda: user.run.status == "failed")
        else:
            time.sleep(seconds / 4)
        if fault == "kill-node-on-full-disk":
            node.kill()
            node.start()
        filler.unlink()


def disturbed_run(federation, seed, faults, kinds, folder):
    """Goes on until the faults are over, and is then compared with a calm run of as many rounds."""
    chance, met, deck = random.Random(seed), Counter(), []
    user = User(federation, folder)
    for _ in range(faults):
        deck = deck or chance.sample(kinds, len(kinds))  # so that a short run meets every kind
        fault = deck.pop()
        time.sleep(chance.random() * 0.4)
        strike(fault, federation, user, chance)
        met[fault] += 1
        user.look()
    (folder / "enough").touch()
    until(lambda: user.look() == "completed", 120)
    run = user.run.wait(120)
    calm = Stateful(folder, rounds=run.round)
    assert start(federation, calm).wait(120).failures == []
    assert user.flow.model.tobytes() == calm.model.tobytes(), "the faults changed the result"
    others = [each for each in run.failures if not (user.resumes and is_from_a_full_disk(each))]
    assert {failure.kind for failure in others} <= {"crash", "unresponsive", "lost"}, others
    assert user.resumes <= sum(met[each] for each in DISK_FAULTS), "a freed disk still failed"
    (folder / "enough").unlink()
    return met, user.resumes


def play(seeds, faults, favoured=()):
    """How often each fault struck, and how often a full disk failed a run."""
    members, met, resumes = participants("abc"), Counter(), 0
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home, megabytes = folder / "federation", 80 + 10 * len(seeds)  # finished runs keep results
        mounted = [
            stack.enter_context(small_disk_at(home / name, megabytes))
            for name in ["director", *(f"envoys/{site.name}" for site in members["sites"])]
        ]
        kinds = FAULTS + (DISK_FAULTS if all(mounted) else [])
        if unknown := set(favoured) - set(kinds):
            raise ValueError(f"The faults to be had here are {kinds}, not {sorted(unknown)}.")
        federation = stack.enter_context(
            Federation(members["sites"], members["aggregator"], folder=home, faulty_links=True)
        )
        for seed in seeds:
            try:
                struck, failed = disturbed_run(
                    federation, seed, faults, [*kinds, *favoured], folder
                )
                met, resumes = met + struck, resumes + failed
                until_all_wait(federation)
                until(lambda: not any(paths_under(federation.folder, each) for each in LEFTOVERS))
                until(lambda: all(psutil.Process(n.pid).num_fds() < 40 for n in nodes(federation)))
            except BaseException as error:
                again = " ".join(map(str, [seed, 1, faults, *favoured]))
                error.add_note(f'The same faults again: make chaos ARGS="{again}"')
                for node in (federation.director, *federation.envoys.values()):
                    error.add_note(f"--- {node.folder.name}\n{node.log.read_text()[-1500:]}")
                raise
    return met, resumes


if __name__ == "__main__":
    first, runs, faults = map(int, sys.argv[1:4] or (0, 10, 20))
    with redirect_stderr(io.StringIO()):  # every round's progress
        met, resumes = play(range(first, first + runs), faults, sys.argv[4:])
    print(f"{met.total()} faults passed: {dict(sorted(met.items()))}")
    if full := sum(met[each] for each in DISK_FAULTS):
        print(f"{resumes} of the {full} full disks failed the run, which was then resumed.")
    else:
        print("No disk was filled. Mounting a small one needs root.")
