"""Builds a node, brings it back to a saved state, and saves it after each task."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convoyfl.codec.buffers import Packer
from convoyfl.codec.nodes import FLOW_MODULE, without_collector
from convoyfl.codec.shelf import Shelf
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.messages import OwnState, encode, files_of, new_hash
from convoyfl.recovery import constants, format1, rebuilding, record
from convoyfl.recovery.chance import Chance
from convoyfl.recovery.changes import Changes
from convoyfl.recovery.clock import Clock
from convoyfl.recovery.first_build import PRIVATE, FirstBuild, Node
from convoyfl.recovery.imports import ImportWatch
from convoyfl.recovery.kinds import Kinds, handles
from convoyfl.recovery.kinds.base import Kind
from convoyfl.recovery.modules import OwnModules
from convoyfl.recovery.outputs import Outputs
from convoyfl.recovery.process import ProcessState, SharedGenerators, restore_import_path
from convoyfl.recovery.reader import Misfit, Reader
from convoyfl.recovery.record import Origin, Progress, Record
from convoyfl.recovery.reseeding import reseeding
from convoyfl.recovery.writer import FLOW, Problem, Writer
from convoyfl.text import listing

# Imports the code. Returns a flow with no attributes, and what builds the private ones.
Import = Callable[[], tuple[Any, Callable[[], dict[str, Any]]]]

_RESTARTED = "This node's worker was restarted, and"
_CALLABLE = "the callable"  # a stage of the build; the others are named after their modules


@dataclass(frozen=True)
class Terms:
    """What a worker is told about the state that it is to keep."""

    saved: OwnState | None
    folder: Path  # in which the steps work
    first_files: Path  # see `Outputs.begin`
    source: str = ""  # the hash of the code
    loader: str = ""  # the dotted name of the private attributes' callable or dict
    seed: bytes = b""
    accepts_new_data: bool = False
    accept_command: str = ""


class OwnStateKeeper:
    """Raises `StorageError`, naming the attribute, if the saved state cannot be brought back."""

    def __init__(self, load: Import, shelf: Shelf, vocabulary: Vocabulary, terms: Terms) -> None:
        saved = terms.saved
        self.flow: Any
        self.private: dict[str, Any]
        self.hidden: list[str] = []
        self._unsaved = _unsaved_of(saved)
        self._shelf = shelf
        self._vocabulary = vocabulary
        self._terms = terms
        self._is_same_source = saved is not None and saved.source == terms.source
        self._seed = (saved and saved.seed) or terms.seed or os.urandom(32)
        self._modules = OwnModules(vocabulary, terms.loader)
        self._tops: list[Node] = []
        self._shipped_tops: list[str] = []
        self._is_importing = self._is_building = True
        self._pickled_origin: tuple[object, bytes] | None = None
        self.require_whole(lambda name: True)

        stored = Record(saved.graph, shelf) if saved and saved.layout == record.LAYOUT else None
        self._origin = stored.origin() if stored else Origin()
        self._clock = Clock(self._origin.computed)
        self._build = FirstBuild(Kinds(self._modules.is_own), shelf.digest, self._clock)
        self._changes = Changes(self._build)
        self._chance = Chance(self._seed, self._origin.births, self._modules.is_own)
        sizes = stored.progress.file_sizes if stored else {}
        self._outputs = Outputs(terms.folder, self._origin.built_files, sizes)
        self._watch = ImportWatch(self._is_watched, self._around_import)
        rebuilding.start_recording()
        self._chance.seed_process()
        shared = SharedGenerators()
        with self._outputs.shielded():
            older = self._build_first(load, saved if stored is None else None)
            self._process = ProcessState(self._modules.is_own, shared)
            if stored:
                restore_import_path(stored.progress.process)
                self._import_again()
        self.build = self._name_build()
        if stored:
            self._restore(stored)
        elif older:
            self.require_whole(lambda name: name not in self.private)
            self.hidden = older.restore(self.private, vars(self.flow))
        else:
            self._outputs.begin(self._first_outputs(), terms.first_files)
        self._origin.built_files = self._outputs.built
        self._is_building = False
        shelf.settle()

    def require_whole(self, replaced: Callable[[str], bool] = lambda name: False) -> None:
        """Raise if the restored state lacks something that is not about to be replaced anyway."""
        for root, problem in self._unsaved.items():
            owner, _, name = root.partition(".")
            if owner != FLOW or not replaced(name):
                raise StorageError(f"{_RESTARTED} its state cannot be brought back: {problem}")
        if not self._is_building:
            self._unsaved = {}

    def reseeded(self, salt: bytes) -> AbstractContextManager[None]:
        """Around a task: move every random generator to a stream of its own, which `salt` picks."""
        self._origin.salt = new_hash(self._origin.salt + salt).digest()
        self._process.reseed(salt)
        return reseeding(self.flow, self._roots(), self._changes.reachable, salt)

    @without_collector()
    def save(self, attributes: dict[str, Any], hidden: list[str]) -> OwnState:
        """Ends a hand-over, whose hashes it reuses for the buffers that were just sent.

        What cannot be saved is no failure yet: the live worker goes on, and only a restart fails.
        """
        try:
            self._changes.update(self._roots())
            changed = self._changes.changed_entries(self._tops[0])
            writer = Writer(self._build, self._anchors(), self._vocabulary.spell)
            packer = Packer(self._shelf)
            writer.private({name: self.private[name] for name in changed})
            writer.attributes(attributes)
            writer.patches(self._changes.changed)
            script, private_blobs = writer.finish(packer)
            self._outputs.settle([*self._first_outputs(), *writer.outputs])
            progress = Progress(hidden, self._process.capture(), self._outputs.sizes)
            graph = record.pack(packer, self._origin_as_bytes(), progress, script)
        finally:
            self._shelf.release()
        doubts = (each for each in self._build.doubts if self._build.is_checked(each[0].root))
        problems = {node.root: Problem(node.path(), why) for node, why in doubts}
        unsaved = {
            root: self._sentence(each) for root, each in (problems | writer.problems).items()
        }
        kept = {blob.digest for blob in (graph.skeleton, *graph.buffers[:private_blobs])}
        folders = map(self._modules.operators_folder, writer.modules)
        return OwnState(
            graph,
            changed,
            [digest for digest in files_of(graph) if changed and digest in kept],
            unsaved,
            sorted(set(filter(None, folders))),
            self._terms.source,
            record.LAYOUT,
            self._seed,
            self.build,
        )

    # The first build

    def _build_first(self, load: Import, older: OwnState | None) -> format1.SavedState | None:
        origin, chance = self._origin, self._chance
        self._watch.install()
        with chance.repeating("the imports", from_birth=False):
            self.flow, build_private = load()
        self._watch.install()  # again, ahead of the finder of the flow's own modules
        if self._is_same_source:
            constants.put_back(origin.constants)
        else:
            origin.computed = self._clock.so_far()
        shipped = (
            sys.modules[name] for name in list(sys.modules) if self._modules.is_shipped(name)
        )
        origin.constants = constants.computed_in(list(shipped))
        saved = format1.SavedState(older, self._shelf, self._vocabulary) if older else None
        if saved and saved.birth:
            origin.births[_CALLABLE] = saved.birth
        with chance.repeating(_CALLABLE):
            self.private = build_private()
        if not self.private:  # nothing was built, so no task needs to save these states
            del origin.births[_CALLABLE]
        with without_collector():
            nodes = self._build.add_private(self.private)
            self._tops.append(nodes[0])
            self._add_modules(nodes)
        self._is_importing = False
        return saved

    def _import_again(self) -> None:
        """Also those that the callable imported only the first time, as when it filled a cache."""
        for name in self._origin.modules.copy():
            with suppress(ModuleNotFoundError):  # edited code has done away with it
                importlib.import_module(name)

    def _add_modules(self, nodes: list[Node]) -> list[Node]:
        found = self._build.add_modules(self._modules.take_new())
        for top in (node for node in found if node.parent is None):
            self._tops.append(top)
            if top.value.__name__ not in self._origin.modules and top.root != FLOW_MODULE:
                self._origin.modules.append(top.value.__name__)
            if self._modules.is_shipped(top.value.__name__):
                self._shipped_tops.append(top.root)
        self._changes.watch(nodes + found)
        self._shelf.release()
        return found

    def _is_watched(self, module: str) -> bool:
        return module == "torch" or (not self._is_importing and self._modules.is_own(module))

    @contextmanager
    def _around_import(self, module: str) -> Iterator[None]:
        """A module of the user's that a step imports joins the first build, before it is used."""
        if module == "torch":
            yield
            self._chance.seed_torch()
            return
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
        for node in nodes if is_first_time and self._origin.salt else ():
            node.kind.reseed(node.value, self._origin.salt)

    def _name_build(self) -> str:
        """The saved name holds until the operator accepts other data."""
        saved = self._terms.saved
        if saved and saved.build and not self._terms.accepts_new_data:
            return saved.build
        data = sorted(each for each in self._build.sums().items() if not self._is_shipped(each[0]))
        return new_hash(encode([saved and saved.build, data])).hexdigest()

    def _is_shipped(self, root: str) -> bool:
        return root.rpartition(".")[0] in self._shipped_tops

    # Restoring

    def _restore(self, stored: Record) -> None:
        build, main = self._build, self._vocabulary.main
        if not self._terms.accepts_new_data:
            self._require_same_build({key for key, root, *_ in stored.script.regions if root})
        found: dict[int, Any] = {node.key: node for node in build.nodes.values()}
        found |= {area.key: area for area in build.areas}

        def may_lose(root: str) -> bool:
            return self._terms.accepts_new_data or root not in build.roots

        reader = Reader(stored.script, stored.buffer, found | self._anchors(), may_lose, main)
        try:
            # A factory that is called again may open its log as the callable does.
            calls = any(each[1] == handles.REBUILT.name for each in stored.script.instructions)
            with without_collector(), self._outputs.shielded() if calls else nullcontext():
                vars(self.flow).update(reader.restore())
            self._process.restore(stored.progress.process)
        except Misfit as misfit:
            subject = self._spelt(misfit.root) if misfit.root else "its saved state"
            raise StorageError(
                f"{_RESTARTED} {subject} {misfit}. Put back the code and the data that the run "
                "had, or start a new run."
            ) from None
        except StorageError:
            raise
        except Exception as error:
            raise StorageError(
                f"{_RESTARTED} its saved state no longer loads ({type(error).__name__}: "
                f"{str(error)!r}). If a class or a file was renamed or removed, put it back."
            ) from error
        self.hidden = stored.progress.hidden

    def _require_same_build(self, overwritten: set[int | None]) -> None:
        sums = self._build.sums(lambda area: area.key in overwritten)
        different = [
            self._spelt(root)
            for root, first in self._origin.fingerprints.items()
            if sums.get(root) != first and self._must_be_alike(root)
        ]
        if different:
            raise StorageError(
                f"{_RESTARTED} {listing(different, most=10)} came out differently than when this "
                "run began. Either the data has changed, or the code that loads it depends on "
                "something like the time. Put back the earlier data, or to go on with what there "
                f"is now, have the operator run `{self._terms.accept_command}`."
            )

    def _must_be_alike(self, root: str) -> bool:
        """Edited code may change its own globals, and a global that is gone cannot be in use."""
        if root.startswith(f"{PRIVATE}."):
            return True
        return root in self._build.roots and (self._is_same_source or not self._is_shipped(root))

    # Saving

    def _roots(self) -> list[Any]:
        return [vars(self.flow), *(top.value for top in self._tops)]

    def _anchors(self) -> dict[int, Any]:
        return {1: self.flow, 2: vars(self.flow), 3: self.flow.runtime}

    def _first_outputs(self) -> list[tuple[Kind, Any]]:
        return [(node.kind, node.value) for node in self._build.outputs if not node.is_gone]

    def _origin_as_bytes(self) -> bytes:
        origin = self._origin
        changed = [area.key for area in self._build.areas if area.is_saved]
        version = changed, len(origin.modules), origin.salt
        if self._pickled_origin is None or self._pickled_origin[0] != version:
            origin.fingerprints = self._build.sums(lambda area: area.is_saved)
            self._pickled_origin = version, origin.pickled()
        return self._pickled_origin[1]

    def _sentence(self, problem: Problem) -> str:
        cure = problem.unsavable.cure
        if problem.path.startswith(f"{FLOW}."):
            cure += " A fan-out that sends this attribute, or update=, would replace it."
        return f"{self._spelt(problem.path)} {problem.unsavable.problem} {cure}"

    def _spelt(self, path: str) -> str:
        owner, _, rest = path.partition(".")
        if owner in (PRIVATE, FLOW):
            return f"self.{rest}"
        return f"the global {rest if owner == FLOW_MODULE else path}"


def _unsaved_of(saved: OwnState | None) -> dict[str, str]:
    if saved is None or saved.layout == record.LAYOUT:
        return dict(saved.unsaved) if saved else {}
    return {f"{FLOW}.{name}": f"self.{name} {problem}" for name, problem in saved.unsaved.items()}


def saved_private_attributes(own: OwnState, shelf: Shelf, vocabulary: Vocabulary) -> dict[str, Any]:
    """Those that steps have changed, with None in place of what the callable would rebuild."""
    if own.layout != record.LAYOUT:
        return format1.SavedState(own, shelf, vocabulary).export()
    stored = Record(own.graph, shelf)
    try:
        return Reader(stored.script, stored.buffer, {}, lambda root: True, vocabulary.main).export()
    except (ImportError, AttributeError) as error:
        raise StorageError("The saved private attributes no longer load.") from error
