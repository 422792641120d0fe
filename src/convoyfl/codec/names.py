"""Stable ids for convoyfl's own functions and classes, so that no stored state names our modules.

A state names anything as a module and a name. For ours the module is `OURS`, and the name an id:

    "torch.tensor"    a constructor that recipes use, by its key in its library's adapter
    "Failure"         a public name of `convoyfl`, or one in `_UNEXPORTED`
    "FLSpec.next"     an attribute of one of those

So our code can move freely. Format 1 stored module paths, which `_FORMAT_1` maps to ids.
"""

import importlib
import sys
from operator import attrgetter
from typing import Any

from convoyfl.codec import libraries

OURS = "__convoy__"

# What steps can get hold of, though `convoyfl` does not export it, and where it lies.
_UNEXPORTED = {
    "RuntimeView": "convoyfl.flow.spec",
    "StepMarker": "convoyfl.recovery.format1",
    "StorageError": "convoyfl.errors",
}


def _public(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _made(library: str, *things: str) -> dict[str, str]:
    return {f"make_{thing}": f"{library}.{thing}" for thing in things}


# Module, name and id. The modules are history: they stay as they are when our code moves.
_FORMAT_1: dict[str, dict[str, str]] = {
    "convoyfl.codec.arrays": (
        _made("numpy", "scalar", "dtype", "object_array", "subclass", "masked")
        | _made("numpy", "seed_sequence", "bit_generator", "generator", "random_state")
        | _made("pandas", "multi_index", "arrow_dtype")
        | _made("scipy", "dictionary_of_keys")
        | {"make_pandas_array": "pandas.array"}
    ),
    "convoyfl.codec.hugging_face": _made("hugging_face", "kernel_function"),
    "convoyfl.codec.local": _made("numpy", "view"),
    "convoyfl.codec.local_tensors": _made("torch", "kept_loss", "storage", "view"),
    "convoyfl.codec.standard": (
        _made("python", "bytearray", "array", "pattern", "random", "zone")
        | _made("python", "mapping_proxy", "partial", "method", "logger")
    ),
    "convoyfl.codec.tensors": _made("torch", "tensor", "sparse", "quantized", "generator"),
    "convoyfl.errors": _public(
        "ConvoyError", "ExperimentFailed", "ExperimentStopped", "Failure", "FlowError"
    )
    | _public("StorageError"),
    "convoyfl.flow.averaging": _public("fedavg"),
    "convoyfl.flow.metrics": _public("log_metrics"),
    "convoyfl.flow.participants": _public("Aggregator", "Collaborator"),
    "convoyfl.flow.sides": _public("Inputs"),
    "convoyfl.flow.spec": _public("FLSpec", "RuntimeView"),
    "convoyfl.flow.steps": {"_Placement": "StepMarker"},
    "convoyfl.policy": _public(
        "CutoffTimePolicy", "PercentagePolicy", "Policy", "WaitForAllPolicy"
    ),
    "convoyfl.runtime.federated": _public("FederatedRuntime"),
    "convoyfl.runtime.handle": _public("Run"),
    "convoyfl.runtime.local": _public("LocalRuntime"),
}


def to_store(module: str, name: str) -> tuple[str, str]:
    """The module and name under which an object is stored. Only ours change."""
    if not module.startswith("convoyfl."):
        return module, name
    outermost = name.partition(".")[0]
    value = getattr(sys.modules.get(module), outermost, None)
    for adapter in libraries.of_module(module):
        for stable_id, make in {**adapter.constructors, **adapter.local_constructors}.items():
            if make is value:
                return OURS, stable_id
    has_id = outermost in _UNEXPORTED or outermost in sys.modules["convoyfl"].__all__
    return (OURS, name) if has_id and find(outermost) is value else (module, name)


def id_of(module: str, name: str) -> str | None:
    """The id behind a stored module and name, of any format. None if it has none."""
    if module == OURS:
        return name
    outermost, dot, rest = name.partition(".")
    stable_id = _FORMAT_1.get(module, {}).get(outermost)
    return stable_id and stable_id + dot + rest


def was_in_format_1(make: Any) -> bool:
    """Whether that format's recipes had this constructor."""
    stable_id = id_of(*to_store(make.__module__, make.__qualname__))
    return any(stable_id in ids.values() for ids in _FORMAT_1.values())


def find(stable_id: str) -> Any:
    """The object with this id. Raises AttributeError or ImportError if there is none here."""
    if library := libraries.library_in(stable_id):
        adapter = libraries.adapter(library)
        constructors = {**adapter.constructors, **adapter.local_constructors}
        if stable_id in constructors:
            return constructors[stable_id]
    home = _UNEXPORTED.get(stable_id.partition(".")[0], "convoyfl")
    return attrgetter(stable_id)(importlib.import_module(home))


def find_anything(module: str, name: str) -> Any:
    """What a stored module and name stand for, with no allow-list: only for a node's own state."""
    if stable_id := id_of(module, name):
        return find(stable_id)
    found = importlib.import_module(module)
    return attrgetter(name)(found) if name else found


def public_spelling(dotted_name: str) -> str:
    """`convoyfl.fedavg` for a path, past or present, that leads to it. Others stay as they are."""
    module, _, name = dotted_name.rpartition(".")
    stable_id = id_of(module, name) or id_of(*to_store(module, name))
    return f"convoyfl.{stable_id}" if stable_id in sys.modules["convoyfl"].__all__ else dotted_name
