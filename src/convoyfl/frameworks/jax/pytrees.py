"""Pytrees: objects whose classes have told JAX how to take them apart and put them together."""

from collections.abc import Mapping
from typing import Any

from convoyfl.codec.adapter import Parts
from convoyfl.codec.grammar import Recipe


def take_apart(value: Any) -> Parts | None:
    """Its children, by their names. Functions among them are kept, as its static fields are."""
    import jax

    keyed, structure = jax.tree_util.tree_flatten_with_path(value, lambda part: part is not value)
    if any(child is value for _, child in keyed):
        return None
    children = {_name(key): child for (key,), child in keyed}

    def put_together(results: Mapping[Any, Any]) -> Any:
        return structure.unflatten((children | dict(results)).values())

    return Parts(
        {name: each for name, each in children.items() if _has_numbers(each)}, put_together
    )


def recipe_for_structure(structure: Any) -> Recipe:
    """A `PyTreeDef` travels as an example, since its own way back trusts the bytes."""
    return Recipe(make_structure, (structure.unflatten([0] * structure.num_leaves),))


def make_structure(example: Any) -> Any:
    import jax

    return jax.tree_util.tree_structure(example)


def _name(key: Any) -> Any:
    """What one of JAX's path entries stands for: an attribute's name, a key or an index."""
    return next((getattr(key, each) for each in ("name", "key", "idx") if hasattr(key, each)), key)


def _has_numbers(child: Any) -> bool:
    """False for a function, though not for a module that can be called."""
    import jax

    return not (callable(child) and jax.tree_util.all_leaves([child]))
