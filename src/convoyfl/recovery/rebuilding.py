"""`rebuilt`: the flow's word that a restart may simply make an object again."""

import io
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


class _Record(NamedTuple):
    find: Callable[[], Any]
    recipe: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


_records: dict[int, _Record] = {}
_is_recording = False


def rebuilt(factory: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Call `factory` and return its object, which a restart makes again by the same call.

    This is for handles: things that cannot be saved, and of which a new one does as well as the
    old, such as a log writer, a client or a pool of threads. It works in a step, in a
    private-attributes callable and at a module's top level::

        self._writer = rebuilt(SummaryWriter, "logs")

    Nothing inside the object is saved or checked, so whatever it has counted or remembered starts
    afresh after a restart. If it has a `flush` method, that is called after each of its node's
    rounds, so that what a counted round wrote survives a crash.
    """
    # Copied first, since a constructor may take its options out of what it is given.
    recipe = factory, tuple(map(_copy, arguments)), {k: _copy(v) for k, v in keywords.items()}
    made = factory(*arguments, **keywords)
    if _is_recording:
        key = id(made)
        find: Callable[[], Any]
        try:
            find = weakref.ref(made, lambda _: _records.pop(key, None))
        except TypeError:  # then it must stay, or another object could take its id

            def find() -> Any:
                return made

        _records[key] = _Record(find, recipe)
    return made


def _copy(argument: Any) -> Any:
    return argument.copy() if type(argument) is dict else argument


def start_recording() -> None:
    """Only a worker is ever restarted, so elsewhere `rebuilt` is a plain call."""
    global _is_recording
    _is_recording = True


def is_rebuilt(value: Any) -> bool:
    return id(value) in _records


def recipe_of(value: Any) -> tuple[Any, ...]:
    return _records[id(value)].recipe


def any_alive() -> bool:
    return bool(_records)


def flush_all() -> None:
    for record in list(_records.values()):
        if callable(flush := getattr(record.find(), "flush", None)):
            with suppress(ValueError, TypeError):  # it is closed, or is another kind of `flush`
                flush()


def files() -> list[Any]:
    """The open files that these objects have among their attributes."""
    owners = (record.find() for record in list(_records.values()))
    parts = (part for owner in owners for part in getattr(owner, "__dict__", {}).values())
    return [part for part in parts if issubclass(type(part), io.IOBase)]
