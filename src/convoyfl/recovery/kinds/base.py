"""What recovery needs to know about any kind of object."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar

from convoyfl.codec import libraries
from convoyfl.codec.classes import dotted

ATOMS = frozenset({type(None), bool, int, float, complex, str})

Label = str | int | tuple[int]  # an attribute's name, a key or an index, or else a mere position


class Absent:
    """Stands in an empty slot or cell."""


class Unsavable(Exception):
    """An object that a new worker could not make again. `problem` follows its name."""

    def __init__(self, problem: str, cure: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.cure = cure


class Kind:
    """How to look into one kind of object, save it, and make or patch it after a restart.

    To notice a change, what `held` returns is compared by identity, and `signature` by equality.
    An object is saved as the `arguments` of `make` and the `filling` for `fill`. The arguments must
    exist before the object does, so whatever can lead back to it belongs in the filling.
    """

    name: ClassVar[str]  # as stored, so it never changes

    is_constant: ClassVar[bool] = False  # never changes, and any equal one will do
    is_patchable: ClassVar[bool] = False  # `fill` can change one in place; else it is replaced
    has_signature: ClassVar[bool] = False
    is_handle: ClassVar[bool] = False  # means nothing outside its process, so no export has it
    is_output: ClassVar[bool] = False  # may have a buffer, which is flushed after each task
    is_always_saved: ClassVar[bool] = False  # a second build need not make it alike
    is_generator: ClassVar[bool] = False  # of random numbers

    by_name: ClassVar[dict[str, "Kind"]] = {}

    def __init__(self) -> None:
        Kind.by_name.setdefault(self.name, self)

    def held(self, value: Any) -> Sequence[Any]:
        """The objects that it refers to."""
        return ()

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        """A name for each held object, which finds it again in another build."""
        return ((position,) for position in range(len(held)))

    def glimpses(self, values: list[Any]) -> list[Collection[Any]] | None:
        """Collections that differ whenever `held` does for any of these, and are quicker to get."""
        return None

    def signature(self, value: Any) -> object:
        """Its state beyond the held objects."""
        return None

    def fingerprint(self, value: Any) -> Any:
        """Plain data that is the same in any process for the same build of it."""
        return self.signature(value)

    def doubt(self, value: Any) -> Unsavable | None:
        """Why nobody can tell whether it has changed, if that is so."""
        return None

    def arguments(self, value: Any) -> Sequence[Any]:
        return ()

    def filling(self, value: Any) -> Sequence[Any] | None:
        return self.held(value) if self.is_patchable else None

    def copied(self, value: Any) -> Sequence[Any]:
        """Its arrays that come back as copies, and so must share no memory that can be written."""
        return ()

    def after_saving(self, value: Any, filling: Sequence[Any]) -> None:
        """Bring the live object into the state that one filled after a restart would be in."""

    def make(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def fill(self, value: Any, filling: list[Any]) -> None:
        raise NotImplementedError

    def flush(self, value: Any) -> Any:
        """If it `is_output`, write out its buffer. Returns the file to sync, if there is one."""

    def held_by(self, holders: Sequence[Any]) -> "Kind":
        """The kind to save it as, given the objects that lead to it."""
        return self

    def reseed(self, value: Any, salt: bytes) -> None:
        """If it is a source of random numbers, move it to a stream that `salt` picks."""


Choice = Kind | Callable[[Any], Kind]  # a function, where the type alone does not settle it


def kind_named(name: str) -> Kind:
    """The kind with this stored name. A library's kinds exist once its adapter is imported."""
    if name not in Kind.by_name:
        libraries.in_use()
        if library := libraries.library_in(name):
            libraries.adapter(library)
    return Kind.by_name[name]


def adapters_choice(kind: type) -> Choice | None:
    """What the adapter of one of the libraries that a class derives from says about it."""
    for adapter in libraries.of_type(kind):
        for name, choice in adapter.kinds.items():
            if is_among(kind, (name,)):
                return choice
    return None


class Namespace(Kind):
    """Patched entry by entry, so that what no step touched stays as the new build has it."""

    is_patchable = True

    def entries(self, value: Any) -> dict[Any, Any]:
        raise NotImplementedError

    def put(self, value: Any, key: Any, item: Any) -> None:
        raise NotImplementedError

    def drop(self, value: Any, key: Any) -> None:
        raise NotImplementedError

    def held(self, value: Any) -> Sequence[Any]:
        entries = self.entries(value)
        return [*entries, *entries.values()]

    def labels(self, value: Any, held: Sequence[Any]) -> Iterable[Label]:
        return entry_labels(held)

    def fill(self, value: Any, filling: list[Any]) -> None:
        for key, item in pairs(filling):
            self.put(value, key, item)


def pairs(held: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    """The entries of a mapping that is laid out as all its keys and then all its values."""
    count = len(held) // 2
    return zip(held[:count], held[count:], strict=True)


def entry_labels(held: Sequence[Any]) -> list[Label]:
    count = len(held) // 2
    labels: list[Label] = [(position,) for position in range(count)]
    for position, key in enumerate(held[:count], count):
        labels.append(key if type(key) in (str, int) else (position,))
    return labels


def is_among(kind: type, names: tuple[str, ...]) -> bool:
    """A name stands for a class and its subclasses, and one that ends in a dot for a package."""
    packages = tuple(name for name in names if name.endswith("."))
    return any(name in names or name.startswith(packages) for name in map(dotted, kind.__mro__))


def cannot_be_saved(value: Any) -> Unsavable:
    name = dotted(type(value)).removeprefix("builtins.")
    return Unsavable(
        f"is a {name}, whose state cannot be saved.",
        "Use it within one step and do not keep it. Or, if it has no position or total that "
        "matters, make it or the object that owns it with convoyfl.rebuilt(factory, ...).",
    )


def advanced_iterator() -> Unsavable:
    return Unsavable(
        "is an iterator that has been advanced, which cannot be saved.",
        "Keep what it iterates over, and make the iterator in each step that needs one. An "
        "object of your own with a position and __next__ can be saved too.",
    )


def shared_with_an_array() -> Unsavable:
    return Unsavable(
        "shares its memory with an array, in a way that cannot be saved.",
        "Keep a copy() of the array or of the table instead.",
    )
