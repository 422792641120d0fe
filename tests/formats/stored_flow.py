"""The flow in the stored folders. It has each kind of state that a node keeps."""

import os
import random
import threading

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator, log_metrics


class Tally:
    def __init__(self):
        self.draws = []


class Stored(FLSpec):
    @aggregator
    def start(self):
        self.sites, self.round, self.tally = self.runtime.collaborators, 1, Tally()
        self.model = np.zeros(5000)
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        if self.round == 1:
            random.seed(7)
        self.tasks += 1
        self._sum = getattr(self, "_sum", 0) + self.tasks
        self.model, self.draw = self.model + self._sum, random.random()
        with open("notes.txt", "w") as file:
            file.write(f"round {self.round}")
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        if self.round == 2 and "WRITING_FORMAT" in os.environ:
            assert self.ending != "failed"
            if self.ending == "running":
                print("holding")
                threading.Event().wait()
        self.model = inputs[0].model
        self.tally.draws.append(inputs[0].draw)
        log_metrics(first=self.model[0])
        self.round += 1
        if self.round <= 3:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


def federation_in(folder):
    from convoyfl import Collaborator
    from convoyfl.testing import Federation

    return Federation([Collaborator("a", private_attributes={"tasks": 0})], folder=folder)


def leave_runs(folder):
    os.environ["WRITING_FORMAT"] = "1"
    with federation_in(folder) as federation:
        for ending in ("completed", "failed", "running"):
            flow = Stored()
            flow.ending, flow.runtime = ending, federation.runtime()
            for event in flow.run(mode="async").events():
                if event.text == "holding":
                    break
