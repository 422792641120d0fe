"""Tells the user's own modules from installed ones."""

import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path


class ModuleFinder:
    """Says where modules lie, without importing any. It remembers its answers, so keep it briefly.

    A module is the user's *own* if it is Python source that lies neither in the standard library
    nor among installed packages. An editable install is therefore the user's own, unless it is
    convoyfl itself. The packages of the modules in `named` are own wherever they lie.
    """

    def __init__(self, named: Iterable[str] = ()) -> None:
        self._named = {name.partition(".")[0] for name in named} - sys.stdlib_module_names
        self._specs: dict[str, ModuleSpec | None] = {}
        self._folders: dict[str, str | None] = {}

    def spec(self, name: str) -> ModuleSpec | None:
        """Like importlib's `find_spec`, but never imports a parent package."""
        if name not in self._specs:
            self._specs[name] = self._find_spec(name)
        return self._specs[name]

    def is_own(self, name: str) -> bool:
        return name == "__main__" or self.folder_of(name) is not None

    def folder_of(self, name: str) -> str | None:
        """The entry of the import path that holds a module, unless the module is installed."""
        package = name.partition(".")[0]
        if package not in self._folders:
            self._folders[package] = self._own_folder(package)
        return self._folders[package]

    def submodules(self, name: str) -> list[str]:
        """All the modules in a package, at any depth, but for its command line."""
        import pkgutil  # only a submission needs it, and workers import this module

        folders = getattr(self.spec(name), "submodule_search_locations", None) or []
        inner = [each.name for each in pkgutil.iter_modules(folders, f"{name}.")]
        inner = [each for each in inner if not each.endswith(".__main__")]
        return [found for each in inner for found in (each, *self.submodules(each))]

    def _find_spec(self, name: str) -> ModuleSpec | None:
        module = sys.modules.get(name)
        if module is not None:
            spec: ModuleSpec | None = getattr(module, "__spec__", None)
            if spec is None and getattr(module, "__file__", None):  # a script
                return importlib.util.spec_from_file_location(name, module.__file__)
            return spec
        parent = name.rpartition(".")[0]
        if not parent:
            return importlib.util.find_spec(name)
        folders = getattr(self.spec(parent), "submodule_search_locations", None)
        return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None

    def _own_folder(self, package: str) -> str | None:
        spec = self.spec(package) if package and package != "convoyfl" else None
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or [])
        if not folders and not (spec.origin or "").endswith(".py"):
            return None
        root = Path(folders[0] if folders else str(spec.origin)).resolve().parent
        is_installed = (
            root.name in ("site-packages", "dist-packages")
            or root.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
            or any(root.glob("*.dist-info"))  # as `pip install --target` leaves it
        )
        return None if is_installed and package not in self._named else str(root)
