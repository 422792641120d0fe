"""Which modules are the user's or the operator's own, and what a run calls them."""

import sys
from types import ModuleType

from convoyfl.bundle.modules import ModuleFinder
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.recovery.kinds.code import globals_of

_NEVER_OWN = sys.stdlib_module_names | {"__main__", "sitecustomize", "usercustomize", ""}


class OwnModules:
    """`loader` names the private attributes' source, which is the operator's even if installed."""

    def __init__(self, vocabulary: Vocabulary, loader: str) -> None:
        self._loader_package = loader.partition(".")[0]
        self._vocabulary = vocabulary
        self._finder = ModuleFinder()
        self._taken: set[str] = set()

    def is_shipped(self, name: str) -> bool:
        """Whether it came with the flow, and so may change when the run is resumed."""
        return self._vocabulary.is_own(name)

    def is_own(self, name: str) -> bool:
        package = name.partition(".")[0]
        is_loader = package == self._loader_package and package not in _NEVER_OWN
        return is_loader or self.is_shipped(name) or self._folder_of(package) is not None

    def operators_folder(self, name: str) -> str | None:
        """Where a module lies that is neither installed nor shipped."""
        return None if self.is_shipped(name) else self._folder_of(name.partition(".")[0])

    def _folder_of(self, package: str) -> str | None:
        if package in _NEVER_OWN:
            return None
        try:
            return self._finder.folder_of(package)
        except (ImportError, ValueError):  # something has put a stand-in among the modules
            return None

    def take_new(self) -> dict[str, ModuleType]:
        """Those imported since the last call, under names that a renamed flow keeps."""
        names = [name for name in list(sys.modules) if name not in self._taken]
        self._taken.update(names)
        return {
            self._vocabulary.spell(name): sys.modules[name]
            for name in names
            if self.is_own(name) and globals_of(sys.modules[name]).get("__name__") == name
        }
