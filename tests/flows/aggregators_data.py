"""Flows that put the aggregator's private attributes under public names."""

import numpy as np

from convoyfl import Aggregator, Collaborator, FLSpec, aggregator, collaborator


def private_attributes():
    return {
        "members": ["c", "a", "b"],
        "cohort": ["b", "a"],
        "array": np.array(["b", "c", "a"]),
        "settings": {"sites": ["c"], "token": "secret"},
        "suspects": ["b"],
        "site_of_row": ["a", "a", "b"],
        "people": ["a", "b", "Ada"],
        "shares": {"a": 0.5, "b": 0.2, "c": 0.3},
        "tally": {"rounds": 0},
    }


def participants():
    return {
        "aggregator": Aggregator(private_attributes_callable=private_attributes),
        "collaborators": [Collaborator(name) for name in "abc"],
    }


class Choosing(FLSpec):
    """Fans out twice over what `choice` names, and hands on the private attribute `also`."""

    def __init__(self, choice="members", also=None, withheld=()):
        self.choice = choice
        self.also = also
        self.withheld = withheld
        self.chosen_in = {}
        self.visited = []

    @aggregator
    def start(self):
        choices = {
            "members": self.members,
            "cohort": self.cohort,
            "array": self.array,
            "slice": self.array[:2],
            "part": self.settings["sites"],
            "shares": self.shares,
        }
        self.sites = choices[self.choice]
        if self.also:
            self.extra = getattr(self, self.also)
        self.next(self.open_round)

    @aggregator
    def open_round(self):
        self.chosen_in[len(self.visited)] = self.sites
        self.fan_out()

    def fan_out(self):
        self.next(self.work, foreach="sites", exclude=self.withheld)

    @collaborator
    def work(self):
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.tally["rounds"] += 1
        self.visited.append("".join(each.input for each in inputs))
        self.next(self.open_round if len(self.visited) < 2 else self.end)

    @aggregator
    def end(self):
        pass


class ChoosingByVariable(Choosing):
    def fan_out(self):
        name = "SITES".lower()
        self.next(self.work, foreach=name)


class Reporting(Choosing):
    @aggregator
    def end(self):
        self.report = self.tally
