"""Modules, classes and functions, and the state that hides in them."""

import functools
import gc
import importlib
import importlib.util
import logging
import marshal
import operator
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from convoyfl.codec import names as stable_names
from convoyfl.recovery.kinds.base import Absent, Kind, Label, Namespace

# What Python keeps in a class for itself, and makes anew with it.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__slots__", "_abc_impl"}

_VALUES = operator.methodcaller("values")
_CHANGEABLE_PARTS = operator.attrgetter("__dict__", "__kwdefaults__", "__defaults__")


class OtherPython(Exception):
    pass


def globals_of(module: Any) -> dict[str, Any]:
    """Without waking a lazy module, and for whatever else a library has put among the modules."""
    is_module = issubclass(type(module), types.ModuleType)
    return types.ModuleType.__getattribute__(module, "__dict__") if is_module else {}  # type: ignore[no-any-return, unused-ignore]


def name_of(value: Any, name: str | None = None) -> tuple[str, str] | None:
    """The module and name under which a class, function or module can be found, if any."""
    if isinstance(value, types.ModuleType):
        return (value.__name__, "") if sys.modules.get(value.__name__) is value else None
    module = getattr(value, "__module__", None)
    name = name or getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or "<" in name:
        return None
    try:
        found = operator.attrgetter(name)(sys.modules[module])
    except Exception:  # a lazy module may raise anything
        return None
    return (module, name) if found is value else None


def home_of(function: Any) -> types.ModuleType | None:
    """The module whose globals a function has, if they are any module's."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


def own_name(value: Any, kind: Kind) -> tuple[str, str] | None:
    """The same, for those of the user's own, which have kinds of their own."""
    return name_of(value) if kind in (MODULE, CLASS, FUNCTION, CACHE) else None


class Named(Kind):
    """Belongs to Python or to a library, where every process finds it under the same name."""

    name = "named"
    is_constant = True

    def __init__(self, module: str = "", attribute: str = "") -> None:
        super().__init__()
        self.place = stable_names.to_store(module, attribute)

    def fingerprint(self, value: Any) -> object:
        return self.place

    def arguments(self, value: Any) -> Sequence[Any]:
        return self.place

    def make(self, *arguments: Any) -> Any:
        return stable_names.find_anything(*arguments)


class Gap(Kind):
    name = "absent"
    is_constant = True

    def make(self, *arguments: Any) -> Any:
        return Absent


class BuiltinType(Kind):
    """One of the interpreter's own that `builtins` has no name for, such as that of functions."""

    name = "builtin type"
    is_constant = True

    def fingerprint(self, value: Any) -> object:
        return value.__name__

    def arguments(self, value: Any) -> Sequence[Any]:
        return [next(name for name, each in vars(types).items() if each is value)]

    def make(self, *arguments: Any) -> Any:
        return getattr(types, arguments[0])


class Logger(Kind):
    name = "logger"
    is_constant = True

    def fingerprint(self, value: logging.Logger) -> object:
        return None  # its name may be the flow's module's, which a resume may change

    def arguments(self, value: logging.Logger) -> Sequence[Any]:
        return [value.name]

    def make(self, *arguments: Any) -> Any:
        return logging.getLogger(arguments[0])


class _Attributes(Namespace):
    def glimpses(self, values: list[Any]) -> list[Collection[Any]]:
        namespaces = list(map(vars, values))
        return [*namespaces, *map(_VALUES, namespaces)]

    def put(self, value: Any, key: Any, item: Any) -> None:
        setattr(value, key, item)

    def drop(self, value: Any, key: Any) -> None:
        delattr(value, key)


class Module(_Attributes):
    """One of the user's own, whose globals are state."""

    name = "module"

    def entries(self, value: Any) -> dict[Any, Any]:
        return {name: item for name, item in vars(value).items() if name[-2:] != "__"}


class Class(_Attributes):
    """One of the user's own, or one that a function has made."""

    name = "class"

    def entries(self, value: Any) -> dict[Any, Any]:
        return {
            name: item
            for name, item in vars(value).items()
            if (name[-2:] != "__" and name != "_abc_impl") or type(item) is types.FunctionType
        }

    def arguments(self, value: Any) -> Sequence[Any]:
        slots = vars(value).get("__slots__")
        return [type(value), value.__name__, value.__qualname__, value.__bases__, slots]

    def filling(self, value: Any) -> Sequence[Any]:
        entries = {
            name: item
            for name, item in vars(value).items()
            if name not in _BOOKKEEPING and type(item) is not types.MemberDescriptorType
        }
        return [*entries, *entries.values()]

    def make(self, *arguments: Any) -> Any:
        metaclass, name, qualified_name, bases, slots = arguments
        body = {"__qualname__": qualified_name} | ({} if slots is None else {"__slots__": slots})
        return types.new_class(name, bases, {"metaclass": metaclass}, lambda new: new.update(body))


class Function(Kind):
    """One of the user's own, or a closure. Its defaults, attributes and cells are state."""

    name = "function"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        defaults = value.__defaults__ or ()
        cells = value.__closure__ or ()
        return [value.__dict__, value.__kwdefaults__, *defaults, *cells]

    def glimpses(self, values: list[Any]) -> list[Collection[Any]]:
        return list(map(_CHANGEABLE_PARTS, values))

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__dict__", "__kwdefaults__", *_defaults_of(value), *value.__code__.co_freevars]

    def arguments(self, value: Any) -> Sequence[Any]:
        code = importlib.util.MAGIC_NUMBER + marshal.dumps(value.__code__)
        names = value.__name__, value.__qualname__, value.__module__
        return [code, home_of(value) or value.__globals__, *names, *(value.__closure__ or ())]

    def filling(self, value: Any) -> Sequence[Any]:
        return [value.__dict__, value.__kwdefaults__, _defaults_of(value)]

    def make(self, *arguments: Any) -> Any:
        code, home, name, qualified_name, module, *cells = arguments
        if not code.startswith(importlib.util.MAGIC_NUMBER):
            raise OtherPython("it holds a function that another version of Python compiled")
        scope = home if isinstance(home, dict) else vars(home)
        function = types.FunctionType(marshal.loads(code[4:]), scope, name, None, tuple(cells))
        function.__qualname__ = qualified_name
        function.__module__ = module
        return function

    def fill(self, value: Any, filling: list[Any]) -> None:
        """Defaults go by name, since a resume may have added a parameter."""
        value.__dict__, value.__kwdefaults__, saved = filling
        present = _defaults_of(value)
        defaults = {name: saved.get(name, present[name]) for name in present} or saved
        value.__defaults__ = tuple(defaults.values()) or None


def _defaults_of(function: Any) -> dict[str, Any]:
    defaults = function.__defaults__ or ()
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names[len(names) - len(defaults) :], defaults, strict=True))


class HomelessFunction(Function):
    """Has globals that belong to no module, as a function that was pickled by value does."""

    def held(self, value: Any) -> Sequence[Any]:
        return [*super().held(value), value.__globals__]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return [*super().labels(value, held), "__globals__"]


class Cell(Kind):
    name = "cell"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        try:
            return [value.cell_contents]
        except ValueError:
            return [Absent]

    def make(self, *arguments: Any) -> Any:
        return types.CellType()

    def fill(self, value: Any, filling: list[Any]) -> None:
        value.cell_contents = filling[0]
        if filling[0] is Absent:
            del value.cell_contents


class Wrapper(Kind):
    """A method, a property or the like: made by calling its type on some of its attributes."""

    name = "wrapper"

    def __init__(self, *attributes: str) -> None:
        super().__init__()
        self._attributes = attributes

    def held(self, value: Any) -> Sequence[Any]:
        return [getattr(value, name) for name in self._attributes]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return self._attributes

    def arguments(self, value: Any) -> Sequence[Any]:
        return [type(value), *self.held(value)]

    def make(self, *arguments: Any) -> Any:
        return arguments[0](*arguments[1:])


class BuiltinMethod(Kind):
    """Such as `rows.append`."""

    name = "builtin method"

    def held(self, value: Any) -> Sequence[Any]:
        return [value.__self__]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return ["__self__"]

    def arguments(self, value: Any) -> Sequence[Any]:
        return [value.__self__, value.__name__]

    def make(self, *arguments: Any) -> Any:
        return getattr(*arguments)


class Weak(Kind):
    """A weak reference or proxy. What it leads to is state as long as it lives."""

    name = "weak reference"
    is_handle = True

    def held(self, value: Any) -> Sequence[Any]:
        if type(value) not in weakref.ProxyTypes:
            return [weakref.ref.__call__(value), value.__callback__]
        try:
            return [value.__repr__.__self__, None]  # a proxy hands out its object's bound methods
        except ReferenceError:
            return [None, None]

    def arguments(self, value: Any) -> Sequence[Any]:
        return [None if type(value) in weakref.ProxyTypes else type(value), *self.held(value)]

    def filling(self, value: Any) -> Sequence[Any] | None:
        if type(value) in (weakref.ref, *weakref.ProxyTypes):
            return None
        slots = (name for name in type(value).__slots__ if not name.startswith("__"))
        return [{name: getattr(value, name) for name in slots}]

    def make(self, *arguments: Any) -> Any:
        kind, target, callback = arguments
        if target is None:
            target, callback = set(), None  # dead as soon as this returns
        if kind is None:
            return weakref.proxy(target)
        return weakref.ref.__new__(kind, target, callback)

    def fill(self, value: Any, filling: list[Any]) -> None:
        for name, item in filling[0].items():
            setattr(value, name, item)


class Cache(Kind):
    """A function under `functools.cache` or `lru_cache`, which may be all that holds a generator.

    Only the garbage collector's interface shows its entries, and only a call can add one.
    """

    name = "cached function"
    is_patchable = True

    def held(self, value: Any) -> Sequence[Any]:
        entries = self._entries(value)
        return [value.__wrapped__, *entries, *entries.values()]

    def arguments(self, value: Any) -> Sequence[Any]:
        return [value.__wrapped__, value.cache_parameters()]

    def filling(self, value: Any) -> Sequence[Any]:
        is_typed = value.cache_parameters()["typed"]
        calls = [(*_call_of(key, is_typed), item) for key, item in self._entries(value).items()]
        return [calls]

    def make(self, *arguments: Any) -> Any:
        return functools.lru_cache(**arguments[1])(arguments[0])

    def fill(self, value: Any, filling: list[Any]) -> None:
        """Calls the function with code in it that only returns each saved result."""
        function = value.__wrapped__
        code = function.__code__
        defaults = function.__kwdefaults__
        value.cache_clear()
        try:
            function.__code__ = _returning_result(code.co_freevars)
            for arguments, keywords, result in filling[0]:
                function.__kwdefaults__ = {"__result": result}
                value(*arguments, **keywords)
        finally:
            function.__code__, function.__kwdefaults__ = code, defaults

    @staticmethod
    def _entries(value: Any) -> dict[Any, Any]:
        """Each key with its result, the least recently used first."""
        if not value.cache_info().currsize:
            return {}
        parts = [each for each in gc.get_referents(value) if not _is_machinery(each)]
        if value.cache_parameters()["maxsize"] is None:
            return next(each for each in parts if type(each) is dict and each is not vars(value))
        count = 2 * value.cache_info().currsize
        return dict(zip(parts[:count:2], parts[1:count:2], strict=True))


def _is_machinery(part: Any) -> bool:
    return type(part) is type and part.__name__.startswith("_lru_")


def _call_of(key: Any, is_typed: bool) -> tuple[list[Any], dict[str, Any]]:
    """A cache's key is the arguments, a mark and each keyword with its value, then their types."""
    if type(key) is not tuple:
        return [key], {}
    mark = next((at for at, each in enumerate(key) if type(each) is object), None)
    if mark is None:
        return list(key[: len(key) // 2] if is_typed else key), {}
    count = (len(key) - 1 - 2 * mark) // 3 if is_typed else (len(key) - 1 - mark) // 2
    keywords = key[mark + 1 : mark + 1 + 2 * count]
    return list(key[:mark]), dict(zip(keywords[::2], keywords[1::2], strict=True))


def _returning_result(free_names: tuple[str, ...]) -> types.CodeType:
    """A function takes only code with as many free variables as it has cells."""
    names = ", ".join(f"cell_{number}" for number in range(len(free_names)))
    source = f"lambda {names}: lambda *a, __result, **k: [__result, {names}][0]"
    code: types.CodeType = eval(source)(*free_names).__code__
    return code


MODULE = Module()
CLASS = Class()
FUNCTION = Function()
HOMELESS_FUNCTION = HomelessFunction()
BUILTIN_METHOD = BuiltinMethod()
BUILTIN_TYPE = BuiltinType()
LOGGER = Logger()
CACHE = Cache()
NAMED = Named()
GAP = Gap()

CACHED_FUNCTION = type(functools.cache(globals_of))
BY_BASE: dict[type, Kind] = {
    types.CellType: Cell(),
    types.MethodType: Wrapper("__func__", "__self__"),
    staticmethod: Wrapper("__func__"),
    classmethod: Wrapper("__func__"),
    property: Wrapper("fget", "fset", "fdel"),
    **dict.fromkeys((weakref.ref, *weakref.ProxyTypes), Weak()),
}
