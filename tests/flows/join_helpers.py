"""Helpers that the joins in `tests/joins` import from another module."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

HOSPITALS = 3


def over_hospitals(values):
    return sum(values) / HOSPITALS


def mean_of(values, count=None):
    if count is None:
        count = len(values)
    return sum(values) / count


def average_modules(models, weights=None):
    merged = models[0]
    states = [model.state_dict() for model in models]
    result = merged.state_dict()
    for key in models[1].state_dict():
        layers = [state[key].numpy() for state in states]
        result[key] = torch.from_numpy(np.average(layers, axis=0, weights=weights))
    merged.load_state_dict(result)
    return merged


def accuracy_of(model, batches):
    model.eval()
    correct = 0
    with torch.no_grad():
        for rows, labels in batches:
            correct += (model(rows).argmax(dim=1) == labels).sum().item()
    return 100.0 * correct / len(batches)


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        print(function.__name__)
        return function(*arguments, **keywords)

    return wrapper


@logged
def thirds(values):
    return sum(values) / 3


@logged
def honest(values):
    return sum(values) / len(values)


def divider(count):
    return lambda value: value / count


class Meter:
    def __init__(self):
        self.total = 0.0
        self.count = 0

    def add(self, value, count=1):
        self.total += value * count
        self.count += count

    @property
    def mean(self):
        return self.total / self.count


@dataclass
class Fixed:
    sites: int

    def combine(self, values):
        return sum(values) / self.sites


class Momentum:
    def __init__(self):
        self.velocity = 0.0

    def __call__(self, model, updates):
        self.velocity = 0.9 * self.velocity + sum(updates) / len(updates)
        return model + 0.5 * self.velocity


class Update(NamedTuple):
    value: float
    count: int


class Strategy:
    def __init__(self, expected=None):
        self.expected = expected

    def aggregate(self, results):
        return self.total(results) / self.divisor(results)

    @staticmethod
    def total(results):
        return sum(each.x for each in results)

    def divisor(self, results):
        return len(results)


class Expecting(Strategy):
    def __init__(self, sites):
        super().__init__(len(sites))

    def divisor(self, results):
        return self.expected or super().divisor(results)


def add_trees(first, second):
    if isinstance(first, dict):
        return {key: add_trees(first[key], second[key]) for key in first}
    return first + second


def scale_tree(tree, factor):
    if isinstance(tree, dict):
        return {key: scale_tree(value, factor) for key, value in tree.items()}
    return tree * factor


@torch.no_grad()
def add_into(target, source, weight):
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        ours.add_(weight * theirs)
