"""What steps set up in `logging`: loggers' levels, handlers and filters."""

import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from convoyfl.recovery.installed.places import Edit

LOGGER = "logger"  # how such an edit is made, as it is stored

_SETTING_UP = frozenset(
    {"addFilter", "addHandler", "basicConfig", "dictConfig", "disable", "disabled", "fileConfig"}
    | {"handlers", "propagate", "removeFilter", "removeHandler", "setFormatter", "setLevel"}
)
_UNTOUCHED: list[Any] = [logging.NOTSET, True, False, [], []]


def may_be_set_up_by(names: set[str]) -> bool:
    return not _SETTING_UP.isdisjoint(names) or any("set_verbosity" in name for name in names)


class Loggers:
    """A handler that the build made is known by the logger and position at which it was then."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._handlers = {
            (name, position): handler
            for name, logger in _loggers().items()
            for position, handler in enumerate(logger.handlers)
        }
        self._places = {id(handler): place for place, handler in self._handlers.items()}
        self._first = {name: self._state(name, logger) for name, logger in _loggers().items()}
        self._first_disabled = logging.root.manager.disable

    def edits(self) -> Iterator[Edit]:
        for name, logger in _loggers().items():
            state = self._state(name, logger)
            if state != self._first.get(name, _UNTOUCHED):
                yield Edit(LOGGER, ("logging", name or "root"), name, state)
        if logging.root.manager.disable != self._first_disabled:
            yield Edit(LOGGER, ("logging", "disable"), None, logging.root.manager.disable)

    def apply(self, edit: Edit) -> None:
        if edit.key is None:
            logging.disable(edit.value)
            return
        logger = logging.getLogger(edit.key)
        level, logger.propagate, logger.disabled, filters, handlers = edit.value
        logger.setLevel(level)
        if not self._is_librarys(edit.key):
            logger.filters = filters
        logger.handlers = [each for each in logger.handlers if not self._counts(edit.key, each)]
        for found, level, formatter, filters in handlers:
            if handler := self._handlers.get(found) if type(found) is tuple else found:
                handler.level, handler.formatter, handler.filters = level, formatter, filters
                logger.addHandler(handler)

    def _state(self, name: str, logger: logging.Logger) -> list[Any]:
        handlers = [
            [self._places.get(id(each), each), each.level, each.formatter, list(each.filters)]
            for each in logger.handlers
            if self._counts(name, each)
        ]
        filters = list(logger.filters) if logger.filters and not self._is_librarys(name) else []
        return [logger.level, logger.propagate, logger.disabled, filters, handlers]

    def _counts(self, name: str, handler: logging.Handler) -> bool:
        """A library gives its own loggers their handlers again when it is next imported."""
        return (
            id(handler) in self._places
            or isinstance(handler, logging.FileHandler)
            or not self._is_librarys(name)
            or self._is_own(type(handler).__module__)
        )

    def _is_librarys(self, name: str) -> bool:
        package = name.partition(".")[0]
        return package in sys.modules and not self._is_own(package)


def _loggers() -> dict[str, logging.Logger]:
    known = logging.root.manager.loggerDict.copy()
    return {"": logging.root} | {
        name: each for name, each in known.items() if isinstance(each, logging.Logger)
    }
