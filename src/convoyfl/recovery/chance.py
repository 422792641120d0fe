"""Makes a build repeatable, though its code leaves things to chance.

Each node has a secret seed for the run. While modules are imported and the callable runs, whatever
asks the system for entropy gets bytes that follow from that seed and from where it asks. They are
as unpredictable as the system's own, and the same after a restart.
"""

import hashlib
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np

from convoyfl.codec import generators, libraries

# These only pass a request for entropy on, so the code that called them is what asked.
_GO_BETWEENS = ("random", "secrets", "uuid", "numpy", "convoyfl.recovery")


class Chance:
    """`births` has, for each stage of the build, the generators' states when it first began."""

    def __init__(
        self, seed: bytes, births: dict[str, dict[str, Any]], is_own: Callable[[str], bool]
    ) -> None:
        self.births = births
        self._seed = seed
        self._is_own = is_own
        self._stage: str | None = None
        self._asked: Counter[str] = Counter()
        self._pid = os.getpid()
        self._seeded: set[str] = set()  # libraries

    def seed_process(self) -> None:
        random.seed(self._derive("random", 32))
        np.random.seed(np.frombuffer(self._derive("numpy", 32), np.uint32))
        for library in libraries.imported():
            self.seed_library(library)

    def seed_library(self, library: str) -> None:
        """Call it as soon as the library is imported, which may be after a reseeding.

        The seed depends on Python's generator, which has any salt that the library has missed.
        """
        if library not in self._seeded:
            self._seeded.add(library)
            seed = self._derive(repr(random.getstate()), 7)
            libraries.adapter(library).seed_generators(int.from_bytes(seed))

    @contextmanager
    def repeating(self, stage: str, from_birth: bool = True) -> Iterator[None]:
        """With `from_birth`, the generators also start as they did the first time."""
        if from_birth and stage in self.births:
            generators.restore(self.births[stage])
        elif from_birth:
            self.births[stage] = generators.capture()
        self._stage = stage
        with ExitStack() as undo:
            for owner, name, stand_in in self._stand_ins():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, stand_in)
            try:
                yield
            finally:
                self._stage = None

    def _stand_ins(self) -> list[tuple[Any, str, Any]]:
        """Code may keep one of these, so outside a stage each does what the real one does."""
        real_urandom = os.urandom
        real_seed = random.Random.seed

        def urandom(size: int, /) -> bytes:
            # A library's raw entropy may be for keys and nonces, which must never repeat.
            return self._entropy(size, only_for_own=True) or real_urandom(size)

        def randbits(count: int) -> int:
            size = -(-count // 8)
            return int.from_bytes(self._entropy(size) or real_urandom(size)) >> (-count % 8)

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            real_seed(generator, self._entropy(32) if a is None else a, version)

        def seed_module(a: Any = None, version: int = 2) -> None:
            seed(random._inst, a, version)

        return [
            (os, "urandom", urandom),
            (random, "_urandom", urandom),
            (random.Random, "seed", seed),
            (random, "seed", seed_module),
            (np.random.bit_generator, "randbits", randbits),
        ]

    def _entropy(self, size: int, only_for_own: bool = False) -> bytes | None:
        """Counted for each function that asks, so a download that happens once shifts nothing."""
        if self._stage is None or os.getpid() != self._pid:
            return None
        frame: FrameType = sys._getframe()
        while frame.f_back and _is_go_between(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        is_own = self._is_own(module)
        if (only_for_own and not is_own) or module == "tempfile":  # its names must be new
            return None
        asker = f"{self._stage} {'' if is_own else module} {frame.f_code.co_qualname}"
        self._asked[asker] += 1
        return self._derive(f"{asker} {self._asked[asker]}", size)

    def _derive(self, purpose: str, size: int) -> bytes:
        return hashlib.shake_256(self._seed + purpose.encode()).digest(size)


def _is_go_between(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in _GO_BETWEENS)
