"""Moves a site's random generators to new streams, for a task that must not repeat their noise."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from convoyfl.recovery.kinds.base import Kind

Walk = Callable[[Iterable[Any]], Iterable[tuple[Any, Kind]]]


@contextmanager
def reseeding(flow: Any, roots: list[Any], walk: Walk, salt: bytes) -> Iterator[None]:
    """Around the task. `salt` picks the streams.

    A generator that the task puts on the flow under a new name is moved too, since the task before
    it may have made the same one from the same seed.
    """
    moved: dict[int, Any] = {}

    def move(containers: list[Any]) -> None:
        for value, kind in list(walk(containers)):
            if id(value) not in moved:
                moved[id(value)] = value
                kind.reseed(value, salt)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if vars(self).get(name) is None and not name.startswith("_convoy"):
            move([[value]])
        inherited(self, name, value)

    move(roots)
    flow_class: Any = type(flow)
    own = vars(flow_class).get("__setattr__")
    inherited = flow_class.__setattr__
    flow_class.__setattr__ = set_attribute
    try:
        yield
    finally:
        del flow_class.__setattr__
        if own:
            flow_class.__setattr__ = own
