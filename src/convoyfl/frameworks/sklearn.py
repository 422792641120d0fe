"""scikit-learn."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList, Parts, Switch
from convoyfl.codec.classes import has_base

# Not all that an estimator keeps: some keep their training rows.
_LEARNT = ("coef", "intercept", "cluster_centers", "components")

# Estimators that predict from their coefficients alone, so that a mean of those is a model too.
_AVERAGEABLE = (
    "sklearn.linear_model._base.LinearModel",
    "sklearn.linear_model._base.LinearClassifierMixin",
    "sklearn.linear_model._glm.glm._GeneralizedLinearRegressor",
    "sklearn.linear_model._stochastic_gradient.BaseSGDRegressor",
    "sklearn.neural_network._multilayer_perceptron.BaseMultilayerPerceptron",
)
_COEFFICIENTS = ("coef_", "intercept_", "coefs_", "intercepts_")
_MEANINGS = ("classes_", "feature_names_in_")  # what the coefficients stand for


def _parts(estimator: Any) -> Parts:
    kind = type(estimator)
    if not has_base(kind, *_AVERAGEABLE):
        raise TypeError(
            f"fedavg cannot average a {kind.__name__}: of scikit-learn's estimators it takes "
            "linear models and multi-layer perceptrons. Give it the arrays that you mean to "
            "average, or keep each site's model and average their predictions."
        )
    learnt = {name: each for name, each in vars(estimator).items() if name in _COEFFICIENTS}
    if not learnt:
        raise ValueError(f"fedavg cannot average a {kind.__name__} before it is fitted.")
    # As texts, which are not averaged but must be the same in every model.
    meanings = {name: repr(list(getattr(estimator, name, ()))) for name in _MEANINGS}

    def put_together(means: Mapping[str, Any]) -> Any:
        averaged = copy.deepcopy(estimator)
        vars(averaged).update({name: means[name] for name in learnt})
        return averaged

    return Parts({"class": kind.__name__} | meanings | learnt, put_together)


class ScikitLearn(Adapter):
    models = ("sklearn.base.BaseEstimator",)

    allowed = AllowList(
        classes=r"sklearn\.(?!datasets|externals|utils\._(testing|test_common))[\w.]+",
        bases=("sklearn.base.BaseEstimator",),
        callables=r"sklearn[\w.]*\.(__pyx_unpickle_\w+|newObj)",
        values=(
            r"sklearn\.(metrics|feature_selection)\.[\w.]+"
            r"|sklearn\.cluster\._kmeans\._kmeans_single_(lloyd|elkan)"
            r"|sklearn\.utils\.validation\.check_array"
        ),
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

    def take_apart(self, value: Any) -> Parts | None:
        return _parts(value) if has_base(type(value), *self.models) else None


ADAPTER = ScikitLearn()
