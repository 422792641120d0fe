"""The stored form of a node's changes: a flat list of instructions, and a table of memory.

It is flat so that nesting has no limit. Each `MAKE` gives the next number to an object.

    (MAKE, kind, key, arguments)        find the object with this key in the first build, or else
                                        make it from the arguments. Either may be None
    (FILL, kind, number, filling, how)  fill an object. One that was found is filled only if `how`
                                        is given, which is (root, touched, removed). For a
                                        namespace those say which entries to set and to delete

A part of the arguments or filling is an atom, or a tuple:

    (number,)           an object
    (MEMORY, index)     bytes, by their place in `Script.places`
    (ADDRESS, number)   the `id` of an object
    (PROCESS, None)     the id of the process
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

MAKE = 0
FILL = 1
MEMORY = "m"
ADDRESS = "a"
PROCESS = "p"


class Script(NamedTuple):
    instructions: list[tuple[Any, ...]]
    private_end: int  # the instructions before this are all that `private` needs
    private: dict[str, Any]  # the changed private attributes, whole, as parts
    attributes: dict[str, Any]  # those of the node's copy of the flow
    places: list[tuple[int, int, int]]  # region, offset and size
    # The region's key in the first build; its root, if it has changed; its bytes, or the number of
    # their buffer; and `Region.storage_place`.
    regions: list[tuple[int | None, str | None, bytes | int | None, str | None]]
    edits: Sequence[tuple[Any, ...]] = ()  # in libraries: each `Edit`, with parts for its last two
