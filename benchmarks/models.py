"""The workload with torch modules of hundreds of tensors in place of 16 arrays."""

import torch

from benchmarks.flows import Averaging
from convoyfl import collaborator

BOTTLENECKS = [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3


class Network(Averaging):
    """Layers of ResNet-50's sizes, and SGD with momentum at each site. No data passes through."""

    def first_model(self):
        layers = []
        for width in BOTTLENECKS:
            for shape in (4 * width, width, 1), (width, width, 3), (width, 4 * width, 1):
                layers += [torch.nn.Conv2d(*shape, bias=False), torch.nn.BatchNorm2d(shape[1])]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(2048, 1000))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        self._first = float(model[0].weight.detach()[0, 0, 0, 0])
        return model

    @collaborator
    def train(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=1, momentum=0.9)
        for parameter in self.model.parameters():
            parameter.grad = torch.full_like(parameter, -int(self.input.removeprefix("site-")) - 1)
        optimizer.step()
        optimizer.zero_grad()
        self.next(self.join)

    def check(self):
        gain = float(self.model[0].weight.detach()[0, 0, 0, 0]) - self._first
        assert abs(gain - self._rounds * (len(self.sites) + 1) / 2) < 1e-3
