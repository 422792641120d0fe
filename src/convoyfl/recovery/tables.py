"""Notices other data in an SQLite file that the build has opened.

A database that is written while the worker lives is a log or a live source, and lies outside the
process. Any other is data, and each table that had rows must have the same after a restart.
"""

from contextlib import suppress
from typing import Any

from convoyfl.recovery.first_build import FirstBuild
from convoyfl.recovery.kinds.stores import Database

Digests = dict[str, dict[str, str]]  # by the path to the connection, and by table


class Tables:
    """Make it when the first build is done."""

    def __init__(self, build: FirstBuild) -> None:
        self._built: Digests = {}
        self._unwritten: dict[str, tuple[Database, Any, object]] = {}
        for node in build.nodes.values():
            kind = node.kind
            if isinstance(kind, Database) and build.is_checked(node.root):
                with suppress(Exception):  # it is locked, or needs a module that is not loaded
                    if writes := kind.writes(node.value):
                        self._built[node.path()] = kind.tables(node.value)
                        if not node.value.total_changes:
                            self._unwritten[node.path()] = kind, node, writes

    def unwritten(self) -> Digests:
        """Those of the databases to which nobody has written since they were opened."""
        for path, (kind, node, writes) in list(self._unwritten.items()):
            is_same = False
            with suppress(Exception):  # a writer has locked it, or the steps have let go of it
                is_same = kind.writes(node.value) == writes
            if not is_same:
                del self._unwritten[path]
        return {path: self._built[path] for path in self._unwritten}

    def differing_from(self, saved: Digests) -> list[str]:
        """Only those databases are checked from here on, since the others have been written."""
        self._unwritten = {path: each for path, each in self._unwritten.items() if path in saved}
        # A table that was empty is not among the saved ones, and must not join them now.
        different = []
        for path in self._built.keys() & saved.keys():
            if not saved[path].items() <= self._built[path].items():
                different.append(path)
            self._built[path] = saved[path]
        return sorted(different)
