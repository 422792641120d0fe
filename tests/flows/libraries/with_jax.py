"""Linen's training state and an NNX model go round, and each site keeps a key of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState


class Linen(linen.Module):
    layer: linen.Module

    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(linen.relu(self.layer(x)))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(2, 2, rngs=rngs)
        self.second = nnx.Linear(2, 2, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.rest = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        self.activation = nnx.relu

    def __call__(self, x):
        return self.rest(self.activation(self.second(self.first(x))))


def train_state(seed=0):
    model = Linen(linen.Dense(2))
    tx = optax.adamw(optax.cosine_decay_schedule(0.1, 10))
    params = model.init(jax.random.key(seed), jnp.ones(2))
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx)


@jax.jit
def trained(state, x):
    gradients = jax.grad(lambda params: (state.apply_fn(params, x) ** 2).sum())(state.params)
    return state.apply_gradients(grads=gradients)


def build():
    return {"key": jax.random.key(1), "x": jnp.arange(8.0).reshape(4, 2)}


def step(flow):
    state, net = flow.weights or (train_state(), Net(nnx.Rngs(0)))
    flow.key, key = jax.random.split(flow.key)
    x = flow.x + jax.random.normal(key, (4, 2))
    flow._total = getattr(flow, "_total", np.zeros(2, jnp.bfloat16)) + np.ones(2, jnp.bfloat16)
    return (trained(state, x), net), [net(x), flow._total.copy()]
