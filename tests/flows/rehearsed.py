"""A flow that hands on whatever a function gives it, and functions for it that go wrong."""

import os
import threading

import numpy as np

from convoyfl import FLSpec, aggregator, collaborator, log_metrics

CALLS = []


class Rehearsed(FLSpec):
    def __init__(self, at_site, at_aggregator):
        self.at_site, self.at_aggregator = at_site, at_aggregator

    @aggregator
    def start(self):
        self.sites, self.round = self.runtime.collaborators, 1
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        self.out = {"value": self.at_site(self)}
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.total = self.at_aggregator(self)
        self.round += 1
        if self.round <= 3:
            self.next(self.work, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


def steady(flow):
    CALLS.append(flow.round)
    return np.array([*CALLS, np.nan]), list({"a", "b", "c", "d"})


def hidden_in_a_library(flow):
    """Counts in the umask, which the kernel keeps and no restart brings back."""
    mask = os.umask(0)
    os.umask(mask ^ 1)
    return np.array([0, mask])


def only_logged(flow):
    log_metrics(calls=hidden_in_a_library(flow)[1])


def unseeded(flow):
    return os.urandom(8)


def unsavable(flow):
    flow._thread = threading.Thread()
