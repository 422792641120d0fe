"""Keras 3, with any backend.

Its objects travel as Keras's own configs, with their variables beside them as arrays. `configs`
makes those safe to load, `layers` has the recipe for models, and `state` those for the rest. A
`.keras` file would not do: it drops seeds, has the time in it, and leaves HDF5 to parse the bytes.
"""

import importlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from convoyfl.codec.adapter import Adapter, AllowList, Parts, Switch
from convoyfl.codec.classes import dotted, has_base
from convoyfl.codec.copying import deep_copy
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.names import find_anything
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import loaded
from convoyfl.frameworks.keras import configs, layers, state
from convoyfl.frameworks.keras.state import VARIABLE
from convoyfl.recovery.kinds.generators import in_full, mixed

_GLOBAL_STATE = "keras.src.backend.common.global_state"
_SEEDS = "keras.src.random.seed_generator"
_LAYER = "keras.src.layers.layer.Layer"
_OPTIMIZER = "keras.src.optimizers.base_optimizer.BaseOptimizer"
_MEASURES = ("keras.src.losses.loss.Loss", "keras.src.metrics.metric.Metric")


def _read_names(process: Any) -> dict[str, int]:
    """The counters behind names such as dense_3."""
    return dict(process.get_global_attribute("object_name_uids") or {})


def _write_names(process: Any, counters: dict[str, int]) -> None:
    process.set_global_attribute("object_name_uids", defaultdict(int, counters))


def _read_seeds(process: Any) -> list[int] | None:
    generator = process.get_global_attribute("global_seed_generator")
    return list(generator.state.numpy().tolist()) if generator else None


def _write_seeds(process: Any, seeds: list[int]) -> None:
    find_anything(_SEEDS, "global_seed_generator")().state.assign(seeds)


def make_function(name: str) -> Any:
    importlib.import_module("keras")
    if not configs.is_pure(function := loaded(name)):
        raise LookupError(f"a state may not hold {name}")
    return function


def _recipe(value: Any) -> Recipe | None:
    kind = type(value)
    if has_base(kind, VARIABLE):
        return state.recipe_for_variable(value)
    if has_base(kind, _LAYER):
        return layers.recipe_for(value)
    if has_base(kind, _OPTIMIZER):
        return state.recipe_for_optimizer(value)
    if has_base(kind, *_MEASURES):
        return state.recipe_for_measure(value)
    if has_base(kind, f"{_SEEDS}.SeedGenerator"):
        return Recipe(state.make_seeds, (value.state,))
    return None


def _refusal(value: Any, error: Exception) -> Refused:
    # Keras's own messages go on for pages, and may quote the config.
    cause = str(error).strip().rpartition("Exception encountered: ")[2].partition("\n")[0]
    if isinstance(error, NotImplementedError):
        cause = "a class in it takes objects, and needs a get_config() and a from_config()"
    holds_weights = has_base(type(value), _LAYER)
    what = "its get_weights()" if holds_weights else "the numpy() of each of its variables"
    return Refused(
        value,
        f"is a Keras {type(value).__name__} that another node could not build again: "
        f"{cause.rstrip('.')}. Or else make it on each node, and send {what}.",
    )


def _averaged_variables(value: Any) -> dict[Any, Any]:
    """Weights go by their place in `get_weights()`, since their names depend on the process."""
    if has_base(type(value), VARIABLE):
        return {"value": value}
    if has_base(type(value), _OPTIMIZER):
        return dict(enumerate(value.variables))
    own = getattr(getattr(value, "optimizer", None), "variables", ())
    return dict(enumerate(value.weights)) | {f"optimizer {n}": each for n, each in enumerate(own)}


class Keras(Adapter):
    models = (_LAYER, VARIABLE)

    # Sending

    allowed = AllowList(
        bases=(
            *("keras.Initializer", "keras.Regularizer", "keras.constraints.Constraint"),
            *("keras.DTypePolicy", "keras.optimizers.schedules.LearningRateSchedule"),
        ),
        modules=r"keras\.src\.(constraints|dtype_policies|initializers|optimizers|regularizers)"
        r"(\.(?!\w*_test$)\w+)+",
        # With the torch backend these are torch's modules too, whose constructors may be called.
        never=r"keras\.src\.(backend|export|layers|legacy|models|utils)\..+",
    )
    constructors = {
        "keras.layer": layers.make_layer,
        "keras.variable": state.make_variable,
        "keras.optimizer": state.make_optimizer,
        "keras.measure": state.make_measure,
        "keras.seed_generator": state.make_seeds,
        "keras.function": make_function,
    }

    def recipe(self, value: Any) -> Recipe | None:
        try:
            return _recipe(value)
        except Exception as error:  # a subclass's own code has run, and may raise anything
            raise _refusal(value, error) from None

    def function_recipe(self, function: FunctionType) -> Recipe | None:
        return Recipe(make_function, (dotted(function),)) if configs.is_pure(function) else None

    # Copying. Keras's own way loses seeds and shared variables, and knows no subclasses.

    def pickling_recipe(self, value: Any) -> Recipe | None:
        with suppress(Refused):
            return self.recipe(value)
        return None

    def prepare_copy(self, value: Any, memo: dict[int, Any], gradients: bool) -> None:
        if not (recipe := self.pickling_recipe(value)):
            return
        memo.setdefault(id(memo), []).append(recipe)  # its parts' ids must stay in use
        memo[id(value)] = recipe.make(*(deep_copy(each, memo) for each in recipe.arguments))
        if has_base(type(value), _LAYER):
            copies = layers.layers_in(memo[id(value)])
            for layer, copied in zip(layers.layers_in(value), copies, strict=True):
                memo.setdefault(id(layer), copied)

    # Guarding

    def weights(self, value: Any) -> Iterable[Any]:
        return [value._value] if has_base(type(value), VARIABLE) else ()

    # Averaging

    def take_apart(self, value: Any) -> Parts | None:
        if not has_base(type(value), _LAYER, _OPTIMIZER, VARIABLE):
            return None
        optimizer = getattr(value, "optimizer", None)
        if optimizer and value.built and not optimizer.built:
            # A site that has not trained counts with the state that its optimizer would start in.
            value = deep_copy(value, {})
            with configs.undisturbed():
                value.optimizer.build(value.trainable_variables)
        variables = _averaged_variables(value)

        def put_together(results: Mapping[Any, Any]) -> Any:
            self.recipe(value)  # raises with a cure, if it cannot be copied
            average = deep_copy(value, {})
            for key, variable in _averaged_variables(average).items():
                variable.assign(results[key])
            if has_base(type(average), _LAYER):
                layers.refresh(average)
            return average

        return Parts(
            {key: state.elements_of(each) for key, each in variables.items()}, put_together
        )

    # Restoring

    def compared_as(self, value: Any) -> Any:
        """Names such as dense_3 and tables by address differ between two equal models."""
        kind = type(value)
        if has_base(kind, VARIABLE):
            return state.elements_of(value)
        if has_base(kind, _LAYER):
            return {"variables": value.variables, "optimizer": getattr(value, "optimizer", None)}
        if has_base(kind, _OPTIMIZER, _MEASURES[1]):
            return list(value.variables)
        return value

    switches = {
        "keras policy": Switch(
            "keras",
            lambda keras: keras.config.dtype_policy().name,
            lambda keras, name: keras.config.set_dtype_policy(name),
        ),
        "keras names": Switch(_GLOBAL_STATE, _read_names, _write_names),
        "keras seeds": Switch(_GLOBAL_STATE, _read_seeds, _write_seeds),
    }

    def reseed(self, value: Any, salt: bytes) -> None:
        if has_base(type(value), f"{_SEEDS}.SeedGenerator"):
            seed, counter = value.state.numpy().tolist()
            value.state.assign([mixed(in_full(seed), salt) % 2**30, counter])

    def reseed_generators(self, salt: bytes) -> None:
        if process := sys.modules.get(_GLOBAL_STATE):
            self.reseed(process.get_global_attribute("global_seed_generator"), salt)


ADAPTER = Keras()
