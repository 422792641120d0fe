"""Spells the way to an object as the user would write it."""

from collections.abc import Iterable

from convoyfl.recovery.kinds import containers, objects
from convoyfl.recovery.kinds.base import Kind, Label

_MAPPINGS = (containers.Dict, containers.Ordered, containers.Defaults, objects.Instance)
_LONGEST = 12


def spell(steps: Iterable[tuple[Kind, Label]]) -> str:
    """Each step is a holder's kind, and the label of what it holds.

    Keys can be a site's data. Those that are text are quoted, so that a site can blank them, and
    the others are left out.
    """
    parts = []
    in_attributes = False
    for kind, label in steps:
        if label == "__dict__" or isinstance(label, tuple):
            pass
        elif isinstance(label, int):
            parts.append("[...]" if isinstance(kind, _MAPPINGS) else f"[{label}]")
        elif in_attributes or not isinstance(kind, _MAPPINGS):
            parts.append(f".{label}" if label.isidentifier() else f"[{label!r}]")
        else:
            parts.append(f"[{label!r}]")
        in_attributes = label == "__dict__"
    if len(parts) > _LONGEST:
        parts[_LONGEST // 2 : -_LONGEST // 2] = [" ... "]
    return "".join(parts)
