"""The allow-list: which classes and functions a state may name, and which the decoder may call.

Each library's part of the list is in its adapter.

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
from functools import lru_cache
from typing import Any

import numpy as np

from convoyfl.codec import closures, libraries, names
from convoyfl.codec.adapter import Adapter
from convoyfl.codec.classes import dotted as dotted
from convoyfl.codec.classes import loaded as loaded
from convoyfl.codec.closures import Definition, Reference
from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE

# Those of our public names that a state may hold without being trusted. All are plain data.
_OUR_DATA = (
    *("Failure", "Inputs"),
    *("Policy", "CutoffTimePolicy", "PercentagePolicy", "WaitForAllPolicy"),
)
# Importing a module like these runs a program, whatever library it is in.
_NEVER_IMPORTED = re.compile(r"__main__|conftest|\.tests?\b|_testing|\.convert_")


def _adapters_for(module: str) -> tuple[Adapter, ...]:
    return libraries.of_module(module) or (libraries.adapter("python"),)


@lru_cache(4096)
def _is_listed(section: str, name: str) -> bool:
    """Whether a dotted name is in this section of its library's `AllowList`."""
    patterns = (getattr(adapter.allowed, section) for adapter in _adapters_for(name))
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def _has_listed_base(kind: type) -> bool:
    bases = (loaded(name) for each in libraries.of_type(kind) for name in each.allowed.bases)
    return any(isinstance(base, type) and issubclass(kind, base) for base in bases)


def _is_constructor(make: Any) -> bool:
    """Whether it is one of ours, which an adapter's recipes use."""
    adapters = libraries.of_module(make.__module__)
    return any(make is each for adapter in adapters for each in adapter.constructors.values())


def _our_id(value: Any) -> str | None:
    module, name = names.to_store(value.__module__, value.__qualname__)
    return name if module == names.OURS else None


class Vocabulary:
    """The names that one run's states may use.

    `main` is the flow's module as this process knows it, and `is_own` tells the user's other
    modules. `imports` are those that the flow's source imports, and `trusted` its `trusted_types`.
    """

    def __init__(
        self,
        main: str,
        is_own: Callable[[str], bool],
        imports: Iterable[str] = (),
        trusted: Iterable[str] = (),
    ) -> None:
        self.main = main
        self._is_own = is_own
        self.imports = list(imports)
        self.trusted = list(dict.fromkeys(map(names.public_spelling, trusted)))
        self._admitted: dict[tuple[str, str], Any] = {}
        self._references: dict[tuple[str, types.CodeType], Reference] = {}
        self._definitions: dict[Reference, Definition] = {}

    def trusting(self, more: Iterable[str]) -> "Vocabulary":
        """A new one with these names added to its `trusted_types`."""
        return Vocabulary(self.main, self._is_own, self.imports, [*self.trusted, *more])

    def is_own(self, module: str) -> bool:
        return module == self.main or self._is_own(module)

    def spell(self, module: str) -> str:
        """The name under which a module is stored."""
        if module == self.main:
            return FLOW_MODULE
        return SCRIPT_MODULE if module == "__main__" else module

    def find(self, module: str, name: str) -> Any:
        """The admitted object with this name. Raises LookupError for any other."""
        key = module, name
        if key not in self._admitted:
            stable_id = names.id_of(module, name)
            found = self._find_ours(stable_id) if stable_id else self._find_in(module, name)
            self._admitted[key] = found
        return self._admitted[key]

    def refer(self, function: types.FunctionType) -> Reference | None:
        """How other nodes find a lambda or local function. None if they cannot, or may not."""
        key = closures.module_of(function), function.__code__
        if key not in self._references:
            is_admitted = self._admits_code(key[0], closures.name_of(function.__code__))
            is_in_module = getattr(sys.modules.get(key[0]), "__dict__", 0) is function.__globals__
            if not (is_admitted and is_in_module and (found := closures.refer(function))):
                return None
            self._references[key] = found._replace(module=self.spell(found.module))
        return self._references[key]

    def definition(self, reference: Reference) -> Definition:
        """The admitted code that a reference names. Raises LookupError for any other."""
        if reference not in self._definitions:
            name = self._unspelt(reference.module)
            module = self._module(name) if self._admits_code(name, reference.name) else None
            if module is None:
                raise LookupError(reference.name)
            self._definitions[reference] = closures.resolve(reference, vars(module))
        return self._definitions[reference]

    def found(self) -> dict[tuple[str, str], Any]:
        """What `find` has given so far, by module and name."""
        return dict(self._admitted)

    def named(self) -> list[Any]:
        """The classes and functions that have been looked up so far.

        A lambda or local function is named after the global that holds it, which nodes must have.
        """
        functions = []
        for reference, definition in self._definitions.items():
            cells = {name: types.CellType() for name in definition.code.co_freevars}
            function = definition.function(cells)
            function.__qualname__ = f"{reference.holder}.{function.__name__}"
            functions.append(function)
        return [*self._admitted.values(), *functions]

    def may_create(self, kind: Any) -> bool:
        """Whether the decoder may make an instance with `__new__`, and give it its state."""
        return isinstance(kind, type) and (self._holds_data(kind) or self._is_trusted(kind))

    def may_call(self, make: Any) -> bool:
        """Whether the decoder may call it, with arguments that the bytes choose."""
        if not hasattr(make, "__qualname__") or not getattr(make, "__module__", None):
            return False
        if _is_constructor(make) or _is_listed("callables", dotted(make)):
            return True
        if self._is_trusted(make):
            return True
        # A class that has its own way of pickling has asked for its constructor to be called.
        return self.may_create(make) and (
            make.__reduce__ is not object.__reduce__
            or make.__reduce_ex__ is not object.__reduce_ex__
        )

    def _find_ours(self, stable_id: str) -> Any:
        """The id is judged first: looking up a public name imports it, and some import gRPC."""
        library = libraries.library_in(stable_id)
        is_trusted = f"convoyfl.{stable_id}" in self.trusted
        try:
            if library and stable_id in libraries.adapter(library).constructors:
                return names.find(stable_id)
            if stable_id in _OUR_DATA or is_trusted:
                return names.find(stable_id)
        except ImportError as error:
            raise LookupError(f"{library} ({error})") from None
        raise LookupError(stable_id if library else f"convoyfl.{stable_id}")

    def _unspelt(self, module: str) -> str:
        if module == FLOW_MODULE:
            return self.main
        return "__main__" if module == SCRIPT_MODULE and self.is_own("__main__") else module

    def _admits_code(self, module: str, name: str) -> bool:
        return self.is_own(module) or _is_listed("values", f"{module}.{name}")

    def _find_in(self, module: str, name: str) -> Any:
        module = self._unspelt(module)
        if (module, name) == ("builtins", "NoneType"):
            return type(None)
        found: Any = self._module(module)
        for part in name.split("."):
            # Not getattr: a lazy module would import, and a class would give its metaclass's.
            found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
        if isinstance(found, staticmethod | classmethod):
            found = found.__func__
        if found is None or not self._admits(found, f"{module}.{name}"):
            raise LookupError(f"{module}.{name}")
        return found

    def _admits(self, value: Any, name: str) -> bool:
        """Whether a state may hold it, which is less than may be called."""
        if self.may_create(value) or self.may_call(value) or _is_listed("values", name):
            return True
        if isinstance(value, types.FunctionType):
            return self.is_own(value.__module__)
        if isinstance(value, type):
            return issubclass(value, np.generic)
        return any(adapter.admits(value) for adapter in libraries.of_type(type(value)))

    def _holds_data(self, kind: type) -> bool:
        if self.is_own(kind.__module__):
            return True
        if _is_listed("never", dotted(kind)):
            return False
        # A finaliser would run on state that the bytes chose.
        if hasattr(kind, "__del__") and kind not in (io.StringIO, io.BytesIO):
            return False
        return bool(
            _is_listed("classes", dotted(kind))
            or _our_id(kind) in _OUR_DATA
            or dataclasses.is_dataclass(kind)
            or issubclass(kind, enum.Enum)
            or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
            or (issubclass(kind, Exception) and getattr(builtins, kind.__name__, None) is kind)
            or _has_listed_base(kind)
        )

    def _is_trusted(self, value: Any) -> bool:
        return any(
            value is trusted
            or (isinstance(value, type) and isinstance(trusted, type) and trusted in value.__mro__)
            for trusted in map(loaded, self.trusted)
        )

    def _module(self, name: str) -> types.ModuleType | None:
        """It is imported only if it is trusted, listed, the user's, or imported by the flow."""
        package = name.partition(".")[0]
        try:
            for trusted in self.trusted:
                if trusted.partition(".")[0] == package and loaded(trusted) is None:
                    pkgutil.resolve_name(trusted)
            if name in sys.modules:
                return sys.modules[name]
            if self.is_own(name) or (
                _is_listed("modules", name) and not _NEVER_IMPORTED.search(name)
            ):
                return importlib.import_module(name)
            for module in self.imports:
                if module.partition(".")[0] == package:
                    importlib.import_module(module)
        except (ImportError, AttributeError) as error:
            raise LookupError(f"{name} ({error})") from None
        return sys.modules.get(name)
