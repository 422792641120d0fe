"""XGBoost. A booster travels in XGBoost's model format, which other versions of it can read."""

import copy
import functools
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Adapter, AllowList, Parts, Switch
from convoyfl.codec.classes import dotted
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common
from convoyfl.recovery.kinds import objects, stores
from convoyfl.recovery.kinds.generators import mixed

_BOOSTER = "xgboost.core.Booster"


def make_booster(model: bytes, settings: str, attributes: dict[str, Any]) -> Any:
    import xgboost

    # Through a view, since a text would be taken for the name of a file.
    booster = xgboost.Booster(model_file=bytearray(memoryview(model)))
    booster.load_config(settings)
    common.set_public_attributes(booster, attributes)
    return booster


def _digest_of_matrix(matrix: Any) -> object:
    return objects.digest_of_pickle([matrix.get_data(), matrix.get_label(), matrix.get_weight()])


class Booster(objects.Reduced):
    def after_saving(self, value: Any, filling: Sequence[Any]) -> None:
        """Its sampler of columns has a generator that no copy has, so it goes on as a copy."""
        other = copy.copy(value)
        value.handle, other.handle = other.handle, value.handle


# Each thread has one generator in C, for `subsample` and `colsample`. A new booster seeds it, and
# one that is trained further draws on from where it is. Its state cannot be read. So after each
# task a seed is drawn from it, with which the live worker and a restarted one both go on.


def _seed(xgboost: Any, seed: int) -> None:
    parameters = {"seed": seed, "nthread": 1, "num_feature": 1}
    xgboost.Booster(parameters).save_config()  # which makes it act on its parameters


def _move_on(xgboost: Any, salt: bytes = b"") -> int:
    pickled, rows = _probe(xgboost)
    booster = pickle.loads(pickled)
    booster.update(rows, 1)
    seed = mixed(bytes(booster.save_raw()), salt) % 2**31
    _seed(xgboost, seed)
    return seed


@functools.cache
def _probe(xgboost: Any) -> tuple[bytes, Any]:
    """A booster whose next tree shows which rows were drawn, and those rows."""
    from concurrent.futures import ThreadPoolExecutor

    values = np.arange(64.0)
    rows = xgboost.DMatrix(values[:, None], np.sin(values), nthread=1)
    parameters = {"subsample": 0.5, "max_depth": 2, "nthread": 1}
    with ThreadPoolExecutor(1) as thread:  # where it seeds another generator
        return pickle.dumps(thread.submit(xgboost.train, parameters, rows, 1).result()), rows


class XGBoost(Adapter):
    allowed = AllowList(
        # Not the callback that writes checkpoints: a state would choose where.
        classes=r"xgboost\.callback\.(EarlyStopping|EvaluationMonitor|LearningRateScheduler)",
        modules=r"xgboost(\.(?!testing|dask|spark|federated)[a-z]+)?",
    )
    constructors = {"xgboost.booster": make_booster}

    kinds = {
        "xgboost.core.DMatrix": stores.Source(_digest_of_matrix),
        _BOOSTER: Booster(),
    }
    switches = {"xgboost seed": Switch("xgboost", _move_on, _seed)}

    def reseed_generators(self, salt: bytes) -> None:
        if "xgboost" in sys.modules:
            _move_on(sys.modules["xgboost"], salt)

    def recipe(self, value: Any) -> Recipe | None:
        if dotted(type(value)) != _BOOSTER:
            return None
        try:
            model = bytes(value.save_raw("ubj"))
        except ValueError:  # it has seen neither data nor a model
            return None
        attributes = common.public_attributes(value, but=("handle",))
        return Recipe(make_booster, (model, value.save_config(), attributes), holds_objects=True)

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if dotted(type(value)) == _BOOSTER else None

    def take_apart(self, value: Any) -> Parts | None:
        if common.is_boosted(value, _BOOSTER, estimator="XGBModel"):
            raise common.cannot_average_trees(value, "xgb_model=")
        return None


ADAPTER = XGBoost()
