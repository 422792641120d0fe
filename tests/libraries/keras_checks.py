"""Keras's values, on the backend that KERAS_BACKEND names. `test_keras.py` runs this for each."""

import random

import keras
import numpy as np
import pytest
from flows.libraries import Averaging, with_keras_models
from flows.libraries.with_keras_models import Scaled, Subclassed, X, fit, sequential
from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER

from convoyfl import Collaborator, fedavg
from convoyfl.codec.copying import copy_state
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard
from convoyfl.codec.inspector import Inspector
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.frameworks.keras import configs
from convoyfl.testing import rehearse

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def vocabulary():
    return lambda trusted=(): Vocabulary(__name__, lambda module: module.startswith("flows."))


@pytest.fixture(params=["sent", "copied"])
def carry(request, trip):
    return trip if request.param == "sent" else lambda value: copy_state({"x": value})["x"]


def numbers(holder):
    own = getattr(getattr(holder, "optimizer", None), "variables", [])
    return [(v.dtype, v.trainable, v.numpy().tobytes()) for v in (*holder.variables, *own)]


def halved(x):
    return x / 2


def squared_error(truth, guess):
    return keras.ops.mean((truth - guess) ** 2, axis=-1)


def functional():
    given = keras.Input((3,))
    shared = keras.layers.Dense(3, halved, kernel_regularizer="l2", kernel_constraint="non_neg")
    frozen = keras.layers.Dense(1, trainable=False)
    model = keras.Model(given, frozen(Scaled(2.0)(shared(shared(given)) + given * 2)))
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.1, 9), 0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, squared_error, metrics=[keras.metrics.MeanAbsoluteError()])
    return model


def subclassed():
    model = Subclassed()
    model.compile("sgd", keras.losses.Huber())
    model.gain = 3.0
    return model


def mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        return sequential()
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("make", [sequential, functional, subclassed, mixed_precision])
def test_a_compiled_model_trains_on_as_if_it_had_stayed(carry, make):
    model = make()
    fit(model)
    arrived = carry(model)
    assert (type(arrived), arrived.name) == (type(model), model.name)
    assert fit(arrived) == fit(model)
    assert numbers(arrived) == numbers(model)


def test_a_model_that_is_not_built_yet_travels(carry):
    for model in subclassed(), keras.Sequential([keras.layers.Dense(1)]):
        assert carry(model)(X).shape == (8, 1)


def test_an_adapted_normalization_computes_the_same(carry):
    layer = keras.layers.Normalization()
    layer.adapt(X * 5 + 1)
    for made in carry(layer), fedavg([layer, layer]):
        assert keras.ops.all(made(X) == layer(X))


def test_what_shared_a_variable_still_does(carry):
    whole = sequential()
    head = keras.Sequential([keras.Input((3,)), whole.layers[0]])
    optimizer = keras.optimizers.SGD(1.0, momentum=0.5)
    optimizer.build(head.trainable_variables)
    optimizer, head, whole, its_own = carry((optimizer, head, whole, whole.optimizer))
    before = whole.get_weights()[0]
    variables = head.trainable_variables
    optimizer.apply([keras.ops.ones(each.shape) for each in variables], variables)
    assert np.allclose(whole.get_weights()[0], before - 1)
    assert its_own is whole.optimizer


def test_variables_metrics_and_seeds_keep_their_state(carry):
    metric = keras.metrics.Mean()
    metric.update_state([1, 3])
    variable = keras.Variable(np.arange(3.0), dtype="bfloat16", trainable=False, name="v")
    seeds = keras.random.SeedGenerator(1)
    keras.random.normal((), seed=seeds)
    its_metric, its_variable, its_seeds, relu = carry((metric, variable, seeds, keras.ops.relu))
    assert float(its_metric.result()) == 2 and relu is keras.ops.relu
    assert repr(fedavg([its_variable, variable])) == repr(variable)
    assert keras.random.normal((), seed=its_seeds) == keras.random.normal((), seed=seeds)


def test_loading_draws_no_numbers_and_takes_no_names(carry):
    model = subclassed()
    model(X)
    before = random.getstate(), dict(GLOBAL_STATE_TRACKER.object_name_uids)
    carry(model)
    assert (random.getstate(), GLOBAL_STATE_TRACKER.object_name_uids) == before


def test_an_average_has_the_mean_weights_and_optimizer_state_and_can_be_trained():
    trained, untrained = sequential(), sequential()
    fit(trained)
    fit(trained)
    before = numbers(trained), numbers(untrained)
    for given in list, iter:
        mean = fedavg(given([untrained, trained]))
        expected = fedavg([untrained.get_weights(), trained.get_weights()])
        assert all(map(np.allclose, mean.get_weights(), expected))
        assert int(mean.optimizer.iterations.numpy()) == 1
    fit(mean)
    assert (numbers(trained), numbers(untrained)) == before


class Wrapping(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def changed():
    model = subclassed()
    model.dropout.rate = 0.1
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: Wrapping(sequential()), "needs a get_config"), (changed, "rate of .* was changed")],
)
def test_what_could_not_be_built_again_is_refused_by_the_sender(
    blob_store, vocabulary, make, cause
):
    with pytest.raises(Refused, match=rf"self\.x is a Keras .*{cause}.*get_weights"):
        pack({"x": make()}, blob_store, vocabulary())


def node(module, name, config):
    return {"module": module, "class_name": name, "config": config, "registered_name": None}


@pytest.mark.parametrize(
    "config",
    [
        node("keras.layers", "TFSMLayer", {"filepath": "missing"}),
        node("keras.layers", "TorchModuleWrapper", {"module": ""}),
        node("keras.layers", "StringLookup", {"vocabulary": "missing"}),
        node("keras.layers", "Lambda", {"function": node("keras.config", "function", "backend")}),
        node("keras.layers", "Lambda", {"function": {"class_name": "__lambda__", "config": {}}}),
        node("keras_hub.models", "Backbone", {}),
        {"class_name": "Dense", "config": {"units": 1}},
        node(None, "Any", {}) | {"own": dict},
    ],
)
def test_a_config_may_name_only_what_computes(config):
    with pytest.raises(ValueError, match=r"not Keras's own|could read files or run code"):
        configs.build([config])


def test_no_constructor_of_a_layer_is_called_but_through_a_config(vocabulary):
    assert not vocabulary().may_call(keras.layers.TFSMLayer)


def test_a_private_models_weights_may_leave_and_its_layers_may_not():
    private = sequential()
    guard = Guard([], __name__)
    guard.protect({"model": private})
    views = [keras.ops.convert_to_numpy(each.value) for each in private.weights]
    Inspector(guard).attributes({"x": [private.get_weights(), views, sequential()]})
    with pytest.raises(Refused, match=r"private attribute self\.model"):
        Inspector(guard).attributes({"x": keras.Sequential(private.layers[:1])})


def test_models_that_go_round_a_federation_pass_a_rehearsal():
    rehearse(lambda: Averaging(with_keras_models.step, rounds=2), [Collaborator("north")])
