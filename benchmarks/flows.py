"""The flows that are timed."""

import ctypes
import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator, fedavg

ARRAYS = 16


def mark(path):
    with open(path, "a") as file:
        file.write(f"{time.time()}\n")


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class Averaging(FLSpec):
    """Each site adds its index + 1 to 16 float32 arrays, and the aggregator takes the average."""

    def __init__(self, megabytes, rounds, marks):
        self._length = max(1, round(megabytes * 1e6 / 4 / ARRAYS))
        self._rounds = rounds
        self._marks = str(marks)

    def first_model(self):
        # Far apart, or one layer plus a gain would equal another, and never need to be sent.
        return {f"layer{i}": np.full(self._length, 1000 * i, np.float32) for i in range(ARRAYS)}

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.model = self.first_model()
        self.rounds_done = 0
        self.next(self.train, foreach="sites", exclude=["sites"])

    @collaborator
    def train(self):
        gain = np.float32(int(self.input.removeprefix("site-")) + 1)
        self.model = {name: array + gain for name, array in self.model.items()}
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.model = fedavg([site.model for site in inputs])
        self.rounds_done += 1
        mark(self._marks)
        if self.rounds_done < self._rounds:
            self.next(self.train, foreach="sites", exclude=["sites"])
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        self.peak_bytes = peak_bytes(os.getpid()) + peak_bytes(os.getppid())

    def check(self):
        gain = self._rounds * (len(self.sites) + 1) / 2
        for index, array in enumerate(self.model.values()):
            assert array.size == self._length
            np.testing.assert_allclose([array.min(), array.max()], 1000 * index + gain, rtol=1e-5)


class Faulty(FLSpec):
    """Meets one fault at `where`, just after noting the time."""

    def __init__(self, fault, where, marks):
        self.fault, self.where, self.marks = fault, where, str(marks)

    def strike(self, here):
        if here != self.where:
            return
        mark(self.marks)
        if self.fault == "exception":
            raise ValueError("planted")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault in ("SIGKILL", "SIGSTOP"):
            os.kill(os.getpid(), signal.Signals[self.fault])
        if self.fault == "deadlock":
            threading.Event().wait()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            time.sleep(0.01)

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        self.strike(self.input)
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        self.strike("aggregator")


class Echo(FLSpec):
    """New bytes go to each site and back, and both ways are timed. The nodes share a clock."""

    def __init__(self, size, rounds):
        self.size, self.rounds, self.seconds = size, rounds, []

    @aggregator
    def start(self):
        # The first round is empty and untimed, since it waits for the sites' workers to start.
        self.sites, self.load, self.sent = self.runtime.collaborators, np.zeros(0, np.uint8), None
        self.next(self.turn, foreach="sites")

    @collaborator
    def turn(self):
        self.arrived = time.time()
        self.load += 1
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        if self.sent:
            arrived = max(site.arrived for site in inputs)
            self.seconds.append((arrived - self.sent, time.time() - arrived))
        if len(self.seconds) < self.rounds:
            self.load = np.random.default_rng().integers(256, size=self.size, dtype=np.uint8)
            self.sent = time.time()
            self.next(self.turn, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        del self.load
