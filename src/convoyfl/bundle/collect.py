"""Gathers what must travel with a flow: its source, and the values set from outside it."""

import ast
import inspect
import sys
import tokenize
from collections.abc import Collection, Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

from convoyfl import limits
from convoyfl.bundle.modules import ModuleFinder, imports_in, requirement_for
from convoyfl.bundle.notebook import Notebook
from convoyfl.bundle.plain import comparable, expression_or_none
from convoyfl.bundle.reads import Reads
from convoyfl.bundle.toplevel import NOT_CONSTANT, TopLevel
from convoyfl.codec.grammar import FLOW_MODULE, SCRIPT_MODULE
from convoyfl.codec.walk import is_mutable_type
from convoyfl.errors import FlowError
from convoyfl.protocol.messages import Bundle, Module, encode
from convoyfl.text import size


class Collector:
    def __init__(self, flow_class: type, notebook_path: Path | None, finder: ModuleFinder) -> None:
        self._flow_class = flow_class
        self._main = flow_class.__module__
        self._notebook = Notebook.read(notebook_path) if notebook_path else None
        self._finder = finder
        self._reads = Reads(finder.is_own, flow_class)
        self._tops: dict[str, TopLevel] = {}
        self._modules: dict[str, Module] = {}
        self._imports: set[str] = set()
        self._needs: set[str] = set()

    def collect(
        self, step_functions: Iterable[FunctionType], in_state: Collection[Any], wants: list[str]
    ) -> Bundle:
        """`in_state` has the classes and functions that the flow's attributes name."""
        flow_class = self._flow_class
        if "<locals>" in flow_class.__qualname__:
            raise FlowError(
                f"{flow_class.__name__} is defined inside a function, where other nodes cannot "
                "find it. Move the class to the top level of its file."
            )
        if self._main not in sys.modules:
            raise FlowError(
                f"The module {self._main}, which defines the flow, is not in sys.modules, so its "
                "source cannot be found. Import it in the ordinary way, or put it there."
            )
        self._reads.follow([*step_functions, *in_state])
        self._add(self._main, certain=True)
        if self._notebook and self._is_interactive("__main__"):
            live = [f for f in self._reads.functions if f.__globals__["__name__"] == "__main__"]
            self._notebook.check_saved(live)
        for value in [flow_class, *in_state]:
            module = getattr(value, "__module__", None) or "builtins"
            self._add(module, certain=True)
            name = getattr(value, "__qualname__", "").partition(".")[0]
            if module in self._tops and not self._binds(module, name):
                raise self._unavailable(module, name, value)
        values, computed = self._values()
        bundle = Bundle(
            modules=sorted(self._modules.values(), key=lambda module: module.name),
            main=self._spell(self._main) or self._main,
            flow_class=flow_class.__qualname__,
            imports=sorted(self._imports),
            needs={package: requirement_for(package) for package in sorted(self._needs)},
            requirements=[*(self._notebook.requirements if self._notebook else []), *wants],
            values=values,
            numbers=computed,
        )
        if (total := len(encode(bundle))) > limits.SOURCE_BYTES:
            raise FlowError(
                f"The flow's source and globals come to {size(total)}, and the limit is 16 MiB. "
                "Keep data in private attributes or flow attributes."
            )
        return bundle

    def _spell(self, module: str) -> str | None:
        if not self._finder.is_own(module):
            return None
        if module != "__main__":
            return module
        if module != self._main:
            return SCRIPT_MODULE
        spec = getattr(sys.modules[module], "__spec__", None)  # there after `python -m`
        return spec.name if spec and not self._is_interactive(module) else FLOW_MODULE

    def _is_interactive(self, name: str) -> bool:
        filename = getattr(sys.modules.get(name), "__file__", None) or ""
        return name == "__main__" and not (filename.endswith(".py") and Path(filename).is_file())

    def _add(self, name: str, certain: bool) -> None:
        package = name.partition(".")[0]
        if not self._finder.is_own(name):
            if package not in sys.stdlib_module_names and package != "convoyfl":
                self._needs |= {package} if certain else set()
                self._imports |= {name} if name in sys.modules or certain else {package}
            return
        if name in self._tops or (found := self._read(name)) is None:
            return
        module, top = found
        self._tops[name], self._modules[name] = top, module
        if parent := module.name.rpartition(".")[0]:
            self._add(parent, certain=True)
        used = {
            function.__code__.co_firstlineno
            for function in self._reads.functions
            if function.__globals__["__name__"] == name
        }
        # Without live functions to go by, any function may be one that the steps use.
        blind = name not in sys.modules or self._is_interactive(name)
        lines = range(sys.maxsize) if blind else used
        for each in imports_in(top.kept, module.name if module.is_package else parent, lines):
            if each.module != "__main__":
                self._add(each.module, each.certain and certain)

    def _read(self, name: str) -> tuple[Module, TopLevel] | None:
        live, shipped = sys.modules.get(name), self._spell(name) or name
        flows, needed = None, self._reads.top_level_names()
        if name in (self._main, "__main__"):
            base = next(b for b in self._flow_class.__mro__ if b.__name__ == "FLSpec")
            members = vars(live).items() if live else ()
            flows = [k for k, v in members if isinstance(v, type) and issubclass(v, base)]
        if self._is_interactive(name):
            notebook = self._notebook
            if notebook is None:
                raise FlowError(
                    "The flow is not defined in a file that can be sent. In a notebook, give "
                    "notebook_path= to the runtime; otherwise put the flow in a .py file."
                )
            filename = str(notebook.path)
            top = TopLevel(
                notebook.source,
                filename,
                flows,
                None,
                notebook.unexported,
                is_script=True,
                needed=needed,
            )
            return Module(shipped, filename, top.source, cells=notebook.cells), top
        spec = self._finder.spec(name)
        if spec is None or not (spec.origin or "").endswith(".py"):
            if name == self._main:
                raise FlowError(
                    f"The source of {name}, which defines the flow, cannot be found. Import the "
                    "flow from a .py file, so that its module is in sys.modules."
                )
            return None
        filename = str(spec.origin)
        if Path(filename).stat().st_size > limits.SOURCE_BYTES:
            raise FlowError(f"{filename} is over the limit of 16 MiB for a flow's source.")
        with tokenize.open(filename) as file:
            line = _running_line(live) if flows else None
            top = TopLevel(
                file.read(), filename, flows, line, is_script=name == "__main__", needed=needed
            )
        return Module(shipped, filename, top.source, filename.endswith("__init__.py")), top

    def _binds(self, module: str, name: str) -> bool:
        top = self._tops[module]
        return name in top.bound or (top.has_star_import and name not in top.rebound_outside)

    def _values(self) -> tuple[dict[str, str], dict[str, str]]:
        """What must be sent, and what nodes compute themselves and should compare with ours."""
        values, computed = dict[str, str](), dict[str, str]()
        for (module, name), value in sorted(self._globals_needed().items()):
            top, key = self._tops[module], f"{self._spell(module)}:{name}"
            text = expression_or_none(value, self._spell)
            constant = top.constant(name, _namespace(module))
            if "." in name:
                bound = name in top.bound or _in_class_body(top, name)
            else:
                bound = self._binds(module, name)
            expected = (
                None if constant is NOT_CONSTANT else expression_or_none(constant, self._spell)
            )
            if expected is not None:
                outside = text != expected
            elif text is not None:
                outside = not bound or name in top.changed_outside
            elif inspect.ismodule(value) or hasattr(value, "__qualname__"):
                outside = not bound and "." not in name
            else:
                outside = name in top.changed_by_driver or (not bound and "." not in name)
            if not outside:
                computed |= {key: mark} if expected is None and (mark := comparable(value)) else {}
            elif text is not None:
                values[key] = text
            elif name in top.changed_outside or expected not in (
                "None",
                "[]",
                "{}",
            ):  # else a cache
                raise self._unavailable(module, name, value)
        return values, computed

    def _globals_needed(self) -> dict[tuple[str, str], Any]:
        needed = self._reads.globals | self._reads.class_attributes()
        # An object that was imported from another module is judged where it was made, too.
        shared = {id(value) for value in needed.values() if is_mutable_type(type(value))}
        for module, top in self._tops.items():
            missing = (top.read_at_import() & top.rebound_outside) - top.bound
            for name, value in _namespace(module).items():
                if name in missing or (name in top.bound and id(value) in shared):
                    needed[module, name] = value
        return {key: value for key, value in needed.items() if key[0] in self._tops}

    def _unavailable(self, module: str, name: str, value: Any) -> FlowError:
        source = self._modules[module]
        if source.cells or self._is_interactive(module):
            cause = "no exported cell defines it apart from the runtime and the run"
            cure = "Define it in a cell that starts with `#| export` and save the notebook"
        else:
            cause = "it is set by the code that starts the run, which other nodes do not execute"
            cure = "Define or import it at the top level, above any `__main__` guard"
        return FlowError(
            f"{source.filename}: the flow needs {name!r}, but {cause}, and a "
            f"{type(value).__name__} is not plain data that could be sent instead. {cure}, or "
            "make it a flow attribute or a private attribute."
        )


def _namespace(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def _in_class_body(top: TopLevel, name: str) -> bool:
    owner, _, attribute = name.partition(".")
    return any(
        isinstance(node, ast.Name) and node.id == attribute and isinstance(node.ctx, ast.Store)
        for statement in top.kept
        for kind in ast.walk(statement)
        if isinstance(kind, ast.ClassDef) and kind.name == owner
        for node in ast.walk(kind)
    )


def _running_line(module: object) -> int | None:
    """The line that the module's top level has got to, if it is what started this run."""
    for frame in sys._current_frames().values():
        each: Any = frame
        while each:
            if each.f_globals is vars(module) and each.f_code.co_name == "<module>":
                return int(each.f_lineno)
            each = each.f_back
    return None
