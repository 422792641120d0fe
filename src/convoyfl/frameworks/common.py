"""What several adapters need."""

from collections.abc import Mapping
from typing import Any

from convoyfl.codec.classes import has_base
from convoyfl.codec.grammar import Recipe


def as_pickled(value: Any) -> Recipe | None:
    """What the value would tell pickle. None if it has no such recipe, or one with items.

    Storage format 1 finds a private object by counting those before it, and took apart in this way
    all that it had no recipe for. So whatever has a later recipe needs this as its `local_recipe`.
    """
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each library has its own way of saying that it cannot
        return None
    if isinstance(reduced, str) or any(reduced[3:]):
        return None
    return Recipe(*reduced[:3])._replace(holds_objects=True)


def set_public_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    """Raises ValueError for a name that would replace a method or a handle on native memory."""
    for name, item in attributes.items():
        if name.startswith("_") or name == "handle" or hasattr(type(value), name):
            raise ValueError(f"it sets {name!r} of a {type(value).__name__}")
        vars(value)[name] = item


def public_attributes(value: Any, but: tuple[str, ...]) -> dict[str, Any]:
    return {name: item for name, item in vars(value).items() if name[0] != "_" and name not in but}


def is_boosted(value: Any, booster: str, estimator: str) -> bool:
    """Whether it is a library's booster, or one of the estimators that wrap it."""
    kind = type(value)
    return has_base(kind, booster) or any(base.__name__ == estimator for base in kind.__mro__)


def cannot_average_trees(value: Any, how_to_continue: str) -> TypeError:
    return TypeError(
        f"fedavg cannot average a {type(value).__name__}: boosted trees have no mean. Keep each "
        "site's model and average their predictions, or have the sites add trees to one model in "
        f"turn, with {how_to_continue}."
    )


def cannot_average_gaps(how_to_fill: str) -> ValueError:
    return ValueError(
        "fedavg cannot average a column that has missing values. Choose what they count as, with "
        f"{how_to_fill}."
    )
