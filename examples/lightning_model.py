"""Two sites train a Lightning module on handwritten digits. The module itself is what travels."""

import argparse

import lightning
import torch
import torchmetrics
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from convoyfl import Collaborator, FLSpec, LocalRuntime, aggregator, collaborator, fedavg
from convoyfl.testing import Federation

SITES = ["north", "south"]


class Digits(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def test_step(self, batch):
        images, labels = batch
        self.accuracy(self.layers(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def load_site(number):
    images, labels = (each[number :: len(SITES)] for each in load_digits(return_X_y=True))
    rows = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    return {
        "training": DataLoader(TensorDataset(*rows[100:]), batch_size=32, shuffle=True),
        "held_out": DataLoader(TensorDataset(*rows[:100]), batch_size=100),
    }


class Study(FLSpec):
    def __init__(self, model, rounds=4):
        super().__init__()
        self.model, self.rounds = model, rounds

    @aggregator
    def start(self):
        self.sites, self.accuracies = self.runtime.collaborators, []
        self.next(self.train, foreach="sites")

    @collaborator
    def train(self):
        trainer = lightning.Trainer(
            max_epochs=2,
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        self.accuracy = trainer.test(self.model, self.held_out, verbose=False)[0]["accuracy"]
        trainer.fit(self.model, self.training)
        self.count = len(self.training.dataset)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.model = fedavg([each.model for each in inputs], [each.count for each in inputs])
        self.accuracies.append(fedavg([each.accuracy for each in inputs]))
        print(f"Accuracy at the start of round {len(self.accuracies)}: {self.accuracies[-1]:.2f}")
        if len(self.accuracies) < self.rounds:
            self.next(self.train, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", action="store_true", help="simulate in this process")
    options = parser.parse_args()
    lightning.seed_everything(0)
    sites = [Collaborator(name, load_site, number=at) for at, name in enumerate(SITES)]
    flow = Study(Digits())
    if options.local:
        flow.runtime = LocalRuntime(collaborators=sites)
        flow.run()
    else:
        with Federation(sites) as federation:
            flow.runtime = federation.runtime()
            flow.run()
