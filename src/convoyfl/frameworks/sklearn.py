"""scikit-learn."""

from collections.abc import Iterable
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList, Switch

# Not all that an estimator keeps: some keep their training rows.
_LEARNT = ("coef", "intercept", "cluster_centers", "components")


class ScikitLearn(Adapter):
    models = ("sklearn.base.BaseEstimator",)

    allowed = AllowList(
        classes=r"sklearn\.(?!datasets|externals|utils\._(testing|test_common))[\w.]+",
        bases=("sklearn.base.BaseEstimator",),
        callables=r"sklearn[\w.]*\.(__pyx_unpickle_\w+|newObj)",
        values=r"sklearn\.(metrics|feature_selection)\.[\w.]+",
        modules=r"sklearn\.(?!datasets|externals)[\w.]+",
    )

    switches = {
        "sklearn config": Switch(
            "sklearn",
            lambda sklearn: sklearn.get_config(),
            lambda sklearn, config: sklearn.set_config(**config),
        )
    }

    def weights(self, value: Any) -> Iterable[Any]:
        return [each for name, each in vars(value).items() if name.startswith(_LEARNT)]


ADAPTER = ScikitLearn()
