"""`fedavg` on models that are large enough for its own memory to show."""

import tracemalloc

import numpy as np

import convoyfl


def test_memory_beyond_the_result_does_not_grow_with_the_inputs():
    models = [np.full(10_000_000, n, np.float32) for n in range(16)]
    tracemalloc.start()
    try:
        convoyfl.fedavg(models)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * models[0].nbytes
