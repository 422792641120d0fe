"""Ways to keep state, things to keep, and places to keep them, to be combined at will.

A thing has one function that makes it and one that uses it. Using it
must give something else each time, or losing its state would go unseen.
"""

# ruff: noqa: SIM115  (files that stay open are the point)

import array
import bz2
import collections
import contextvars
import csv
import dataclasses
import enum
import functools
import hashlib
import io
import itertools
import mmap
import os
import queue
import random
import secrets
import sqlite3
import tempfile
import threading
import time
import types
import uuid
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from convoyfl import rebuilt

EXACT, LOUD = {}, {}
BUILT_ONLY = set()  # exact where the callable makes them, and loud where a step does


def named(name, make, use, into=EXACT, built_only=False):
    into[name] = make, use
    if built_only:
        BUILT_ONLY.add(name)


def thing(use, **options):
    return lambda make: named(make.__name__, make, use, **options)


def appended(rows):
    rows.append(len(rows))
    return len(rows)


def counted(counts):
    counts["n"] = counts.get("n", 0) + 1
    return counts["n"]


def bumped(holder):
    holder.n += 1
    return holder.n


def added(numbers):
    numbers += 1
    return float(numbers.sum())


def fresh_path():
    return Path(f"file-{next(_FILES)}")


_FILES = itertools.count()

# Containers and plain objects

named("list", list, appended)
named("dict", dict, counted)
named("deque", lambda: collections.deque(maxlen=2), lambda d: (d.append(sum(d) + 1), list(d)))
named("counter", lambda: collections.Counter(), counted)
named("defaultdict", lambda: collections.defaultdict(list), lambda d: appended(d["k"]))
named("bytearray", lambda: bytearray(), appended)
named("array", lambda: array.array("i"), appended)
named("namespace", lambda: types.SimpleNamespace(n=0), bumped)
named("text buffer", lambda: io.StringIO(), lambda f: (f.write("x"), f.getvalue()))
named("huge numbers", lambda: [2**70, "\udc80"], lambda n: (n.append(n[0] + len(n)), n[:]))
named("queue", lambda: queue.Queue(), lambda q: (q.put(1), q.qsize()))
named("simple queue", lambda: queue.SimpleQueue(), lambda q: (q.put(1), q.qsize()))
named("thread-local", lambda: threading.local(), lambda local: counted(vars(local)))


def rotated(mapping):
    key = next(iter(mapping))
    mapping[key] = mapping.pop(key)
    return key


named("order of a dict", lambda: dict.fromkeys("abcde"), rotated)
named("order of an OrderedDict", lambda: collections.OrderedDict.fromkeys("abcde"), rotated)
named("shrinking dict", lambda: dict.fromkeys("abcdef"), lambda d: d.popitem())


def churned(members):
    members.update(range(len(members) * 977, len(members) * 977 + 4000, 61))
    members.difference_update(sorted(members)[3:-2])
    return list(members)


named("order of a set", lambda: set(), churned)


class Slotted:
    __slots__ = ("n", "never_set")

    def __init__(self):
        self.n = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    rows: list


class Forgetful:
    """Its copies start again from nothing."""

    n = 0

    def __getstate__(self):
        return {}


class Phase(enum.Enum):
    WARM, TRAIN, DONE = range(3)


Pair = collections.namedtuple("Pair", "rows name")

named("slots", lambda: Slotted(), bumped)
named("frozen dataclass", lambda: Frozen([]), lambda f: appended(f.rows))
named("lossy __getstate__", lambda: Forgetful(), bumped)
named("named tuple", lambda: Pair([], "x"), lambda p: (appended(p.rows), p.name))
named(
    "enum",
    lambda: [Phase.WARM],
    lambda p: (p.append(Phase(len(p) % 3)), p[0] is Phase.WARM, len(p)),
)
named("order of pops", lambda: set(range(0, 900, 7)), lambda s: (s.pop(), s.add(len(s) % 5)))
named("attribute of an enum member", lambda: Phase.DONE, lambda member: counted(vars(member)))
named("date at the end of time", lambda: [{"until": datetime.max}], appended)
named("set of objects", lambda: {Slotted(), Slotted()}, lambda s: sorted(map(bumped, s)))
named("frozenset of objects", lambda: frozenset({Slotted()}), lambda s: sorted(map(bumped, s)))


@thing(lambda ring: (appended(ring[0]), ring[0][0] is ring))
def tuple_in_itself():
    ring = ([],)
    ring[0].append(ring)
    return ring


def innermost(nest):
    for _ in range(5000):
        nest = nest[0]
    return appended(nest)


@thing(innermost)
def deep_nest():
    return functools.reduce(lambda inner, at: (inner,) if at % 2 else [inner], range(5000), [])


@thing(lambda kept: appended(kept["by id"][id(kept["key"])]))
def table_by_id():
    key = Slotted()
    return {"by id": {id(key): []}, "key": key}


@thing(lambda kept: (bumped(kept[1]()), bumped(kept[2]), counted(kept[3][kept[0]]), kept[0].n))
def weak_references():
    target = Forgetful()
    return (
        target,
        weakref.ref(target),
        weakref.proxy(target),
        weakref.WeakKeyDictionary({target: {}}),
    )


@thing(lambda kept: (kept[0].update({len(kept[0]): 1}), list(kept[1]), len(kept[2])))
def views_of_a_dict():
    mapping = {}
    return mapping, mapping.keys(), types.MappingProxyType(mapping)


@thing(lambda kept: (kept.setdefault("first", kept["at"]) == kept["at"], counted(kept)))
def time_of_loading():
    return {"at": time.time()}


@thing(lambda kept: (kept["owner_pid"] == os.getpid(), counted(kept)))
def id_of_the_process():
    return {"owner_pid": os.getpid()}


@thing(lambda variable: (variable.set(variable.get(0) + 1), variable.get())[1], built_only=True)
def context_variable():
    return contextvars.ContextVar("n")


# Code


@thing(lambda count: count())
def closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


@thing(lambda kept: (kept[1](), len(kept[0])))
def closure_over_a_kept_list():
    rows = []
    return rows, lambda: rows.append(1)


named("default argument", lambda: lambda rows=[]: appended(rows), lambda f: f())
named("keyword default", lambda: lambda *, rows=[]: appended(rows), lambda f: f())
named("function attribute", lambda: lambda: None, lambda f: counted(vars(f)))
named("partial", lambda: functools.partial(appended, []), lambda f: f())
named("bound method", lambda: random.Random(1).random, lambda f: f())
named("count's __next__", lambda: itertools.count().__next__, lambda f: f())


@thing(lambda kind: (bumped(kind), kind().double))
def local_class():
    class Local:
        n = 0
        double = property(lambda self: 2 * self.n)

    return Local


for size in (None, 2):
    named(
        f"cache of size {size}",
        lambda size=size: functools.lru_cache(size)(lambda seed, kind=0: random.Random(seed)),
        lambda get: (get(1).random(), get(2, kind=1).random(), get.cache_info().currsize),
    )

# Iterators

named("count", lambda: itertools.count(), next)
named("cycle", lambda: itertools.cycle(range(5)), next)
named("list iterator", lambda: iter(list(range(9))), next)
named("zip", lambda: zip(range(9), map(str, itertools.count())), next)  # noqa: B905
named("yield", lambda: (n for n in itertools.count()), next, into=LOUD)
named("loader iterator", lambda: iter(DataLoader(range(9))), lambda i: int(next(i)), into=LOUD)
named("enumerated yield", lambda: enumerate(n for n in range(9)), next, into=LOUD)

# Chance

named("Random", lambda: random.Random(2), lambda r: (r.random(), r.gauss()))
named("default_rng", lambda: np.random.default_rng(1), lambda r: r.random())
named("RandomState", lambda: np.random.RandomState(1), lambda r: r.standard_normal())
named("spawning generator", lambda: np.random.default_rng(3), lambda r: r.spawn(1)[0].random())
named("seed sequence", lambda: np.random.SeedSequence(1), lambda s: int(s.spawn(1)[0].pool[0]))
named("torch generator", lambda: torch.Generator(), lambda g: torch.rand(1, generator=g).item())
named("random.random", lambda: random.random, lambda draw: draw())
named("np.random.rand", lambda: np.random.rand, lambda draw: draw())
named("torch.rand", lambda: torch.rand, lambda draw: draw(1).item())
RANDOM = list(EXACT)[-9:]

UNSEEDED = {
    "default_rng": lambda: np.random.default_rng().random(),
    "RandomState": lambda: np.random.RandomState().rand(),
    "np.random.seed": lambda: (np.random.seed(), np.random.rand()),
    "Random": lambda: random.Random().random(),
    "random.seed": lambda: (random.seed(), random.random()),
    "torch": lambda: torch.rand(1).item(),
    "urandom": lambda: os.urandom(8),
    "secrets": lambda: secrets.token_hex(),
    "uuid": lambda: str(uuid.uuid4()),
}

# Arrays and tables

named("ndarray", lambda: np.zeros(300), added)
named("strided", lambda: np.zeros((30, 30), order="F")[::-2, 1::3], added)
named("masked", lambda: np.ma.masked_array([1.0, 2], [0, 1]), lambda m: (added(m), m.mask.tolist()))
named("records", lambda: np.zeros(3, "i4, f8"), lambda r: added(r["f1"]))
named("object array", lambda: np.array([[], None], object), lambda a: appended(a[0]))
named("tensor", lambda: torch.zeros(3, dtype=torch.bfloat16), added)
named("sparse tensor", lambda: torch.eye(3).to_sparse(), lambda t: float(t.mul_(2).sum()))
named(
    "growing tensor", lambda: torch.zeros(1), lambda t: added(t.resize_(len(t) + 999).fill_(len(t)))
)


@thing(lambda kept: (added(kept[0]), float(kept[1].sum()), float(kept[2].sum())))
def shared_memory():
    numbers = np.zeros(100)
    view = numbers[:50]
    view.flags.writeable = False
    return numbers, view, torch.from_numpy(numbers)[10:]


@thing(lambda kept: (added(kept[0]), float(kept[1].sum())))
def array_over_a_tensor():
    tensor = torch.zeros(100)
    return tensor, tensor.numpy()


def extended(frame):
    frame.loc[0, "x"] += 1
    frame[f"column {frame.shape[1]}"] = "text"
    return frame.to_dict()


named("data frame", lambda: pd.DataFrame({"x": [1.0, 2.0]}), extended)

# Training


class Augmenting(Dataset):
    def __init__(self):
        self.parts = [{"deep": [[[[[[np.random.default_rng(2)]]]]]], "calls": 0}] * 200
        self.rows = torch.zeros(4)

    def __len__(self):
        return 4

    def __getitem__(self, at):
        part = self.parts[at]
        part["calls"] += 1
        self.rows[at] += 1
        return part["calls"] + part["deep"][0][0][0][0][0][0].random() + self.rows[at]


def one_pass(loader):
    return [batch.tolist() for batch in loader]


named("data set", lambda: DataLoader(Augmenting(), 2, shuffle=True), one_pass)


class Proximal(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.mu = 0.5


def epoch(kept):
    model, optimizer, schedule, loader = kept
    for index, (x, y) in enumerate(loader):
        ((model(x) - y) ** 2).mean().backward()  # the last batch's gradients carry over
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    schedule.step()
    optimizer.mu *= 2
    return optimizer.mu, [each.tolist() for each in model.state_dict().values()]


def training(wrap=lambda model: model):
    nn = torch.nn
    model = wrap(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)))
    optimizer = Proximal(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)
    rows, _ = random_split(TensorDataset(torch.randn(40, 3), torch.randn(40, 1)), [30, 10])
    return model, optimizer, schedule, DataLoader(rows, 6, True, generator=torch.Generator())


def hooked(model):
    calls = []
    model[0].weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 1]))
    model[0].register_forward_hook(lambda *given: given[2] + appended(calls))
    return model


def parametrized(model):
    torch.nn.utils.parametrizations.spectral_norm(model[0])
    return model


def stepped(kept):
    kept[0].step()
    return len(kept[1])


@thing(stepped)
def optimizer_with_a_hook():
    optimizer, calls = torch.optim.Rprop([torch.nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_post_hook(lambda *given: calls.append(1))
    return optimizer, calls


named("training", lambda: training(), epoch)
named("hooks", lambda: training(hooked), epoch)
named("parametrized module", lambda: training(parametrized), epoch)
named("scripted module", lambda: training(torch.jit.script), epoch, built_only=True)
named("lazy module", lambda: torch.nn.LazyLinear(1), lambda m: m(torch.randn(2)).item())


def evaluated(model):
    model.last = model(torch.randn(2, 2)).exp()  # with its graph, as no_grad was forgotten
    return model.last.tolist()


named("module's last output", lambda: torch.nn.Linear(2, 2), evaluated)
named("kept losses", list, lambda k: (k.append(torch.ones(1, requires_grad=True).sum()), len(k)))
named("live graph", list, lambda k: k.append(torch.ones(2, requires_grad=True).exp()), into=LOUD)


def with_workers(rows):
    return DataLoader(rows, 4, True, num_workers=1, persistent_workers=True)


named("persistent workers", lambda: with_workers(range(12)), one_pass)
named("augmenting workers", lambda: with_workers(Augmenting()), one_pass, into=LOUD)

# Files and handles


def lines(ending="\n", opener=open):
    path = fresh_path()
    with opener(path, "wb") as file:
        file.write("".join(f"é{number},x{ending}" for number in range(3000)).encode())
    return path


named("readline", lambda: open(lines()), lambda f: f.readline())
named("binary file", lambda: open(lines(), "rb"), lambda f: f.read(3))
named("iterated file", lambda: open(lines()), lambda f: list(itertools.islice(f, 700))[-1])
named("iterated CRLF", lambda: open(lines("\r\n")), next)
named("iterated mixed ends", lambda: open(lines("\r\n.\n")), next)
named(
    "csv reader", lambda: csv.DictReader(open(lines(), newline="")), lambda r: (next(r), r.line_num)
)
named("bz2", lambda: bz2.open(lines(opener=bz2.open), "rt"), next, built_only=True)


@thing(lambda file: [next(file) for _ in range(3)])
def text_that_is_bad_further_on():
    path = fresh_path()
    path.write_bytes("".join(f"{number}\n" for number in range(2500)).encode() + b"\xff\n")
    return path.open()


def scribbled(file):
    file.write("x")
    file.seek(0)
    return file.read()


def filled(folder):
    Path(folder.name, str(len(os.listdir(folder.name)))).touch()
    return sorted(os.listdir(folder.name))


named("temporary file", lambda: tempfile.TemporaryFile("w+"), scribbled, built_only=True)
named("temporary folder", lambda: tempfile.TemporaryDirectory(), filled, built_only=True)
named(
    "memmap", lambda: np.memmap(fresh_path(), "f4", "w+", shape=9), lambda m: (added(m), m.flush())
)
named("anonymous map", lambda: mmap.mmap(-1, 9), lambda m: m.__setitem__(0, m[0] + 1), into=LOUD)


def logged(file):
    before = Path(file.name).read_text()
    file.write("a line\n")  # and no flush
    return before.count("a line"), before.count("header")


def log(mode):
    file = fresh_path().open(mode)
    print("header", file=file, flush=True)
    return file


for mode in "wa":
    named(f"log opened with {mode}", lambda mode=mode: log(mode), logged)


@thing(lambda kept: (kept[1].writerow([1, "a b"]), Path(kept[0].name).read_bytes()))
def csv_writer():
    file = fresh_path().open("w", newline="")
    return file, csv.writer(file, delimiter=" ")


def reopened(path):
    with path.open("a") as file:
        file.write("+")
    return path.read_text()


@thing(reopened)
def file_without_a_handle():
    path = fresh_path()
    path.write_text("header")
    return path


def inserted(database):
    database.execute("CREATE TABLE IF NOT EXISTS seen (n)")
    database.execute("INSERT INTO seen VALUES (1)")
    return database.execute("SELECT count(*) FROM seen").fetchone()


named("system's chance", lambda: (secrets.SystemRandom(), []), lambda k: appended(k[1]))


@thing(inserted)
def database_made_afresh():
    database = connect(fresh_path())
    database.executescript("DROP TABLE IF EXISTS seen; CREATE TABLE seen (n)")
    return database


def connect(path, **options):
    return sqlite3.connect(path, **{"isolation_level": None} | options)


named("database in memory", lambda: connect(":memory:"), inserted)
named("database in a file", lambda: connect(fresh_path()), inserted)
named("cursor", lambda: connect(":memory:").execute("VALUES (1), (2)"), next, into=LOUD)
named("open transaction", lambda: connect(":memory:", isolation_level=""), inserted, into=LOUD)
named("lock", lambda: (threading.Lock(), threading.RLock(), []), lambda k: appended(k[2]))
named("hasher", lambda: hashlib.sha256(), lambda h: (h.update(b"x"), h.digest()), into=LOUD)
named("thread", lambda: threading.Thread(), lambda thread: None, into=LOUD)
named("compressor", lambda: zlib.compressobj(), lambda z: z.compress(b"x"), into=LOUD)


def pooled(kept):
    return kept[0].submit(appended, kept[1]).result()


named("pool", lambda: (ThreadPoolExecutor(1), []), pooled, built_only=True)
named("rebuilt pool", lambda: (rebuilt(ThreadPoolExecutor, max_workers=1), []), pooled)


# Each wrapper is how to put something away, and how to get at it again.


class Box:
    def __init__(self, content):
        self.content = content

    def get(self):
        return self.content


class BoxedRows(Box, Dataset):
    pass


WRAPPERS = {
    "list": (lambda x: [0, x], lambda w: w[1]),
    "long list": (lambda x: [*range(500), x], lambda w: w[-1]),
    "tuple": (lambda x: (x,), lambda w: w[0]),
    "dict": (lambda x: {"k": x}, lambda w: w["k"]),
    "dict by object": (lambda x: {Slotted(): x}, lambda w: next(iter(w.values()))),
    "deque": (lambda x: collections.deque([x]), lambda w: w[0]),
    "instance": (Box, Box.get),
    "method": (lambda x: Box(x).get, lambda w: w()),
    "closure": (lambda x: lambda: x, lambda w: w()),
    "default": (lambda x: lambda x=x: x, lambda w: w()),
    "partial": (lambda x: functools.partial(Box, x), lambda w: w().content),
    "data set": (BoxedRows, Box.get),
    "loader": (lambda x: DataLoader(BoxedRows(x)), lambda w: w.dataset.content),
}

# The callable fills the first three places, and the first round's step the others.

PLACES = ["private", "global", "class attribute", "step's own", "step's private", "step's global"]
GLOBAL = {}
LATER = None


class Shelf:
    kept: ClassVar = {}


def made(name, wrappers):
    value = (EXACT | LOUD)[name][0]()
    for wrapper in wrappers:
        value = WRAPPERS[wrapper][0](value)
    return value


def build(plan):
    """`plan` lists each thing's name, its wrappers and its place."""
    private = {"plan": plan, "later": {}}
    for at, (name, wrappers, place) in enumerate(plan):
        if place in PLACES[:3]:
            shelf = (private, GLOBAL, Shelf.kept)[PLACES.index(place)]
            shelf[f"thing_{at}"] = made(name, wrappers)
    return private


def step(flow):
    global LATER
    if flow.round == 1:
        flow._own, LATER = {}, {}
    shelves = vars(flow), GLOBAL, Shelf.kept, flow._own, flow.later, LATER
    outputs = {}
    for at, (name, wrappers, place) in enumerate(flow.plan):
        shelf = shelves[PLACES.index(place)]
        if f"thing_{at}" not in shelf:
            assert flow.round == 1 and place in PLACES[3:], f"{name} is gone"
            shelf[f"thing_{at}"] = made(name, wrappers)
        value = shelf[f"thing_{at}"]
        for wrapper in reversed(wrappers):
            value = WRAPPERS[wrapper][1](value)
        outputs[f"{name} ({at})"] = repr((EXACT | LOUD)[name][1](value))
    return outputs
