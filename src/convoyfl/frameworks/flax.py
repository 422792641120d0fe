"""Flax: linen's modules, parameters and training states, and NNX's modules and states.

Nearly all are plain objects around JAX's arrays, and pytrees too, so JAX's adapter does the rest.
"""

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from convoyfl.codec.adapter import Adapter, AllowList, Parts
from convoyfl.codec.classes import has_base
from convoyfl.codec.copying import deep_copy
from convoyfl.codec.grammar import Recipe
from convoyfl.frameworks.jax import functions, pytrees
from convoyfl.recovery.kinds.base import Kind

_GRAPHS = ("flax.nnx.pytreelib.Pytree", "flax.nnx.object.Object")  # NNX's modules and optimizers
_VARIABLE = "flax.nnx.variablelib.Variable"
_TRAIN_STATE = "flax.training.train_state.TrainState"
_ID = "flax.ids.FlaxId"
_TRACE = "flax.nnx.tracers.TraceState"


def make_id() -> Any:
    """Linen takes two modules with equal ids for one, and each process counts from the start."""
    from flax import ids

    return ids.uuid()


class _Id(Kind):
    name = "flax id"

    def make(self, *arguments: Any) -> Any:
        return make_id()


class _Trace(Kind):
    """Says under which of JAX's transforms a variable was made. Between steps there is none."""

    name = "flax trace"

    def make(self, *arguments: Any) -> Any:
        from flax.nnx import tracers

        return tracers.TraceState()


def _take_graph_apart(module: Any) -> Parts:
    """Unlike a pytree, a graph knows which variables are shared."""
    from flax import nnx

    graph, state = nnx.split(module)
    parts = _parts_of_pytree(state)
    return Parts(parts.named, lambda results: nnx.merge(graph, parts.put_together(results)))


def _take_train_state_apart(state: Any) -> Parts:
    """Its step is one of Python's integers until a jitted function has handled it."""
    parts = _parts_of_pytree(state)

    def put_together(results: Mapping[str, Any]) -> Any:
        import jax

        step = int(results["step"])
        like_the_first = step if type(state.step) is int else jax.numpy.full_like(state.step, step)
        return parts.put_together({**results, "step": like_the_first})

    return Parts({**parts.named, "step": np.int64(state.step)}, put_together)


def _parts_of_pytree(value: Any) -> Parts:
    parts = pytrees.take_apart(value)
    assert parts
    return parts


class Flax(Adapter):
    models = (_VARIABLE, _TRAIN_STATE)

    allowed = AllowList(
        classes=(
            r"flax\.nnx\.(filterlib|graph|graphlib|object|pytreelib|statelib|tracers)\.\w+"
            r"|flax\.core\.frozen_dict\.FrozenDict|flax\.typing\.HashableMapping"
        ),
        bases=(*_GRAPHS, _VARIABLE),
        modules=r"flax(\.(core|linen|nnx|training|typing)(\.\w+)*)?",
    )
    constructors = {"flax.id": make_id}

    kinds = {_ID: _Id(), _TRACE: _Trace()}

    def recipe(self, value: Any) -> Recipe | None:
        return Recipe(make_id, ()) if has_base(type(value), _ID) else None

    def function_recipe(self, function: FunctionType) -> Recipe | None:
        return functions.recipe_for(function)

    def prepare_copy(self, value: Any, memo: dict[int, Any], gradients: bool) -> None:
        """deepcopy would give a variable's bare array, and a module that shares nothing."""
        kind = type(value)
        if has_base(kind, _VARIABLE, *_GRAPHS):
            copied = memo[id(value)] = object.__new__(kind)
            state = value.__getstate__()
            copied.__setstate__({name: deep_copy(each, memo) for name, each in state.items()})

    def is_leaf(self, kind: type) -> bool:
        return has_base(kind, _TRACE)

    def is_mutable(self, kind: type) -> bool | None:
        """Modules of one class may share the table that says which attributes are data."""
        return False if kind.__name__ == "HashableMapping" else None

    def weights(self, value: Any) -> Iterable[Any]:
        import jax

        return list(jax.tree_util.tree_leaves(value))

    def take_apart(self, value: Any) -> Parts | None:
        kind = type(value)
        if has_base(kind, "flax.nnx.rnglib.RngState"):  # a key and its count belong together
            return Parts({}, lambda results: deep_copy(value, {}))
        if has_base(kind, *_GRAPHS):
            return _take_graph_apart(value)
        if has_base(kind, _TRAIN_STATE):
            return _take_train_state_apart(value)
        return None


ADAPTER = Flax()
