"""The recipe for a layer or a model: its config, each inner layer's state, and how it is compiled.

The receiver builds it from the config, as Keras's own loading does, and then puts the variables
that arrived in the place of the fresh ones. So whatever shared a variable still does: two models
with a layer in common, or a model and its optimizer.
"""

import warnings
from collections.abc import Iterator
from functools import cache
from types import FunctionType, MethodType
from typing import Any, TypedDict

from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.walk import ATOMS
from convoyfl.frameworks.keras import configs, state


class _Facts(TypedDict):
    """All about one layer but the layers inside it."""

    name: str
    trainable: bool
    policy: str
    settings: dict[str, Any]  # the atoms in its config, by which the receiver checks its own
    build: Any  # the config of the shapes that it was built for
    variables: list[Any]
    attributes: dict[str, Any]  # those that a subclass has added
    expected: list[str]  # its other attributes, which `__init__` or `build` must make
    compiling: Any  # the config of `compile`'s arguments, if it was compiled
    optimizer: Any


_FREE_SETTINGS = ("name", "trainable", "seed")
_SET_BY_TRAINING = ("optimizer", "history", "train_function", "test_function", "predict_function")

# The designs that have been built again once, as a trial. Each round sends the same few.
_proven: set[int] = set()


def recipe_for(model: Any) -> Recipe:
    """Raises whatever the receiver would, if it could not build the model again."""
    layers = layers_in(model)
    lambdas = [each for layer in layers for each in _lambdas_of(layer)]
    config = configs.describe(model, lambdas)
    facts = [_facts_of(layer, lambdas) for layer in layers]
    design = hash(repr([config, *map(_design, facts)]))
    if design not in _proven:
        make_layer(config, facts)
        _proven.add(design)
    return Recipe(make_layer, (config, facts), holds_objects=True)


def make_layer(config: Any, facts: list[_Facts]) -> Any:
    with configs.undisturbed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whatever Keras fails to build is found below
        model = configs.build(config)
        # Building a layer may add layers to it, so the list is made afresh after that.
        layers = layers_in(model)
        for index, given in enumerate(facts):
            if index < len(layers) and given["build"] and not layers[index].built:
                layers[index].build_from_config(configs.build(given["build"]))
                layers = layers_in(model)
        if len(layers) != len(facts):
            raise ValueError(f"its config gives {len(layers)} layers, and not {len(facts)}")
        replacements: dict[int, Any] = {}
        for layer, given in zip(layers, facts, strict=True):
            _check(layer, given)
            replacements |= zip(map(id, _variables_of(layer)), given["variables"], strict=True)
            _set_up(layer, given)
        _adopt(model, replacements)
        refresh(model)
        for layer, given in zip(layers, facts, strict=True):
            _compile(layer, given)
    return model


def layers_in(model: Any) -> list[Any]:
    """The model and all layers in it, in an order that its config fixes."""
    import keras

    inner = model._flatten_layers(include_self=False)
    return [model, *(each for each in inner if not isinstance(each, keras.layers.InputLayer))]


def refresh(model: Any) -> None:
    """Call this after setting its variables. `Normalization` computes with copies of its own."""
    import keras

    for layer in layers_in(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


# Describing


def _facts_of(layer: Any, lambdas: list[FunctionType]) -> _Facts:
    attributes = dict(_added_attributes(layer))
    sent = {name: each for name, each in attributes.items() if _is_state(name, each)}
    compiling = None
    if getattr(layer, "compiled", False):
        compiling = configs.describe(layer._compile_config.config | {"optimizer": None}, lambdas)
    return _Facts(
        name=layer.name,
        trainable=layer.trainable,
        policy=layer.dtype_policy.name,
        settings=_settings_of(layer),
        build=configs.describe(layer.get_build_config()) if layer.built else None,
        variables=_variables_of(layer),
        attributes=_untracked(sent),
        expected=[name for name in attributes if name not in sent and not name.startswith("_")],
        compiling=compiling,
        optimizer=layer.optimizer if compiling else None,
    )


def _design(facts: _Facts) -> list[Any]:
    """What decides whether the layer can be built again."""
    shapes = [each.shape for each in facts["variables"]]
    return [facts["settings"], facts["build"], facts["expected"], facts["compiling"], shapes]


def _variables_of(layer: Any) -> list[Any]:
    seeds = [each.state for each in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]


def _settings_of(layer: Any) -> dict[str, Any]:
    """A subclass's `__init__` makes its layers, and knows nothing of later changes to them."""
    import keras

    if not _is_keras(layer) or isinstance(layer, keras.Model):
        return {}
    config = layer.get_config()
    return {k: v for k, v in config.items() if type(v) in ATOMS and k not in _FREE_SETTINGS}


def _is_keras(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _lambdas_of(layer: Any) -> Iterator[FunctionType]:
    import keras

    held = [each for each in vars(layer).values() if type(each) is FunctionType]
    if getattr(layer, "compiled", False):
        held += keras.tree.flatten(layer._compile_config.config)
    return (each for each in held if type(each) is FunctionType and each.__name__ == "<lambda>")


def _added_attributes(layer: Any) -> Iterator[tuple[str, Any]]:
    if not _is_keras(layer):
        # With the torch backend, an attribute that is a layer lies elsewhere. It is not needed.
        yield from (each for each in vars(layer).items() if each[0] not in _usual_attributes())


@cache
def _usual_attributes() -> frozenset[str]:
    import keras

    with configs.undisturbed():
        return frozenset((*vars(keras.Model()), *_SET_BY_TRAINING))


def _is_state(name: str, value: Any) -> bool:
    """Whether an attribute is sent. Layers, variables and methods come with the class."""
    import keras

    if name.startswith("_"):  # Keras adds some as it trains, and one holds the validation data
        return type(value) in ATOMS
    made = keras.Operation, keras.KerasTensor, keras.random.SeedGenerator

    def is_made_by_class(part: Any) -> bool:
        if type(part) is FunctionType:
            return "<" in part.__qualname__
        return isinstance(part, (*made, MethodType)) or has_base(type(part), state.VARIABLE)

    return not any(map(is_made_by_class, keras.tree.flatten(value)))


# Building


def _check(layer: Any, given: _Facts) -> None:
    name = given["name"]
    shapes = [each.shape for each in _variables_of(layer)]
    if shapes != (wanted := [each.shape for each in given["variables"]]):
        raise ValueError(f"the config of {name} gives variables of shapes {shapes}, not {wanted}")
    settings = _settings_of(layer)
    for key, value in given["settings"].items():
        if settings.get(key, value) != value:
            raise ValueError(f"the {key} of {name} was changed after that layer was made")
    for attribute in given["expected"]:
        if not hasattr(layer, attribute):
            raise ValueError(f"neither __init__ nor build gives {name} its {attribute}")


def _set_up(layer: Any, given: _Facts) -> None:
    layer.name = given["name"]
    layer._trainable = bool(given["trainable"])  # the property would set its variables' too
    if layer.dtype_policy.name != given["policy"]:
        layer.dtype_policy = str(given["policy"])
    if given["attributes"] and _is_keras(layer):
        raise ValueError("it adds attributes to one of Keras's own layers")
    tracker = layer._tracker
    was_locked = tracker.locked
    tracker.unlock()
    for name, value in given["attributes"].items():
        _untrack(tracker, vars(layer).get(name))
        setattr(layer, name, value)
    tracker.locked = was_locked


def _untrack(tracker: Any, old: Any) -> None:
    """Or a model would go on reporting the metric that its `__init__` made."""
    import keras

    for part in keras.tree.flatten(old):
        tracker.untrack(part)


def _adopt(model: Any, replacements: dict[int, Any]) -> None:
    """Put each variable that arrived wherever the model holds the fresh one with that id."""
    layers = layers_in(model)
    for layer in layers:
        for holder in (layer, *layer._seed_generators):
            _replace_in(vars(holder), replacements, set())
        for ids in layer._tracker.stored_ids.values():
            fresh = ids & replacements.keys()
            ids -= fresh
            ids |= {id(replacements[each]) for each in fresh}
    if hasattr(model, "torch_params"):  # torch has its own lists of them
        for module in list(model.modules()):
            if hasattr(module, "_torch_params"):
                module._track_variables()


def _replace_in(holder: Any, replacements: dict[int, Any], seen: set[int]) -> None:
    """In place, and round the back of Keras's own lists and dicts, which track what is put in."""
    plain: Any = list if isinstance(holder, list) else dict
    seen.add(id(holder))
    for key, item in list(enumerate(holder) if plain is list else holder.items()):
        if isinstance(item, list | dict):
            if id(item) not in seen:
                _replace_in(item, replacements, seen)
        elif id(item) in replacements:
            plain.__setitem__(holder, key, replacements[id(item)])
        elif type(item) is tuple:
            items = list(item)
            _replace_in(items, replacements, set(seen))
            plain.__setitem__(holder, key, tuple(items))


def _untracked(value: Any) -> Any:
    """A copy with plain lists and dicts in the place of Keras's tracking ones."""
    is_tracked = type(value).__module__ == "keras.src.utils.tracking"
    if type(value) is dict or (is_tracked and isinstance(value, dict)):
        return {key: _untracked(each) for key, each in value.items()}
    if type(value) is tuple:
        return tuple(_untracked(each) for each in value)
    if is_tracked:
        return (set if isinstance(value, set) else list)(_untracked(each) for each in value)
    return value


def _compile(layer: Any, given: _Facts) -> None:
    """Not by a subclass's own `compile`, whose arguments are unknown. What it set is sent."""
    import keras

    if given["compiling"]:
        if not isinstance(given["optimizer"], keras.Optimizer | None):
            raise TypeError("a model's optimizer is none of Keras's")
        arguments = configs.build(given["compiling"]) | {"optimizer": given["optimizer"]}
        keras.Model.compile(layer, **arguments, auto_scale_loss=False)
