"""Vertical learning: two sites hold different columns of the same patients, and one is restarted.

The data is scikit-learn's copy of the Wisconsin breast cancer set (Wolberg, Street, Mangasarian).
"""

import numpy as np

from convoyfl import Aggregator, Collaborator, FLSpec, LocalRuntime, aggregator, collaborator
from convoyfl.testing import Federation

ROUNDS, LEARNING_RATE = 300, 0.5


class Vertical(FLSpec):
    @aggregator
    def start(self):
        self.sites, self.round = self.runtime.collaborators, 0
        self.errors = np.zeros(len(self.labels))
        # A prediction needs every column, so a round waits for a site that is away.
        self.next(self.update, foreach="sites", require="all")

    @collaborator
    def update(self):
        # `weights` is private: it never leaves the site, and is saved there after each round.
        self.weights -= LEARNING_RATE * self.columns.T @ self.errors / len(self.errors)
        self.scores = self.columns @ self.weights
        self.next(self.compare, include=["scores"])

    @aggregator
    def compare(self, inputs):
        self.predictions = 1 / (1 + np.exp(-sum(each.scores for each in inputs)))
        # Their signs give the labels away. Add noise or encryption if sites must not learn those.
        self.errors = self.predictions - self.labels
        self.round += 1
        if self.round < ROUNDS:
            self.next(self.update, foreach="sites", require="all", include=["errors"])
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        self.accuracy = np.mean((self.predictions > 0.5) == self.labels)


def participants():
    from sklearn.datasets import load_breast_cancer

    table, labels = load_breast_cancer(return_X_y=True)
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    sites = [
        Collaborator(name, private_attributes={"columns": columns, "weights": np.zeros(15)})
        for name, columns in [("imaging", table[:, :15]), ("lab", table[:, 15:])]
    ]
    return {"collaborators": sites, "aggregator": Aggregator(private_attributes={"labels": labels})}


if __name__ == "__main__":
    undisturbed, flow = Vertical(), Vertical()
    undisturbed.runtime = LocalRuntime(**participants())
    undisturbed.run()

    with Federation(**participants()) as federation:
        flow.runtime = federation.runtime()
        run = flow.run(mode="async")
        next(event for event in run.events() if event.round >= 10)
        federation.envoys["lab"].kill()
        print(f"Killed the lab's Envoy after round {run.round} of {ROUNDS}.")
        federation.envoys["lab"].start()
        run.wait()

    print(f"Accuracy on the training rows: {flow.accuracy:.3f}")
    same = np.array_equal(flow.predictions, undisturbed.predictions)
    print(f"Same predictions as without the restart: {same}")
