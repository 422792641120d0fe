"""SciPy: sparse matrices, splines, distributions and trees."""

import ast
import re
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList
from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common

_DISCRETE = "scipy.stats._distn_infrastructure.rv_discrete"
_DISTRIBUTION = "scipy.stats._distn_infrastructure.rv_generic"

# All that SciPy's own text is made of: functions that return their arguments, rearranged.
_TEMPLATE_NODES = (
    *(ast.Module, ast.FunctionDef, ast.arguments, ast.arg, ast.Return),
    *(ast.Tuple, ast.Name, ast.Load, ast.Constant, ast.keyword),
)


def make_dictionary_of_keys(matrix: Any) -> Any:
    # The method is taken from the class, since the sender chooses the object's own attributes.
    return type(matrix).todok(matrix)


def _only_rearranges(template: str) -> bool:
    for node in ast.walk(ast.parse(template)):
        if isinstance(node, ast.Call | ast.Attribute):
            if ast.unparse(getattr(node, "func", node)) != "self._argcheck_rvs":
                return False
        elif not isinstance(node, _TEMPLATE_NODES) or getattr(node, "decorator_list", None):
            return False
    return True


def _checked_distribution(state: dict[str, Any]) -> dict[str, Any]:
    """SciPy runs a text from a distribution's state, and builds more such from its `shapes`."""
    if type(state) is not dict:
        raise TypeError("a distribution's state is not a dict")
    # Copies, since the bytes may go on to add to the originals.
    state = state | {"_ctor_param": dict(state.get("_ctor_param", {}))}
    shapes = state.get("shapes"), state["_ctor_param"].get("shapes")
    are_names = all(each is None or re.fullmatch(r"[\w, ]*", each) for each in shapes)
    if not are_names or not _only_rearranges(state["_parse_arg_template"]):
        raise ValueError("a distribution holds code")
    return state


class SciPy(Adapter):
    allowed = AllowList(
        classes=r"scipy\.(sparse\._\w+\.\w+_(array|matrix)|interpolate\.[\w.]+|stats\.[\w.]+)",
        values=r"scipy\._(lib|external)\.array_api_compat\.numpy\._aliases\.asarray",  # in splines
        callables=r"scipy\.spatial[\w.]*\.(__pyx_unpickle_\w+|newObj)",
        modules=(
            r"scipy\.(sparse|interpolate|stats|spatial)(\.\w+)*"
            r"|scipy\._(lib|external)\.array_api_compat\.numpy\._aliases"
        ),
    )
    constructors = {"scipy.dictionary_of_keys": make_dictionary_of_keys}

    def recipe(self, value: Any) -> Recipe | None:
        if type(value).__module__ == "scipy.sparse._dok":
            return Recipe(make_dictionary_of_keys, (value.tocoo(),), holds_objects=True)
        if has_base(type(value), _DISCRETE) and (recipe := common.as_pickled(value)):
            # It makes this function anew when it is given its state.
            state = value.__getstate__()
            state.pop("vecentropy", None)
            return recipe._replace(state=state)
        return None

    def checked_state(self, value: Any, state: Any) -> Any:
        return _checked_distribution(state) if has_base(type(value), _DISTRIBUTION) else state

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if has_base(type(value), _DISCRETE) else None


ADAPTER = SciPy()
