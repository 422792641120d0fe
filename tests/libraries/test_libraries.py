"""Real training with the libraries that sites use gives the same result through restarts."""

import importlib

import pytest
from flows.libraries import Averaging
from support import write
from support.lives import Site

from convoyfl import Collaborator
from convoyfl.testing import rehearse

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    "name", ["opacus", "monai", "keras-torch", "keras-jax", "lightning", "transformers"]
)
def test_training_passes_a_rehearsal(name, monkeypatch):
    library, _, backend = name.partition("-")
    monkeypatch.setenv("KERAS_BACKEND", backend or "torch")
    module = importlib.import_module(f"flows.libraries.with_{library}")
    rehearse(lambda: Averaging(module.step), [Collaborator("north", module.build)])


def test_the_generators_of_keras_monai_and_jax_take_a_salt(tmp_path):
    source = """
        import os
        os.environ["KERAS_BACKEND"] = "torch"
        import jax, keras, numpy as np
        from monai.transforms import RandGaussianNoise
        def build():
            keras.utils.set_random_seed(0)
            keys = [jax.random.key(0), jax.random.PRNGKey(1)]
            seeds = keras.random.SeedGenerator(5)
            return {"keys": keys, "seeds": seeds, "noise": RandGaussianNoise(1)}
        def step(flow):
            draws = [jax.random.normal(jax.random.fold_in(key, flow.round)) for key in flow.keys]
            draws += [keras.random.normal((), seed=seed) for seed in (flow.seeds, None)]
            return [*map(float, draws), float(flow.noise(np.zeros((1, 1))))]
    """
    site = Site(tmp_path, "study", [write(tmp_path / "code" / "study.py", source).parent])
    calm = site.live([1, 2])
    assert site.live([2], calm.states[0]).outputs == calm.outputs[1:]
    salted = site.live([2, 3], calm.states[0], b"salt")
    assert not {*salted.outputs[0]} & {*calm.outputs[0], *calm.outputs[1]}
    assert site.live([3], salted.states[0]).outputs == salted.outputs[1:]
