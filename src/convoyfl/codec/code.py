"""Finds the plain functions and code objects inside the things that a class or module holds."""

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType


def functions_in(value: object) -> Iterator[FunctionType]:
    """The function itself, and those behind a property, a method, a partial or a decorator."""
    if isinstance(value, FunctionType):
        yield value
    if isinstance(value, property):
        inner: list[object] = [value.fget, value.fset]
    elif isinstance(value, staticmethod | classmethod | MethodType):
        inner = [value.__func__]
    elif isinstance(value, functools.partial | functools.cached_property):
        inner = [value.func]
    elif callable(value) and not isinstance(value, type):
        inner = [getattr(value, "__dict__", {}).get("__wrapped__")]
    else:
        inner = []
    for each in inner:
        yield from functions_in(each)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of the functions, classes and lambdas defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
