"""Flows whose sites release a private number under noise, and that show each release."""

import random
import time
from pathlib import Path

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator

np.random.seed(1)
random.seed(1)
SHARED = np.random.default_rng(2)


def secrets(path=None):
    return {"secret": float(Path(path).read_text()) if path else 42.0, "own": random.Random()}


class Releasing(FLSpec):
    """Each site notes its noise in `folder`. The join of round `slip` fails until mended."""

    def __init__(self, folder, slip=None, rounds=2):
        self.folder, self.slip, self.rounds, self.scale = folder, slip, rounds, 1.0

    @aggregator
    def start(self):
        self.sites, self.round = self.runtime.collaborators, 1
        self.next(self.release, foreach="sites")

    @collaborator
    def release(self):
        if not hasattr(self, "_lazy"):
            self._lazy = np.random.default_rng(3)
        sources = np.random.normal, random.gauss, SHARED.normal, self.own.gauss, self._lazy.normal
        noise = [draw() for draw in sources]
        self.out = [self.scale * self.secret + each for each in noise]
        with (self.folder / f"noise-{self.input}").open("a") as file:
            print(*noise, file=file)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        assert self.round != self.slip or (self.folder / "mended").exists()
        self.last = inputs[-1].out
        self.round += 1
        if self.round <= self.rounds:
            self.next(self.release, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass

    def noise(self, site):
        path = self.folder / f"noise-{site}"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


class Late(Releasing):
    """Round 1 waits for the file `go`, and round 2 for `back`."""

    @collaborator
    def release(self):
        (self.folder / f"began-{self.input}").touch()
        while not (self.folder / ("go" if self.round == 1 else "back")).exists():
            time.sleep(0.01)
        super().release()
