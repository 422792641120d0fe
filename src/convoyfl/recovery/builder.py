"""Runs the imports and the callable repeatably, and takes what they make into the first build."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from convoyfl.codec import libraries
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.grammar import FLOW_MODULE, without_collector
from convoyfl.recovery import constants, rebuilding
from convoyfl.recovery.chance import Chance
from convoyfl.recovery.changes import Changes
from convoyfl.recovery.clock import Clock
from convoyfl.recovery.first_build import FirstBuild, Node
from convoyfl.recovery.imports import ImportWatch
from convoyfl.recovery.installed.watch import LibraryWatch
from convoyfl.recovery.kinds import Kinds
from convoyfl.recovery.modules import OwnModules
from convoyfl.recovery.process import SharedGenerators
from convoyfl.recovery.record import Origin

# Imports the code. Returns a flow with no attributes, and what builds the private ones.
Import = Callable[[], tuple[Any, Callable[[], dict[str, Any]]]]

CALLABLE = "the callable"  # a stage of the build; the others are named after their modules


class Builder:
    """Repeats the build that `origin` describes, and notes there whatever is new.

    Call `load` and then `call`. From then on, a module of the user's that a step imports joins the
    first build before the step can use it.
    """

    def __init__(
        self, origin: Origin, seed: bytes, modules: OwnModules, blob_store: BlobStore
    ) -> None:
        self._origin = origin
        self._modules = modules
        self._blob_store = blob_store
        self._clock = Clock(origin.computed)
        self._chance = Chance(seed, origin.births, modules.is_own)
        self._watch = ImportWatch(self._is_watched, self._around_import)
        self._is_importing = True
        self._libraries_loading: list[str] = []
        self._shipped: set[str] = set()
        self.build = FirstBuild(Kinds(modules.is_own), blob_store.digest, self._clock)
        self.changes = Changes(self.build)
        self.libraries = LibraryWatch(self.build)
        self.tops: list[Node] = []  # of the private attributes, and then of each module
        rebuilding.start_recording()
        self._chance.seed_process()
        self.generators = SharedGenerators()

    def load(self, load: Import, is_same_source: bool) -> tuple[Any, Callable[[], dict[str, Any]]]:
        self._watch.install()
        with self._chance.repeating("the imports", from_birth=False):
            loaded = load()
        self._watch.install()  # again, ahead of the finder of the flow's own modules
        if is_same_source:
            constants.put_back(self._origin.constants)
        else:
            self._origin.computed = self._clock.so_far()
        shipped = filter(self._modules.is_shipped, list(sys.modules))
        self._origin.constants = constants.computed_in([sys.modules[name] for name in shipped])
        return loaded

    def call(self, build_private: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        with self._chance.repeating(CALLABLE):
            private = build_private()
        if not private:  # nothing was built, so no task needs to save these states
            del self._origin.births[CALLABLE]
        with without_collector():
            nodes = self.build.add_private(private)
            self.tops.append(nodes[0])
            self._add_modules(nodes)
            if lodgers := self.libraries.take_lodgers():
                nodes = self.build.add_lodgers(lodgers)
                self.tops.append(nodes[0])
                self.changes.watch(nodes)
                self._blob_store.release()
        self._is_importing = False
        return private

    def import_the_rest(self) -> None:
        """What steps imported, or the callable only the first time, as when it filled a cache."""
        for name in self._origin.modules.copy():
            with suppress(ModuleNotFoundError):  # edited code has done away with it
                importlib.import_module(name)

    def is_shipped(self, root: str) -> bool:
        """Whether it is a global of the flow's own source."""
        return root.rpartition(".")[0] in self._shipped

    def _add_modules(self, unwatched: list[Node]) -> list[Node]:
        found = self.build.add_modules(self._modules.take_new())
        for top in (node for node in found if node.parent is None):
            name = top.value.__name__
            self.tops.append(top)
            if name not in self._origin.modules and top.root != FLOW_MODULE:
                self._origin.modules.append(name)
            if self._modules.is_shipped(name):
                self._shipped.add(top.root)
        self.changes.watch(unwatched + found)
        self.libraries.extend()
        self._blob_store.release()
        return found

    def _is_watched(self, module: str) -> bool:
        return (
            libraries.is_way_in(module) or self._joins_the_build(module) or self._is_spelt(module)
        )

    def _is_spelt(self, module: str) -> bool:
        """Whether it is a library's that a step imports by name, and so may go on to change."""
        is_outermost = not self._is_importing and not self._libraries_loading
        return is_outermost and self.libraries.is_spelt(module)

    def _joins_the_build(self, module: str) -> bool:
        """Whether it is the user's, and not imported as a part of something that joins anyway."""
        return not self._is_importing and self._modules.is_own(module)

    def _around_import(self, module: str) -> AbstractContextManager[None]:
        is_own = self._joins_the_build(module)
        return self._around_own_import(module) if is_own else self._around_library_import(module)

    @contextmanager
    def _around_library_import(self, module: str) -> Iterator[None]:
        """A library's adapter may be what imports it, and cannot seed it until it has loaded."""
        library = libraries.library_of(module) or ""
        is_outermost = library not in self._libraries_loading
        self._libraries_loading.append(library)
        try:
            yield
        finally:
            self._libraries_loading.remove(library)
        if is_outermost and library in libraries.imported():
            self._chance.seed_library(library)
        if self._is_spelt(module):
            self.libraries.extend()

    @contextmanager
    def _around_own_import(self, module: str) -> Iterator[None]:
        self._is_importing = True
        try:
            with self._chance.repeating(module):
                yield
        except BaseException:
            del self._origin.births[module]
            raise
        finally:
            self._is_importing = False
        is_first_time = module not in self._origin.modules
        if is_first_time:  # ahead of those that it has imported, which must follow from it again
            self._origin.modules.append(module)
        nodes = self._add_modules([])
        if is_first_time and self._origin.salt:
            for node in nodes:
                node.kind.reseed(node.value, self._origin.salt)
