"""A value for each name of ours that storage format 1 could hold, as `1-values` stores them.

That folder was written by the last release with that format, and is never made again:

    PYTHONPATH=RELEASE/src:tests python -c "from formats.stored_values import store; store()"
"""

import array
import copy
import functools
import logging
import random
import re
import sys
import types
import zoneinfo
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import scipy.sparse
import torch

import convoyfl

FOLDER = Path(__file__).parent / "1-values"

POLICIES = ["CutoffTimePolicy", "PercentagePolicy", "Policy", "WaitForAllPolicy"]
PUBLIC = [
    *["ConvoyError", "ExperimentFailed", "ExperimentStopped", "Failure", "FlowError"],
    *["Aggregator", "Collaborator", "FLSpec", "Inputs"],
    *["FederatedRuntime", "LocalRuntime", "Run", "fedavg", "log_metrics", *POLICIES],
]
TRUSTED = ["convoyfl.flow.averaging.fedavg"]  # as that release's refusal advised


class Scale:
    def times(self, number, factor=2):
        return number * factor


def travelling():
    failure = convoyfl.Failure("b", "lost", "train", 2, "gone")
    return {
        "scalar": np.float32(1.5),
        "dtype": np.dtype([("a", "<i2"), ("b", "<f4")]),
        "objects": np.array([None, "a"], object),
        "records": np.rec.array([(1, 2.0)], [("a", "<i2"), ("b", "<f4")]),
        "masked": np.ma.masked_array([1, 2], [False, True]),
        "seeds": np.random.SeedSequence(3),
        "bits": np.random.PCG64(4),
        "generator": np.random.default_rng(5),
        "random_state": np.random.RandomState(np.random.PCG64(6)),
        "keys": scipy.sparse.dok_array(np.eye(2)),
        "multi_index": pd.MultiIndex.from_tuples([(1, 2), (3, 4)], names=["a", "b"]),
        "arrow": pd.array([1, None], "int64[pyarrow]"),
        "tensor": torch.arange(6.0).reshape(2, 3).T,
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        "torch_generator": torch.Generator().manual_seed(7),
        "bytearray": bytearray(b"ab"),
        "array": array.array("h", [1, 2]),
        "pattern": re.compile("a+", re.IGNORECASE),
        "random": random.Random(8),
        "zone": zoneinfo.ZoneInfo("Europe/Oslo"),
        "proxy": types.MappingProxyType({"a": 1}),
        "partial": functools.partial(Scale.times, None, factor=3),
        "method": Scale().times,
        "logger": logging.getLogger("study"),
        "failure": failure,
        "inputs": convoyfl.Inputs([1], {"b": failure}),
        "policies": [getattr(convoyfl, name) for name in POLICIES],
        "trusted": convoyfl.fedavg,
    }


def kernel_function():
    from transformers.models.llama import modeling_llama

    return copy.deepcopy(modeling_llama.apply_rotary_pos_emb)


def private():
    """Format 1 finds `last` again by counting the objects before it, recipes' parts included."""
    values = travelling() | {"tensor_view": torch.ones(3)[1:], "array_view": np.ones(3)[1:]}
    return {name: [value, ["last"]] for name, value in values.items()}


def own():
    from convoyfl.flow.spec import RuntimeView

    rows, weights = np.arange(4.0), torch.arange(4.0)
    return {
        "rows": [rows, rows[2:]],
        "weights": [weights, weights[2:]],
        "loss": torch.ones(2, requires_grad=True).sum(),
        "public": [getattr(convoyfl, name) for name in PUBLIC],
        "attribute": convoyfl.FLSpec.next,
        "decorators": [convoyfl.aggregator, convoyfl.collaborator],
        "runtime": RuntimeView(["a"]),
        "error": convoyfl.errors.StorageError("full"),
        "local_class": type("Local", (), {"average": staticmethod(convoyfl.fedavg)}),
    }


def store():
    """The imports are that release's."""
    from convoyfl.codec.shelf import Shelf
    from convoyfl.worker.own_state import OwnStateKeeper

    from convoyfl.codec.encoder import pack
    from convoyfl.codec.vocabulary import Vocabulary

    if FOLDER.exists():
        sys.exit("It exists. A released format's folders are never made again.")
    FOLDER.mkdir()
    shelf = Shelf(FOLDER, at_node=False)
    vocabulary = Vocabulary(__name__, lambda module: False, (), TRUSTED)
    keeper = OwnStateKeeper(private, None, shelf, vocabulary)
    found = {name: pair[1] for name, pair in keeper.private.items()}
    states = {
        "travelling": pack(travelling(), shelf, vocabulary),
        "own": OwnStateKeeper(dict, None, shelf, vocabulary).save(travelling() | own(), []),
        "found": keeper.save(found, []),
        "kernel": pack({"x": kernel_function()}, shelf, vocabulary),
    }
    assert not states["own"].unsaved and not states["found"].unsaved
    for name, state in states.items():
        (FOLDER / f"{name}.msgpack").write_bytes(msgspec.msgpack.encode(state))
