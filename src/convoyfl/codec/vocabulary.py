"""The allow-list: which classes and functions a state may name, and which the decoder may call.

The sender and the receiver ask the same questions, so a refusal normally comes before any byte
leaves. An instance is made with `__new__` and given its state; its constructor runs only if its
class asks for that with a `__reduce__` of its own.
"""

import builtins
import dataclasses
import enum
import importlib
import io
import pkgutil
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE
from convoyfl.codec.hugging_face import is_kernel_function

# Called with whatever arguments the bytes give, so each must be harmless for all of them.
_CONSTRUCTORS = re.compile(
    r"builtins\.(complex|range|slice)"
    r"|collections\.(Counter|OrderedDict|defaultdict|deque)"
    r"|datetime\.(date|datetime|time|timedelta|timezone)"
    r"|decimal\.Decimal|fractions\.Fraction|types\.SimpleNamespace"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path"
    r"|torch\.(Size|device)"
    r"|convoyfl\.errors\.Failure"
    r"|convoyfl\.codec\.(arrays|tensors|standard|hugging_face)\.make_\w+"
    r"|pandas\.(core\.indexes|_libs)[\w.]*\.(_new_\w*Index|_unpickle_\w+|_\w+_unpickle)"
    r"|(pandas\._libs|sklearn|scipy\.spatial)[\w.]*\.(__pyx_unpickle_\w+|newObj)"
)
_PLAIN_CLASSES = re.compile(
    r"argparse\.Namespace|uuid\.UUID|_io\.(String|Bytes)IO|convoyfl\.flow\.sides\.Inputs"
    r"|pandas\.(core\.(frame|series|flags|indexes|arrays|dtypes|internals)|_libs)\b[\w.]*"
    r"|pandas\.(arrays\.\w+|api\.typing\.NA\w*|DataFrame|Series|Categorical|DateOffset)"
    r"|pandas\.(\w*Index|\w+Dtype|Time\w+|Period|Interval)"
    r"|scipy\.(sparse\._\w+\.\w+_(array|matrix)|interpolate\.[\w.]+|stats\.[\w.]+)"
    r"|sklearn\.(?!datasets|externals|utils\._(testing|test_common))[\w.]+"
    r"|torch\.(nn|optim|return_types)\.[\w.]+"
    r"|transformers\.generation\.configuration_utils\.\w+"
)
# May be held as a value, as an activation or a score function is, but never called by the decoder.
_VALUES = re.compile(
    r"builtins\.(bool|bytes|dict|float|frozenset|int|list|object|set|str|tuple|Ellipsis)"
    r"|torch\.(nn\.functional\.\w+|_C\._nn\.\w+|relu|selu|celu|sigmoid|tanh|softmax|exp|log|abs)"
    r"|numpy\.(mean|median|max|min|sum|std)"
    r"|sklearn\.(metrics|feature_selection)\.[\w.]+"
    r"|transformers\.(optimization|activations|loss)\.[\w.]+"
    r"|(transformers|peft)\.[\w.]+\.(forward|_?prepare_\w+_for_generation)"
    r"|pandas(\._libs\.[\w.]+)?\.(NA|NaT)"
)
_BASES = (
    "torch.nn.Module",
    "torch.optim.Optimizer",
    "torch.optim.lr_scheduler.LRScheduler",
    "sklearn.base.BaseEstimator",
    "transformers.configuration_utils.PretrainedConfig",
    "transformers.configuration_utils.PreTrainedConfig",
)
# The only modules that bytes can cause to be imported, beside those that the flow itself imports.
_IMPORTABLE = re.compile(
    r"argparse|collections|datetime|decimal|fractions|pathlib(\._local)?|uuid|types"
    r"|convoyfl\.(errors|flow\.sides|codec\.(arrays|tensors|standard|hugging_face))"
    r"|torch|torch\.(nn|optim)(\.\w+)*|pandas|pandas\.(arrays|core|_libs)(\.\w+)*"
    r"|scipy\.(sparse|interpolate|stats|spatial)(\.\w+)*|sklearn\.(?!datasets|externals)[\w.]+"
    r"|transformers\.(models|generation|loss|activations|pytorch_utils|optimization)(\.\w+)*"
    r"|peft\.(peft_model|config|tuners|utils)(\.\w+)*"
)
_NEVER_IMPORTED = re.compile(r"__main__|conftest|\.tests?\b|_testing|\.convert_")


def dotted(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def loaded(name: str) -> Any:
    """What a dotted name stands for among the modules already imported, or None."""
    module, attributes = name, list[str]()
    while module and module not in sys.modules:
        module, _, last = module.rpartition(".")
        attributes.insert(0, last)
    found: Any = sys.modules.get(module or "builtins")
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found


class Vocabulary:
    """The names of one run: `main` is the flow's module as this process knows it."""

    def __init__(
        self,
        main: str,
        is_own: Callable[[str], bool],
        imports: Iterable[str] = (),
        trusted: Iterable[str] = (),
    ) -> None:
        self.main = main
        self._is_own = is_own
        self._imports = list(imports)
        self._trusted = list(trusted)
        self._admitted: dict[tuple[str, str], Any] = {}

    def is_own(self, module: str) -> bool:
        return module == self.main or self._is_own(module)

    def spell(self, module: str) -> str:
        if module == self.main:
            return FLOW_MODULE
        return SCRIPT_MODULE if module == "__main__" else module

    def find(self, module: str, name: str) -> Any:
        """The admitted object with this name. Raises LookupError for any other."""
        key = module, name
        if key not in self._admitted:
            if module == FLOW_MODULE:
                module = self.main
            elif module == SCRIPT_MODULE and self.is_own("__main__"):
                module = "__main__"
            found: Any = self._module(module)
            for part in name.split("."):
                # Not getattr: a lazy module would import, and a class would give its metaclass's.
                found = (
                    vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
                )
            found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
            if found is None and module == "builtins" and name == "NoneType":
                found = type(None)
            elif found is None or not self._admits(found, f"{module}.{name}"):
                raise LookupError(f"{module}.{name}")
            self._admitted[key] = found
        return self._admitted[key]

    def named(self) -> list[Any]:
        """The classes and functions that have been looked up so far."""
        return list(self._admitted.values())

    def may_create(self, kind: Any) -> bool:
        return isinstance(kind, type) and (self._holds_data(kind) or self._is_trusted(kind))

    def may_call(self, make: Any) -> bool:
        if not hasattr(make, "__qualname__") or not getattr(make, "__module__", None):
            return False
        if _CONSTRUCTORS.fullmatch(dotted(make)) or self._is_trusted(make):
            return True
        return self.may_create(make) and (
            make.__reduce__ is not object.__reduce__
            or make.__reduce_ex__ is not object.__reduce_ex__
        )

    def _admits(self, value: Any, name: str) -> bool:
        if self.may_create(value) or self.may_call(value) or _VALUES.fullmatch(name):
            return True
        if is_kernel_function(value):
            return True
        if isinstance(value, types.FunctionType):
            return self.is_own(value.__module__)
        if isinstance(value, type):
            return issubclass(value, np.generic)
        return isinstance(value, np.ufunc) or dotted(type(value)) in ("torch.dtype", "torch.layout")

    def _holds_data(self, kind: type) -> bool:
        if self.is_own(kind.__module__):
            return True
        # A finaliser would run on state that the bytes chose.
        if hasattr(kind, "__del__") and kind not in (io.StringIO, io.BytesIO):
            return False
        return bool(
            _PLAIN_CLASSES.fullmatch(dotted(kind))
            or dataclasses.is_dataclass(kind)
            or issubclass(kind, enum.Enum)
            or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
            or (issubclass(kind, Exception) and getattr(builtins, kind.__name__, None) is kind)
            or any(isinstance(b := loaded(base), type) and issubclass(kind, b) for base in _BASES)
        )

    def _is_trusted(self, value: Any) -> bool:
        return any(
            value is trusted
            or (isinstance(value, type) and isinstance(trusted, type) and trusted in value.__mro__)
            for trusted in map(loaded, self._trusted)
        )

    def _module(self, name: str) -> types.ModuleType | None:
        package = name.partition(".")[0]
        try:
            for trusted in self._trusted:
                if trusted.partition(".")[0] == package and loaded(trusted) is None:
                    pkgutil.resolve_name(trusted)
            if name in sys.modules:
                return sys.modules[name]
            if self.is_own(name) or (
                _IMPORTABLE.fullmatch(name) and not _NEVER_IMPORTED.search(name)
            ):
                return importlib.import_module(name)
            for module in self._imports:
                if module.partition(".")[0] == package:
                    importlib.import_module(module)
        except (ImportError, AttributeError) as error:
            raise LookupError(f"{name} ({error})") from None
        return sys.modules.get(name)
