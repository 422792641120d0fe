"""State that belongs to the process: libraries' own generators, and switches that steps set."""

import ctypes
import operator
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from convoyfl.codec import generators
from convoyfl.codec.walk import per_type
from convoyfl.recovery.kinds import code, objects
from convoyfl.recovery.kinds import generators as generator_kinds
from convoyfl.recovery.kinds.base import Kind


class _Switch(NamedTuple):
    module: str
    read: Callable[[Any], Any]  # both are given that module
    write: Callable[[Any, Any], Any]


def _attribute(module: str, path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    find = operator.attrgetter(owner)
    return _Switch(module, operator.attrgetter(path), lambda m, v: setattr(find(m), name, v))


def _functions(module: str, getter: str, setter: str) -> _Switch:
    return _Switch(module, operator.methodcaller(getter), lambda m, v: getattr(m, setter)(v))


def _extend_import_path(system: Any, saved: list[str]) -> None:
    system.path[:0] = [each for each in saved if each not in system.path and os.path.exists(each)]


def _read_keras_seeds(state: Any) -> list[int] | None:
    generator = state.get_global_attribute("global_seed_generator")
    return generator and generator.state.numpy().tolist()  # type: ignore[no-any-return]


def _write_keras_seeds(state: Any, seeds: list[int]) -> None:
    code.find("keras.src.random.seed_generator", "global_seed_generator")().state.assign(seeds)


# Searching these would only cost time: `generators` has what they keep.
_WITHOUT_GENERATORS = sys.stdlib_module_names | {"convoyfl", "numpy", "torch"}

_TWISTER_BYTES = 625 * 4  # its words, and its position among them

_KERAS = "keras.src.backend.common.global_state"
_SWITCHES = {
    "folder": _functions("os", "getcwd", "chdir"),
    "import path": _Switch("sys", lambda m: m.path.copy(), _extend_import_path),
    "decimal precision": _Switch(
        "decimal",
        lambda m: (m.getcontext().prec, m.getcontext().rounding),
        lambda m, v: m.setcontext(m.Context(*v)),
    ),
    "scikit-learn": _Switch("sklearn", lambda m: m.get_config(), lambda m, v: m.set_config(**v)),
    "torch products": _functions(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "numpy errors": _Switch("numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v)),
    "torch dtype": _functions("torch", "get_default_dtype", "set_default_dtype"),
    "torch gradients": _functions("torch", "is_grad_enabled", "set_grad_enabled"),
    "torch threads": _functions("torch", "get_num_threads", "set_num_threads"),
    "torch determinism": _Switch(
        "torch",
        lambda m: m.get_deterministic_debug_mode(),
        lambda m, v: m.set_deterministic_debug_mode(v),
    ),
    "cudnn determinism": _attribute("torch", "backends.cudnn.deterministic"),
    "cudnn benchmark": _attribute("torch", "backends.cudnn.benchmark"),
    # A restored hook has its number, which a new one must not take.
    "torch hooks": _attribute("torch", "utils.hooks.RemovableHandle.next_id"),
    "keras policy": _Switch(
        "keras",
        lambda m: m.config.dtype_policy().name,
        lambda m, v: m.config.set_dtype_policy(v),
    ),
    "keras names": _Switch(
        _KERAS,
        lambda m: dict(m.get_global_attribute("object_name_uids") or {}),
        lambda m, v: m.set_global_attribute("object_name_uids", defaultdict(int, v)),
    ),
    "keras seeds": _Switch(_KERAS, _read_keras_seeds, _write_keras_seeds),
}


def restore_import_path(saved: dict[str, Any]) -> None:
    """Ahead of the rest, since the modules that steps imported may lie there."""
    _extend_import_path(sys, saved["switches"].get("import path", []))


class SharedGenerators:
    """Make it when they have been seeded, as every worker of this node seeds them.

    Many flows use only torch's or their own, so Python's and NumPy's are saved only once used.
    """

    def __init__(self) -> None:
        self._seeded = generators.capture(("python", "numpy"))
        self._python = random.getstate()
        self._numpy = _numpy_words()

    def capture(self) -> dict[str, Any]:
        used = {
            "python": random.getstate() != self._python,
            "numpy": _numpy_words() != self._numpy,
            "torch": True,
        }
        return generators.capture([name for name in used if used[name]])

    def restore(self, saved: dict[str, Any]) -> None:
        generators.restore(self._seeded | saved)


class ProcessState:
    """Make it when the first build is done. Only switches that steps then change are saved."""

    def __init__(self, is_own: Callable[[str], bool], shared: SharedGenerators) -> None:
        self._shared = shared
        self._is_own = is_own
        self._switches = _read_switches()
        self._environment = dict(os.environb)
        self._searched: set[str] = set()
        self._module_count = 0
        self._generators: dict[tuple[str, str], Any] = {}

    def capture(self) -> dict[str, Any]:
        switches = _read_switches().items()
        return {
            "generators": self._shared.capture(),
            "libraries": {
                place: _state_kind(type(each)).filling(each)
                for place, each in self._library_generators().items()
            },
            "switches": {name: now for name, now in switches if now != self._switches.get(name)},
            "environment": self._changed_variables(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for name, value in saved["environment"].items():
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        for name, value in saved["switches"].items():
            _SWITCHES[name].write(code.find(_SWITCHES[name].module, ""), value)
        for place, filling in saved["libraries"].items():
            generator = code.find(*place)
            _state_kind(type(generator)).fill(generator, filling)
        self._shared.restore(saved["generators"])  # last, as the imports above may draw

    def reseed(self, salt: bytes) -> None:
        sources = [random._inst, np.random.mtrand._rand, *self._library_generators().values()]
        if torch := sys.modules.get("torch"):
            seed = generator_kinds.mixed(bytes(torch.get_rng_state().numpy()), salt)
            torch.manual_seed(seed % 2**63)  # which seeds the GPUs too
        if _KERAS in sys.modules:
            sources.append(sys.modules[_KERAS].get_global_attribute("global_seed_generator"))
        for source in sources:
            kind = generator_kinds.kind_for(type(source)) or objects.INSTANCE
            kind.reseed(source, salt)
            if type(source) is np.random.RandomState:
                bits = source._bit_generator
                _state_kind(type(bits)).reseed(bits, salt)

    def _changed_variables(self) -> dict[bytes, bytes | None]:
        now: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
        if now == self._environment:
            return {}
        names = now.keys() | self._environment.keys()
        return {
            name: now.get(name) for name in names if now.get(name) != self._environment.get(name)
        }

    def _library_generators(self) -> dict[tuple[str, str], Any]:
        """Those in libraries' globals and classes, such as the one of MONAI's transforms."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            known = {*map(id, self._generators.values()), id(random._inst)}
            known |= {id(np.random.mtrand._rand), id(np.random.mtrand._rand._bit_generator)}
            for name in sorted(sys.modules.keys() - self._searched):
                self._searched.add(name)
                if name.partition(".")[0] not in _WITHOUT_GENERATORS and not self._is_own(name):
                    for path, generator in _generators_in(name):
                        if id(generator) not in known:
                            known.add(id(generator))
                            self._generators[name, path] = generator
        return self._generators


def _numpy_words() -> bytes | None:
    """The memory of NumPy's generator. Asking it for its state takes fifty times as long."""
    bits = np.random.mtrand._rand._bit_generator
    if type(bits) is not np.random.MT19937:
        return None
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)


def _read_switches() -> dict[str, Any]:
    found = {}
    for name, switch in _SWITCHES.items():
        if module := sys.modules.get(switch.module):
            try:
                found[name] = switch.read(module)
            except (AttributeError, RuntimeError):  # this version, or this use of it, has none
                continue
    return found


def _generators_in(module: str) -> list[tuple[str, Any]]:
    """Each with its path there. For a NumPy `Generator` that is its bit generator."""
    members = list(code.globals_of(sys.modules.get(module)).items())
    for name, value in members.copy():
        if issubclass(type(value), type) and vars(value).get("__module__") == module:
            members += ((f"{name}.{inner}", each) for inner, each in vars(value).items())
    found = []
    for path, value in members:
        if type(value) is np.random.Generator:
            found.append((f"{path}.bit_generator", value.bit_generator))
        elif type(value) in (random.Random, np.random.RandomState):
            found.append((path, value))
    return found


@per_type
def _state_kind(kind: type) -> Kind:
    return generator_kinds.kind_for(kind) or generator_kinds.PYTHON
