"""Which names a piece of source binds, mentions and changes.

This reads a top level's statements, which have left no code object behind. `uses` answers for
functions, which have.
"""

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from tokenize import TokenError
from types import CodeType, FunctionType

from convoyfl.bundle.uses import global_names

Function = ast.FunctionDef | ast.AsyncFunctionDef

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)

_MUTATORS = {"append", "extend", "insert", "update", "add", "pop", "remove", "clear", "setdefault"}


def first_line(statement: ast.stmt) -> int:
    """The line of its first decorator, if it has one. A function's code object starts there too."""
    decorators: list[ast.expr] = getattr(statement, "decorator_list", [])
    return min([statement.lineno, *(each.lineno for each in decorators)])


def is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def blanked(source: str, statements: list[ast.stmt]) -> str:
    """The source without these statements of its top level. All else stays on its line."""
    lines = source.encode().splitlines()  # `ast` counts columns in bytes
    for statement in reversed(statements):
        first = first_line(statement) - 1
        last = (statement.end_lineno or 0) - 1
        before = lines[first][: statement.col_offset]
        after = lines[last][statement.end_col_offset :]
        lines[first : last + 1] = [b""] * (last + 1 - first)
        shares_its_line = before.strip() or after.lstrip().startswith(b";")
        if shares_its_line:
            lines[first] = before + b"pass" + after
    return b"\n".join(lines).decode()


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    """The statement that a live function was made from. None if its source is not to be had."""
    code = function.__code__
    # Not `inspect.getsource`, which first looks through every module that has been imported.
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    try:
        source = "".join(inspect.getblock(lines))
        # A method is put in a block and not dedented, which would change strings of several lines.
        is_indented = source[:1].isspace()
        statement = ast.parse(f"if 1:\n{source}" if is_indented else source).body[0]
    except (IndexError, SyntaxError, TokenError):
        return None
    if is_indented and isinstance(statement, ast.If):
        statement = statement.body[0]
    return statement if isinstance(statement, ast.FunctionDef) else None


def import_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but of a function it gives only what defining it evaluates."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        children = [*getattr(node, "decorator_list", []), node.args]
    for child in children:
        yield from import_time_nodes(child)


def stored(statements: Iterable[ast.stmt]) -> set[str]:
    """The names, and the `name.attribute`s, that these statements bind in their own scope."""
    names = set()
    for statement in statements:
        for node in _in_scope(statement):
            match node:
                case ast.Name(name, ast.Store()) | ast.ClassDef(name):
                    names.add(name)
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    names.add(name)
                case ast.Attribute(ast.Name(owner), name, ast.Store()):
                    names.add(f"{owner}.{name}")
                case ast.alias(name, alias):
                    names.add(alias or name.partition(".")[0])
    return names


def written(statement: ast.stmt) -> set[str]:
    """The globals that running the statement binds or changes in place."""
    changed = set() if isinstance(statement, DEFINITIONS) else mutated([statement])
    return {name.partition(".")[0] for name in stored([statement]) | changed}


def read_at_import(statement: ast.stmt) -> set[str]:
    """The variables that running the statement reads, apart from the functions that it calls."""
    names = set()
    for node in import_time_nodes(statement):
        match node:
            case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
            case ast.FunctionDef(returns=ast.expr() as annotation):
                names |= mentioned([ast.Expr(annotation)])
    loops = (node for node in import_time_nodes(statement) if isinstance(node, ast.comprehension))
    return names - mentioned(ast.Expr(each.target) for each in loops)


def called_at_import(statement: ast.stmt) -> set[str]:
    """The variables in the calls and decorators that running the statement evaluates."""
    nodes = list(import_time_nodes(statement))
    decorators = [each for node in nodes for each in getattr(node, "decorator_list", [])]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return mentioned(map(ast.Expr, [*decorators, *calls]))


def globals_read_by(definition: ast.stmt) -> set[str]:
    """The globals that a function, or the methods of a class, may read when they are called."""
    if isinstance(definition, ast.ClassDef):
        members = (each for each in definition.body if isinstance(each, (*FUNCTIONS, ast.ClassDef)))
        return {name for each in members for name in globals_read_by(each)}
    code = compile(ast.Module([definition], []), "<definition>", "exec", dont_inherit=True)
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return {name for each in inner for name in global_names(each)}


def mentioned(statements: Iterable[ast.stmt]) -> set[str]:
    """Every variable in these statements, at any depth, whether it is read or written."""
    return {node.id for node in _all_nodes(statements) if isinstance(node, ast.Name)}


def declared_global(functions: Iterable[ast.stmt]) -> set[str]:
    """The globals that these functions may rebind."""
    declarations = (node for node in _all_nodes(functions) if isinstance(node, ast.Global))
    return {name for each in declarations for name in each.names}


def mutated(statements: Iterable[ast.stmt]) -> set[str]:
    """The globals, and `Class.attribute`s, that these statements change in place."""
    names = set()
    for statement in statements:
        local = _locals_of(statement) if isinstance(statement, FUNCTIONS) else set()
        for node in ast.walk(statement):
            if not is_change(node):
                continue
            # From `a.b[0].c` go down to `a`, and keep the attribute next to it.
            attribute = ""
            while isinstance(node, ast.Attribute | ast.Subscript):
                attribute = getattr(node, "attr", "")
                node = node.value
            if isinstance(node, ast.Name) and node.id not in local:
                names |= {node.id, f"{node.id}.{attribute}"}
    return names


def is_change(node: ast.AST) -> bool:
    """True of `a.b = ...`, `del a[0]` and `a.append`."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return False
    return not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in _MUTATORS


def _locals_of(function: Function) -> set[str]:
    parameters = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    return parameters | stored(function.body)


def _all_nodes(statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    for statement in statements:
        yield from ast.walk(statement)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it stays out of whatever has variables of its own."""
    yield node
    if not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)
