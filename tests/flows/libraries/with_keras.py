"""Two Keras models with dropout: one that the callable makes, and one that the first step does."""

import copy

import keras
import numpy as np


def compiled(model):
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model


def layers():
    dense = keras.layers.Dense
    normalised = keras.layers.BatchNormalization()
    return [dense(8, "relu"), normalised, keras.layers.Dropout(0.5), dense(1, "sigmoid")]


def build():
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(48, 4)).astype("float32")
    output = given = keras.Input((4,))
    for layer in layers():
        output = layer(output)
    return {"model": compiled(keras.Model(given, output)), "x": x, "y": (x[:, :1] > 0) * 1.0}


def step(flow):
    if flow.round == 1:
        flow._second = compiled(keras.Sequential([keras.Input((4,)), *layers()]))
    if getattr(flow, "weights", None):
        flow.model.set_weights(flow.weights)
    x = flow.x + keras.ops.convert_to_numpy(keras.random.normal((48, 4), stddev=0.01))
    histories = [
        copy.deepcopy(model.fit(x, flow.y, batch_size=16, verbose=0).history)
        for model in (flow.model, flow._second)
    ]
    return flow.model.get_weights(), [histories, flow.model.evaluate(x, flow.y, verbose=0)]
