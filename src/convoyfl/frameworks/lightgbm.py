"""LightGBM. A booster travels as LightGBM's model text, without the data that it was trained on."""

import copy
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList, Parts
from convoyfl.codec.classes import dotted
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common

_BOOSTER = "lightgbm.basic.Booster"


def make_booster(model: str, attributes: dict[str, Any]) -> Any:
    import lightgbm

    booster = lightgbm.Booster(model_str=model)
    common.set_public_attributes(booster, attributes)
    return booster


def _parts(booster: Any) -> tuple[str, dict[str, Any]]:
    data = "train_set", "valid_sets", "name_valid_sets"
    every_tree = booster.model_to_string(num_iteration=-1)  # also those after the best
    return every_tree, common.public_attributes(booster, but=data)


class LightGBM(Adapter):
    allowed = AllowList(modules=r"lightgbm(\.(?!dask)[a-z]+)?")
    constructors = {"lightgbm.booster": make_booster}

    def recipe(self, value: Any) -> Recipe | None:
        if dotted(type(value)) != _BOOSTER:
            return None
        return Recipe(make_booster, _parts(value), holds_objects=True)

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if dotted(type(value)) == _BOOSTER else None

    def prepare_copy(self, value: Any, memo: dict[int, Any], gradients: bool) -> None:
        """A booster's own copy forgets its best iteration, and so predicts otherwise."""
        if dotted(type(value)) == _BOOSTER:
            memo[id(value)] = make_booster(*copy.deepcopy(_parts(value)))

    def take_apart(self, value: Any) -> Parts | None:
        if common.is_boosted(value, _BOOSTER, estimator="LGBMModel"):
            raise common.cannot_average_trees(value, "init_model=")
        return None


ADAPTER = LightGBM()
