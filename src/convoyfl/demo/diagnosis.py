"""The demo's flow: logistic regression that tells malignant tumours from benign ones."""

import time

import numpy as np
from numpy.typing import NDArray

from convoyfl import FLSpec, Inputs, aggregator, collaborator, fedavg, log_metrics

ROUNDS = 10


def standardised(records: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each feature with mean 0 and spread 1, and a column of ones for the intercept."""
    scaled = (records - records.mean(axis=0)) / records.std(axis=0)
    return np.column_stack([scaled, np.ones(len(records))])


class Diagnosis(FLSpec):
    """Federated averaging. The aggregator tests each round's model on records of its own."""

    # Private attributes: each node has its own, and they never leave it.
    records: NDArray[np.float64]
    labels: NDArray[np.int64]
    fails_in_round: int | None

    @aggregator
    def start(self) -> None:
        self.collaborators = self.runtime.collaborators
        self.model = np.zeros(self.records.shape[1] + 1)
        self.round = 1
        self.next(self.train, foreach="collaborators")

    @collaborator
    def train(self) -> None:
        if self.round == self.fails_in_round:
            raise OSError("the records system is down for maintenance")
        features = standardised(self.records)
        for _ in range(20):
            predicted = 1 / (1 + np.exp(-features @ self.model))
            self.model -= 0.05 * features.T @ (predicted - self.labels) / len(features)
        self.count = len(features)
        time.sleep(0.2)  # stands for real training, so that there is time to watch
        self.next(self.join)

    @aggregator
    def join(self, inputs: Inputs) -> None:
        self.model = fedavg([i.model for i in inputs], weights=[i.count for i in inputs])
        predicted = standardised(self.records) @ self.model > 0
        self.accuracy = float(np.mean(predicted == self.labels))
        log_metrics(accuracy=self.accuracy)
        print(f"accuracy after round {self.round}: {self.accuracy:.3f}")
        self.round += 1
        if self.round <= ROUNDS:
            self.next(self.train, foreach="collaborators")
        else:
            self.next(self.end)

    @aggregator
    def end(self) -> None:
        pass
