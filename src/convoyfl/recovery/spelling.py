"""The names that the user's functions spell, which tell what their steps can get at."""

import opcode
from collections.abc import Iterable
from types import CodeType, ModuleType

from convoyfl.codec.code import nested_code

_ASSIGNING = {opcode.opmap["STORE_ATTR"], opcode.opmap["DELETE_ATTR"]}
_ASSIGNING_GLOBALS = {opcode.opmap["STORE_GLOBAL"]}
_LONGEST = 200  # a longer text is no dotted name

# With these, code assigns to an attribute whose name is a text.
_BY_TEXT = frozenset({"setattr", "delattr", "__setattr__", "patch", "vars", "__dict__"})


class Spelling:
    """It grows as modules join the build."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # also texts, which `getattr` could make names of
        self.assigned: set[str] = set()  # the attributes that they set or delete
        self._texts: set[str] = set()

    @property
    def assigns_by_text(self) -> bool:
        return not _BY_TEXT.isdisjoint(self.names)

    def add(self, module: ModuleType) -> None:
        try:
            top_level = module.__spec__.loader.get_code(module.__name__)  # type: ignore[union-attr]
            _, *functions = nested_code(top_level)
        except Exception:  # with no code to read, any of its globals may be in use
            self.names.update(vars(module))
            return
        for code in functions:
            self._texts |= _parts(each for each in code.co_consts if type(each) is str)
            self.names |= _parts(code.co_names)
            self.assigned |= _operands(code, _ASSIGNING)
        self.names |= self._texts
        if self.assigns_by_text:
            self.assigned |= self._texts


def names_in(code: CodeType) -> set[str]:
    return {name for each in nested_code(code) for name in each.co_names}


def globals_assigned_in(code: CodeType) -> set[str]:
    return {name for each in nested_code(code) for name in _operands(each, _ASSIGNING_GLOBALS)}


def _parts(dotted_names: Iterable[str]) -> set[str]:
    return {part for each in dotted_names if len(each) < _LONGEST for part in each.split(".")}


def _operands(code: CodeType, operations: set[int]) -> set[str]:
    """The names that these operations act on. `dis` would take twenty times as long."""
    found = set()
    raw = code.co_code
    high = 0
    for operation, low in zip(raw[::2], raw[1::2], strict=True):
        if operation in operations:
            found.add(code.co_names[high | low])
        high = (high | low) << 8 if operation == opcode.EXTENDED_ARG else 0
    return found
