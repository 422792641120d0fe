"""A kept Lightning trainer with its default logger and checkpoints, and torchmetrics."""

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flows.libraries import take_weights


class Classifier(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.so_far = torchmetrics.MetricCollection([torchmetrics.AUROC("binary")])

    def training_step(self, batch, index):
        x, y = batch
        output = self.layers(x)
        self.accuracy(output, y)
        self.so_far.update(output[:, 1].detach().sigmoid(), y)
        self.log("accuracy", self.accuracy, on_epoch=True)
        return nn.functional.cross_entropy(output, y)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def build():
    lightning.seed_everything(0)
    x = torch.randn(48, 4)
    return {
        "model": Classifier(),
        "loader": DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 16, shuffle=True),
        "trainer": lightning.Trainer(max_epochs=0, accelerator="cpu", log_every_n_steps=1),
    }


def step(flow):
    take_weights(flow, flow.model)
    flow.trainer.fit_loop.max_epochs += 1
    flow.trainer.fit(flow.model, flow.loader)
    figures = {**flow.trainer.callback_metrics, **flow.model.so_far.compute()}
    steps = flow.trainer.global_step
    return flow.model.state_dict(), [steps, {name: float(each) for name, each in figures.items()}]
