"""Sums up a build, root by root, so that another process can tell whether it built the same.

Some values differ between any two processes and say nothing about the data: addresses, readings
of a clock, the worker's id and its temporary folder, and the names that libraries make of those.
They are left out. Clock readings are then saved and put back, and ids follow their objects.
"""

import marshal
import os
import re
from collections import defaultdict
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import xxhash

if TYPE_CHECKING:
    from convoyfl.recovery.first_build import Node

_AN_ADDRESS = id(object())
_LOWEST_ADDRESS = _AN_ADDRESS // 2
_HIGHEST_ADDRESS = _AN_ADDRESS * 2

_NAMES_A_PROCESS = re.compile(r"pid|process|owner", re.IGNORECASE)
_ADDRESS = re.compile(r"(?<!\d)\d{14,15}(?!\d)|0x[0-9a-f]{9,12}")
_MADE_UP = re.compile(
    _ADDRESS.pattern
    + r"|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"  # UUIDs
    + r"|(?<![\d-])\d\d[-:]\d\d[-:]\d\d"  # times of day
)


def is_address(value: object) -> bool:
    """Whether it could be what `id` returned."""
    return type(value) is int and _LOWEST_ADDRESS < value < _HIGHEST_ADDRESS and not value % 8


def is_process_id(name: object, value: object) -> bool:
    """Code keeps one to notice a fork, as Transformers' collators do before they reseed."""
    return type(value) is int and value == os.getpid() and bool(_NAMES_A_PROCESS.search(str(name)))


def steady(node: "Node", tokens: list[Any]) -> list[Any]:
    """Less what a library made up anew in this process: in its attributes, and its sets of names.

    Its lists and dicts are taken as they are, since they may hold the user's data.
    """
    if not node.in_library or not (node.label == "__dict__" or type(node.value) is set):
        return tokens
    pattern = _MADE_UP if node.label == "__dict__" else _ADDRESS
    return [pattern.sub("", each) if type(each) is str else each for each in tokens]


class Fingerprints:
    """A root's fingerprint is the sum of its nodes', so their order does not matter."""

    def __init__(self) -> None:
        self.by_root: dict[str, int] = defaultdict(int)
        self._with_addresses: list[tuple[str, Node, list[Any]]] = []
        scratch = os.fsencode(os.environ.get("TMPDIR", ""))
        self._temporary = re.compile(re.escape(scratch) + rb"[\w./-]*") if scratch else None

    def add(self, root: str, node: "Node", tokens: list[Any]) -> None:
        tokens = steady(node, tokens)
        if int in map(type, tokens) and any(map(is_address, tokens)):
            self._with_addresses.append((root, node, tokens))
        else:
            self._add(root, node.key, tokens)

    def finish(self, known: Container[int]) -> None:
        """Call after a walk, when `known` has the address of every object that it found."""
        for root, node, tokens in self._with_addresses:
            # A library's tables by `id` also have entries for objects that are gone.
            is_table = node.in_library and type(node.value) is not list
            tokens = [
                None if is_address(each) and (is_table or each in known) else each
                for each in tokens
            ]
            self._add(root, node.key, tokens)
        self._with_addresses = []

    def _add(self, root: str, key: int, tokens: list[Any]) -> None:
        # Version 2 is the last that does not note which equal values are one object.
        data = marshal.dumps(tokens, 2)
        if self._temporary:
            data = self._temporary.sub(b"", data)
        self.by_root[root] = (self.by_root[root] + xxhash.xxh3_64_intdigest(data, key)) % 2**64


def of_area(key: int, digest: Any) -> int:
    return xxhash.xxh3_64_intdigest(marshal.dumps(digest, 2), key)
