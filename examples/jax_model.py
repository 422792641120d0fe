"""A Flax network learns handwritten digits from three sites, each of which sees other digits most.

The whole `TrainState` goes round, so `fedavg` averages Adam's moments along with the parameters.
The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import jax
import numpy as np
import optax
from flax import linen
from flax.training.train_state import TrainState

from convoyfl import Aggregator, Collaborator, FLSpec, aggregator, collaborator, fedavg
from convoyfl.testing import Federation

ROUNDS = 10
LOCAL_STEPS = 20


class Network(linen.Module):
    @linen.compact
    def __call__(self, images):
        return linen.Dense(10)(linen.relu(linen.Dense(32)(images)))


@jax.jit
def train(state, images, labels):
    def loss(params):
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(_, state):
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    return jax.lax.fori_loop(0, LOCAL_STEPS, step, state)


class Digits(FLSpec):
    @aggregator
    def start(self):
        network = Network()
        params = network.init(jax.random.key(0), np.zeros(64))
        self.state = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(0.01))
        self.sites = self.runtime.collaborators
        self.round = 1
        self.next(self.learn, foreach="sites")

    @collaborator
    def learn(self):
        self.state = train(self.state, self.images, self.labels)
        self.rows = len(self.labels)
        self.next(self.join)

    @aggregator
    def join(self, inputs):
        self.state = fedavg([site.state for site in inputs], [site.rows for site in inputs])
        guesses = self.state.apply_fn(self.state.params, self.test_images).argmax(axis=1)
        self.accuracy = float((guesses == self.test_labels).mean())
        self.round += 1
        if self.round <= ROUNDS:
            self.next(self.learn, foreach="sites")
        else:
            self.next(self.end)

    @aggregator
    def end(self):
        pass


if __name__ == "__main__":
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    chance = np.random.default_rng(0)
    # Half of the rows go to their digit's own site. The rest go anywhere, or are held out.
    anywhere = chance.integers(4, size=len(labels))
    homes = np.where(chance.random(len(labels)) < 0.5, labels % 3, anywhere)
    sites = [
        Collaborator(name, private_attributes={"images": images[rows], "labels": labels[rows]})
        for name, rows in zip(["north", "east", "south"], homes == np.c_[:3], strict=True)
    ]
    held_out = {"test_images": images[homes == 3], "test_labels": labels[homes == 3]}

    with Federation(sites, Aggregator(private_attributes=held_out)) as federation:
        flow = Digits()
        flow.runtime = federation.runtime()
        flow.run()
    print(f"Accuracy on the held-out digits: {flow.accuracy:.3f}")
