"""Lets recovery stand by while a module is imported, whenever that happens."""

import importlib.abc
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any


class ImportWatch(importlib.abc.MetaPathFinder):
    """Runs the top level of each module that `is_watched` inside the context that `around` gives.

    It finds nothing itself, and leaves the module's loader what it is.
    """

    def __init__(
        self,
        is_watched: Callable[[str], bool],
        around: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._is_watched = is_watched
        self._around = around
        self._is_asking = False

    def install(self) -> None:
        """Ahead of all other finders."""
        sys.meta_path[:] = [self, *(each for each in sys.meta_path if each is not self)]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._is_asking:
            return None
        self._is_asking = True  # `is_watched` may have to look for the module too
        try:
            finders = sys.meta_path if self._is_watched(name) else []
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec and spec.loader and not isinstance(spec.loader, type):
            self._wrap(spec.loader, name)
        return spec

    def _wrap(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            with self._around(name):
                execute(module)

        loader.exec_module = exec_module
