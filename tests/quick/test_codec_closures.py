"""Lambdas and local functions travel as references into the source, with what they captured."""

import dataclasses
import functools
import sys
import threading
import types

import numpy as np
import pytest

from convoyfl import FLSpec
from convoyfl.codec.copying import copy_state
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard
from convoyfl.codec.inspector import Inspector
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary

SCHEDULES = {"flat": lambda epoch: 1, "rising": lambda epoch: epoch}


def doubled(function):
    return lambda value: 2 * function(value)


def negated(function):
    @functools.wraps(function)
    def wrapper(value):
        return -function(value)

    return wrapper


def plain(value):
    return value + 1


@doubled
def decorated(value):
    return value + 2


@negated
def wrapped(value):
    return value + 3


@dataclasses.dataclass
class Options:
    activation: object = dataclasses.field(default_factory=lambda: lambda value: value * 7)

    def scaled(self, by=lambda value: value * 9):
        return by


@pytest.fixture(params=["sent", "copied"])
def moved(request, trip):
    """Across a network, or as `LocalRuntime` does it."""
    return trip if request.param == "sent" else lambda value: copy_state({"x": value})["x"]


def test_each_function_arrives_as_itself_wherever_it_was_defined(moved):
    import math
    import os.path as paths
    from math import factorial

    def recursive(value):
        return value and value + recursive(value - 1)

    functions = [
        *(lambda value: value + 10, lambda value: value + 20),
        *[lambda value, step=step, *, more=0.5: value * step + more for step in (2, 3)],
        lambda value: (math.sqrt(value), factorial(value), paths.sep),
        *(recursive, decorated, wrapped, negated(plain), doubled(doubled(plain))),
        *(*SCHEDULES.values(), Options().activation, Options().scaled()),
    ]
    assert [each(4) for each in moved(moved(functions))] == [each(4) for each in functions]


def test_what_a_function_captured_is_part_of_the_one_graph(moved):
    weights, count = np.zeros(2), 0

    def add():
        nonlocal count
        count += 1
        weights[0] += 1

    new_add, read, new_weights = moved([add, lambda: count, weights])
    new_add()
    assert (read(), new_weights[0]) == (1, 1)
    assert (count, weights[0]) == (0, 0)


def test_a_refusal_leads_to_the_captured_variable(trip):
    lock = threading.Lock()
    with pytest.raises(Refused, match=r"self\.x\[0\]\.<captured>\.lock is a _thread\.lock"):
        trip([lambda: lock])


def test_a_function_cannot_carry_the_flow_away(trip):
    self = FLSpec.__new__(FLSpec)
    with pytest.raises(Refused, match=r"uses `self`.*rate=self\.rate"):
        trip(lambda epoch: self.rate**epoch)


def test_a_function_cannot_carry_private_data_away(blob_store, vocabulary):
    rows = np.arange(3)
    guard = Guard([], __name__)
    guard.protect({"rows": rows})
    for values in {"x": lambda: rows}, {"x": lambda given=rows: given}:
        with pytest.raises(Refused, match=r"private attribute self\.rows"):
            pack(values, blob_store, vocabulary(), guard)
        with pytest.raises(Refused, match=r"private attribute self\.rows"):
            Inspector(guard).attributes(values)


def test_a_librarys_closure_is_refused_rather_than_sent_without_its_wrapper(trip):
    with pytest.raises(Refused, match="wrapper around plain"):
        trip(functools.singledispatch(plain))


def test_bytes_cannot_choose_a_captured_module(trip):
    module = sys.modules["json"]
    with pytest.raises(Refused, match=r"<captured>\.module is a builtins\.module"):
        trip(lambda text: module.loads(text))


SOURCE = "def make(base):\n    return lambda epoch: base**epoch\n"


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ("import os\n\nother = lambda: 0\n" + SOURCE, 8),
        (SOURCE.replace("**", "*"), 6),
        (SOURCE.replace("return", "first = lambda epoch: base\n    return"), None),
        (SOURCE.replace("base", "rate"), None),
    ],
    ids=["lines above", "its body", "another lambda", "another variable"],
)
def test_an_edit_never_puts_another_function_in_its_place(
    blob_store, monkeypatch, edited, expected
):
    def imported(source):
        monkeypatch.setitem(sys.modules, "study", types.ModuleType("study"))
        exec(source, vars(sys.modules["study"]))
        return Vocabulary("study", lambda module: False)

    before = imported(SOURCE)
    packed = pack({"x": sys.modules["study"].make(2)}, blob_store, before)
    if expected:
        assert load(packed, blob_store, imported(edited))["x"](3) == expected
    else:
        with pytest.raises(Refused, match="Undo any edit"):
            load(packed, blob_store, imported(edited))
