"""Tables, boosted trees and configurations, and what must not change in each."""

import dataclasses
import datetime
import decimal
import enum
import io
import pathlib

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xgboost
from omegaconf import MISSING, OmegaConf

from convoyfl import FLSpec, aggregator, collaborator, fedavg

ROWS = np.random.default_rng(0).normal(size=(80, 3))
LABELS = (ROWS[:, 0] > 0) * 1
QUIET = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 3, "deterministic": True}


class Loss(enum.Enum):
    SQUARED = 1
    HINGE = 2


@dataclasses.dataclass
class Layer:
    width: int = 4


@dataclasses.dataclass
class Settings:
    name: str = MISSING
    rate: float = 0.1
    same: float = "${rate}"
    loss: Loss = Loss.HINGE
    folder: pathlib.Path = pathlib.Path("data")
    either: int | str = 3
    first: Layer | None = None
    layers: list[Layer] = dataclasses.field(default_factory=lambda: [Layer()])
    sizes: dict[str, list[int]] = dataclasses.field(default_factory=lambda: {"a": [1]})


def trees():
    booster = xgboost.train({"nthread": 1, "eta": 0.7}, xgboost.DMatrix(ROWS, LABELS), 2)
    booster.set_attr(site="north")
    data = lightgbm.Dataset(ROWS, LABELS, params=QUIET)
    stopped = lightgbm.train(QUIET, data, 3, keep_training_booster=True)
    stopped.best_iteration = 2
    stopping = [xgboost.callback.EarlyStopping(rounds=2)]
    classifier = xgboost.XGBClassifier(n_estimators=2, n_jobs=1, callbacks=stopping)
    return {
        "xgboost": booster,
        "XGBClassifier": classifier.fit(ROWS, LABELS, eval_set=[(ROWS, LABELS)], verbose=False),
        "XGBRFRegressor": xgboost.XGBRFRegressor(n_estimators=2, n_jobs=1).fit(ROWS, LABELS),
        "lightgbm": stopped,
        "LGBMClassifier": lightgbm.LGBMClassifier(n_estimators=2, **QUIET).fit(ROWS, LABELS),
    }


def polars_values():
    moment = datetime.datetime(2020, 1, 1)
    frame = pl.DataFrame(
        [
            pl.Series("small", [1, None], pl.UInt8),
            pl.Series("text", ["a", None]),
            pl.Series("kind", ["a", None], pl.Categorical),
            pl.Series("grade", [None, "low"], pl.Enum(["low", "high"])),
            pl.Series("seen", [moment, None], pl.Datetime("ms", "Europe/Oslo")),
            pl.Series("price", [decimal.Decimal("1.50"), None], pl.Decimal(5, 2)),
            pl.Series("items", [[1, None], None]),
            pl.Series("pair", [[1.0, 2.0], None], pl.Array(pl.Float32, 2)),
            pl.Series("record", [{"a": 1, "b": None}, None]),
            pl.Series("gaps", [None, None], pl.Int64),
            pl.Series("nothing", [None, None]),
        ]
    )
    schema = frame.drop("kind").schema
    return {"polars": frame, "no rows": frame[:0], "series": frame["text"], "schema": schema}


def arrow_values():
    texts = pa.array(["a", None])
    columns = {
        "small": pa.array([1, None], pa.uint8()),
        "text": texts,
        "view": texts.cast(pa.string_view()),
        "kind": texts.dictionary_encode(),
        "seen": pa.array([1, None], pa.timestamp("ns", "Europe/Oslo")),
        "price": pa.array([decimal.Decimal("1.50"), None]),
        "items": pa.array([[1, None], None]),
        "pair": pa.array([[1, 2], None], pa.list_(pa.float32(), 2)),
        "record": pa.array([{"a": 1}, None]),
        "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        "id": pa.array([b"0" * 16, None], pa.uuid()),
        "nothing": pa.nulls(2),
    }
    table = pa.table(columns, metadata={"unit": "kg"})
    choice = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [texts, pa.array([1, 2])])
    return {
        "table": pa.concat_tables([table, table]),
        "empty table": table.schema.empty_table(),
        "batch": table.to_batches()[0],
        "chunked": table["text"],
        "array": columns["items"],
        "union": choice,
        "runs": pa.RunEndEncodedArray.from_arrays([2, 3], [1, 2]),
        "list views": pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
        "scalar": columns["seen"][0],
        "types": [table.schema, table.field(0), pa.list_(pa.int8())],
        "arrow-backed": table.drop_columns(["view", "id"]).to_pandas(types_mapper=pd.ArrowDtype),
        "read": pd.read_csv(io.StringIO("a,b\n1,x\n2,\n"), dtype_backend="pyarrow"),
    }


def configurations():
    plain = OmegaConf.create(
        {"rate": 0.1, "gap": "???", "model": {"rate": "${rate}"}, "data": {"sizes": [1, None]}}
    )
    plain.chosen = "${oc.select:absent,5}"
    OmegaConf.set_readonly(plain, True)
    return {
        "config": plain,
        "part that refers": plain.model,
        "part": plain.data.sizes,
        "structured": OmegaConf.structured(Settings),
    }


def everything():
    return trees() | polars_values() | arrow_values() | configurations()


def seen(value):
    """Plain data that is equal for two values which behave alike."""
    if isinstance(value, xgboost.Booster):
        return value.inplace_predict(ROWS).tolist(), value.attributes(), value.save_config()
    if isinstance(value, lightgbm.Booster):
        return value.predict(ROWS).tolist(), value.num_trees(), value.params
    if hasattr(value, "predict"):
        return getattr(value, "predict_proba", value.predict)(ROWS).tolist()
    if isinstance(value, pl.DataFrame):
        return value.rows(), str(value.schema)
    if isinstance(value, pd.DataFrame):
        return value.to_csv(), list(map(repr, value.dtypes))
    if isinstance(value, pa.Table | pa.RecordBatch):
        return type(value), value.to_pylist(), value.schema.to_string()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return type(value), value.to_pylist(), value.type
    if OmegaConf.is_config(value):
        flags = OmegaConf.is_readonly(value), OmegaConf.is_struct(value), OmegaConf.get_type(value)
        return repr(value), OmegaConf.to_container(value, resolve=True), flags
    return type(value), repr(value)


def figures(scale):
    numbers = {"name": ["a", "b"], "mean": [1.0 * scale, 2.0 * scale]}
    table = pa.table(numbers)
    return [pl.DataFrame(numbers), table, table.to_pandas(types_mapper=pd.ArrowDtype)]


def build(scale):
    return {"scale": scale, "rows": pl.DataFrame(ROWS), "table": pa.table({"a": LABELS})}


class Relay(FLSpec):
    """Sends `values` to and fro. Each site also hands on what it kept from the round before."""

    def __init__(self, values):
        super().__init__()
        self.values = values
        self.round = 1

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.work, foreach="sites")

    @collaborator
    def work(self):
        self.kept = getattr(self, "_kept", None)
        self._kept = everything()
        self.figures = figures(self.scale)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.values = inputs[0].values
        self.kept = inputs[0].kept
        self.figures = fedavg([each.figures for each in inputs])
        self.round += 1
        if self.round <= 2:
            self.next(self.work, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass
