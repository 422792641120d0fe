"""Whatever is done to a state's bytes, loading them does no harm."""

import collections
import dataclasses
import datetime
import enum
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.refusal import Refused
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import Blob, Packed, new_hash


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float
    colour: Colour


def scaling(factor):
    return lambda value, offset=1: value * factor + offset


SAMPLE = {
    "function": scaling(2),
    "plain": [1, 2**80, {"a": (b"b", 1.5)}, {3}, collections.deque([1])],
    "arrays": [np.arange(6.0).reshape(2, 3), np.arange(500), np.float32(1), np.array([None])],
    "objects": [Settings(1.0, Colour.RED), datetime.date(2020, 1, 1), torch.ones(2, 2).T],
}


@settings(max_examples=600)
@given(st.data())
def test_altered_bytes_are_refused_or_harmless(blob_store, vocabulary, data):
    packed = pack(SAMPLE, blob_store, vocabulary())
    skeleton = bytearray(packed.skeleton.data)
    for _ in range(data.draw(st.integers(1, 4))):
        skeleton[data.draw(st.integers(0, len(skeleton) - 1))] = data.draw(st.integers(0, 255))
    altered = bytes(skeleton[: data.draw(st.none() | st.integers(0, len(skeleton)))])
    if altered != packed.skeleton.data:
        with pytest.raises(StorageError):
            load(
                Packed(Blob(packed.skeleton.digest, len(altered), altered), packed.buffers),
                blob_store,
                vocabulary(),
            )
    rehashed = Packed(Blob(new_hash(altered).hexdigest(), len(altered), altered), packed.buffers)
    tracemalloc.start()
    try:
        assert isinstance(load(rehashed, blob_store, vocabulary()), dict)
    except Refused:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20_000_000
