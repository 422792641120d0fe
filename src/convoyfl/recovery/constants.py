"""Plain values that the flow's top level computes, such as a run's name made from the time.

A second import would give others. They are part of the run, so a restart puts the first back.
"""

import os
from collections.abc import Iterator
from datetime import date
from pathlib import PurePath
from types import ModuleType
from typing import Any

from convoyfl.codec.names import find_anything
from convoyfl.recovery.fingerprints import is_process_id
from convoyfl.recovery.kinds import code

Values = dict[tuple[str, str, str], Any]  # by module, class or "", and name

_LONGEST = 1000


def computed_in(modules: list[ModuleType]) -> Values:
    """Less those that belong to this worker, as its id and the folder of `__file__` do."""
    scratch = os.environ.get("TMPDIR", "\0")
    return {
        (module.__name__, owner, name): value
        for module in modules
        for owner, name, value in _members(module)
        if isinstance(value, int | float | str | date | PurePath)
        and type(value).__module__.partition(".")[0] in ("builtins", "datetime", "pathlib")
        and len(text := str(value) if not isinstance(value, int) else f"{value:x}") < _LONGEST
        and scratch not in text
        and not is_process_id(name, value)
    }


def put_back(values: Values) -> None:
    for (module, owner, name), value in values.items():
        setattr(find_anything(module, owner), name, value)


def _members(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    for name, value in code.MODULE.entries(module).items():
        yield "", name, value
        if type(value) is type and code.name_of(value) == (module.__name__, name):
            yield from ((name, *each) for each in code.CLASS.entries(value).items())
