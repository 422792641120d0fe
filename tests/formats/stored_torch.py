"""A second stored flow, stopped in mid-run with torch's kinds of state at a site and in transit."""

import os
import threading

import torch
from torch.utils.data import DataLoader, TensorDataset

from convoyfl import FLSpec, aggregator, collaborator


def layer():
    made = torch.nn.Linear(3, 1)
    torch.nn.init.constant_(made.weight, 0.25)
    torch.nn.init.zeros_(made.bias)
    return made


def site_data():
    x, head = torch.arange(24.0).reshape(8, 3) / 16, layer()
    optimizer = torch.optim.Adam(head.parameters(), 0.1)
    shuffling = torch.Generator().manual_seed(1)
    return {
        "loader": DataLoader(TensorDataset(x, x[:, :1]), 2, shuffle=True, generator=shuffling),
        "head": head,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
    }


class StoredTorch(FLSpec):
    @aggregator
    def start(self):
        self.sites, self.round, self.model = self.runtime.collaborators, 1, layer()
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        if self.round == 1:
            torch.manual_seed(7)
            self._total = torch.zeros(1, 3)
        for x, y in self.loader:
            self.optimizer.zero_grad()
            ((self.head(x + torch.rand(3)) - y) ** 2).mean().backward()
            self.optimizer.step()
        self.schedule.step()
        self._total += self.head.weight.detach()
        self.model.weight.data += self._total
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        if self.round == 3 and "WRITING_FORMAT" in os.environ:
            print("holding")
            threading.Event().wait()
        self.model = inputs[0].model
        self.round += 1
        if self.round <= 4:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


def federation_in(folder):
    from convoyfl import Collaborator
    from convoyfl.testing import Federation

    return Federation([Collaborator("a", site_data)], folder=folder)


def leave_runs(folder):
    os.environ["WRITING_FORMAT"] = "1"
    with federation_in(folder) as federation:
        flow = StoredTorch()
        flow.runtime = federation.runtime()
        for event in flow.run(mode="async").events():
            if event.text == "holding":
                break
