"""Small flows that must give the same results on every runtime."""

import random
import sys
import threading

import numpy as np

from convoyfl import Aggregator, Collaborator, FLSpec, aggregator, collaborator, fedavg, log_metrics

SITES = ["a", "b", "c"]
FACTOR = 1


def site_data(number):
    rng = np.random.default_rng(number)
    rows = rng.normal(size=(10 * number, 2))
    return {
        "number": number,
        "rows": rows,
        "targets": rows @ [2.0, -1.0],
        "column": rng.normal(size=20),
        "visits": 0,
        "diary": [],
    }


def participants():
    sites = [Collaborator(name, site_data, number=n) for n, name in enumerate(SITES, 1)]
    return {
        "aggregator": Aggregator(private_attributes_callable=lambda: {"number": 100}),
        "collaborators": sites,
    }


def public(flow):
    return sorted(name for name in vars(flow) if name[0] != "_")


class Base(FLSpec):
    """Runs `work` at every site, `rounds` times, and keeps each site's `result`."""

    rounds = 1

    def __init__(self, checkpoint=False, **attributes):
        super().__init__(checkpoint)
        vars(self).update(attributes)

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.results, self.round = [], 0
        self.prepare()
        self.fan_out()

    def prepare(self):
        pass

    def fan_out(self):
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        self.result = self.compute()
        self.next(self.join)

    def compute(self):
        return self.input

    @aggregator
    def join(self, inputs):
        self.results.append(self.combine(inputs))
        self.round += 1
        if self.round < self.rounds:
            self.fan_out()
        else:
            self.next(self.end)

    def combine(self, inputs):
        return [each.result for each in inputs]

    @aggregator
    def end(self):
        pass


class Horizontal(Base):
    rounds = 20

    def prepare(self):
        self.model = np.zeros(2)

    def compute(self):
        self.model -= 0.5 * self.rows.T @ (self.rows @ self.model - self.targets) / len(self.rows)
        return len(self.rows)

    def combine(self, inputs):
        self.model = fedavg([i.model for i in inputs], weights=[i.result for i in inputs])


class Vertical(FLSpec):
    """Two fan-outs a round. Each site's coefficient never reaches the aggregator's own flow."""

    @aggregator
    def start(self):
        self.sites, self.round = self.runtime.collaborators, 0
        self.labels = sum(n * site_data(n)["column"] for n in (1, 2, 3))
        self.next(self.forward, foreach="sites", exclude=["labels"])

    @collaborator
    def forward(self):
        self.coefficient = getattr(self, "coefficient", 0.0)
        self.part = self.coefficient * self.column
        self.next(self.compare)

    @aggregator
    def compare(self, parts):
        self.error = sum(each.part for each in parts) - self.labels
        self.next(self.backward, foreach="sites", exclude=["labels"])

    @collaborator
    def backward(self):
        self.coefficient -= 0.7 * np.mean(self.error * self.column)
        self.next(self.repeat)

    @aggregator
    def repeat(self, inputs):
        self.round += 1
        self.found = [each.coefficient for each in inputs]
        if self.round < 12:
            self.next(self.forward, foreach="sites", exclude=["labels"])
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


class Cyclic(Base):
    rounds = 5

    def fan_out(self):
        self.one = [self.sites[self.round % 3]]
        self.next(self.work, foreach="one")

    def compute(self):
        self.trail += self.input

    def combine(self, inputs):
        self.trail = inputs[0].trail


class Subsets(Base):
    rounds = 3

    def fan_out(self):
        self.chosen = [["c", "a"], ("b",), np.array(["b", "c", "a"])][self.round]
        self.next(self.work, foreach="chosen")

    def compute(self):
        self.seen = [*getattr(self, "seen", []), self.round]
        return self.input, self.seen


class NestedLoops(FLSpec):
    def __init__(self):  # never calls super().__init__()
        self._checkpoint = False
        self.epoch, self.log = 0, []

    @aggregator
    def start(self):
        self.sites, self.inner = self.runtime.collaborators, 0
        self.next(self.count)

    @aggregator
    def count(self):
        self.inner += 1
        if self.inner < 2:
            self.next(self.count)
        else:
            self.next(self.begin, foreach="sites")

    @collaborator()
    def begin(self):
        self.path = "."
        self.next(self.spin if self.number > 1 else self.gather)

    @collaborator(num_gpus=1)
    def spin(self):
        self.path += "s"
        self.next(self.spin if len(self.path) < self.number else self.gather)

    @aggregator
    def gather(self, inputs):
        self.log.append((self.epoch, self.inner, [each.path for each in inputs]))
        self.epoch += 1
        self.next(self.start if self.epoch < 2 else self.end)

    @aggregator
    def end(self):
        self.finished = True


class Model:
    def __init__(self):
        self.weights = np.zeros(3)


class Optimizer:
    def __init__(self, model):
        self.weights = model.weights

    def step(self, size):
        self.weights += size


class SharedReferences(Base):
    def prepare(self):
        self.model = self.best = Model()
        self.optimizer = Optimizer(self.model)

    def compute(self):
        self.optimizer.step(self.number)

    def combine(self, inputs):
        inputs[0].optimizer.step(10)
        return [(type(i.model), i.model.weights[0], i.best.weights[0]) for i in inputs]


class WithheldOptimizer(SharedReferences):
    def fan_out(self):
        self._lock = threading.Lock()
        self.next(self.work, foreach="sites", exclude=["optimizer"])

    def compute(self):
        pass

    def combine(self, inputs):
        self.optimizer.step(5)
        del self._lock


class Talkative(Base):
    rounds = 2

    def compute(self):
        print(f"{self.input} works on round {self.round}")
        log_metrics(loss=np.float32(self.number))
        return self.number + self.round

    def combine(self, inputs):
        print("joining", file=sys.stderr)
        log_metrics(total=sum(each.result for each in inputs), absent=len(inputs.absent))
        return self.round


class Filters(FLSpec):
    """`rules` gives the keywords of each transition, and `seen` what was there after it."""

    def __init__(self, **rules):
        self._rules = rules
        self.x = self.y = "first"
        self._seen = {}

    def look(self):
        return {name: getattr(self, name) for name in ("x", "y", "own") if hasattr(self, name)}

    @aggregator
    def start(self):
        self.next(self.spread, **self._rules.get("between", {}))

    @aggregator
    def spread(self):
        self._seen["spread"] = self.look() | {"number": self.number}
        self.sites = ["a"]
        self.next(self.first, foreach="sites", **self._rules.get("out", {}))

    @collaborator
    def first(self):
        self._notes = {"first": self.look()}
        self.own = "site"
        self.next(self.second, **self._rules.get("along", {}))

    @collaborator
    def second(self):
        self.notes = self._notes | {"second": self.look() | {"number": self.number}}
        self.next(self.join, **self._rules.get("back", {}))

    @aggregator
    def join(self, inputs):
        self._seen |= inputs[0].notes | {"item": inputs[0].look(), "join": self.look()}
        self.sites = ["a"]
        self.next(self.again, foreach="sites", **self._rules.get("out_again", {}))

    @collaborator
    def again(self):
        self.notes = {"again": self.look()}
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        self.seen = self._seen | inputs[0].notes


class TwoCallsOfNext(Base):
    def fan_out(self):
        self.kept = "kept"
        self.next(self.end, exclude=["kept"])
        self.next(self.work, foreach="sites")
        self.late = "late"

    def compute(self):
        return self.kept, self.late


class Private(Base):
    rounds = 3

    def prepare(self):
        self.visits = "the aggregator's"

    def compute(self):
        self.visits += 1
        self.diary.append(self.round)
        found = self.number, self.visits, len(self.diary), hasattr(self, "rows")
        del self.rows
        return found

    def combine(self, inputs):
        self.number += 1
        self.count, self.in_item = self.number, public(inputs[0])
        return inputs["b"].result


class Underscores(Base):
    rounds = 2

    def prepare(self):
        self._secret = "the aggregator's"
        self._given = "changed in start"

    def compute(self):
        self._mine = getattr(self, "_mine", 0) + 1
        return sorted(name for name in vars(self) if name[0] == "_"), self._mine, self._given

    def combine(self, inputs):
        self.in_item = [name for name in vars(inputs[0]) if name[0] == "_"]
        return inputs[0].result


class Meddling(Base):
    rounds = 2

    def prepare(self):
        self.shared, self.dropped = [0], "still here"

    def compute(self):
        self.kept = getattr(self, "kept", np.zeros(50_000))
        self.shared.append(self.number)
        return self.kept[0], self.dropped, self.shared

    def combine(self, inputs):
        self.facts = isinstance(inputs, list), type(inputs[0]), hasattr(self, "input")
        inputs[0].kept += 1
        vars(self).pop("dropped", None)
        vars(self).pop("initial", None)
        return [each.result for each in inputs]


class Roster(Base):
    def compute(self):
        return self.runtime.collaborators, public(self)


class Scaled(Base):
    offset = 0

    def compute(self):
        return self.number * FACTOR + self.offset


class Counter(Base):
    def compute(self):
        self.visits += 1
        self.runs_here = getattr(self, "runs_here", 0) + 1
        return self.visits, self.runs_here, self.total

    def combine(self, inputs):
        self.total += 1
        return inputs[0].result


class Drawing(Base):
    rounds = 3

    def compute(self):
        if self.round == 0:
            random.seed(self.number)
            np.random.seed(self.number)
        return random.random(), np.random.rand()


class Disagreeing(Base):
    @collaborator
    def work(self):
        self.next(self.join if self.input == "a" else self.other_join)

    @aggregator
    def other_join(self, inputs):
        self.next(self.end)


class Leaking(Base):
    def compute(self):
        return {"batch": self.rows}
