"""Keras's configs, made safe to load.

Even in its safe mode, Keras lets a config name nearly any of its public functions, import from
its sister packages, and make layers that read files or unpickle. So each name in a config is
checked here first. One that is not Keras's own is replaced by the very class or function, which
then travels as any other does, under the run's allow-list.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from convoyfl.codec import generators
from convoyfl.codec.classes import dotted
from convoyfl.codec.vocabulary import loaded

_Node = dict[str, Any]  # the part of a config that stands for one object

_DATA = ("__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__slice__", "__ellipsis__")
_BASES = (
    *("Operation", "Loss", "Metric", "Optimizer", "DTypePolicy", "Initializer", "Regularizer"),
    *("constraints.Constraint", "optimizers.schedules.LearningRateSchedule"),
    *("quantizers.Quantizer", "quantizers.QuantizationConfig"),
)
# These load programs, or read a file that the config names.
_UNSAFE = re.compile(
    r"keras\.src\.(export|utils|legacy)\..+"
    r"|.+\.(index_lookup|text_vectorization|feature_space)\.\w+"
)
_FUNCTIONS = re.compile(r"keras\.src\.(activations|losses|metrics|ops\.(math|nn|numpy))\.[\w.]+")
# Every layer's config has these, though many a subclass's `__init__` does not take them.
_SET_AFTERWARDS = ("name", "trainable", "dtype")


def describe(value: Any, functions: Iterable[FunctionType] = ()) -> Any:
    """The config of a Keras object, or of a container of them. Raises ValueError if it is unsafe.

    Keras writes out a lambda's code, so `functions` must have each lambda that the value holds.
    """
    from keras.src.saving import serialization_lib

    with warnings.catch_warnings(), serialization_lib.ObjectSharingScope():
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        config = serialization_lib.serialize_keras_object(value)
    shared: dict[int, int] = {}

    def convert(node: _Node) -> _Node:
        if "shared_object_id" in node:  # an address, which differs from run to run
            node["shared_object_id"] = shared.setdefault(node["shared_object_id"], len(shared) + 1)
        node.pop("compile_config", None)  # see `layers`
        if str(node.get("module")).startswith("keras.src.backend.torch.optimizers."):
            node["module"] = "keras.optimizers"  # by which any backend finds its own
        if node["class_name"] == "__lambda__":
            return {"class_name": "function", "own": _lambda_of(node, functions)}
        if node["class_name"] in _DATA or _is_keras(node):
            _check_keras(node)
            return node
        own = _find_own(node)
        if isinstance(own, type):
            node["config"] = _accepted_by(own, node["config"])
        return node | {"own": own, "module": None}

    return _converted(config, convert)


def build(config: Any) -> Any:
    """The objects that `describe` was given, with fresh variables. Use it under `undisturbed`."""
    from keras.src.saving import serialization_lib

    own: dict[str, Any] = {}

    def convert(node: _Node) -> _Node:
        if "compile_config" in node:
            raise ValueError("a model is compiled by its config")
        if "own" not in node:
            _check_keras(node)
            return node
        name = f"flow>{len(own)}"
        own[name] = node.pop("own")
        node |= {"module": "flow", "registered_name": name}
        if type(own[name]) is FunctionType:
            return node | {"class_name": "function", "config": name}
        _check_class(own[name])
        return node | {"class_name": own[name].__name__}

    checked = _converted(config, convert)
    # The scope holds even where the process has called `enable_unsafe_deserialization`.
    with serialization_lib.SafeModeScope(True), serialization_lib.ObjectSharingScope():
        return serialization_lib.deserialize_keras_object(checked, own)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Building draws seeds and uses up names. A step's must not depend on what was loaded."""
    from keras.src.backend.common import global_state

    counters = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", None)
    states = generators.capture()
    try:
        yield
    finally:
        generators.restore(states)
        global_state.set_global_attribute("object_name_uids", counters)


def is_pure(function: Any) -> bool:
    """Whether it is one of Keras's functions that only compute."""
    return type(function) is FunctionType and bool(_FUNCTIONS.fullmatch(dotted(function)))


def _converted(config: Any, convert: Callable[[_Node], _Node]) -> Any:
    """A copy in which each node has been converted. Subclasses of containers become plain."""
    if isinstance(config, list | tuple):
        items = [_converted(each, convert) for each in config]
        return items if isinstance(config, list) else tuple(items)
    if not isinstance(config, dict):
        if not (config is None or isinstance(config, str | int | float | type | FunctionType)):
            raise ValueError(f"its config holds a {dotted(type(config))}")
        return config
    copied = {key: _converted(each, convert) for key, each in config.items()}
    for key, each in copied.items():
        if key != "own" and isinstance(each, type | FunctionType):
            raise ValueError(f"its config holds {dotted(each)}")
    return convert(copied) if "class_name" in copied else copied


def _name_in(node: _Node) -> str:
    return str(node["config"] if node["class_name"] == "function" else node["class_name"])


def _is_keras(node: _Node) -> bool:
    return str(node.get("module")).partition(".")[0] == "keras"


def _check_keras(node: _Node) -> None:
    """Raise ValueError unless Keras will take the node for data, or for a safe thing of its own."""
    if node["class_name"] in _DATA:
        return
    name = _name_in(node)
    found = loaded(f"{node['module']}.{name}") if _is_keras(node) else None
    # Keras looks for a registered name first.
    if found is None or not name.isidentifier() or node.get("registered_name") not in (None, name):
        raise ValueError(f"its config names {name}, which is not Keras's own")
    if not is_pure(found):
        _check_class(found)


def _check_class(kind: Any) -> None:
    bases = tuple(filter(None, (loaded(f"keras.{name}") for name in _BASES)))
    is_known = isinstance(kind, type) and issubclass(kind, bases)
    if not is_known or any(_UNSAFE.fullmatch(dotted(base)) for base in kind.__mro__):
        name = getattr(kind, "__name__", type(kind).__name__)
        raise ValueError(f"it needs {name}, which could read files or run code as it is loaded")


def _find_own(node: _Node) -> Any:
    import keras

    name = _name_in(node)
    found = keras.saving.get_custom_objects().get(node.get("registered_name"))
    found = found or getattr(sys.modules.get(node.get("module") or "__main__"), name, None)
    if found is None:
        raise ValueError(f"{name} is not defined at the top level of its module")
    if type(found) is not FunctionType:
        _check_class(found)
    return found


def _lambda_of(node: _Node, functions: Iterable[FunctionType]) -> FunctionType:
    from keras.src.utils.python_utils import func_dump

    written = node["config"].get("value") or tuple(node["config"].values())
    matches = {each for each in functions if _same(func_dump(each), written)}
    if not matches:
        raise ValueError("it holds a lambda where a function with a name is needed")
    return matches.pop()


def _same(dump: Any, written: Any) -> bool:
    """Compares code, defaults and closures."""
    return bool(_converted(dump, lambda node: node) == tuple(written))


def _accepted_by(kind: Any, config: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if takes_any or not kind.from_config.__module__.startswith("keras."):
        return config
    return {k: v for k, v in config.items() if k in parameters or k not in _SET_AFTERWARDS}
