"""A deterministic flow that leans on everything that a restart has to bring back."""

import random

import numpy as np

from convoyfl import Aggregator, Collaborator, FLSpec, aggregator, collaborator, fedavg

random.seed(1)
np.random.seed(2)

SIZE = 150_000  # so that the state lies in files


def site_data(seed):
    rows = np.random.default_rng(seed).normal(size=(50, 3))
    rows.flags.writeable = False
    return {
        "rows": rows,
        "split": np.random.permutation(50)[:30],
        "rng": np.random.default_rng(seed),
        "variate": np.zeros(SIZE),
        "tasks": 0,
    }


def aggregator_data():
    return {"momentum": np.zeros(SIZE), "log": []}


def participants(names="ab"):
    sites = [Collaborator(name, site_data, seed=index) for index, name in enumerate(names)]
    return {"sites": sites, "aggregator": Aggregator("", aggregator_data)}


class Stateful(FLSpec):
    """With `rounds=None` it goes on until there is a file `enough`."""

    def __init__(self, folder, rounds=4):
        self.folder, self.rounds = folder, rounds

    @aggregator
    def start(self):
        self.sites, self.model, self.round = self.runtime.collaborators, np.zeros(SIZE), 1
        self._secret = random.random()
        self.next(self.train, foreach="sites", require="all")

    @collaborator
    def train(self):
        with open(self.folder / "tasks", "a") as file:
            file.write(f"{self.input}{self.round}\n")
        self.tasks += 1
        self.variate += self.rng.normal(size=SIZE)
        self._drift = getattr(self, "_drift", 0) + random.random() + np.random.random()
        self.model += self.variate * self.tasks + self._drift + self.rows[self.split].sum()
        with open("notes.txt", "w") as file:
            file.write(f"{self.input} trained round {self.round}")
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.momentum *= 0.5
        self.momentum += fedavg([each.model for each in inputs]) - self.model
        self.log.append(random.random())
        self.model += self.momentum + self._secret + sum(self.log) + np.random.random()
        with open("report.txt", "w") as file:
            file.write(f"round {self.round}")
        self.round += 1
        if self.round <= self.rounds if self.rounds else not (self.folder / "enough").exists():
            self.next(self.train, foreach="sites", require="all")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass

    def tasks_run(self):
        path = self.folder / "tasks"
        return sorted(path.read_text().split()) if path.exists() else []
