"""Finds a node's private attributes where its operator's configuration says that they are."""

import importlib
import importlib.machinery
import importlib.util
import operator
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE
from convoyfl.errors import FlowError
from convoyfl.flow.participants import Participant
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.protocol.messages import Bundle


def participant_from(source: PrivateSource, name: str, bundle: Bundle) -> Participant:
    """Import what the configuration names. The callable is not called yet."""
    if source.pickled:
        import cloudpickle

        with Path(source.pickled).open("rb") as file:
            sys.path += cloudpickle.load(file)  # last, so that what was shipped comes first
            participant: Participant = cloudpickle.load(file)
        return participant
    sys.path[1:1] = source.import_path
    resolver = _Resolver(source.import_path, bundle)
    participant = Participant(name)
    if source.function:
        participant.private_attributes_callable = resolver.find(source.function)
        participant.kwargs = resolver.arguments(source.arguments)
    elif source.mapping:
        participant.private_attributes = resolver.find(source.mapping)
    return participant


def script_class(name: str, pickled: bytes) -> object:
    """A class from the script that started a test federation: the shipped one, else a copy."""
    import cloudpickle

    for module in (SCRIPT_MODULE, FLOW_MODULE):
        with suppress(KeyError, AttributeError):
            return operator.attrgetter(name)(sys.modules[module])
    return cloudpickle.loads(pickled)


class _Resolver:
    """Turns the configuration's dotted names into the objects that they name."""

    def __init__(self, import_path: list[str], bundle: Bundle) -> None:
        self._path = import_path
        self._shipped = {module.name: module.source for module in bundle.modules}

    def find(self, dotted: str) -> Any:
        module, _, attribute = dotted.rpartition(".")
        if not self._exists(module):
            raise FlowError(
                f"The configuration names {dotted}, but there is no module {module!r} in the "
                "folder where this node was started. Start it there, or install the module."
            )
        found = self._import(module)
        if not hasattr(found, attribute):
            raise FlowError(f"The configuration names {dotted}, but {module} has no {attribute!r}.")
        return operator.attrgetter(attribute)(found)

    def arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._argument(value) for key, value in settings.items()}

    def _argument(self, value: Any) -> Any:
        """A dotted string stands for an object if its module exists. `data.csv` stays text."""
        if isinstance(value, Mapping):
            return self.arguments(value)
        if isinstance(value, str) and all(part.isidentifier() for part in value.split(".")):
            module, _, attribute = value.rpartition(".")
            if module and self._exists(module):
                is_file = any(Path(folder, value).exists() for folder in self._path)
                return value if is_file else getattr(self._import(module), attribute, value)
        return value

    def _exists(self, module: str) -> bool:
        try:
            return bool(module) and (
                module in sys.modules or bool(importlib.util.find_spec(module))
            )
        except ModuleNotFoundError as error:
            if module.startswith(error.name or ""):
                return False  # a package above it is missing
            raise  # a package above it is there, but fails to import

    def _import(self, name: str) -> ModuleType:
        """The operator's file wins over one of the same name that came with the flow."""
        operators_file = self._differing_file(name)
        if operators_file is None:
            return importlib.import_module(name)
        alias = f"__site_{name}__"  # the flow's steps keep their own module under the plain name
        if alias not in sys.modules:
            spec = importlib.util.spec_from_file_location(alias, operators_file)
            assert spec and spec.loader
            sys.modules[alias] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[alias])
        return sys.modules[alias]

    def _differing_file(self, name: str) -> str | None:
        """The operator's file for a top-level module that the flow brought with other source."""
        if "." in name or name not in self._shipped:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, self._path)
        if spec is None or spec.loader is None or not spec.origin:
            return None
        source = Path(spec.origin).read_text("utf-8-sig")
        return spec.origin if source.strip() != self._shipped[name].strip() else None
