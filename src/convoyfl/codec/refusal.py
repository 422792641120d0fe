"""The error for a value that may not travel, with the path that leads to it."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeVar

from convoyfl.errors import FlowError

T = TypeVar("T")


class Refused(FlowError):
    """Raised deep inside a value; each container on the way out adds its part of the path."""

    def __init__(self, value: object, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path: list[tuple[str, object]] = []
        # Gives the sentences that follow, which take time to work out. It gets `public_words`.
        self.advice: Callable[[Container[object] | None], str] | None = None
        self._child = value

    @property
    def attribute(self) -> object:
        """The flow's attribute at the start of the path."""
        return self.path[0][1] if self.path else None

    def within(self, parent: object, items: Iterable[tuple[object, object]], form: str) -> None:
        """Note which of a container's items led here. `form` spells its key, as "[{!r}]" does."""
        for key, value in items:
            if value is self._child or key is self._child:
                self.path.insert(0, (form, key))
                break
        self._child = parent

    def within_object(self, parent: object, state: object) -> None:
        """An object's state is a dict of its attributes, and reads better as such."""
        if state is self._child and isinstance(state, Mapping) and self.path:
            self.path[0] = (".{}", self.path[0][1])
        self._child = parent

    def describe(self, public_words: Container[object] | None = None) -> str:
        """Keys can be data, so with `public_words` only those are spelled out."""

        def part(form: str, key: object) -> str:
            if form != "[{}]" and public_words is not None and key not in public_words:
                return form.replace("!r", "").format("...")
            return form.format(key)

        where = "".join(part(form, key) for form, key in self.path)
        advice = self.advice(public_words) if self.advice else ""
        return f"self{where} {self.problem} {advice}".rstrip()

    def __str__(self) -> str:
        return self.describe()


class Untrusted(Refused):
    """A value that needs a class or function which is not admitted. `advice` gives the cure."""

    def __init__(self, value: object, problem: str, needed: str) -> None:
        super().__init__(value, problem)
        self.needed = needed


def skipping_refused(
    values: Mapping[str, object],
    encode: Callable[[dict[str, object]], T],
    may_skip: Callable[[str], bool] = lambda name: True,
) -> tuple[T, list[str]]:
    """Encode as many of the named values as can be, and say which were skipped.

    After each `Refused`, `encode` is called again without that value. The error is raised if
    `may_skip` says that the value is needed.
    """
    kept = dict(values)
    skipped: list[str] = []
    while True:
        try:
            return encode(kept), skipped
        except Refused as refused:
            name = str(refused.attribute)
            if name not in kept or not may_skip(name):
                raise
            del kept[name]
            skipped.append(name)
