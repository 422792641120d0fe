"""The questions that convoyfl asks about a library's values. `convoyfl.frameworks` has the answers.

Every member of `Adapter` has a default that means "nothing special", so an adapter holds only what
its library needs. Classes are given by dotted name, as `Class.__module__` and `__qualname__` spell
them, and stand for their subclasses too.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from operator import attrgetter, methodcaller
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convoyfl.codec.grammar import Recipe

if TYPE_CHECKING:
    from convoyfl.recovery.kinds.base import Choice

Array = NDArray[Any]


class AllowList(NamedTuple):
    """What a state from another node may name. The texts are patterns for whole dotted names."""

    # Classes whose instances are made with `__new__` and then given their state.
    classes: str = ""
    # The same for all subclasses of these, which may be any name that the library exports them by.
    bases: tuple[str, ...] = ()
    # Called with whatever arguments the bytes give, so each must be harmless for all of them.
    callables: str = ""
    # May be held as a value, as an activation is, but is never called by the decoder.
    values: str = ""
    # Modules that bytes may cause to be imported.
    modules: str = ""
    # Classes that are not admitted, though they derive from another library's `bases`.
    never: str = ""


class Extent(NamedTuple):
    """The addresses from `start` up to `end` on a device."""

    device: str
    start: int
    end: int

    def lies_in(self, other: "Extent") -> bool:
        return self.device == other.device and other.start <= self.start and self.end <= other.end


class Bits(NamedTuple):
    """Converts an array of integers that hold the bits of a float type that NumPy lacks."""

    widen: Callable[[Array], Array]  # to doubles
    narrow: Callable[[Array], Array]  # and back


class Parts(NamedTuple):
    """What there is to average in a model, and how to build a new model around the results."""

    named: Mapping[Any, Any]
    put_together: Callable[[Mapping[Any, Any]], Any]


class Switch(NamedTuple):
    """A setting of the whole process, such as a default dtype. Both functions get `module`."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]

    @classmethod
    def of_functions(cls, module: str, getter: str, setter: str) -> "Switch":
        def write(owner: Any, value: Any) -> None:
            getattr(owner, setter)(value)

        return cls(module, methodcaller(getter), write)

    @classmethod
    def of_attribute(cls, module: str, path: str) -> "Switch":
        holder, _, name = path.rpartition(".")

        def write(owner: Any, value: Any) -> None:
            setattr(attrgetter(holder)(owner), name, value)

        return cls(module, attrgetter(path), write)


_NONE: Mapping[str, Any] = MappingProxyType({})


class Adapter:
    """All that is special about one library.

    A method that takes a value is called only for values that derive from one of the library's
    classes, unless it says otherwise.

    Some names are stored: the keys of `constructors`, `local_constructors`, `switches` and
    `generator_states()`, and the names of `kinds`. They never change. Each starts with the
    library's name in `LIBRARIES`, by which a process that reads it finds this adapter.
    """

    # What its classes are

    tensors: tuple[str, ...] = ()  # its arrays, which have `shape` and `dtype`
    tables: tuple[str, ...] = ()  # other holders of data that `extents` can locate
    models: tuple[str, ...] = ()  # those that `weights` can look into
    optimizers: tuple[str, ...] = ()  # their `weights` are their own running state
    data_sets: tuple[str, ...] = ()  # may be huge, so they are walked only once

    # Sending

    allowed: AllowList = AllowList()
    # What recipes may name, by id. Bytes from anyone choose the arguments, so each checks them.
    constructors: Mapping[str, Callable[..., Any]] = _NONE

    def recipe(self, value: Any) -> Recipe | None:
        """How to rebuild the value with one of `constructors`. With None, `__reduce__` is asked.

        Raises `Refused`, with a cure, for a value that could not arrive whole.
        """
        return None

    def function_recipe(self, function: FunctionType) -> Recipe | None:
        """The same for a function from the library's modules. With None, it travels by name."""
        return None

    def name_of(self, value: Any) -> str | None:
        """The name in its module, of an object that travels by name and does not know its own.

        Also called for the classes and functions in the library's modules.
        """
        return None

    def admits(self, value: Any) -> bool:
        """Whether a state may hold this named object, though `allowed` does not list it."""
        return False

    def portable(self, reduced: Any) -> Any:
        """What `__reduce__` gave, less what cannot travel. Called for any library's objects."""
        return reduced

    def takes_attributes(self, value: Any) -> bool:
        """Whether a recipe's `state` goes straight into this object's `__dict__`."""
        return False

    def checked_state(self, value: Any, state: Any) -> Any:
        """The state from another node that a new object may be given. Raises if there is none."""
        return state

    def objection(self, value: Any) -> str | None:
        """Why a value without a recipe stays and what to do, where trusting its type is no cure."""
        return None

    def source_arguments(self, value: Any) -> tuple[Any, ...] | None:
        """Plain arguments from which its class makes a top-level constant again, if any."""
        return None

    def source_of_tensor(self, value: Any) -> tuple[str, Array] | None:
        """The name of a function of the library, and the array of which it makes this constant."""
        return None

    # Copying, on the same machine or between the user's own processes

    local_constructors: Mapping[str, Callable[..., Any]] = _NONE  # refused from other nodes

    def local_recipe(self, value: Any) -> Recipe | None:
        """One that also keeps what sending drops, such as gradients and shared memory."""
        return None

    def local_reduced(self, value: Any, reduced: Any) -> Any:
        """What `__reduce__` gave, with what it leaves out."""
        return reduced

    def pickling_recipe(self, value: Any) -> Recipe | None:
        """For Ray, where the value's own pickle is slow or holds more than the value."""
        return None

    def prepare_copy(self, value: Any, memo: dict[int, Any], gradients: bool) -> None:
        """Put a copy into `copy.deepcopy`'s memo, if that would fail or copy too much."""

    # Walking and guarding

    # Words for a copy that has memory of its own, for a library whose `copy()` is not that.
    how_to_copy: str = ""

    def is_leaf(self, kind: type) -> bool:
        """Whether a walk must stay out of its instances."""
        return False

    def is_mutable(self, kind: type) -> bool | None:
        """Whether its instances can change. With None, their way of hashing tells."""
        return None

    def extents(self, value: Any) -> Iterable[Extent]:
        """The memory in which the elements of one of `tensors` or `tables` lie."""
        return ()

    def weights(self, value: Any) -> Iterable[Any]:
        """What one of `models` or `optimizers` has learnt, whose views a site may hand on."""
        return ()

    # Averaging. A library with `tensors` needs `to_array` and `from_array`.

    def to_array(self, tensor: Any) -> Array:
        """Its elements on the CPU, without a copy if possible. Nobody writes to them."""
        raise NotImplementedError

    def from_array(self, array: Array, like: Any) -> Any:
        """A tensor with these elements, and with the dtype, layout and device of `like`."""
        raise NotImplementedError

    def bits(self, tensor: Any) -> Bits | None:
        """How to read `to_array`'s result, if it holds bits and not numbers."""
        return None

    def is_dense(self, tensor: Any) -> bool:
        """Whether `to_array` can show it."""
        return True

    def identity(self, tensor: Any) -> Hashable:
        """Equal for tied weights: tensors that are the same elements of the same memory."""
        return id(tensor)

    def take_apart(self, value: Any) -> Parts | None:
        """The parts of a model. Called for any object that is no array, number or container."""
        return None

    # Restoring after a restart

    # How recovery treats its objects; the first match counts. A name that ends in a dot stands for
    # a package. Instances of classes that are written in Python need no entry.
    kinds: Mapping[str, "Choice"] = _NONE
    switches: Mapping[str, Switch] = _NONE
    # Whether its modules are searched for generators of Python's or NumPy's, to be saved too.
    may_hold_generators: bool = True

    def reseed(self, value: Any, salt: bytes) -> None:
        """If this plain or pickled object is a generator, move it to a stream that `salt` picks."""

    def reduce_for_digest(self, value: Any) -> Any:
        """What to hash in place of a value whose pickle differs from process to process."""
        return NotImplemented

    def compared_as(self, value: Any) -> Any:
        """What a rehearsal compares in its place, if equal values differ in their insides."""
        return value

    # Generators that the user makes, whose positions travel with a script's constants

    generators: tuple[str, ...] = ()

    def position_of(self, generator: Any) -> Array:
        raise NotImplementedError

    def move_to(self, generator: Any, position: Array) -> None:
        raise NotImplementedError

    # The random generators that the library keeps for the whole process

    def generator_states(self) -> dict[str, Any]:
        return {}

    def restore_generators(self, states: Mapping[str, Any]) -> None:
        """`states` has what `generator_states` returned, beside other libraries' entries."""

    def seed_generators(self, seed: int) -> None:
        """Start them afresh from a seed of up to 63 bits."""

    def reseed_generators(self, salt: bytes) -> None:
        """Move them to streams that depend on both their states and `salt`."""

    def advance_generators(self) -> None:
        """Draw once, so that seeds derived from their states differ the next time."""

    # Storages: memory that its tensors share and change in place. Recovery saves each once.

    def storage_extent(self, storage: Any) -> Extent:
        raise NotImplementedError

    def new_storage(self, size: int, device: str) -> Any:
        """One on that device, or on the nearest that this machine has."""
        raise NotImplementedError

    def read_storage(self, storage: Any) -> NDArray[np.uint8]:
        """A copy of the bytes of one that is not on the CPU."""
        raise NotImplementedError

    def write_storage(self, storage: Any, data: NDArray[np.uint8]) -> None:
        """Set the bytes of one that is not on the CPU."""
        raise NotImplementedError
