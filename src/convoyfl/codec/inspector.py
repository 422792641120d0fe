"""Applies a guard to values that stay in this process, as if they were being sent."""

from types import FunctionType
from typing import Any

from numpy.typing import NDArray

from convoyfl.codec import closures
from convoyfl.codec.encoder import Discard, Encoder
from convoyfl.codec.grammar import Recipe
from convoyfl.codec.guard import Guard
from convoyfl.codec.refusal import Refused
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.codec.walk import is_tensor_type


class Inspector(Encoder):
    """Visits what the encoder would, and writes nothing. Only the guard can refuse a value."""

    refuses_added_attributes = False

    def __init__(self, guard: Guard) -> None:
        super().__init__(Discard(), Vocabulary("", lambda module: False), guard)

    def array(self, value: NDArray[Any], depth: int) -> Any:
        return None

    def other(self, value: Any, depth: int) -> Any:
        return None if is_tensor_type(type(value)) else super().other(value, depth)

    def function(self, value: FunctionType, depth: int) -> Any:
        if closures.is_users_closure(value):
            self.remember(value)
            captured = closures.captured_by(value).items()
            sent = {name: each for name, each in captured if not closures.is_flow(each)}
            self._parts(value, sent, depth, ".<captured>.{}")
            self._parts(value, closures.settings_of(value), depth, ".{}")

    def recipe(self, value: Any) -> Recipe | None:
        try:
            return super().recipe(value)
        except Refused:  # it could not be sent, but need not be
            return None

    def name(self, value: Any, name: str) -> Any:
        return None

    def may_build(self, make: Any, tag: int) -> bool:
        return True

    def reduce(self, value: Any) -> Any:
        try:
            return super().reduce(value)
        except Refused:
            # It is a handle, such as a lock. Any text makes it a named object, with no parts.
            return "handle"
