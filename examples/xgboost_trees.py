"""Boosted trees from three clinics, which take turns at adding trees to one XGBoost model.

Trees have no mean, so there is nothing to average: the booster itself goes from site to site.
The data is scikit-learn's copy of the Wisconsin breast cancer set (Wolberg, Street, Mangasarian).
"""

import numpy as np
import xgboost

from convoyfl import Collaborator, FLSpec, aggregator, collaborator
from convoyfl.testing import Federation

ROUNDS = 12
TREES_PER_TURN = 3
SETTINGS = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.2, "nthread": 1}


class Boosting(FLSpec):
    @aggregator
    def start(self):
        self.booster = None
        self.round = 0
        self.turn = self.runtime.collaborators[:1]
        self.next(self.add_trees, foreach="turn")

    @collaborator
    def add_trees(self):
        data = xgboost.DMatrix(self.rows, self.labels)
        self.booster = xgboost.train(SETTINGS, data, TREES_PER_TURN, xgb_model=self.booster)
        self.next(self.join, include=["booster"])

    @aggregator
    def join(self, inputs):
        self.booster = inputs[0].booster
        self.round += 1
        if self.round < ROUNDS:
            sites = self.runtime.collaborators
            self.turn = [sites[self.round % len(sites)]]
            self.next(self.add_trees, foreach="turn")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


if __name__ == "__main__":
    from sklearn.datasets import load_breast_cancer

    rows, labels = load_breast_cancer(return_X_y=True)
    held_out, *shares = np.array_split(np.random.default_rng(0).permutation(len(rows)), 4)
    sites = [
        Collaborator(name, private_attributes={"rows": rows[share], "labels": labels[share]})
        for name, share in zip(["north", "east", "south"], shares, strict=True)
    ]

    with Federation(sites) as federation:
        flow = Boosting()
        flow.runtime = federation.runtime()
        flow.run()

    is_right = (flow.booster.inplace_predict(rows[held_out]) > 0.5) == labels[held_out]
    print(f"Trees: {flow.booster.num_boosted_rounds()}")
    print(f"Accuracy on {len(held_out)} held-out rows: {is_right.mean():.3f}")
