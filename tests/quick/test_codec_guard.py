"""What may not leave a node: forbidden types, private objects and the rest of a sliced array."""

import argparse
import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from support.bytes import every_byte

from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard, UnknownType
from convoyfl.codec.refusal import Refused
from convoyfl.protocol.messages import TypeRule


class Table(pd.DataFrame):
    pass


@pytest.fixture
def guarded(blob_store, vocabulary):
    def hand_on(value, private=None, **rule):
        guard = Guard([TypeRule("site a", **rule)] if rule else [], __name__)
        guard.protect(private or {})
        return pack({"x": value}, blob_store, vocabulary(), guard)

    return hand_on


def test_a_prohibited_type_is_found_at_any_depth_and_as_a_subclass(guarded):
    value = {"k": [argparse.Namespace(inner=np.array([None, None], dtype=object))]}
    guarded(value, prohibited=["pandas.DataFrame"])
    value["k"][0].inner[1] = Table()
    with pytest.raises(
        Refused,
        match=r"self.x\['k'\]\[0\].inner.* test_codec_guard.Table, and site a has pandas.DataFrame",
    ):
        guarded(value, prohibited=["pandas.DataFrame"])
    with pytest.raises(Refused, match=r"self.x\[1\] is a builtins.str"):
        guarded([1, "name"], prohibited=["str"])
    with pytest.raises(Refused, match=r"self.x.weight is a torch.nn.parameter.Parameter"):
        guarded(
            argparse.Namespace(weight=torch.nn.Parameter(torch.ones(1))),
            prohibited=["torch.Tensor"],
        )


def test_an_allowed_object_may_be_made_of_plain_parts_but_of_no_others(guarded):
    allowed, model = ["torch.nn.Module", "torch.Tensor"], torch.nn.Linear(2, 2)
    guarded(model, allowed=allowed)
    with pytest.raises(
        Refused, match=r"builtins\.list, which is not in site a's allowed_data_types"
    ):
        guarded([model], allowed=allowed)
    model.rows = np.ones(2)
    with pytest.raises(Refused, match=r"self\.x\.rows is a numpy\.ndarray"):
        guarded(model, allowed=allowed)


@pytest.mark.parametrize(
    "name", ["pandas.Dataframe", "panda.DataFrame", "sklearn.lnear_model.Lasso"]
)
def test_a_misspelt_rule_is_an_error_and_no_silent_gap(guarded, name):
    guarded(pd.DataFrame(), prohibited=["not_installed.Record", "sklearn.manifold.TSNE"])
    with pytest.raises(UnknownType, match=r"Did you mean|spelling"):
        guarded(pd.DataFrame(), prohibited=[name])


def test_a_private_object_cannot_leave_under_another_name(guarded):
    rows = torch.ones(4, 2)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows))
    frame = pd.DataFrame({"a": [1.0]})
    private = {
        "loader": loader,
        "notes": {"ids": [1]},
        "frame": frame,
        "shape": (1, 2),
        "device": torch.device("cpu"),
    }
    for value, source in (
        ({"k": rows}, "loader"),
        ([private["notes"]["ids"]], "notes"),
        (frame, "frame"),
    ):
        with pytest.raises(
            Refused, match=rf"^self\.x.* private attribute self\.{source}.*hand on a copy"
        ):
            guarded(value, private)
    guarded([rows.clone(), frame.mean(), private["shape"], private["device"]], private)


VIEWS = {
    "slice": lambda p: p["rows"][:80],
    "column": lambda p: p["rows"][:, 1],
    "reversed": lambda p: p["rows"][::-1].T,
    "tensor over it": lambda p: torch.from_numpy(p["rows"]),
    "frame over it": lambda p: pd.DataFrame(p["rows"], copy=False),
    "masked": lambda p: np.ma.masked_array(p["rows"][3:]),
    "tensor slice": lambda p: p["tensor"][2:4],
    "detached": lambda p: p["tensor"].detach(),
    "array over it": lambda p: p["tensor"].numpy(),
    "data set's row": lambda p: p["loader"].dataset[3],
    "frame's head": lambda p: p["frame"].iloc[:2],
    "frame's column": lambda p: p["frame"]["age"],
    "frame's dates": lambda p: p["frame"]["seen"][1:],
    "frame's values": lambda p: p["frame"]["age"].to_numpy(),
    "estimator's rows": lambda p: p["neighbours"]._fit_X[:2],
    "frame's text": lambda p: p["frame"]["name"][:2],
    "whole in a model": lambda p: torch.nn.Embedding.from_pretrained(p["tensor"]),
    "buffer of a model": lambda p: torch.nn.ParameterList([torch.nn.Parameter(p["tensor"][:2])]),
}


@pytest.fixture
def private():
    rows = torch.utils.data.TensorDataset(torch.ones(9, 2))
    return {
        "rows": np.ones((100, 2)),
        "tensor": torch.ones(9, 2),
        "loader": torch.utils.data.DataLoader(rows),
        "frame": pd.DataFrame(
            {"age": [1.0, 2, 3], "seen": pd.date_range("2020", periods=3), "name": list("abc")}
        ),
        "neighbours": KNeighborsRegressor(1).fit(np.eye(3), [1, 2, 3]),
        "linear": Ridge().fit(np.eye(3), np.eye(3)),
        "model": torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
    }


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_private_data_is_refused_and_its_copy_is_not(guarded, private, view):
    with pytest.raises(Refused, match=r"^self\.x.* (view of the|is the) private attribute self\."):
        guarded([VIEWS[view](private)], private)
    guarded(copy.deepcopy(VIEWS[view](private)), private)


def test_a_private_models_weights_may_go(guarded, private):
    weights = private["model"].state_dict()
    private["best"] = private["model"].state_dict()
    guarded([weights, [each.numpy() for each in weights.values()]], private)
    guarded([private["linear"].coef_[0], private["frame"]["age"] * 2], private)


def test_a_shared_model_may_go_though_the_site_keeps_a_view_of_its_weights(guarded):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    guarded(model, {"last": model.state_dict()})


def test_a_private_optimizer_may_train_a_shared_model_but_keeps_its_own_state(guarded):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    guarded(model, {"optimizer": optimizer})
    with pytest.raises(Refused, match=r"private attribute self\.optimizer"):
        guarded(optimizer.state_dict(), {"optimizer": optimizer})


def test_of_a_slice_only_its_own_elements_leave(blob_store, vocabulary):
    rows = np.frombuffer(b"-public-" * 100 + b"-SECRET-" * 100, np.int64).reshape(2, 100).copy()
    frame = pd.DataFrame({"id": ["public", "SECRET"], "n": [1, 2], "x": rows[:, 0]})
    slices = [
        rows[0],
        rows.T[:, :1],
        torch.from_numpy(rows)[0],
        frame[:1],
        frame.set_index(["id", "n"])[:1],
    ]
    records = np.array([(1, b"SECRET", 2)] * 50, "i4,S6,i4")
    slices += [records[["f0", "f2"]], records[["f0"]][0], np.ma.masked_array(records["f1"], True)]
    sent = every_byte(pack({"x": slices}, blob_store, vocabulary()), blob_store)
    assert b"-public-" in sent and b"SECRET" not in sent


def test_a_private_closure_does_not_leave_with_the_rows_that_only_it_holds(guarded):
    def sampler_of(rows):
        return lambda at: rows[at]

    sample = sampler_of(np.arange(9.0))
    guarded(sample)
    with pytest.raises(Refused, match=r"private attribute self\.sample"):
        guarded(sample, {"sample": sample})
