"""Recipes for variables, and for what keeps a few of them: optimizers, metrics and seeds."""

import re
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Array
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks.keras import configs

VARIABLE = "keras.src.backend.common.variables.Variable"

_OPTIONS = ("name", "dtype", "trainable", "aggregation")
_PROPERTIES = ("regularizer", "constraint", "overwrite_with_gradient")


def elements_of(variable: Any) -> Array:
    import keras

    return np.asarray(keras.ops.convert_to_numpy(variable.value))


def recipe_for_variable(variable: Any) -> Recipe:
    facts = {name: getattr(variable, name) for name in (*_OPTIONS, *_PROPERTIES, "path")}
    facts["autocast"] = variable._autocast
    return Recipe(make_variable, (elements_of(variable), facts))


def make_variable(elements: Array, facts: dict[str, Any]) -> Any:
    import keras

    options = {name: facts[name] for name in (*_OPTIONS, "autocast")}
    variable = keras.Variable(np.ndarray.view(elements), **options)
    if elements.itemsize >= 8 and not np.array_equal(elements_of(variable), elements, True):
        raise ValueError(
            f"Keras would narrow {elements.dtype} here. With JAX, set JAX_ENABLE_X64=1 in the "
            "environment of every node and of your own program"
        )
    for name in _PROPERTIES:
        setattr(variable, name, facts[name])
    variable._path = str(facts["path"])
    return variable


def recipe_for_optimizer(optimizer: Any) -> Recipe:
    """It names the variables that it trains, so it goes on training the model that it came with."""
    trained = list(optimizer._trainable_variables) if optimizer.built else None
    deciding = getattr(optimizer, "inner_optimizer", optimizer)
    ids = getattr(deciding, "_exclude_from_weight_decay", ())
    if ids and not optimizer.built:
        raise ValueError(
            "it excludes a list of variables from weight decay, but has not been built. Call its "
            "build(model.trainable_variables) first"
        )
    pattern = getattr(deciding, "_exclude_from_weight_decay_pattern", None)
    undecayed = [each for each in trained or () if id(each) in ids]
    parts = configs.describe(optimizer), list(optimizer.variables), trained, undecayed, pattern
    return Recipe(make_optimizer, parts, holds_objects=True)


def make_optimizer(
    config: Any,
    variables: list[Any],
    trained: list[Any] | None,
    undecayed: list[Any],
    pattern: re.Pattern[str] | None,
) -> Any:
    with configs.undisturbed():
        optimizer = configs.build(config)
        if undecayed or pattern:
            deciding = getattr(optimizer, "inner_optimizer", optimizer)
            deciding.exclude_from_weight_decay(undecayed, pattern and [pattern.pattern])
        if trained is not None:
            optimizer.build(trained)
    _assign(optimizer, variables)
    return optimizer


def recipe_for_measure(measure: Any) -> Recipe:
    """For a loss, or a metric with what it has counted so far."""
    variables = list(getattr(measure, "variables", ()))
    return Recipe(make_measure, (configs.describe(measure), variables), holds_objects=True)


def make_measure(config: Any, variables: list[Any]) -> Any:
    with configs.undisturbed():
        measure = configs.build(config)
    _assign(measure, variables)
    return measure


def make_seeds(state: Any) -> Any:
    import keras

    with configs.undisturbed():
        seeds = keras.random.SeedGenerator(0)
    seeds.state.assign(state.value)
    return seeds


def _assign(holder: Any, variables: list[Any]) -> None:
    own = getattr(holder, "variables", ())
    if len(own) != len(variables):
        raise ValueError(f"its config gives {len(own)} variables, and not {len(variables)}")
    for variable, given in zip(own, variables, strict=True):
        variable.assign(given.value)
