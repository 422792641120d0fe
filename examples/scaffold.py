"""SCAFFOLD (Karimireddy et al., 2020) on three unlike clinics, one of which misses rounds.

The data is scikit-learn's copy of the diabetes set (Efron, Hastie, Johnstone, Tibshirani).
"""

import numpy as np

from convoyfl import Collaborator, FLSpec, aggregator, collaborator, fedavg
from convoyfl.testing import Federation

ROUNDS, LOCAL_STEPS, LEARNING_RATE, RIDGE = 60, 10, 0.02, 0.5


class Scaffold(FLSpec):
    def __init__(self, features, corrected=True):
        super().__init__()
        self.model, self.control = np.zeros(features), np.zeros(features)
        self.corrected = corrected  # without the correction, this is plain federated averaging

    @aggregator
    def start(self):
        self.sites, self.round, self.missed = self.runtime.collaborators, 1, []
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        # The site's control variate. The underscore keeps it here from round to round.
        own = getattr(self, "_control", np.zeros_like(self.model))
        start = self.model.copy()
        for _ in range(LOCAL_STEPS):
            errors = self.rows @ self.model - self.targets
            gradient = self.rows.T @ errors / len(errors) + RIDGE * self.model
            self.model -= LEARNING_RATE * (gradient + self.corrected * (self.control - own))
        self.change = (start - self.model) / (LOCAL_STEPS * LEARNING_RATE) - self.control
        self._control = own + self.change
        if self.round in self.outages:
            # A round that the aggregator does not count is undone at the site, so the sites'
            # control variates go on averaging to the aggregator's.
            raise OSError("simulated outage")
        self.next(self.join, include=["model", "change"])

    @aggregator
    def join(self, inputs):
        self.model = fedavg([each.model for each in inputs])
        self.control += sum(each.change for each in inputs) / len(self.sites)  # absent ones too
        self.missed += [(site, self.round) for site in inputs.absent]
        self.round += 1
        if self.round <= ROUNDS:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


if __name__ == "__main__":
    from sklearn.datasets import load_diabetes

    rows, targets = load_diabetes(return_X_y=True)
    rows, targets = rows / rows.std(axis=0), (targets - targets.mean()) / targets.std()
    thirds = np.argsort(targets, kind="stable")[:441].reshape(3, -1)
    outages = {"mild": [], "moderate": [3, 4, 9], "severe": []}
    sites = [
        Collaborator(name, private_attributes={"rows": rows[i], "targets": targets[i]})
        for name, i in zip(outages, thirds, strict=True)
    ]
    for site in sites:
        site.private_attributes["outages"] = outages[site.name]
    x, y = rows[thirds.ravel()], targets[thirds.ravel()]
    pooled = np.linalg.solve(x.T @ x / len(y) + RIDGE * np.eye(10), x.T @ y / len(y))

    with Federation(sites) as federation:
        for name, corrected in [("FedAvg", False), ("SCAFFOLD", True)]:
            flow = Scaffold(10, corrected)
            flow.runtime = federation.runtime()
            flow.run()
            distance = np.linalg.norm(flow.model - pooled)
            print(f"{name}: {distance:.1e} from the model of the pooled data; missed {flow.missed}")
