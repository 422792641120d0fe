"""XGBoost."""

from typing import Any

from convoyfl.codec.adapter import Adapter
from convoyfl.recovery.kinds import objects, stores


def _digest_of_matrix(matrix: Any) -> object:
    return objects.digest_of_pickle([matrix.get_data(), matrix.get_label(), matrix.get_weight()])


class XGBoost(Adapter):
    kinds = {"xgboost.core.DMatrix": stores.Source(_digest_of_matrix)}


ADAPTER = XGBoost()
