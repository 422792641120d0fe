"""Segmentation with augmentations, some of which use the generator that all transforms share."""

import numpy as np
import torch
from monai import transforms as t
from monai.data import CacheDataset, DataLoader, create_test_image_2d
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

from flows.libraries import take_weights

KEYS = ["image", "label"]


def build():
    set_determinism(0)
    t.Randomizable.R.seed(3)
    source = np.random.RandomState(0)
    pairs = (create_test_image_2d(32, 32, 3, 8, 2, 0.1, 1, random_state=source) for _ in range(4))
    augment = t.Compose(
        [
            t.EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
            t.ScaleIntensityd("image"),
            t.RandCropByPosNegLabeld(KEYS, "label", (16, 16), num_samples=2),
            t.OneOf([t.RandFlipd(KEYS, 0.5), t.RandRotate90d(KEYS, 0.5)]),
            t.RandAffined(KEYS, prob=1, rotate_range=0.3, mode=("bilinear", "nearest")),
            t.RandGaussianNoised("image", prob=1),
        ]
    )
    rows = CacheDataset([dict(zip(KEYS, p, strict=True)) for p in pairs], augment, progress=False)
    model = UNet(2, 1, 1, (4, 8), (2,), num_res_units=1, dropout=0.2)
    return {
        "loader": DataLoader(rows, batch_size=2, shuffle=True),
        "shift": t.RandShiftIntensity(0.1, prob=1),
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "dice": DiceMetric(),
    }


def step(flow):
    take_weights(flow, flow.model)
    for batch in flow.loader:
        flow.optimizer.zero_grad()
        output = flow.model(flow.shift(batch["image"]))
        DiceLoss(sigmoid=True)(output, batch["label"]).backward()
        flow.optimizer.step()
        flow.dice(output > 0, batch["label"] > 0)
    return flow.model.state_dict(), flow.dice.aggregate().item()
