"""The UCI Heart Disease records, prepared as in FLamby's Fed-Heart-Disease benchmark.

Collected and labelled by Andras Janosi, William Steinbrunn, Matthias Pfisterer and Robert Detrano.
Licence: CC BY 4.0.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import train_test_split

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
FEATURES = 13


def load(folder, hospital):
    """One hospital's private attributes: `train_rows` and `test_rows`, each (features, labels)."""
    table = np.genfromtxt(Path(folder, f"processed.{hospital}.data"), delimiter=",")
    table = np.delete(table, [10, 11, 12], axis=1)
    table = table[~np.isnan(table).any(axis=1)]
    labels = table[:, -1] > 0
    chest_pain, ecg = table[:, [2]] == [2, 3, 4], table[:, [6]] == [1, 2]
    features = np.hstack([np.delete(table[:, :-1], [2, 6], axis=1), chest_pain, ecg])

    can_stratify = min(labels.sum(), (~labels).sum()) > 2
    train, test = train_test_split(
        np.arange(len(table)),
        test_size=0.34,
        random_state=43,
        stratify=labels if can_stratify else None,
    )
    mean, spread = features[train].mean(axis=0), features[train].std(axis=0, ddof=1)
    features = torch.tensor((features - mean) / (spread + 1e-9), dtype=torch.float32)
    labels = torch.tensor(labels, dtype=torch.float32)
    return {
        "train_rows": (features[train], labels[train]),
        "test_rows": (features[test], labels[test]),
    }
