"""SciPy: sparse matrices, splines, distributions and trees."""

from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList
from convoyfl.codec.grammar import Recipe


def make_dictionary_of_keys(matrix: Any) -> Any:
    # The method is taken from the class, since the sender chooses the object's own attributes.
    return type(matrix).todok(matrix)


class SciPy(Adapter):
    allowed = AllowList(
        classes=r"scipy\.(sparse\._\w+\.\w+_(array|matrix)|interpolate\.[\w.]+|stats\.[\w.]+)",
        callables=r"scipy\.spatial[\w.]*\.(__pyx_unpickle_\w+|newObj)",
        modules=r"scipy\.(sparse|interpolate|stats|spatial)(\.\w+)*",
    )
    constructors = {"scipy.dictionary_of_keys": make_dictionary_of_keys}

    def recipe(self, value: Any) -> Recipe | None:
        if type(value).__module__ == "scipy.sparse._dok":
            return Recipe(make_dictionary_of_keys, (value.tocoo(),), holds_objects=True)
        return None


ADAPTER = SciPy()
