"""Evaluates an expression of the top level again, if that is harmless and gives one result.

Comparing that result with the live value shows a change however it was made, which no reading of
the source could.
"""

import argparse
import ast
import collections
import dataclasses
import dis
import types
from collections.abc import Mapping

NOT_CONSTANT = object()

_LITERAL_SYNTAX = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load, ast.keyword),
    *(ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator),
)
_CONTAINERS = (dict, list, set, collections.OrderedDict, argparse.Namespace, types.SimpleNamespace)


def evaluate(expression: ast.expr, namespace: Mapping[str, object]) -> object:
    """A literal, or a record made of literals such as `Config(lr=0.1)`. Else `NOT_CONSTANT`."""
    try:
        if _is_constant(expression, namespace):
            return _run(expression, namespace)
    except Exception:  # a name in it has been rebound since the import
        pass
    return NOT_CONSTANT


def _run(expression: ast.expr, namespace: Mapping[str, object]) -> object:
    return eval(compile(ast.Expression(expression), "<constant>", "eval"), dict(namespace))


def _is_constant(node: ast.AST, namespace: Mapping[str, object]) -> bool:
    if isinstance(node, ast.Call):
        return (
            _is_dotted_name(node.func)
            and all(_is_constant(each, namespace) for each in [*node.args, *node.keywords])
            and _only_stores(_run(node.func, namespace))
        )
    children = ast.iter_child_nodes(node)
    is_literal = isinstance(node, _LITERAL_SYNTAX)
    return is_literal and all(_is_constant(each, namespace) for each in children)


def _is_dotted_name(node: ast.expr) -> bool:
    return all(isinstance(each, ast.Name | ast.Attribute | ast.Load) for each in ast.walk(node))


def _only_stores(kind: object) -> bool:
    """Whether this is a class whose constructor does nothing but keep its arguments."""
    if kind in _CONTAINERS:
        return True
    if not isinstance(kind, type) or type(kind) is not type or "__new__" in vars(kind):
        return False
    if dataclasses.is_dataclass(kind):
        factories = [field.default_factory for field in dataclasses.fields(kind)]
        given = [each for each in factories if each is not dataclasses.MISSING]
        return not hasattr(kind, "__post_init__") and all(map(_only_stores, given))
    constructor = vars(kind).get("__init__")
    instructions = dis.get_instructions(constructor) if constructor else ()
    makes_calls = any(each.opname.startswith("CALL") for each in instructions)
    return kind.__bases__ == (object,) and not makes_calls
