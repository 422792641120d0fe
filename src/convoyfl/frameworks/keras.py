"""Keras 3."""

import sys
from collections import defaultdict
from typing import Any

from convoyfl.codec.adapter import Adapter, Switch
from convoyfl.codec.classes import has_base
from convoyfl.codec.names import find_anything
from convoyfl.recovery.kinds.generators import in_full, mixed

_GLOBAL_STATE = "keras.src.backend.common.global_state"
_SEEDS = "keras.src.random.seed_generator"


def _read_names(state: Any) -> dict[str, int]:
    """The counters behind names such as dense_3."""
    return dict(state.get_global_attribute("object_name_uids") or {})


def _write_names(state: Any, counters: dict[str, int]) -> None:
    state.set_global_attribute("object_name_uids", defaultdict(int, counters))


def _read_seeds(state: Any) -> list[int] | None:
    generator = state.get_global_attribute("global_seed_generator")
    return list(generator.state.numpy().tolist()) if generator else None


def _write_seeds(state: Any, seeds: list[int]) -> None:
    find_anything(_SEEDS, "global_seed_generator")().state.assign(seeds)


class Keras(Adapter):
    switches = {
        "keras policy": Switch(
            "keras",
            lambda keras: keras.config.dtype_policy().name,
            lambda keras, name: keras.config.set_dtype_policy(name),
        ),
        "keras names": Switch(_GLOBAL_STATE, _read_names, _write_names),
        "keras seeds": Switch(_GLOBAL_STATE, _read_seeds, _write_seeds),
    }

    def reseed(self, value: Any, salt: bytes) -> None:
        if has_base(type(value), f"{_SEEDS}.SeedGenerator"):
            seed, counter = value.state.numpy().tolist()
            value.state.assign([mixed(in_full(seed), salt) % 2**30, counter])

    def reseed_generators(self, salt: bytes) -> None:
        if state := sys.modules.get(_GLOBAL_STATE):
            self.reseed(state.get_global_attribute("global_seed_generator"), salt)


ADAPTER = Keras()
