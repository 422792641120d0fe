"""Brings a newly built node back to a saved state, and saves it after each task."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.buffers import Packer
from convoyfl.codec.grammar import FLOW_MODULE, without_collector
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import OwnState, Packed, encode, files_of, new_hash
from convoyfl.recovery import record
from convoyfl.recovery.builder import CALLABLE, Builder, Import
from convoyfl.recovery.first_build import PRIVATE
from convoyfl.recovery.installed.places import Edit
from convoyfl.recovery.kinds import handles
from convoyfl.recovery.kinds.base import Kind
from convoyfl.recovery.modules import OwnModules
from convoyfl.recovery.outputs import Outputs
from convoyfl.recovery.process import ProcessState, restore_import_path
from convoyfl.recovery.record import Origin, Progress, Record
from convoyfl.recovery.reseeding import reseeding
from convoyfl.recovery.tables import Digests, Tables
from convoyfl.recovery.writer import FLOW, Problem, Writer
from convoyfl.text import listing

if TYPE_CHECKING:
    from convoyfl.recovery.format1 import SavedState

_RESTARTED = "This node's worker was restarted, and"


@dataclass(frozen=True)
class Terms:
    """What a worker is told about the state that it is to keep."""

    saved: OwnState | None
    folder: Path  # in which the steps work
    first_files: Path  # see `Outputs.begin`
    source: str = ""  # the hash of the code
    loader: str = ""  # the dotted name of the private attributes' callable or dict
    seed: bytes = b""
    accepted_build: str | None = None  # see `jobs.Setup`
    accept_command: str = ""


class OwnStateKeeper:
    """Raises `StorageError`, naming the attribute, if the saved state cannot be brought back."""

    def __init__(
        self, load: Import, blob_store: BlobStore, vocabulary: Vocabulary, terms: Terms
    ) -> None:
        saved = terms.saved
        self.hidden: list[str] = []  # private attributes that the aggregator's steps have deleted
        self._blob_store = blob_store
        self._vocabulary = vocabulary
        self._terms = terms
        self._is_same_source = saved is not None and saved.source == terms.source
        self._seed = (saved and saved.seed) or terms.seed or os.urandom(32)
        self._modules = OwnModules(vocabulary, terms.loader)
        self._pickled_origin: tuple[object, bytes] | None = None
        self._unsaved = _unsaved_of(saved)
        self._require_saved(but=lambda name: True)  # before the callable can touch any file

        stored = (
            Record(saved.graph, blob_store) if saved and saved.layout == record.LAYOUT else None
        )
        older = _in_format_1(saved, blob_store, vocabulary) if saved and not stored else None
        self._origin = stored.origin() if stored else Origin()
        if older and older.birth:
            self._origin.births[CALLABLE] = older.birth
        sizes = stored.progress.file_sizes if stored else {}
        deleted = stored.progress.deleted_files if stored else []
        self._outputs = Outputs(terms.folder, self._origin.built_files, sizes, deleted)
        if older:  # that format does not say which files the steps wrote
            self._outputs.take_all_as_written()
        builder = self._builder = Builder(self._origin, self._seed, self._modules, blob_store)
        self._build = builder.build
        self._changes = builder.changes
        self._libraries = builder.libraries
        with self._outputs.shielded():
            self.flow, build_private = builder.load(load, self._is_same_source)
            self.private = builder.call(build_private)
            self._process = ProcessState(self._modules.is_own, builder.generators)
            if stored:
                restore_import_path(stored.progress.process)
                builder.import_the_rest()
        self._tables = Tables(self._build)
        self.build = self._name_build()
        self._has_new_data = terms.accepted_build in ("", self.build)

        if stored:
            self._restore(stored)
        elif older:
            self._require_saved(but=lambda name: name not in self.private)
            self.hidden = older.restore(self.private, vars(self.flow))
        else:
            self._outputs.begin(self._first_outputs(), terms.first_files)
        self._origin.built_files = self._outputs.built
        blob_store.settle()

    def require_whole(self, replaced: Callable[[str], bool] = lambda name: False) -> None:
        """Raise if the flow lacks an attribute that is not about to be replaced anyway."""
        self._require_saved(but=replaced)
        self._unsaved = {}

    def reseeded(self, salt: bytes) -> AbstractContextManager[None]:
        """Around a task: move every random generator to a stream of its own, which `salt` picks."""
        self._origin.salt = new_hash(self._origin.salt + salt).digest()
        self._process.reseed(salt)
        return reseeding(self.flow, self._roots(self._edits()), self._changes.reachable, salt)

    @without_collector()
    def save(self, attributes: dict[str, Any], hidden: list[str]) -> OwnState:
        """Ends a hand-over, whose hashes it reuses for the buffers that were just sent.

        What cannot be saved is no failure yet: the live worker goes on, and only a restart fails.
        """
        try:
            self._libraries.update()
            edits = self._edits()
            self._changes.update(self._roots(edits))
            changed = self._changes.changed_entries(self._builder.tops[0])
            writer = Writer(self._build, self._anchors(), self._vocabulary.spell)
            packer = Packer(self._blob_store)
            writer.private({name: self.private[name] for name in changed})
            writer.attributes(attributes)
            writer.edits(edits)
            writer.patches(self._changes.changed)
            script, private_blobs = writer.finish(packer)
            self._outputs.settle([*self._first_outputs(), *writer.outputs])
            progress = Progress(
                hidden,
                self._process.capture(),
                self._outputs.sizes,
                self._outputs.deleted(),
                self._tables.unwritten(),
            )
            graph = record.pack(packer, self._origin_as_bytes(), progress, script)
        finally:
            self._blob_store.release()
        folders = map(self._modules.operators_folder, writer.modules)
        return OwnState(
            graph,
            changed,
            _private_files(graph, private_blobs) if changed else [],
            self._sentences(writer.problems) if writer.problems or self._build.doubts else {},
            sorted(set(filter(None, folders))),
            self._terms.source,
            record.LAYOUT,
            self._seed,
            self.build,
        )

    # Restoring

    def _require_saved(self, but: Callable[[str], bool]) -> None:
        """`but` excuses attributes of the flow's copy. Nothing else can be done without."""
        for root, problem in self._unsaved.items():
            owner, _, name = root.partition(".")
            if owner != FLOW or not but(name):
                raise StorageError(f"{_RESTARTED} its state cannot be brought back: {problem}")

    def _name_build(self) -> str:
        """The saved name holds until the operator accepts other data."""
        saved = self._terms.saved
        accepted = self._terms.accepted_build
        old = saved.build if saved else ""
        if old and accepted is None:
            return old
        data = sorted(
            each for each in self._build.sums().items() if not self._builder.is_shipped(each[0])
        )
        tables = sorted(self._tables.unwritten().items())
        new = new_hash(encode([saved and saved.build, data, *tables])).hexdigest()
        return old if old and accepted not in ("", new) else new

    def _restore(self, stored: Record) -> None:
        from convoyfl.recovery.reader import Misfit, Reader  # a run's first worker needs neither

        build = self._build
        main = self._vocabulary.main
        if not self._has_new_data:
            overwritten = {key for key, root, *_ in stored.script.regions if root}
            self._require_same_build(overwritten, stored.progress.tables)
        found: dict[int, Any] = {node.key: node for node in build.nodes.values()}
        found |= {area.key: area for area in build.areas}

        def may_lose(root: str) -> bool:
            return self._has_new_data or root not in build.roots

        reader = Reader(stored.script, stored.buffer, found | self._anchors(), may_lose, main)
        try:
            # A factory that is called again may open its log as the callable does.
            calls = any(each[1] == handles.REBUILT.name for each in stored.script.instructions)
            with without_collector(), self._outputs.shielded() if calls else nullcontext():
                vars(self.flow).update(reader.restore())
            self._libraries.restore(reader.edits())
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
        if lost := self._libraries.not_restored():
            raise StorageError(
                f"{_RESTARTED} the setting {listing(lost)}, which a step had changed, cannot be "
                "set from outside its library. Change it at the top level, and start a new run."
            )
        self.hidden = stored.progress.hidden

    def _require_same_build(self, overwritten: set[int | None], tables: Digests) -> None:
        sums = self._build.sums(lambda area: area.key in overwritten)
        different = [
            self._spelt(root)
            for root, first in self._origin.fingerprints.items()
            if sums.get(root) != first and self._must_be_alike(root)
        ]
        different += map(self._spelt, self._tables.differing_from(tables))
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
        return root in self._build.roots and (
            self._is_same_source or not self._builder.is_shipped(root)
        )

    # Saving

    def _edits(self) -> list[Edit]:
        return self._libraries.edits + self._process.made_generators()

    def _roots(self, edits: list[Edit]) -> list[Any]:
        in_libraries = [each for edit in edits for each in edit[2:]]
        return [vars(self.flow), *(top.value for top in self._builder.tops), in_libraries]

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

    def _sentences(self, problems: dict[str, Problem]) -> dict[str, str]:
        doubts = (each for each in self._build.doubts if self._build.is_checked(each[0].root))
        doubted = {node.root: Problem(node.path(), why) for node, why in doubts}
        return {root: self._sentence(each) for root, each in (doubted | problems).items()}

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


def _private_files(graph: Packed, private_blobs: int) -> list[str]:
    kept = {blob.digest for blob in (graph.skeleton, *graph.buffers[:private_blobs])}
    return [digest for digest in files_of(graph) if digest in kept]


def _in_format_1(saved: OwnState, blob_store: BlobStore, vocabulary: Vocabulary) -> "SavedState":
    from convoyfl.recovery.format1 import SavedState  # few workers need it

    return SavedState(saved, blob_store, vocabulary)


def _unsaved_of(saved: OwnState | None) -> dict[str, str]:
    if saved is None or saved.layout == record.LAYOUT:
        return dict(saved.unsaved) if saved else {}
    return {f"{FLOW}.{name}": f"self.{name} {problem}" for name, problem in saved.unsaved.items()}


def saved_private_attributes(
    own: OwnState, blob_store: BlobStore, vocabulary: Vocabulary
) -> dict[str, Any]:
    """Those that steps have changed, with None in place of what the callable would rebuild."""
    if own.layout != record.LAYOUT:
        return _in_format_1(own, blob_store, vocabulary).export()
    from convoyfl.recovery.reader import Reader

    stored = Record(own.graph, blob_store)
    try:
        return Reader(stored.script, stored.buffer, {}, lambda root: True, vocabulary.main).export()
    except (ImportError, AttributeError) as error:
        raise StorageError(
            f"The saved private attributes no longer load: {error}. Run the command in a folder "
            "that has their modules."
        ) from None
