"""Optax. Its states are named tuples of arrays, and its optimizers are closures."""

from types import FunctionType

from convoyfl.codec.adapter import Adapter, AllowList
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks.jax import functions


class Optax(Adapter):
    allowed = AllowList(
        classes=r"optax\.[\w.]+\.(MultiSteps|WrappedSchedule)",
        modules=r"optax(\.(_src|contrib|schedules|transforms)\.(?!\w*_test$)\w+)?",
    )

    def function_recipe(self, function: FunctionType) -> Recipe | None:
        return functions.recipe_for(function)


ADAPTER = Optax()
