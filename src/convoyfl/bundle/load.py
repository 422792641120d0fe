"""Makes a bundle importable in this process, under the user's own file names."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import operator
import sys
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from convoyfl.bundle.loading import importing
from convoyfl.bundle.plain import comparable, evaluate
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.protocol.messages import Bundle, Module


def install(bundle: Bundle, folder: Path) -> Any:
    """Import the flow and return its class.

    The files are also written to `folder`, where processes that steps spawn can import them.
    """
    finder = _Finder(bundle, folder)
    for module in bundle.modules:
        path = finder.path(module)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(module.source, "utf-8")
        lines = module.source.splitlines(keepends=True)
        # Without a time, linecache never looks for the user's path on this machine.
        linecache.cache[module.filename] = len(module.source), None, lines, module.filename
    sys.path.insert(0, str(folder))
    sys.meta_path.insert(0, finder)
    with importing({module.filename for module in bundle.modules}):
        return operator.attrgetter(bundle.flow_class)(importlib.import_module(bundle.main))


def vocabulary_of(bundle: Bundle) -> Vocabulary:
    own = {module.name for module in bundle.modules}
    return Vocabulary(bundle.main, own.__contains__, bundle.imports, bundle.trusted_types)


def differing_numbers(bundle: Bundle) -> list[tuple[str, str, str]]:
    """Each number that the top level computed differently here: name, user's value, ours."""
    found = []
    for key, theirs in bundle.numbers.items():
        module, _, name = key.partition(":")
        with suppress(KeyError, AttributeError):
            ours = str(comparable(operator.attrgetter(name)(sys.modules[module])))
            found += [(name, theirs, ours)] if ours != theirs else []
    return found


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, bundle: Bundle, folder: Path) -> None:
        self._bundle = bundle
        self._folder = folder
        self._modules = {module.name: module for module in bundle.modules}

    def path(self, module: Module) -> Path:
        path = self._folder.joinpath(*module.name.split("."))
        return path / "__init__.py" if module.is_package else path.with_name(f"{path.name}.py")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._modules:
            return None
        location = str(self.path(self._modules[name]))
        loader = _Loader(self._modules[name], location, self._bundle.values)
        return importlib.util.spec_from_file_location(name, location, loader=loader)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, module: Module, location: str, values: dict[str, str]) -> None:
        super().__init__(module.name, location)
        self._module = module
        pairs = ((*key.split(":"), text) for key, text in values.items())
        self._values = {name: text for owner, name, text in pairs if owner == module.name}

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._module.source, self._module.filename, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        # Before, for class bodies and defaults that read them; after, to have the last word.
        for name, text in self._values.items():
            with suppress(AttributeError):  # it needs a class that the module has yet to define
                _assign(module, name, text)
        super().exec_module(module)
        for name, text in self._values.items():
            _assign(module, name, text)


def _assign(module: ModuleType, name: str, text: str) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(getattr(module, owner) if owner else module, attribute, evaluate(text))
