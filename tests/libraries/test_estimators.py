"""Every estimator of scikit-learn travels, and survives a restart, with no set-up."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from flows.libraries import estimators
from flows.libraries.estimators import LABELS, ROWS, Keeping
from sklearn import ensemble, linear_model, model_selection, neural_network, svm

from convoyfl import Collaborator, LocalRuntime, fedavg
from convoyfl.testing import Federation
from convoyfl.testing.rehearsal import _restart_nodes

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]


def check_all(runtime):
    originals = estimators.fitted()
    flow = Keeping(originals)
    flow.runtime = runtime
    flow.run()
    assert len(flow.models) == len(originals) > 200
    for name, original in originals.items():
        arrived = estimators.answers(name, flow.models[name])
        for key, expected in estimators.answers(name, original).items():
            # A product's last bit depends on where its arrays lie in memory.
            np.testing.assert_allclose(arrived[key], expected, 1e-9, 1e-12, err_msg=f"{name} {key}")


def test_each_answers_as_before_after_its_journey_and_a_restart():
    with Federation([Collaborator("a")], envoy_settings={"error_detail": "full"}) as federation:
        _restart_nodes(federation, {"CONVOY_REHEARSAL": "1"})  # workers restart after each task
        check_all(federation.runtime())


def test_each_answers_as_before_in_a_simulation():
    check_all(LocalRuntime(collaborators=[Collaborator("a", private_attributes={"own": [1]})]))


def test_those_with_unusual_parts_travel_too(trip):
    choices = {"alpha": scipy.stats.loguniform(1, 2), "max_iter": scipy.stats.randint(5, 9)}
    search = model_selection.RandomizedSearchCV(linear_model.Ridge(), choices, n_iter=2, cv=2)
    frame = pd.DataFrame({"a": ROWS[:, 0], "kind": pd.Categorical(LABELS)})
    for model in (search, ensemble.HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=2)):
        arrived = trip(model.fit(frame, ROWS[:, 1]))
        assert arrived.predict(frame).tolist() == model.predict(frame).tolist()
    assert trip(choices)["max_iter"].entropy() == choices["max_iter"].entropy()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "kind",
    [linear_model.Ridge, linear_model.SGDRegressor, linear_model.LogisticRegression, svm.LinearSVC],
)
def test_the_mean_of_linear_models_gives_the_mean_of_their_scores(kind):
    def scores(model):
        return getattr(model, "decision_function", model.predict)(ROWS)

    one, other = kind().fit(ROWS[:15], LABELS[:15]), kind().fit(ROWS[15:], LABELS[15:])
    mean = fedavg([one, other], [1, 3])
    np.testing.assert_allclose(scores(mean), (scores(one) + 3 * scores(other)) / 4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_perceptron_is_averaged_layer_by_layer():
    one, other = (neural_network.MLPClassifier(max_iter=1).fit(ROWS, LABELS) for _ in range(2))
    mean = fedavg([one, other])
    np.testing.assert_allclose(mean.coefs_[1], (one.coefs_[1] + other.coefs_[1]) / 2)
    assert mean.predict(ROWS).shape == LABELS.shape


def test_a_mean_without_meaning_is_refused():
    models = [linear_model.LogisticRegression().fit(ROWS, LABELS + shift) for shift in (0, 1)]
    with pytest.raises(ValueError, match=r"classes_.* differs"):
        fedavg(models)
    with pytest.raises(TypeError, match="average their predictions"):
        fedavg([svm.SVC().fit(ROWS, LABELS)] * 2)
    with pytest.raises(ValueError, match="before it is fitted"):
        fedavg([linear_model.Ridge()] * 2)
