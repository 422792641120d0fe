"""Gets the user's code to the actors: modules as source, and what cannot be imported by value."""

import sys
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType

from convoyfl.bundle import collect, uses
from convoyfl.bundle.collect import NO_EXTRAS, Extras, OwnModules
from convoyfl.bundle.load import get_globals
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.flow.analysis import code_of
from convoyfl.local.ray.parcels import Parcel, Wrapper

Code = type | FunctionType | ModuleType | CodeType


@dataclass
class Lesson:
    """What an actor must learn, in this order, before it can open a parcel."""

    source: OwnModules | None = None
    classes: Parcel | None = None  # opens as a dict from numbers to classes
    values: Parcel | None = None  # opens as a dict from "module:name" to what the user set there


@dataclass
class Taught:
    """What a runtime's actors have been given in any run."""

    classes: dict[int, type] = field(default_factory=dict)  # each one's number is its `id` here
    globals: set[str] = field(default_factory=set)  # the "module:name" of each outside value


class Courier:
    """Wraps one run's objects, and notes in `lessons` the code that they turn out to need."""

    def __init__(self, flow_class: type, taught: Taught, extras: Extras = NO_EXTRAS) -> None:
        self.lessons: list[Lesson] = []
        self.numbers: dict[int, int] = {}  # of the classes sent by value in this run, by `id`
        self._flow = code_of(flow_class)
        self._taught = taught
        self._extras = extras
        self._finder = ModuleFinder(extras.modules)
        self._definitions: dict[int, type | FunctionType] = {}  # the user's, met in any parcel
        self._modules: set[str] = set()  # the user's, which an actor must be able to import

    def wrap(self, value: object) -> Parcel:
        """A parcel that an actor can open once it has learnt all the lessons so far."""
        known_before = len(self._modules), len(self._definitions)
        watcher = _Watcher(self.numbers)
        parcel = watcher.wrap(value)
        for each in watcher.code:
            self._note(each)

        lesson = Lesson()
        classes = {id(c): c for c in watcher.code if isinstance(c, type) and _goes_by_value(c)}
        if classes:
            # They go ahead on their own, so that this and later parcels can name them by number.
            self._taught.classes |= classes
            lesson.classes = Wrapper(self.numbers).wrap(classes)
            self.numbers |= {number: number for number in classes}
            parcel = Wrapper(self.numbers).wrap(value)
        has_source = self._modules or self._extras.modules
        if has_source and known_before != (len(self._modules), len(self._definitions)):
            lesson.source = collect.own_modules(
                self._flow,
                self._finder,
                sorted(self._modules),
                self._definitions.values(),
                self._extras,
            )
            # Those of earlier runs go too: the actors hold them, and the user may have reset them.
            self._taught.globals.update(lesson.source.values)
            lesson.values = Wrapper(self.numbers).wrap(get_globals(self._taught.globals))
        if lesson.source or lesson.classes:
            self.lessons.append(lesson)
        return parcel

    def _note(self, code: Code) -> None:
        if isinstance(code, type | FunctionType) and self._finder.is_own(code.__module__ or ""):
            # Each round may make a new closure from the same code, which needs nothing new.
            self._definitions[id(getattr(code, "__code__", code))] = code
        modules = set(_modules_needed_for(code)) - {"__main__"}
        self._modules.update(filter(self._finder.is_own, modules))


def _goes_by_value(definition: type | FunctionType) -> bool:
    return definition.__module__ == "__main__" or "<" in definition.__qualname__


def _modules_needed_for(code: Code) -> list[str]:
    """The modules that an actor may import to unpickle this, or to run it."""
    if isinstance(code, CodeType):  # the body of a function that goes by value
        return _possible_imports(code)
    if isinstance(code, ModuleType):  # any submodule may be read as an attribute of it
        prefix = f"{code.__name__}."
        return [name for name in list(sys.modules) if f"{name}.".startswith(prefix)]
    return [] if _goes_by_value(code) else [code.__module__ or ""]


def _possible_imports(code: CodeType) -> list[str]:
    """`from package import name` may import a submodule, so each name is tried as one."""
    modules = uses.imported_modules(code)
    return modules + [f"{module}.{name}" for module in modules for name in uses.identifiers(code)]


class _Watcher(Wrapper):
    """A wrapper that also lists the code which its parcel names or holds."""

    def __init__(self, numbers: dict[int, int]) -> None:
        super().__init__(numbers)
        self.code: list[Code] = []

    def reducer_override(self, value: object) -> object:
        if isinstance(value, Code) and id(value) not in self._numbers:
            self.code.append(value)
        return super().reducer_override(value)
