"""One fitted instance of each of scikit-learn's estimators, and what it answers."""

import copy
import warnings

import numpy as np
from sklearn import linear_model, preprocessing
from sklearn.base import is_regressor
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.utils import all_estimators, get_tags

from convoyfl import FLSpec, aggregator, collaborator

ROWS = np.random.default_rng(0).uniform(0.1, 3, (30, 4))
LABELS = np.arange(30) % 2
TEXTS = ["red apple", "green pear", "red pear"]

_QUICK = {"max_iter": 5, "n_estimators": 2, "n_components": 2, "cv": 2, "max_subpopulation": 20}
_FUSSY = {
    "TSNE": {"max_iter": 250, "perplexity": 3},
    "LinearDiscriminantAnalysis": {"n_components": 1},
    "OrthogonalMatchingPursuitCV": {"max_iter": 3},
    "SpectralBiclustering": {"n_best": 2},
}
_METHODS = ("predict", "predict_proba", "decision_function", "transform", "score_samples")


def _arguments(name):
    """What the estimator cannot be made without."""
    classifier, regressor = linear_model.LogisticRegression(), linear_model.Ridge()
    inner = regressor if "Regressor" in name else classifier
    scaler = preprocessing.StandardScaler()
    if name.endswith("SearchCV"):
        return inner, {"C": [1, 2]}
    if name.startswith(("Voting", "Stacking")):
        return ([("a", inner)],)
    if name.startswith(("Multi", "One", "Output")) and name.endswith(("Classifier", "Regressor")):
        return (inner,)
    if name.endswith(("Chain", "ThresholdClassifier", "ThresholdClassifierCV")):
        return (inner,)
    if name in ("RFE", "RFECV", "SelectFromModel", "SequentialFeatureSelector"):
        return (inner,)
    return {
        "ColumnTransformer": ([("a", scaler, [0, 1])],),
        "FeatureUnion": ([("a", scaler)],),
        "FrozenEstimator": (regressor.fit(ROWS, LABELS),),
        "Pipeline": ([("a", scaler), ("b", inner)],),
        "SelfTrainingClassifier": (inner,),
        "SparseCoder": (ROWS[:2],),
    }.get(name, ())


def _data(name, estimator):
    """Its rows, and its targets if it takes any."""
    tags = get_tags(estimator)
    if name in ("LabelBinarizer", "LabelEncoder", "IsotonicRegression"):
        return (LABELS, ROWS[:, 0]) if name == "IsotonicRegression" else (LABELS,)
    if name == "MultiLabelBinarizer":
        return ([[1, 2], [3]],)
    if name == "PatchExtractor":
        return (np.ones((2, 20, 20)),)
    if tags.input_tags.dict:
        return ([{"a": 1, "b": 2}, {"a": 3}],)
    if name.endswith("Vectorizer"):
        return (TEXTS,)
    rows = ROWS @ ROWS.T if tags.input_tags.pairwise else ROWS
    targets = ROWS[:, 0] + 1 if is_regressor(estimator) else LABELS
    if not tags.target_tags.single_output or name.startswith(("CCA", "PLS")):
        targets = np.c_[targets, targets[::-1]]
    return rows, targets


def fitted():
    estimators = {}
    for name, kind in all_estimators():
        estimator = kind(*_arguments(name))
        known = estimator.get_params(deep=False)
        settings = {key: value for key, value in _QUICK.items() if key in known}
        settings |= {"random_state": 0} if "random_state" in known else {}
        settings |= _FUSSY.get(name, {})
        with warnings.catch_warnings(action="ignore"):
            estimator.set_params(**settings)
            estimator.fit(*_data(name, estimator))
        estimators[name] = estimator
    return estimators


def answers(name, estimator):
    """Its predictions of every sort, and the arrays that it has learnt."""
    found = {key: each for key, each in vars(estimator).items() if type(each) is np.ndarray}
    found = {key: each for key, each in found.items() if each.dtype.kind in "fiu"}
    for method in _METHODS:
        if hasattr(estimator, method):
            with warnings.catch_warnings(action="ignore"):
                answer = getattr(estimator, method)(copy.copy(_data(name, estimator)[0]))
            found[method] = answer.toarray() if hasattr(answer, "toarray") else answer
    return found


class Keeping(FLSpec):
    """The site takes `models` in the first round, and gives them back in the second."""

    def __init__(self, models):
        super().__init__()
        self.models = models

    @aggregator
    def start(self):
        self.sites = self.runtime.collaborators
        self.next(self.swap, foreach="sites")

    @collaborator
    def swap(self):
        self._kept, self.models = self.models, getattr(self, "_kept", None)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.models = inputs[0].models
        if self.models is None:
            self.next(self.swap, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass
