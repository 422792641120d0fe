"""A flow that meets the faults that a test plans for it."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator, fedavg, log_metrics


class Unprintable(Exception):
    def __str__(self):
        raise SystemError

    def __reduce__(self):
        raise SystemError


def hold(folder, name):
    while not (folder / f"release-{name}").exists():
        time.sleep(0.01)


def burn_holding_the_gil(seconds):
    """One C call, sized by a trial run."""
    started = time.process_time()
    sum(range(5_000_000))
    sum(range(int(5_000_000 * seconds / (time.process_time() - started))))


def be_stubborn(folder, name):
    """Ignore SIGTERM inside a C call, with a child and a grandchild that has left the session."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
    (folder / "draft").with_suffix(f".{name}").write_text(
        f"{os.getpid()} {child.pid} {int(daemon)}"
    )
    (folder / "draft").with_suffix(f".{name}").rename(folder / f"family-{name}")
    sum(range(10**15))


def misbehave(action, folder, name):
    if action == "raise":
        raise ValueError("planted")
    if action == "print and raise":
        print("last words")
        raise ValueError("planted")
    if action == "flaky":
        raise ConnectionResetError("planted")
    if action == "unprintable":
        raise Unprintable
    if action == "huge":
        raise ValueError("x" * 100_000_000)
    if action == "exit":
        sys.exit(3)
    if action == "_exit":
        os._exit(7)
    if action == "segfault":
        ctypes.string_at(0)
    if action in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), signal.Signals[action])
    if action == "frozen":
        ctypes.PyDLL(None).sleep(600)
    if action == "deadlock":
        threading.Event().wait()
    if action == "spin":
        sum(range(10**15))
    if action == "gil":
        burn_holding_the_gil(3)
    if action == "child":
        subprocess.run(["timeout", "3", "sh", "-c", "while :; do :; done"])
    if action == "stubborn":
        be_stubborn(folder, name)
    if action == "hold":
        hold(folder, name)
    if action == "raise on release":
        hold(folder, name)
        raise ValueError("planted")
    if action == "flood":
        for _ in range(100_000):
            print("x" * 1000)


class Scripted(FLSpec):
    """`plan` maps "site:round" or "aggregator:round" to an action, which "once " may precede.

    Every round adds the mean gain of the sites that reported to the model.
    """

    def __init__(self, folder, plan=None, rounds=3, size=4, require=None, **options):
        super().__init__(**options)
        self.folder, self.plan, self.rounds, self.require = folder, plan or {}, rounds, require
        self.model = np.arange(size, dtype=np.float64)
        self.round = 1
        self.joined, self.absent, self.tasks = [], [], {}

    def act(self, name):
        first_try = not self.calls(name, self.round)
        with open(self.folder / "calls", "a") as file:
            file.write(f"{name} {self.round} {os.getpid()}\n")
        action = self.plan.get(f"{name}:{self.round}") or self.plan.get(f"{name}:*", "")
        if first_try or not action.startswith("once "):
            misbehave(action.removeprefix("once "), self.folder, name)

    def calls(self, name, round_):
        """The process id of each try."""
        path = Path(self.folder, "calls")
        rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [int(row[2]) for row in rows if row[:2] == [name, str(round_)]]

    def release(self, *names):
        for name in names:
            (self.folder / f"release-{name}").touch()

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.train, foreach="sites", require=self.require)

    @collaborator
    def train(self):
        self.counted = [*getattr(self, "counted", []), self.round]
        self.act(self.input)
        self.model = self.model + self.gain
        log_metrics(gain=self.gain)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.model = fedavg([each.model for each in inputs])
        self.joined.append("".join(each.input for each in inputs))
        self.absent.append({site: failure.kind for site, failure in inputs.absent.items()})
        self.tasks |= {each.input: each.counted for each in inputs}
        log_metrics(first=self.model[0])
        self.act("aggregator")
        print(f"joined round {self.round}")
        self.round += 1
        if self.round <= self.rounds:
            self.next(self.train, foreach="sites", require=self.require)
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        self.finished = True
