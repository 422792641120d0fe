"""Logistic regression across four hospitals, by federated averaging.

python examples/heart_disease/train.py DATA_FOLDER [--local]
"""

import argparse
from pathlib import Path

import torch
from hospitals import FEATURES, HOSPITALS, load

from convoyfl import (
    Collaborator,
    FLSpec,
    LocalRuntime,
    aggregator,
    collaborator,
    fedavg,
    log_metrics,
)
from convoyfl.testing import Federation

ROUNDS, UPDATES, BATCH, LEARNING_RATE = 15, 100, 4, 0.001


class HeartDisease(FLSpec):
    def __init__(self, seed=0):
        super().__init__()
        self.seed = seed

    @aggregator
    def start(self):
        self.model = torch.nn.Linear(FEATURES, 1)
        for parameter in self.model.parameters():
            torch.nn.init.zeros_(parameter)  # the loss is convex, so a random start only adds noise
        self.hospitals = self.runtime.collaborators
        self.round = 0
        self.next(self.train, foreach="hospitals")

    @collaborator
    def train(self):
        features, labels = self.train_rows
        # Seeded by round and hospital, so the batches do not depend on where this step runs.
        torch.manual_seed(hash((self.seed, self.round, self.hospitals.index(self.input))))
        epochs = UPDATES * BATCH // len(labels) + 1
        order = torch.cat([torch.randperm(len(labels)) for _ in range(epochs)])
        optimizer = torch.optim.SGD(self.model.parameters(), lr=LEARNING_RATE)
        for batch in order.split(BATCH)[:UPDATES]:
            optimizer.zero_grad()
            logits = self.model(features[batch]).squeeze(1)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
            optimizer.step()
        self.rows = len(labels)
        self.next(self.average)

    @aggregator
    def average(self, inputs):
        self.model = fedavg([i.model for i in inputs], weights=[i.rows for i in inputs])
        self.round += 1
        self.next(self.train if self.round < ROUNDS else self.evaluate, foreach="hospitals")

    @collaborator
    def evaluate(self):
        features, labels = self.test_rows
        self.correct = int(((self.model(features).squeeze(1) > 0) == labels).sum())
        self.rows = len(labels)
        self.next(self.end)

    @aggregator
    def end(self, inputs):
        self.tested = sum(i.rows for i in inputs)
        self.accuracy = sum(i.correct for i in inputs) / self.tested
        log_metrics(accuracy=self.accuracy)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with processed.cleveland.data")
    parser.add_argument("--local", action="store_true", help="simulate in this process")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="save the model's weights in this file")
    options = parser.parse_args()
    for name in HOSPITALS:
        if not (options.data / f"processed.{name}.data").is_file():
            parser.error(f"{options.data} has no processed.{name}.data. See examples/README.md.")

    folder = options.data.resolve()
    sites = [Collaborator(name, load, folder=folder, hospital=name) for name in HOSPITALS]
    flow = HeartDisease(options.seed)
    if options.local:
        flow.runtime = LocalRuntime(collaborators=sites)
        flow.run()
    else:
        with Federation(sites) as federation:
            flow.runtime = federation.runtime()
            flow.run()
    print(f"Accuracy on {flow.tested} test rows: {flow.accuracy:.3f}")
    if options.out:
        torch.save(flow.model.state_dict(), options.out)


if __name__ == "__main__":
    main()
