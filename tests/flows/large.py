import os
import re
from pathlib import Path

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator, fedavg


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class Large(FLSpec):
    """Each element starts as its index, so bytes that land in the wrong place show.

    `peaks` has a row for each round: both workers' peak memory, and that of each `watched` process.
    """

    def __init__(self, lengths, rounds=1, watched=None):
        self.lengths, self.rounds, self.watched = lengths, rounds, watched or {}

    @aggregator
    def start(self):
        self.sites, self.peaks = self.runtime.collaborators, []
        self.model = [np.arange(length, dtype=np.int32) for length in self.lengths]
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        for array in self.model:
            array += 2 * self.gain
        self.site_peak = peak_bytes(os.getpid())
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.model = fedavg([each.model for each in inputs])
        pids = self.watched | {"aggregator": os.getpid()}
        peaks = {name: peak_bytes(pid) for name, pid in pids.items()}
        self.peaks.append(peaks | {"collaborator": max(each.site_peak for each in inputs)})
        if len(self.peaks) < self.rounds:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        self.gains = set()
        for array in self.model:
            for at in range(0, len(array), 1 << 22):
                part = array[at : at + (1 << 22)]
                gains = part - np.arange(at, at + len(part), dtype=np.int32)
                self.gains |= {int(gains.min()), int(gains.max())}
        del self.model


HOARD = []  # a global, so that no saved state names the files behind these arrays


class Hoarding(FLSpec):
    def __init__(self, rounds):
        self.rounds = rounds

    @aggregator
    def start(self):
        self.sites, self.model = self.runtime.collaborators, np.zeros(200_000)
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        self.model = self.model + 1
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        HOARD.append(inputs[0].model)
        self.model = inputs[0].model.copy()
        self.kept = [[array.min(), array.max()] for array in HOARD]
        if len(HOARD) < self.rounds:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass
