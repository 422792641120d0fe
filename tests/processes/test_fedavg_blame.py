"""In a join, `fedavg` names the site behind a bad model, and never another."""

import copy

import numpy as np
import pytest
import torch
from support import failure_of

from convoyfl import Collaborator, FLSpec, LocalRuntime, aggregator, collaborator, fedavg

SITES = ["north", "south", "west"]


class WestIsOdd(FLSpec):
    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        if self.input == "a":
            raise RuntimeError("absent, so positions shift")
        is_odd = self.input in ("west", "c")
        self.model = torch.nn.Linear(2, 2)
        self.model.bias.data[0] = np.nan if is_odd else 0
        self.good = np.random.normal(size=2)
        self.vector = np.random.normal(size=3 if is_odd else 2)
        self.table = {"w": self.good} | ({"extra": np.ones(1)} if is_odd else {})
        self.loss = np.nan if is_odd else 0.5
        self.count = -1 if is_odd else 5
        self.unused = np.full(2, np.nan) if self.input == "south" else None
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        self.combine(inputs)

    def combine(self, inputs):
        fedavg([each.model.state_dict() for each in inputs])


def message_from(combine):
    flow = WestIsOdd()
    flow.runtime = LocalRuntime(collaborators=[Collaborator(name) for name in SITES])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError) as caught:
        patch.setattr(WestIsOdd, "combine", staticmethod(combine))
        flow.run()
    return str(caught.value)


@pytest.mark.parametrize(
    "combine",
    [
        lambda inputs: fedavg([i.model for i in inputs]),
        lambda inputs: fedavg([i.model.state_dict() for i in reversed(inputs)]),
        lambda inputs: fedavg(i.model.state_dict() for i in inputs if i.input != "north"),
        lambda inputs: fedavg([[p.detach().numpy() for p in i.model.parameters()] for i in inputs]),
        lambda inputs: fedavg([copy.deepcopy(i.model.state_dict()) for i in inputs]),
        lambda inputs: fedavg(copy.deepcopy(i.model) for i in inputs),
        lambda inputs: fedavg([i.loss for i in inputs]),
        lambda inputs: fedavg([i.good for i in inputs], [i.count for i in inputs]),
        lambda inputs: fedavg((i.good for i in inputs[::-1]), (i.count for i in inputs[::-1])),
    ],
)
def test_the_site_with_a_bad_number_is_named(combine):
    message = message_from(combine)
    assert "site 'west'" in message and "north" not in message and "south" not in message


def test_both_sites_of_a_mismatch_are_named():
    message = message_from(lambda inputs: fedavg([copy.copy(i.vector) for i in inputs[1:]]))
    assert "(3,) and dtype float64 in site 'west', but (2,) and float64 in site 'south'" in message
    message = message_from(lambda inputs: fedavg([i.table for i in inputs]))
    assert message == "Site 'west' has model['extra'], unlike site 'north'."


def refilled(inputs):
    model = inputs[0].model
    for each in inputs:
        model.load_state_dict(each.model.state_dict())
        yield model.state_dict()


@pytest.mark.parametrize(
    "combine",
    [
        lambda inputs: fedavg([i.good * np.nan for i in inputs]),
        lambda inputs: fedavg([{"w": i.good, "ours": np.full(2, np.nan)} for i in inputs]),
        lambda inputs: fedavg([[i.good, inputs[1].unused] for i in (inputs[0], inputs[2])]),
        lambda inputs: fedavg(refilled(inputs)),
    ],
)
def test_a_fault_that_cannot_be_traced_is_put_on_no_site(combine):
    message = message_from(combine)
    assert "NaN in input" in message and "site" not in message


def test_the_site_is_named_in_a_federation_with_an_absence(federation):
    assert "holds NaN in site 'c'" in str(failure_of(federation, WestIsOdd()))
