"""What a node saves of itself, and what comes back after its worker's end."""

import itertools
import random
import sqlite3
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

from convoyfl.codec.shelf import Shelf
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.messages import files_of
from convoyfl.worker.own_state import OwnStateKeeper


@pytest.fixture
def worker(tmp_path):
    def start(build, saved=None):
        if saved:  # a new process has other generator states
            random.seed(), np.random.seed(), torch.seed()
        return OwnStateKeeper(
            build, saved, Shelf(tmp_path), Vocabulary(__name__, lambda name: False)
        )

    return start


def torch_site():
    data = TensorDataset(torch.randn(40, 3), torch.randn(40, 1))
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    train, _ = random_split(data, [30, 10])
    return {
        "loader": DataLoader(train, 7, shuffle=True, generator=torch.Generator().manual_seed(3)),
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch),
    }


def epoch(private):
    for index, (x, y) in enumerate(private["loader"]):
        ((private["model"](x) - y) ** 2).mean().backward()  # the last batch's gradients carry over
        if index % 2:
            private["optimizer"].step()
            private["optimizer"].zero_grad()
    private["schedule"].step()
    return [each.detach().numpy().tobytes() for each in private["model"].parameters()]


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
def test_training_goes_on_bit_for_bit_after_each_of_several_restarts(worker):
    node = worker(torch_site)
    epoch(node.private)
    saved = node.save({}, [])
    expected = [epoch(node.private) for _ in range(3)]
    assert saved.changed == ["model", "optimizer", "schedule"] and not saved.unsaved
    for weights in expected:
        node = worker(torch_site, saved)
        assert epoch(node.private) == weights
        saved = node.save({}, [])


def test_a_loader_with_persistent_workers_shuffles_the_same_after_a_restart(worker):
    def build():
        return {"loader": DataLoader(range(20), 20, True, num_workers=1, persistent_workers=True)}

    node = worker(build)
    list(node.private["loader"])
    saved = node.save({}, [])
    (expected,) = node.private["loader"]
    assert torch.equal(*worker(build, saved).private["loader"], expected)


def test_only_what_changed_is_written(worker, tmp_path):
    def build():
        return {
            "data": np.ones(500_000),
            "variate": np.zeros(200_000),
            "table": torch.ones(300_000),
        }

    node = worker(build)
    assert node.save({"_view": node.private["data"][:400_000]}, []).changed == []
    assert list(tmp_path.iterdir()) == []
    node.private["variate"][5] = 1
    node.private["table"].numpy()[0] = 2
    saved = node.save({}, [])
    assert sorted(blob.size for blob in files_of(saved.graph).values()) == [1_200_000, 1_600_000]


def test_links_and_shared_memory_survive(worker):
    def build():
        flat = np.zeros(100)
        return {"fixed": {"rows": [1]}, "flat": flat, "head": flat[:50], "count": 0}

    node = worker(build)
    node.private["flat"] += 1
    node.private["count"] += 1
    weights = torch.zeros(6)
    kept = {"_rows": node.private["fixed"]["rows"], "_weights": weights, "_tail": weights[3:]}
    node = worker(build, node.save(kept, []))
    node.private["flat"] += 1
    node.attributes["_weights"] += 1
    assert node.private["head"][0] == 2 and node.private["count"] == 1
    assert node.attributes["_rows"] is node.private["fixed"]["rows"]
    assert node.attributes["_tail"].tolist() == [1, 1, 1]


def test_handles_inside_changed_attributes_are_rebuilt(worker):
    def build():
        return {"store": {"db": sqlite3.connect(":memory:"), "lock": threading.Lock(), "uses": 0}}

    node = worker(build)
    node.private["store"]["uses"] += 2**70
    store = worker(build, node.save({}, [])).private["store"]
    assert store["uses"] == 2**70 and store["db"].execute("SELECT 1").fetchone() == (1,)


def test_an_iterator_that_can_be_saved_goes_on_where_it_was(worker):
    node = worker(lambda: {"ids": iter(range(9))})
    next(node.private["ids"])
    assert next(worker(lambda: {"ids": iter(range(9))}, node.save({}, [])).private["ids"]) == 1


@pytest.mark.parametrize(
    "make", [lambda: (n for n in itertools.count()), lambda: iter(DataLoader(range(9)))]
)
def test_an_advanced_iterator_fails_a_restart_by_name(worker, make):
    node = worker(lambda: {"batches": make()})
    worker(lambda: {"batches": make()}, node.save({}, [])).require_whole()
    next(node.private["batches"])
    with pytest.raises(StorageError, match=r"self\.batches holds an iterator"):
        worker(lambda: {"batches": make()}, node.save({}, [])).require_whole()


def test_a_live_autograd_graph_fails_a_restart_by_name_and_a_spent_one_does_not(worker):
    node, layer = worker(dict), torch.nn.Linear(2, 1)
    activation = layer(torch.ones(2)).tanh()
    live = node.save({"_activation": activation}, [])
    with pytest.raises(StorageError, match=r"self\._activation is a tensor with a live autograd"):
        worker(dict, live).require_whole()
    activation.backward()
    worker(dict, node.save({"_activation": activation}, [])).require_whole()


def test_a_loss_that_was_handed_on_is_missed_only_if_it_is_used(worker):
    loss = torch.ones(2, requires_grad=True).sum()
    node = worker(dict, worker(dict).save({"losses": [loss]}, []))
    node = worker(dict, node.save(node.attributes, []))
    node.require_whole()
    assert node.attributes["losses"] == [2]
    with pytest.raises(StorageError, match="graph could not be saved"):
        node.attributes["losses"][0].backward()


def read_only_view(weights):
    view = weights[:]
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    "hold",
    [lambda w: lambda: w.sum(), lambda w: w.sum, read_only_view, lambda w: DataLoader(w)],
    ids=["closure", "method", "view", "loader"],
)
def test_what_holds_changed_state_fails_a_restart_and_never_goes_stale(worker, hold):
    def build():
        weights = np.zeros(4)
        return {"model": {"weights": weights, "uses": 0}, "holder": hold(weights)}

    node = worker(build)
    node.private["model"]["uses"] += 1
    node = worker(build, node.save({}, []))
    node.require_whole()
    node.private["model"]["weights"] += 1
    with pytest.raises(StorageError, match=r"self\.holder holds"):
        worker(build, node.save({}, [])).require_whole()


def test_a_generator_behind_a_bound_method_goes_on(worker):
    node = worker(lambda: {"draw": random.Random(4).random})
    node.private["draw"]()
    restored = worker(lambda: {"draw": random.Random(4).random}, node.save({}, []))
    assert restored.private["draw"]() == node.private["draw"]()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.nn.utils.parametrizations.weight_norm, torch.jit.script])
def test_a_module_that_refuses_to_be_copied_never_goes_back_to_its_first_weights(worker, wrap):
    def build():
        return {"model": wrap(torch.nn.Linear(2, 1))}

    node = worker(build)
    worker(build, node.save({}, [])).require_whole()
    node.private["model"].bias.data += 1
    with pytest.raises(StorageError, match=r"self\.model holds changed state"):
        worker(build, node.save({}, [])).require_whole()


class Proximal(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=1)
        self.mu = 0.5


def test_an_optimizers_own_attributes_and_a_parameters_hooks_come_back(worker):
    def build():
        weights = torch.nn.Parameter(torch.zeros(2))
        weights.register_hook(lambda gradient: gradient * torch.tensor([1, 0]))
        return {"weights": weights, "optimizer": Proximal([weights])}

    node = worker(build)
    for _ in range(2):
        node.private["optimizer"].zero_grad()
        node.private["weights"].sum().backward()
        node.private["optimizer"].step()
        node.private["optimizer"].mu *= 2
        node = worker(build, node.save({}, []))
    assert node.private["weights"].tolist() == [-2, 0] and node.private["optimizer"].mu == 2
