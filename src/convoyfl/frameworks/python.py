"""Python's standard library."""

import array
import functools
import logging
import pathlib
import random
import re
import types
import zoneinfo
from collections.abc import Callable
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList
from convoyfl.codec.grammar import Recipe


def make_bytearray(data: bytes) -> bytearray:
    # Through a view, or a mere number would allocate that many bytes.
    return bytearray(memoryview(data))


def make_array(typecode: str, data: bytes) -> Any:
    return array.array(typecode, bytes(memoryview(data)))


def make_pattern(pattern: Any, flags: int) -> Any:
    return re.compile(pattern, flags)


def make_random(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def make_zone(key: str) -> zoneinfo.ZoneInfo:
    return zoneinfo.ZoneInfo(key)


def make_mapping_proxy(items: dict[Any, Any]) -> Any:
    return types.MappingProxyType(items)


def make_partial(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    if not isinstance(function, types.FunctionType):
        raise TypeError("a partial must wrap a function")
    return functools.partial(function, *arguments, **keywords)


def make_method(function: Callable[..., Any], owner: Any) -> Any:
    if not isinstance(function, types.FunctionType):
        raise TypeError("a method must wrap a function")
    return types.MethodType(function, owner)


def make_logger(name: str) -> logging.Logger:
    return logging.getLogger(name)


class _MakePath:
    """Python's own names for its classes of paths differ from version to version.

    These constructors are classes, one for each of those, since storage format 1 counted the
    functions and classes that it met in taking a path apart.
    """

    pure: type[pathlib.PurePath]
    is_concrete = False

    def __new__(cls, text: str) -> Any:
        """A path from another system is made usable here if it is relative, and else pure."""
        path = cls.pure(text)
        if not cls.is_concrete:
            return path
        local = pathlib.Path(*path.parts)
        is_portable = not (path.anchor or local.anchor) and local.parts == path.parts
        return local if isinstance(local, cls.pure) or is_portable else path


class MakePurePosixPath(_MakePath):
    pure = pathlib.PurePosixPath


class MakePureWindowsPath(_MakePath):
    pure = pathlib.PureWindowsPath


class MakePosixPath(MakePurePosixPath):
    is_concrete = True


class MakeWindowsPath(MakePureWindowsPath):
    is_concrete = True


_PATHS: dict[type, type[_MakePath]] = {
    pathlib.PurePosixPath: MakePurePosixPath,
    pathlib.PureWindowsPath: MakePureWindowsPath,
    pathlib.PosixPath: MakePosixPath,
    pathlib.WindowsPath: MakeWindowsPath,
}


class Python(Adapter):
    allowed = AllowList(
        classes=(
            r"argparse\.Namespace|uuid\.UUID|_io\.(String|Bytes)IO"
            r"|dateutil\.relativedelta\.relativedelta"  # in a `DateOffset`
        ),
        callables=(
            r"builtins\.(complex|range|slice)"
            r"|collections\.(Counter|OrderedDict|defaultdict|deque)"
            r"|datetime\.(date|datetime|time|timedelta|timezone)"
            r"|decimal\.Decimal|fractions\.Fraction|types\.SimpleNamespace"
            r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path"
        ),
        values=(
            r"builtins\.(bool|bytes|dict|float|frozenset|int|list|object|set|str|tuple)"
            r"|builtins\.Ellipsis"
        ),
        modules=r"argparse|collections|datetime|decimal|fractions|pathlib(\._local)?|uuid|types",
    )
    constructors = {
        "python.bytearray": make_bytearray,
        "python.array": make_array,
        "python.pattern": make_pattern,
        "python.random": make_random,
        "python.zone": make_zone,
        "python.mapping_proxy": make_mapping_proxy,
        "python.partial": make_partial,
        "python.method": make_method,
        "python.logger": make_logger,
        "python.pure_posix_path": MakePurePosixPath,
        "python.pure_windows_path": MakePureWindowsPath,
        "python.posix_path": MakePosixPath,
        "python.windows_path": MakeWindowsPath,
    }

    def recipe(self, value: Any) -> Recipe | None:
        kind = type(value)
        if kind in _PATHS:
            return Recipe(_PATHS[kind], (str(value),), holds_objects=True)
        if kind is bytearray:
            return Recipe(make_bytearray, (bytes(value),))
        if kind is array.array:
            return Recipe(make_array, (value.typecode, value.tobytes()))
        if kind is re.Pattern:
            return Recipe(make_pattern, (value.pattern, value.flags))
        if kind is random.Random:
            return Recipe(make_random, (value.getstate(),))
        if kind is zoneinfo.ZoneInfo:
            return Recipe(make_zone, (value.key,))
        if kind is types.MappingProxyType:
            return Recipe(make_mapping_proxy, (dict(value),), holds_objects=True)
        if kind is functools.partial and isinstance(value.func, types.FunctionType):
            return Recipe(
                make_partial, (value.func, value.args, value.keywords), holds_objects=True
            )
        if kind is types.MethodType and isinstance(value.__func__, types.FunctionType):
            return Recipe(make_method, (value.__func__, value.__self__), holds_objects=True)
        if isinstance(value, logging.Logger):
            return Recipe(make_logger, (value.name,))
        return None


ADAPTER = Python()
