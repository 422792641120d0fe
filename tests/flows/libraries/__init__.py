"""Real training with the libraries that sites use. Each module has a `build` and a `step`."""

from convoyfl import FLSpec, aggregator, collaborator, fedavg


class Averaging(FLSpec):
    """`step` trains from `self.weights`, if there are any yet, and returns weights and figures."""

    def __init__(self, step, rounds=3):
        super().__init__()
        self.step, self.rounds, self.round, self.weights = step, rounds, 1, None

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        self.weights, self.figures = self.step(self)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.weights = fedavg([each.weights for each in inputs])
        self.round += 1
        if self.round <= self.rounds:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


def take_weights(flow, model):
    if getattr(flow, "weights", None):
        model.load_state_dict(flow.weights)
