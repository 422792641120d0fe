"""Reads the user's own modules, from files or a notebook, and follows their imports."""

import sys
import tokenize
from pathlib import Path
from types import FrameType, ModuleType

from convoyfl import limits
from convoyfl.bundle.driver import Script
from convoyfl.bundle.imports import imports_in
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.notebook import Notebook
from convoyfl.bundle.toplevel import TopLevel
from convoyfl.bundle.uses import FlowCode, Uses
from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import Module


class Sources:
    """The modules that will travel, by their names in this process. `add` makes them more.

    `uses` must be complete beforehand, since it decides which functions' imports count.
    """

    def __init__(
        self, flow: FlowCode, finder: ModuleFinder, uses: Uses, notebook: Notebook | None
    ) -> None:
        self.top_levels: dict[str, TopLevel] = {}
        self.installed_imports: set[str] = set()  # those that the source may import
        self.needed_packages: set[str] = set()  # those without which it cannot be imported
        self._modules: dict[str, Module] = {}
        self._flow = flow
        self._flow_module = flow.flow_class.__module__
        self._finder = finder
        self._uses = uses
        self._notebook = notebook

    def add(self, name: str, certain: bool) -> None:
        """Add a module and all that it imports. Of an installed one, only the name is noted.

        `certain` says that a node will have to import it, whichever branches its code takes.
        """
        if not self._finder.is_own(name):
            self._note_installed(name, certain)
            return
        if name in self.top_levels:
            return
        found = self._from_notebook(name) if is_interactive(name) else self._from_file(name)
        if found is None:
            return
        module, top_level = found
        self._modules[name] = module
        self.top_levels[name] = top_level
        parent = module.name.rpartition(".")[0]
        if parent:
            self.add(parent, certain=True)
        package = module.name if module.is_package else parent
        for each in imports_in(top_level.kept, package, self._first_lines_in_use(name)):
            if each.module != "__main__":
                self.add(each.module, each.certain and certain)

    def modules(self) -> list[Module]:
        """In an order that does not depend on the imports, as they are hashed."""
        return sorted(self._modules.values(), key=lambda module: module.name)

    def filename(self, name: str) -> str:
        return self._modules[name].filename

    def name_on_nodes(self, name: str) -> str | None:
        """The name by which nodes import an own module. None for an installed one.

        Only the script's name changes, because a worker has a `__main__` of its own.
        """
        if not self._finder.is_own(name):
            return None
        if name != "__main__":
            return name
        if name != self._flow_module:
            return SCRIPT_MODULE
        # After `python -m`, the script has a real name, which its relative imports need.
        spec = getattr(sys.modules[name], "__spec__", None)
        return spec.name if spec and not is_interactive(name) else FLOW_MODULE

    def _note_installed(self, name: str, certain: bool) -> None:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package == "convoyfl":
            return
        if certain:
            self.needed_packages.add(package)
        # In `from package import name`, the name need not be a module at all.
        is_module = certain or name in sys.modules
        self.installed_imports.add(name if is_module else package)

    def _first_lines_in_use(self, name: str) -> set[int] | None:
        """Where the functions in use begin. None if no live function has this source's lines."""
        if name not in sys.modules or is_interactive(name):
            return None
        return {function.__code__.co_firstlineno for function in self._uses.functions_of(name)}

    def _from_notebook(self, name: str) -> tuple[Module, TopLevel]:
        notebook = self._notebook
        if notebook is None:
            raise FlowError(
                "The flow is not defined in a file that can be sent. In a notebook, give "
                "notebook_path= to the runtime; otherwise put the flow in a .py file."
            )
        filename = str(notebook.path)
        top_level = TopLevel(notebook.source, filename, self._script(name), notebook.unexported)
        name_on_nodes = self.name_on_nodes(name) or name
        return Module(name_on_nodes, filename, top_level.source, cells=notebook.cells), top_level

    def _from_file(self, name: str) -> tuple[Module, TopLevel] | None:
        """None if there is no Python source, as for a namespace package or an imported function."""
        spec = self._finder.spec(name)
        if spec is None or not (spec.origin or "").endswith(".py"):
            if name == self._flow_module:
                raise FlowError(
                    f"The source of {name}, which defines the flow, cannot be found. Import the "
                    "flow from a .py file, so that its module is in sys.modules."
                )
            return None
        filename = str(spec.origin)
        if Path(filename).stat().st_size > limits.SOURCE_BYTES:
            raise FlowError(f"{filename} is over the limit of 16 MiB for a flow's source.")
        with tokenize.open(filename) as file:
            top_level = TopLevel(file.read(), filename, self._script(name))
        name_on_nodes = self.name_on_nodes(name) or name
        is_package = filename.endswith("__init__.py")
        return Module(name_on_nodes, filename, top_level.source, is_package), top_level

    def _script(self, name: str) -> Script | None:
        """Only the flow's module and `__main__` are searched for a driver."""
        if name not in (self._flow_module, "__main__"):
            return None
        live = sys.modules.get(name)
        flows = self._flow.flows_in(live) if live else {}
        # A kernel's line numbers are those of one cell, and say nothing about the joined cells.
        running_line = _running_line(live) if live and flows and not is_interactive(name) else None
        return Script(flows, self._uses.top_level_names(), running_line, name == "__main__")


def is_interactive(name: str) -> bool:
    """Whether this is a `__main__` without a file, as in a notebook or at the prompt."""
    filename = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" and not (filename.endswith(".py") and Path(filename).is_file())


def _running_line(module: ModuleType) -> int | None:
    """The line that the module's top level has got to, if it is what started this run."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame:
            if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>":
                return frame.f_lineno
            frame = frame.f_back
    return None
