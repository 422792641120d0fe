"""Fine-tuning, where most of the model never changes."""

import time

import torch

from convoyfl import FLSpec, aggregator, collaborator, fedavg


def backbone_with_adapters():
    torch.manual_seed(0)
    model = torch.nn.ModuleList()
    for width in [700] * 4 + [200] * 20:
        frozen = torch.nn.Linear(width, width).requires_grad_(False)
        model.append(torch.nn.ModuleList([frozen, torch.nn.Linear(width, 64, bias=False)]))
    return model


class FineTuning(FLSpec):
    @aggregator
    def start(self):
        self.sites, self.round = self.runtime.collaborators, 1
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        for index, (_, adapter) in enumerate(self.model):
            values = adapter.weight.data if index % 2 else adapter.weight.detach().numpy()
            values += self.gain
        if self.round == 4:
            self.model[0][0].weight.numpy()[3, 3] += self.gain
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.model = fedavg([each.model for each in inputs], [1, 2])
        print("joined")
        while not (self.folder / str(self.round)).exists():
            time.sleep(0.01)
        self.round += 1
        if self.round <= 4:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass
