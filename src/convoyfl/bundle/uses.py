"""Which names a step uses, as its compiled code shows without being run.

The answer is generous: a name counts if the code mentions it, in whichever branch. It has two
rings, and the outer is built on the inner.

A step's *own code* is the step, the flow's methods that it names, and the functions of the same
module that it names. This ring says which steps may follow, and which of the constructor's
underscore attributes a site is given. Flows keep secrets in those, so a name in some class or
module further away, where `self._key` is another object's key, must not count.

`Uses` goes on from there through all the user's modules. That ring says what must travel, where
too little would leave a node with a wrong value.
"""

import dis
import enum
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType

from convoyfl.codec.code import functions_in, nested_code

# A module's name, and `name` or `Class.attribute` within it.
Global = tuple[str, str]

_COMPUTES_NAMES = {"getattr", "attrgetter", "vars", "__dict__"}
_FINDS_MODULES = {"import_module", "__import__", "modules"}
_MAKES_FLOWS = {"__init__", "__new__", "__init_subclass__"}
_LARGEST_REGISTRY = 1000  # a larger container is data, and is not searched for code


def identifiers(code: CodeType) -> set[str]:
    """The globals, attributes and imported names in some code and in the functions inside it."""
    return {name for each in nested_code(code) for name in each.co_names}


def names(code: CodeType) -> set[str]:
    """The identifiers, and also the strings, which `getattr` can make names of."""
    constants = (constant for each in nested_code(code) for constant in each.co_consts)
    return identifiers(code) | {each for each in constants if isinstance(each, str)}


def imported_modules(code: CodeType) -> list[str]:
    """The modules that `import` statements in some code name."""
    return _arguments(code, "IMPORT_NAME")


def global_names(code: CodeType) -> list[str]:
    """The globals that some code, or a function inside it, reads."""
    return _arguments(code, "LOAD_GLOBAL", "LOAD_NAME")


def _handed_on(code: CodeType) -> set[str]:
    """The names whose values are used whole, and not just for a member that is written out."""
    found = set()
    for each in nested_code(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for step, following in itertools.pairwise(steps):
            names_member = following.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
            is_whole = not names_member or following.argval == "__dict__"
            if is_whole and step.opname.startswith("LOAD_") and isinstance(step.argval, str):
                found.add(step.argval)
    return found


def _arguments(code: CodeType, *operations: str) -> list[str]:
    return [
        instruction.argval
        for each in nested_code(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname in operations
    ]


@dataclass(frozen=True)
class FlowCode:
    """A flow's class, read for what each step's own code names. `analysis.code_of` makes one."""

    flow_class: type
    base: type  # `FLSpec`, which lies in a layer above this one
    steps: Collection[str]

    def functions_of(self, step: str) -> list[FunctionType]:
        """The step's own code. Another step that it names is no part of that."""
        found = list(self._methods(step))
        for function in found:  # the list grows as it is read
            for name in sorted(names(function.__code__)):
                more = [] if name in self.steps else list(self._methods(name))
                value = function.__globals__.get(name)
                if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                    more.append(value)
                found += [each for each in more if each not in found]
        return found

    def names_of(self, step: str) -> set[str]:
        """Every identifier and string in the step's own code."""
        return {name for function in self.functions_of(step) for name in names(function.__code__)}

    def steps_named_by(self, step: str) -> list[str]:
        """The steps that may come next."""
        return sorted(self.names_of(step).intersection(self.steps))

    def flows_in(self, module: ModuleType) -> dict[str, type]:
        """The flow classes that a module holds, this one or any other, by their names there."""
        return {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, self.base)
        }

    def _methods(self, name: str) -> Iterator[FunctionType]:
        """The method of that name, and those that it overrides as long as each calls `super`."""
        for owner in self.flow_class.__mro__:
            if owner is not self.base and name in vars(owner):
                found = list(functions_in(vars(owner)[name]))
                yield from found
                if not any("super" in names(function.__code__) for function in found):
                    return


class Uses:
    """All that the steps may reach in the user's own modules, found through the live objects.

    A function leads to the globals that it reads, to the members of own modules that it names, and
    to the functions in its closure. A class, or an instance, leads to all its methods. Only the
    flow's class does not: its constructor, for one, runs on no node.

    Call `widen` last, for what is reached in less direct ways.
    """

    def __init__(self, flow: FlowCode, is_own: Callable[[str], bool]) -> None:
        self.globals: dict[Global, object] = {}
        self.guessed: dict[Global, object] = {}  # data that may be read under a computed name
        self.indirect: set[Global] = set()  # the globals that only `widen` has found
        self._flow = flow
        self._is_own = is_own
        self._direct: int | None = None  # how many functions were found before `widen`
        self._searched: dict[int, object] = {}
        self._functions: list[FunctionType] = []
        self._classes = [each for each in flow.flow_class.__mro__ if is_own(each.__module__)]
        self._names: set[str] = set()
        for step in flow.steps:
            self.follow(flow.functions_of(step))

    def follow(self, values: Iterable[object]) -> None:
        """Add these objects, and all that they lead to."""
        for value in values:
            if isinstance(value, type):
                self._follow_class(value)
            elif isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                self.follow(item for item in items if callable(item))
            else:
                self._follow_class(type(value))
                for function in functions_in(value):
                    self._follow_function(function)

    def widen(self, whole_modules: Iterable[str] = ()) -> None:
        """Add what is reached through a string, or through an object that is handed on.

        Of `whole_modules`, steps may use any member.
        """
        self._direct = len(self._functions)
        direct = set(self.globals)
        for name in filter(sys.modules.__contains__, whole_modules):
            self._follow_module(sys.modules[name], set(vars(sys.modules[name])))
        known = None
        while known != (known := (len(self._functions), len(self.globals))):
            self._follow_flow_methods()
            for function in list(self._functions):
                self._follow_indirect(function)
            for value in [*self.globals.values(), *self.class_attributes().values()]:
                self._search(value)
        self.indirect = {*self.globals, *self.guessed} - direct

    def functions_of(self, module: str, only_direct: bool = False) -> list[FunctionType]:
        """The functions and methods in use that a module defines."""
        functions = self._functions[: self._direct if only_direct else None]
        return [each for each in functions if _module_of(each) == module]

    def names_in(self, module: str) -> set[str]:
        """Like `top_level_names`, for one module."""
        qualified = [each.__code__.co_qualname for each in self.functions_of(module)]
        qualified += [each.__qualname__ for each in self._classes if each.__module__ == module]
        qualified += [name for owner, name in self.globals if owner == module]
        return {each.partition(".")[0] for each in qualified}

    def top_level_names(self) -> set[str]:
        """The globals in use, and the top-level definitions that hold the code in use."""
        qualified = [each.__qualname__ for each in self._functions]
        qualified += [each.__qualname__ for each in self._classes]
        return {name for _, name in self.globals} | {each.partition(".")[0] for each in qualified}

    def class_attributes(self) -> dict[Global, object]:
        """The data of top-level classes in use, under a name that some function in use mentions."""
        found: dict[Global, object] = {}
        for owner in self._classes:
            if "." in owner.__qualname__ or issubclass(owner, enum.Enum):
                continue
            for name, value in vars(owner).items():
                is_data = not name.startswith("__") and not hasattr(value, "__get__")
                if name in self._names and is_data:
                    found[owner.__module__, f"{owner.__name__}.{name}"] = value
        return found

    def _follow_flow_methods(self) -> None:
        """Any code that is handed the flow may call them, and Python calls the special ones."""
        for owner in self._flow.flow_class.__mro__:
            for name, member in vars(owner).items() if self._is_own(owner.__module__) else ():
                may_be_called = name in self._names or name.startswith("__")
                if may_be_called and name not in _MAKES_FLOWS and name not in self._flow.steps:
                    self.follow(functions_in(member))

    def _follow_indirect(self, function: FunctionType) -> None:
        code = function.__code__
        mentioned = names(code)
        home = sys.modules.get(_module_of(function))
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._search(value)
        if home and mentioned & {"globals", "eval"}:
            self._follow_module(home, mentioned)
            self._guess(home)
        handed_on = _handed_on(code)
        for module in self._modules_held_by(function):
            self._follow_module(module, mentioned)
            aliases = {name for name, value in function.__globals__.items() if value is module}
            if handed_on & {*aliases, module.__name__.rpartition(".")[2]}:
                self._follow_whoever_gets(module)

    def _modules_held_by(self, function: FunctionType) -> list[ModuleType]:
        """The own modules that it reads as globals, imports or looks up, and those within them."""
        code = function.__code__
        mentioned = sorted(names(code))
        spelt = mentioned if _FINDS_MODULES.intersection(mentioned) else imported_modules(code)
        package = function.__globals__.get("__package__") or ""
        while package:  # the import may be relative
            spelt = [*spelt, *(f"{package}.{name}".rstrip(".") for name in imported_modules(code))]
            package = package.rpartition(".")[0]
        values = [function.__globals__.get(name) for name in global_names(code)]
        values += [sys.modules.get(name) for name in spelt if name != "__main__"]
        found: list[ModuleType] = []
        for value in values:  # the list grows as it is read
            if (
                isinstance(value, ModuleType)
                and value not in found
                and self._is_own(value.__name__)
            ):
                found.append(value)
                values += map(vars(value).get, mentioned)
        return found

    def _follow_whoever_gets(self, module: ModuleType) -> None:
        """A module that is handed on may be read by any function in use."""
        self._follow_module(module, self._names.intersection(vars(module)))
        if self._names & _COMPUTES_NAMES:
            self._guess(module)

    def _guess(self, module: ModuleType) -> None:
        for name, value in vars(module).items():
            is_code = callable(value) or isinstance(value, ModuleType)
            if not is_code and not name.startswith("__") and self._is_own(module.__name__):
                self.guessed[module.__name__, name] = value

    def _search(self, value: object) -> None:
        """Follow the code that lies inside containers and the user's own objects."""
        pending = [value]
        for each in pending:  # the list grows as it is read
            if not gc.is_tracked(each) or id(each) in self._searched:
                continue
            self._searched[id(each)] = each
            inner: Collection[object] = ()
            if isinstance(each, dict | list | tuple | set):
                inner = each.values() if isinstance(each, dict) else each
            elif isinstance(each, functools.partial):
                inner = [each.func, *each.args, *each.keywords.values()]
            elif isinstance(each, ModuleType):
                if each is not value:
                    self._follow_whoever_gets(each)
            else:
                self.follow([each])
                if not isinstance(each, type) and self._is_own(type(each).__module__):
                    inner = getattr(each, "__dict__", {}).values()
            if len(inner) <= _LARGEST_REGISTRY:
                pending += inner

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and self._is_own(base.__module__):
                self._classes.append(base)
                self.follow(list(vars(base).values()))

    def _follow_function(self, function: FunctionType) -> None:
        module = _module_of(function)
        if function in self._functions or not self._is_own(module):
            return
        self._functions.append(function)
        code = function.__code__
        self._names |= names(code)
        mentioned = identifiers(code)
        for name in global_names(code):
            self._follow_global(module, function.__globals__, name, mentioned)
        for name in imported_modules(code):
            if name in sys.modules:
                self._follow_module(sys.modules[name], mentioned)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                if callable(cell.cell_contents):
                    self.follow([cell.cell_contents])

    def _follow_global(
        self, module: str, namespace: dict[str, object], name: str, mentioned: set[str]
    ) -> None:
        # A name that is no identifier is not from the source: pytest adds such names to `assert`.
        if name not in namespace or name.startswith("__") or not name.isidentifier():
            return
        value = namespace[name]
        is_new = (module, name) not in self.globals
        self.globals[module, name] = value
        if isinstance(value, ModuleType):
            self._follow_module(value, mentioned)
        elif is_new:
            self.follow([value])

    def _follow_module(self, module: ModuleType, mentioned: set[str]) -> None:
        """A function that holds a module may read any member of it whose name it mentions."""
        if self._is_own(module.__name__):
            for name in sorted(mentioned):
                # Each name is followed once on a path, since modules may hold each other.
                self._follow_global(module.__name__, vars(module), name, mentioned - {name})


def _module_of(function: FunctionType) -> str:
    """Not `__module__`, which a decorator copies from the function that it wraps."""
    return str(function.__globals__.get("__name__", ""))
