"""What a statement does to the process beyond binding names: it seeds, draws or configures.

A name says little, so each call is looked up among the live objects, and one of the user's own is
followed into its source. Nothing is run.
"""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Literal, NamedTuple

from convoyfl.bundle import generators
from convoyfl.bundle.syntax import definition_of, import_time_nodes, is_main_guard, stored
from convoyfl.codec.code import functions_in

Namespace = Mapping[str, object]

# The generators behind `random.random`, `np.random.rand` and `torch.rand`, as "module:name".
PYTHON = "random:_inst"
NUMPY = "numpy.random.mtrand:_rand"
TORCH = "torch:default_generator"
SHARED = (PYTHON, NUMPY, TORCH)

_SEEDS = re.compile(r"seed|determinis|set_?(rng_)?state")
_CONFIGURES = re.compile(r"(set|use)_\w+")
_TORCH_DRAWS = re.compile(
    r"rand\w*|(\w+_)?(normal|uniform)_?|bernoulli|multinomial|poisson|orthogonal_"
)
_NUMERICAL = ("torch", "numpy", "jax", "tensorflow", "keras")


class Effect(NamedTuple):
    kind: Literal["seeds", "draws", "configures"]
    generator: str = ""  # as "module:name"


class Effects:
    """Reads statements of the module whose globals are `namespace`."""

    def __init__(self, namespace: Namespace, is_own: Callable[[str], bool]) -> None:
        self._namespace = namespace
        self._is_own = is_own
        self._followed: dict[object, list[Effect]] = {}

    def of(self, statement: ast.stmt) -> list[Effect]:
        """In the order of the source, whichever branches are taken."""
        return list(self._in([statement], self._namespace))

    def of_function(self, function: FunctionType) -> list[Effect]:
        """Those of a call."""
        if function not in self._followed:
            self._followed[function] = []  # for a function that calls itself
            if definition := definition_of(function):
                local = stored(definition.body) | set(function.__code__.co_varnames)
                visible = {k: v for k, v in function.__globals__.items() if k not in local}
                self._followed[function] = list(self._in(definition.body, visible))
        return self._followed[function]

    def sets_up(self, statement: ast.stmt) -> bool:
        """Whether it seeds, or configures a numerical library."""
        return any(each.kind != "draws" for each in self.of(statement))

    def _in(self, statements: list[ast.stmt], namespace: Namespace) -> Iterator[Effect]:
        visible = dict(namespace)
        for node in (node for each in statements for node in import_time_nodes(each)):
            match node:
                case ast.Import() | ast.ImportFrom():
                    visible = _imported_by(node) | visible
                    yield from self._of_import(node)
                case ast.Call():
                    yield from self._of_call(node, visible)
                case ast.Attribute(owner, _, ast.Store()):
                    if _library_of(owner, visible) in _NUMERICAL:
                        yield Effect("configures")
                case ast.Name(name, ast.Load()) if generators.is_generator(visible.get(name)):
                    yield Effect("draws", f"{visible['__name__']}:{name}")

    def _of_import(self, node: ast.Import | ast.ImportFrom) -> Iterator[Effect]:
        is_plain = isinstance(node, ast.Import)
        for name in (
            [each.name for each in node.names] if is_plain else [getattr(node, "module", "")]
        ):
            module = sys.modules.get(name)
            if module is None or module in self._followed or not self._is_own(name):
                continue
            self._followed[module] = []  # only the first import runs it
            with suppress(OSError, TypeError, SyntaxError):
                body = ast.parse(inspect.getsource(module)).body
                yield from self._in([s for s in body if not is_main_guard(s)], vars(module))

    def _of_call(self, call: ast.Call, namespace: Namespace) -> list[Effect]:
        called = look_up(call.func, namespace)
        if called is None:
            return []
        function = called.__init__ if isinstance(called, type) else called  # type: ignore[misc]
        own = [f for f in functions_in(function) if self._is_own(f.__globals__.get("__name__", ""))]
        if own:
            return [effect for each in own for effect in self.of_function(each)]
        return _of_library_call(call, called, _library_of(call.func, namespace))


def _of_library_call(call: ast.Call, called: object, library: str) -> list[Effect]:
    name = str(getattr(called, "__name__", ""))
    given = {keyword.arg for keyword in call.keywords}
    owner = getattr(called, "__self__", None)
    shared = [key for key in SHARED if key.partition(":")[0].partition(".")[0] == library]
    if _SEEDS.search(name) and library:
        if name.startswith("use_") or "cuda" in str(getattr(called, "__module__", "")):
            return [Effect("configures")]
        return [Effect("seeds", key) for key in shared or SHARED]
    if _CONFIGURES.fullmatch(name) and library in _NUMERICAL:
        return [Effect("configures")]
    if generators.is_generator(owner):
        return [Effect("draws", key) for key in (PYTHON, NUMPY) if owner is _shared(key)]
    is_layer = isinstance(called, type) and hasattr(called, "reset_parameters")
    if is_layer or (library == "torch" and _TORCH_DRAWS.fullmatch(name)):
        return [] if "generator" in given else [Effect("draws", TORCH)]
    # By SciPy's convention, a function that is not given its `random_state` draws from NumPy's.
    parameters = inspect.signature(called).parameters if isinstance(called, FunctionType) else {}
    takes_state = name == "rvs" or "random_state" in parameters
    return [Effect("draws", NUMPY)] if takes_state and "random_state" not in given else []


def look_up(node: ast.expr, namespace: Namespace) -> object:
    """What a dotted name stands for, or None. No property is run, so a method comes unbound."""
    match node:
        case ast.Name(name):
            return namespace.get(name)
        case ast.Attribute(inner, name):
            owner = look_up(inner, namespace)
            if isinstance(owner, ModuleType) and name in vars(owner):
                return vars(owner)[name]
            return None if owner is None else inspect.getattr_static(owner, name, None)
    return None


def _library_of(node: ast.expr, namespace: Namespace) -> str:
    """The package of the module or function with which a dotted name begins. Else empty."""
    while isinstance(node, ast.Attribute):
        node = node.value
    first = look_up(node, namespace)
    if isinstance(first, ModuleType):
        return first.__name__.partition(".")[0]
    if inspect.isroutine(first):
        owner = type(getattr(first, "__self__", None))
        return str(getattr(first, "__module__", None) or owner.__module__).partition(".")[0]
    return ""


def _imported_by(node: ast.Import | ast.ImportFrom) -> dict[str, object]:
    """For an import inside a function, whose names are in no namespace."""
    if isinstance(node, ast.ImportFrom):
        members = getattr(sys.modules.get(node.module or ""), "__dict__", {})
        return {each.asname or each.name: members.get(each.name) for each in node.names}
    modules = {a.asname: a.name for a in node.names if a.asname}
    modules |= {name: name for name in stored([node]) - modules.keys()}
    return {name: sys.modules.get(module) for name, module in modules.items()}


def _shared(key: str) -> object:
    module, _, name = key.partition(":")
    return getattr(sys.modules.get(module), name, None)
