"""Whole Keras models go round: one of Keras's own layers, and one with classes of the flow's."""

import keras
import numpy as np

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
Y = X.sum(axis=1, keepdims=True)


class Scaled(keras.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, shape):
        self.scales = [self.add_weight(shape=shape[-1:], initializer="ones")]

    def call(self, x):
        return x * self.scales[0] * self.factor


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = [keras.layers.Dense(4, "relu"), Scaled(0.5)]
        self.dropout = keras.layers.Dropout(0.5, seed=1)
        self.last = keras.layers.Dense(1)
        self.gain = 1.0

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x)
        return self.last(self.dropout(x, training=training)) * self.gain


def sequential():
    layers = keras.layers
    hidden = [layers.Dense(4, "relu"), layers.BatchNormalization(), layers.Dropout(0.5, seed=1)]
    model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def fit(model):
    return model.fit(X, Y, verbose=0, shuffle=False).history


def step(flow):
    if not flow.weights:
        keras.utils.set_random_seed(0)
        flow.weights = [sequential(), Subclassed()]
        flow.weights[1].compile("adam", "mse")
    return flow.weights, [fit(model) for model in flow.weights]
