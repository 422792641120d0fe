"""XGBoost. A booster travels in XGBoost's model format, which other versions of it can read."""

from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList, Parts
from convoyfl.codec.classes import dotted
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common
from convoyfl.recovery.kinds import objects, stores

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


class XGBoost(Adapter):
    allowed = AllowList(
        # Not the callback that writes checkpoints: a state would choose where.
        classes=r"xgboost\.callback\.(EarlyStopping|EvaluationMonitor|LearningRateScheduler)",
        modules=r"xgboost(\.(?!testing|dask|spark|federated)[a-z]+)?",
    )
    constructors = {"xgboost.booster": make_booster}

    kinds = {"xgboost.core.DMatrix": stores.Source(_digest_of_matrix)}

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
