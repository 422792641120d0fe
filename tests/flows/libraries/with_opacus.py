"""DP-SGD on two models: one that the callable wraps, and one that the first step does."""

import torch
from opacus import PrivacyEngine
from opacus.schedulers import ExponentialNoise
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flows.libraries import take_weights


def parts():
    x = torch.randn(48, 1, 6, 6)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(64, 2))
    loader = DataLoader(TensorDataset(x, (x.mean((1, 2, 3)) > 0).long()), 16)
    return model, torch.optim.Adam(model.parameters(), 0.01), loader


def private(engine, model, optimizer, loader, **options):
    return engine.make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=1.1,
        max_grad_norm=1,
        **options,
    )


def build():
    torch.manual_seed(0)
    engine = PrivacyEngine()
    early = private(engine, *parts(), noise_generator=torch.Generator().manual_seed(1))
    schedule = ExponentialNoise(early[1], gamma=0.95)
    return {"engine": engine, "early": early, "late": parts(), "schedule": schedule}


def step(flow):
    if flow.round == 1:
        flow._engine = PrivacyEngine(accountant="rdp")
        flow.late = private(flow._engine, *flow.late)
    take_weights(flow, flow.early[0])
    for model, optimizer, loader in (flow.early, flow.late):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    flow.schedule.step()
    spent = flow.engine.accountant.history, flow._engine.get_epsilon(1e-5)
    return flow.early[0].state_dict(), [repr(spent), flow.late[0].state_dict()]
