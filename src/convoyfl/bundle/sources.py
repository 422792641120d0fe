"""Reads the user's own modules, from files or a notebook, and follows their imports."""

import ast
import inspect
import sys
import tokenize
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType

from convoyfl import limits
from convoyfl.bundle import kernel
from convoyfl.bundle.assignments import Assignments
from convoyfl.bundle.driver import Script
from convoyfl.bundle.effects import Effects
from convoyfl.bundle.imports import imports_in
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.notebook import Notebook
from convoyfl.bundle.plain import expression_or_none
from convoyfl.bundle.selection import Selection
from convoyfl.bundle.syntax import DEFINITIONS, FUNCTIONS, Function, written
from convoyfl.bundle.toplevel import TopLevel
from convoyfl.bundle.uses import FlowCode, Uses
from convoyfl.codec import libraries
from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import KERNEL, Module


class Sources:
    """The modules that will travel, by their names in this process. `add` makes them more.

    `uses` must be complete beforehand, since it decides which functions' imports count. In the
    modules that are named in `whole`, all do.
    """

    def __init__(
        self,
        flow: FlowCode,
        finder: ModuleFinder,
        uses: Uses,
        notebook: Notebook | None,
        whole: Collection[str] = (),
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
        self._whole = whole
        self._not_chosen: list[ast.stmt] = []  # what a kernel has run besides its module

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
        for each in imports_in(top_level.kept, package, self._first_lines(name, only_direct=True)):
            if each.module != "__main__":
                self.add(each.module, each.certain and certain)
        # An installed module that state may name must be one that the steps plainly lead to.
        for each in imports_in(top_level.kept, package, self._first_lines(name, only_direct=False)):
            if each.module != "__main__" and self._finder.is_own(each.module):
                self.add(each.module, certain=False)

    def modules(self) -> list[Module]:
        """In an order that does not depend on the imports, as they are hashed."""
        return sorted(self._modules.values(), key=lambda module: module.name)

    def filename(self, name: str) -> str:
        return self._modules[name].filename

    def roots(self) -> list[Path]:
        """The folders from which the modules were imported, the flow's first."""
        found = []
        for name in sorted(self._modules, key=lambda name: (name != self._flow_module, name)):
            module = self._modules[name]
            depth = module.name.count(".") + module.is_package
            found.append(Path(module.filename).absolute().parents[depth])
        return list(dict.fromkeys(found))

    def nodes_in_use(self, name: str) -> Iterator[ast.AST]:
        """The syntax of a module that nodes may run: all but the functions that nothing uses."""
        in_use = self._functions_in_use(name)
        pending: list[ast.AST] = list(self.top_levels[name].kept)
        for node in pending:  # the list grows as it is read
            if in_use is None or not isinstance(node, FUNCTIONS):
                yield node
                pending += ast.iter_child_nodes(node)
            elif node.name in in_use:
                yield from ast.walk(node)

    def assignments(self) -> Assignments:
        """What the code that nodes do not run sets in other modules."""
        found = Assignments(self._finder.is_own)
        for name, top_level in self.top_levels.items():
            if (in_use := self._functions_in_use(name)) is not None:
                nodes = (node for each in top_level.kept for node in _outer_functions(each))
                unused = [each for each in nodes if each.name not in in_use]
                found.read([*top_level.dropped, *unused], _namespace(name))
        # The modules that are starting the run need not be among those that travel.
        for name in {frame.f_globals.get("__name__") or "" for frame in _frames()} | {"__main__"}:
            if is_interactive(name):
                if kernel.is_running() and not (self._notebook or name in self.top_levels):
                    found.read(kernel.statements_run(kernel.history(None)), _namespace(name))
            elif name in sys.modules and name not in self.top_levels and self._finder.is_own(name):
                with suppress(OSError, TypeError, SyntaxError):  # it has no source, or a new one
                    source = inspect.getsource(sys.modules[name])
                    found.read(ast.parse(source).body, _namespace(name))
        found.read(self._not_chosen, _namespace("__main__"))
        return found

    def assignments_at_import(self) -> Assignments:
        """What nodes set from afar for themselves, as they import the modules."""
        found = Assignments(self._finder.is_own)
        for name, top_level in self.top_levels.items():
            run = [each for each in top_level.kept if not isinstance(each, DEFINITIONS)]
            found.read(run, _namespace(name))
        return found

    def effects(self, name: str) -> Effects:
        return Effects(_namespace(name), self._finder.is_own)

    def draws(self, module: str, name: str) -> bool:
        """Whether a statement that is left out gave the global its value by a random draw."""
        left_out = [*self.top_levels[module].dropped, *self._not_chosen]
        makers = [
            each for each in left_out if isinstance(each, ast.Assign) and name in written(each)
        ]
        return any(each.kind == "draws" for s in makers[-1:] for each in self.effects(module).of(s))

    def as_source(self, value: object) -> str | None:
        """An expression from which a node makes the value again. None if it is not plain data."""
        for adapter in libraries.of_type(type(value)):
            if found := adapter.source_of_tensor(value):
                module, _, function = found[0].rpartition(".")
                array = self.as_source(found[1])
                return array and f"module({module!r}).{function}({array})"
        return expression_or_none(value, self.name_on_nodes)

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

    def _first_lines(self, name: str, only_direct: bool) -> set[int] | None:
        """Where the functions in use begin. None if all count, or none has these lines."""
        if name not in sys.modules or name in self._whole or is_interactive(name):
            return None
        return {each.__code__.co_firstlineno for each in self._uses.functions_of(name, only_direct)}

    def _functions_in_use(self, name: str) -> set[str] | None:
        """The names of those that steps or the import may call. None if any may be."""
        if name not in sys.modules or name in self._whole:
            return None
        live = {function.__code__.co_name for function in self._uses.functions_of(name)}
        return live | self.top_levels[name].called

    def _can_send(self, module: str, name: str) -> bool:
        namespace = _namespace(module)
        return name in namespace and self.as_source(namespace[name]) is not None

    def _from_kernel(self, name: str) -> tuple[Module, TopLevel]:
        if not kernel.is_running():
            raise FlowError(
                "The flow is not defined in a file that can be sent, nor in IPython or a Jupyter "
                "notebook. Put it in a .py file."
            )
        cells = kernel.history(_running_line(sys.modules[name]))
        statements = kernel.statements_run(cells)
        can_send = partial(self._can_send, name)
        selection = Selection(statements, _namespace(name), self.effects(name), can_send)
        selection.choose(self._uses.names_in(name))
        self._not_chosen = [each for each in statements if each not in selection.chosen]
        source, starts = kernel.joined(cells, selection.chosen)
        top_level = TopLevel(source, KERNEL, self._script(name), given=selection.by_value)
        return Module(
            self.name_on_nodes(name) or name, KERNEL, top_level.source, cells=starts
        ), top_level

    def _from_notebook(self, name: str) -> tuple[Module, TopLevel]:
        notebook = self._notebook
        if notebook is None:
            return self._from_kernel(name)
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
        needed = self._uses.top_level_names()
        can_send = partial(self._can_send, name)
        return Script(flows, needed, running_line, name == "__main__", self.effects(name), can_send)


def is_interactive(name: str) -> bool:
    """Whether this is a `__main__` without a file, as in a notebook or at the prompt."""
    filename = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" and not (filename.endswith(".py") and Path(filename).is_file())


def _running_line(module: ModuleType) -> int | None:
    """The line that the module's top level has got to, if it is what started this run."""
    for frame in _frames():
        if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>":
            return frame.f_lineno
    return None


def _frames() -> Iterator[FrameType]:
    """Of every thread, each from the innermost outwards."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame:
            yield frame
            frame = frame.f_back


def _outer_functions(node: ast.AST) -> Iterator[Function]:
    """The functions and methods that lie in no other function."""
    if isinstance(node, FUNCTIONS):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _outer_functions(child)


def _namespace(module: str) -> dict[str, object]:
    return vars(sys.modules[module]) if module in sys.modules else {}
