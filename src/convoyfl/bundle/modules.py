"""Tells the user's own modules from installed ones, and finds what a source imports."""

import ast
import functools
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple


class Import(NamedTuple):
    module: str
    certain: bool  # False inside try, if or a function, and for `from module import maybe_module`


class ModuleFinder:
    def __init__(self) -> None:
        self._specs: dict[str, ModuleSpec | None] = {}
        self._folders: dict[str, str | None] = {}

    def spec(self, name: str) -> ModuleSpec | None:
        """Like importlib's `find_spec`, but never imports a parent package."""
        if name not in self._specs:
            parent = name.rpartition(".")[0]
            module = sys.modules.get(name)
            spec = getattr(module, "__spec__", None)
            if module is not None and spec is None and getattr(module, "__file__", None):
                spec = importlib.util.spec_from_file_location(name, module.__file__)
            elif module is None and parent:
                path = getattr(self.spec(parent), "submodule_search_locations", None)
                finder = importlib.machinery.PathFinder
                spec = finder.find_spec(name, list(path)) if path else None
            elif module is None:
                spec = importlib.util.find_spec(name)
            self._specs[name] = spec
        return self._specs[name]

    def is_own(self, name: str) -> bool:
        return name == "__main__" or self.folder_of(name) is not None

    def folder_of(self, name: str) -> str | None:
        """The entry of the import path that holds a module, unless the module is installed."""
        package = name.partition(".")[0]
        if package not in self._folders:
            self._folders[package] = self._own_folder(package)
        return self._folders[package]

    def _own_folder(self, package: str) -> str | None:
        spec = self.spec(package) if package and package != "convoyfl" else None
        if spec is None:
            return None
        places = list(spec.submodule_search_locations or [])
        if not places and not (spec.origin or "").endswith(".py"):
            return None
        root = Path(places[0] if places else str(spec.origin)).resolve().parent
        is_installed = (
            root.name in ("site-packages", "dist-packages")
            or root.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
            or any(root.glob("*.dist-info"))  # as `pip install --target` leaves it
        )
        return None if is_installed else str(root)


@functools.cache
def requirement_for(package: str) -> str:
    """What to ask pip for. Empty if unknown, since a guess could be a stranger's package."""
    if package == "numpy":  # every node has it, and most flows then need no search at all
        return package
    from importlib import metadata

    try:
        found = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        names = metadata.packages_distributions().get(package)
        if not names:
            return ""
        found = metadata.distribution(names[0])
    return f"{found.name}=={found.version.partition('+')[0]}"


def imports_in(
    statements: list[ast.stmt], package: str | None, used_lines: Collection[int]
) -> Iterator[Import]:
    """The imports of a top level, and of the functions that start on one of `used_lines`."""

    def scan(node: ast.AST, certain: bool, in_use: bool) -> Iterator[Import]:
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, certain) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield Import(name, certain)
            yield from (Import(f"{name}.{a.name}", False) for a in node.names if a.name != "*")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(each.lineno for each in [node, *node.decorator_list])
            if in_use or first in used_lines:
                for statement in node.body:
                    yield from scan(statement, False, True)
        elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
            certain = certain and isinstance(node, ast.ClassDef)
            for child in ast.iter_child_nodes(node):
                yield from scan(child, certain, in_use)

    for statement in statements:
        yield from scan(statement, True, False)
