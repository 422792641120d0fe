"""Spots code that relies on where a site stands in `inputs`, which an absence would shift."""

import ast
from collections.abc import Iterator

_KEEPS_ORDER = {"list", "tuple", "reversed", "enumerate", "iter", "array", "asarray", "stack"}
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)


class PositionScan:
    """Follows one parameter through a function: the lists made from it have an item per site."""

    def __init__(self, function: ast.FunctionDef, parameter: str) -> None:
        self._nodes = list(ast.walk(function))
        self._lists = {parameter}
        # Anything computed from it, whatever its length, and from which line and column on.
        self._derived = {parameter: (0, 0)}
        while self._spread():
            pass

    def positional_use(self) -> tuple[int, str] | None:
        """The line and a description of the first such use."""
        for node in self._nodes:
            if reason := self._reason(node):
                return getattr(node, "lineno", 1), reason
        return None

    def handed_to(self) -> Iterator[tuple[str, bool, int | str]]:
        """Each helper given such a list: its name, if it is a method, and position or keyword."""
        for node in self._nodes:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
                given: list[tuple[int | str, ast.expr]] = [*enumerate(node.args)]
                given += [(word.arg or "", word.value) for word in node.keywords]
                for position, argument in given:
                    if self._per_site(argument):
                        yield _callee(node), isinstance(node.func, ast.Attribute), position

    def _reason(self, node: ast.AST) -> str | None:
        match node:
            case ast.Subscript(value, index) if self._per_site(value):
                if isinstance(index, ast.UnaryOp):
                    index = index.operand
                if isinstance(index, ast.Constant) and type(index.value) is int and index.value:
                    return "picks from `inputs` by position"
            case ast.Assign(targets, value) if self._per_site(value):
                for target in targets:
                    if isinstance(target, ast.Tuple | ast.List) and not _is_first_and_rest(target):
                        return "unpacks `inputs`"
            case ast.Call(args=arguments) if _callee(node) == "zip":
                others = [each for each in arguments if not self._mentions(each)]
                if any(map(self._per_site, arguments)) and others:
                    return "zips `inputs` with a list that is not made from it"
            case ast.Call(args=arguments, keywords=keywords) if any(map(self._per_site, arguments)):
                weights = [word.value for word in keywords if word.arg == "weights"]
                if _callee(node) == "fedavg":
                    weights += arguments[1:]
                if any(not self._mentions(each) and not _is_none(each) for each in weights):
                    return "weights `inputs` by a list that is not made from it"
            case ast.For() | ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                if self._indexes_another_list(node):
                    return "uses a position in `inputs` to index a list that is not made from it"
        return None

    def _indexes_another_list(self, loop: ast.AST) -> bool:
        counters = set()
        for head in getattr(loop, "generators", [loop]):
            match head.target, head.iter:
                case ast.Tuple([ast.Name(name), _]), ast.Call(ast.Name("enumerate"), [over, *_]):
                    counters |= {name} if self._per_site(over) else set()
                case ast.Name(name), ast.Call(
                    ast.Name("range"), [ast.Call(ast.Name("len"), [over])]
                ):
                    counters |= {name} if self._per_site(over) else set()
        return any(
            isinstance(node, ast.Subscript)
            and isinstance(node.slice, ast.Name)
            and node.slice.id in counters
            and not self._mentions(node.value)
            for node in ast.walk(loop)
        )

    def _per_site(self, node: ast.AST) -> bool:
        if isinstance(node, _COMPREHENSIONS):
            return len(node.generators) == 1 and self._per_site(node.generators[0].iter)
        if isinstance(node, ast.Subscript):
            return isinstance(node.slice, ast.Slice) and self._per_site(node.value)
        if isinstance(node, ast.Call) and _callee(node) == "map":
            return any(map(self._per_site, node.args[1:]))
        if isinstance(node, ast.Call):
            axes = [word.value for word in node.keywords if word.arg in ("axis", "dim")]
            axes += node.args[1:] if _callee(node) == "stack" else []
            sites_first = all(ast.unparse(axis) == "0" for axis in axes)
            keeps_order = _callee(node) in _KEEPS_ORDER and sites_first
            return keeps_order and any(map(self._per_site, node.args[:1]))
        return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._lists

    def _mentions(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Slice):  # another list is still that when cut to length
            return False
        if isinstance(node, ast.Name | ast.Attribute):
            since = self._derived.get(ast.unparse(node))
            if since and since <= (node.lineno, node.col_offset):
                return True
        return any(map(self._mentions, ast.iter_child_nodes(node)))

    def _derive(self, name: str, source: ast.expr) -> None:
        since = source.end_lineno or 0, source.end_col_offset or 0
        self._derived[name] = min(since, self._derived.get(name, since))

    def _spread(self) -> bool:
        before = len(self._lists), dict(self._derived)
        for node in self._nodes:
            if isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                node = ast.Assign([node.target], node.value)
            if isinstance(node, ast.Assign) and self._mentions(node.value):
                for target in node.targets:
                    names = {ast.unparse(each) for each in getattr(target, "elts", [target])}
                    for name in names:
                        self._derive(name, node.value)
                    if self._per_site(node.value) and not hasattr(target, "elts"):
                        self._lists |= names
            elif isinstance(node, ast.For) and self._per_site(node.iter):
                for statement in node.body:
                    match statement:
                        case ast.Expr(ast.Call(ast.Attribute(owner, "append"))):
                            self._lists.add(ast.unparse(owner))
                            self._derive(ast.unparse(owner), node.iter)
        return before != (len(self._lists), self._derived)


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_first_and_rest(target: ast.Tuple | ast.List) -> bool:
    return len(target.elts) == 2 and isinstance(target.elts[1], ast.Starred)
