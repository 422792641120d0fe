"""Makes a bundle importable in this process, under the user's own file names."""

import importlib
import importlib.machinery
import importlib.util
import linecache
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from convoyfl.bundle.loading import importing
from convoyfl.bundle.plain import comparable, evaluate
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.protocol.messages import Bundle, File, Module


def install(bundle: Bundle, folder: Path) -> Any:
    """Import the flow and return its class. Whatever its top level raises is passed on."""
    make_importable(bundle.modules, bundle.values, folder, bundle.files)
    with importing({module.filename for module in bundle.modules}):
        main = importlib.import_module(bundle.main)
    if bundle.generators:
        _set_generators(bundle.generators)
    return operator.attrgetter(bundle.flow_class)(main)


def _set_generators(states: Mapping[str, str]) -> None:
    from convoyfl.bundle.generators import set_state  # few flows need it, and it is slow to import

    for key, state in states.items():
        module, _, name = key.partition(":")
        set_state(getattr(importlib.import_module(module), name), evaluate(state))


def make_importable(
    modules: Sequence[Module], values: Mapping[str, str], folder: Path, files: Sequence[File] = ()
) -> None:
    """From here on, importing one of these modules runs its source and sets its outside values.

    They are also written under `folder`, where processes that steps spawn can import them, and
    where `files` lie beside them.
    """
    # The modules lie so deep that no file which goes above them leaves the folder.
    levels = [name.split("/").count("..") for file in files for name in file.beside]
    folder = folder.joinpath(*["code"] * max(levels, default=0))
    for file in files:
        for name in file.beside:
            path = folder / name
            folder.mkdir(parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.data)
    for module in modules:
        path = _path_of(module, folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(module.source, "utf-8")
        lines = module.source.splitlines(keepends=True)
        # Without a time, linecache never looks for the user's path on this machine.
        linecache.cache[module.filename] = len(module.source), None, lines, module.filename
    sys.path.insert(0, str(folder))
    sys.meta_path.insert(0, _Finder(modules, values, folder))


def vocabulary_of(bundle: Bundle) -> Vocabulary:
    """The classes and functions that the state of this bundle's run may name."""
    own = {module.name for module in bundle.modules}
    return Vocabulary(bundle.main, own.__contains__, bundle.imports, bundle.trusted_types)


def differing_numbers(bundle: Bundle) -> list[tuple[str, str, str]]:
    """Each number that the top level computed differently here: name, user's value, ours."""
    found = []
    for key, value in get_globals(bundle.numbers).items():
        ours = str(comparable(value))
        if ours != bundle.numbers[key]:
            found.append((key.partition(":")[2], bundle.numbers[key], ours))
    return found


def get_globals(keys: Iterable[str]) -> dict[str, object]:
    """What this process has at each "module:name" or "module:Class.attribute", if anything."""
    found = {}
    for key in keys:
        module, _, name = key.partition(":")
        with suppress(KeyError, AttributeError):
            found[key] = operator.attrgetter(name)(sys.modules[module])
    return found


def set_globals(values: Mapping[str, object]) -> None:
    """The reverse of `get_globals`. A module that has not been imported is passed over."""
    for key, value in values.items():
        module, _, name = key.partition(":")
        if module in sys.modules:
            _assign(sys.modules[module], name, value)


def _assign(module: ModuleType, name: str, value: object) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(getattr(module, owner) if owner else module, attribute, value)


def _path_of(module: Module, folder: Path) -> Path:
    path = folder.joinpath(*module.name.split("."))
    return path / "__init__.py" if module.is_package else path.with_name(f"{path.name}.py")


class _Finder:
    """Claims the bundle's modules before any installed module of the same name can."""

    def __init__(self, modules: Iterable[Module], values: Mapping[str, str], folder: Path) -> None:
        self._modules = {module.name: module for module in modules}
        self._values = values
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        module = self._modules.get(name)
        if module is None:
            return None
        prefix = f"{name}:"
        values = {
            key.removeprefix(prefix): expression
            for key, expression in self._values.items()
            if key.startswith(prefix)
        }
        location = str(_path_of(module, self._folder))
        loader = _Loader(module, location, values)
        return importlib.util.spec_from_file_location(name, location, loader=loader)


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs one module under the user's file name, and sets its outside values."""

    def __init__(self, module: Module, location: str, values: dict[str, str]) -> None:
        super().__init__(module.name, location)
        self._module = module
        self._values = values

    def get_code(self, fullname: str) -> CodeType:
        return self._code

    @cached_property
    def _code(self) -> CodeType:
        """Compiled once, though both the import and recovery ask for it."""
        return compile(self._module.source, self._module.filename, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        # The values are set first, for the class bodies and defaults that read them.
        for name, expression in self._values.items():
            with suppress(AttributeError):  # it needs a class that the module has yet to define
                _assign(module, name, evaluate(expression))
        super().exec_module(module)
        # They are set again, because the source may have given the same names their defaults.
        for name, expression in self._values.items():
            _assign(module, name, evaluate(expression))
