"""SciPy: sparse matrices, splines, distributions and trees."""

from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList
from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks import common

_DISCRETE = "scipy.stats._distn_infrastructure.rv_discrete"


def make_dictionary_of_keys(matrix: Any) -> Any:
    # The method is taken from the class, since the sender chooses the object's own attributes.
    return type(matrix).todok(matrix)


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

    def local_recipe(self, value: Any) -> Recipe | None:
        return common.as_pickled(value) if has_base(type(value), _DISCRETE) else None


ADAPTER = SciPy()
