"""Saves and restores all that a node needs to go on as if its worker had never ended."""

from collections.abc import Callable
from functools import partial
from typing import Any

from convoyfl.bundle.modules import ModuleFinder
from convoyfl.codec import generators
from convoyfl.codec.buffers import Packer, unpack
from convoyfl.codec.encoder import UNFIT_ATOM
from convoyfl.codec.local import Key, LocalDecoder, LocalEncoder
from convoyfl.codec.nodes import without_collector
from convoyfl.codec.refusal import Refused, leaving_out
from convoyfl.codec.shelf import Shelf
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.errors import StorageError
from convoyfl.messages import Blob, OwnState, files_of
from convoyfl.worker.private import Baseline

# The graph's parts, in the order of their encoding. Each refers only to those before it, so the
# first can be read before the callable has run, and the first two after the rest is dropped.
BIRTH, PRIVATE, FLOW, RANDOM = range(4)


class OwnStateKeeper:
    """Builds the private attributes, and with `saved` brings the node back to that state."""

    def __init__(
        self,
        build_private: Callable[[], dict[str, Any]],
        saved: OwnState | None,
        shelf: Shelf,
        vocabulary: Vocabulary,
    ) -> None:
        self.attributes: dict[str, Any] = {}
        self.hidden: list[str] = []
        self.unsaved = dict(saved.unsaved) if saved else {}
        self._shelf = shelf
        self._vocabulary = vocabulary
        self._careful = False
        self._finder = ModuleFinder()
        read = read_parts(saved, shelf, vocabulary, self._find) if saved else None
        self._birth = read(BIRTH) if read else generators.before_callable()
        if self._birth:
            generators.restore(self._birth)
        self.private = build_private()
        generators.after_callable(self._birth)
        if not self.private:  # nothing will have to be rebuilt, so no task needs to save this again
            self._birth = {}
        self._baseline = Baseline(self.private, shelf, vocabulary)
        if read and saved:
            self.private |= read(PRIVATE)
            self.attributes = read(FLOW)
            random = read(RANDOM)
            self.hidden = random["hidden"]
            for loader, started in zip(self._baseline.loaders, random["started"], strict=False):
                if started:  # only a persistent loader's first pass draws a seed for its workers
                    iter(loader)
            for generator, state in zip(self._baseline.generators, random["own"], strict=False):
                generators.copy_into(generator, state)
            generators.restore(random["process"])
            self._baseline.mark_changed(saved.changed)
        shelf.settle()

    def require_whole(self, replaced: Callable[[str], bool] = lambda name: False) -> None:
        """Raise if the restored state lacks something that is not about to be replaced anyway."""
        for name, problem in self.unsaved.items():
            if name in self.private or not replaced(name):
                raise StorageError(
                    f"This node's worker was restarted, and its state cannot be brought back: "
                    f"self.{name} {problem} Keep only state that can be saved between rounds. "
                    "At the aggregator, resuming with update= can replace it."
                )
        self.unsaved = {}

    @without_collector()
    def save(self, attributes: dict[str, Any], hidden: list[str]) -> OwnState:
        """Ends a hand-over, whose hashes it reuses for the buffers that were just sent."""
        try:
            self._baseline.update(self.private)
            # No failure yet: the live worker goes on, and only a restart would miss these.
            unsaved = self._baseline.beyond_saving()
            encode = partial(self._encode, attributes, hidden, unsaved)
            try:
                return leaving_out(encode, unsaved)
            except UNFIT_ATOM:
                self._careful = True
                return leaving_out(encode, unsaved)
        finally:
            self._shelf.release()

    def _encode(
        self, attributes: dict[str, Any], hidden: list[str], unsaved: dict[str, str]
    ) -> OwnState:
        baseline, packer = self._baseline, Packer(self._shelf)
        changed = [
            name for name in self.private if name in baseline.changed and name not in unsaved
        ]
        encoder = LocalEncoder(packer, self._vocabulary, baseline.rebuilt, self._careful)
        tree = [
            encoder.attributes(self._birth),
            encoder.attributes({name: self.private[name] for name in changed}),
        ]
        packer.flush()
        modules = {each.__module__ for each in encoder.objects if isinstance(each, type)}
        import_path = sorted(set(filter(None, map(self._operators_folder, modules))))
        private_blobs: list[Blob] = list(packer.blobs)
        tree.append(
            encoder.flow_attributes({k: v for k, v in attributes.items() if k not in unsaved})
        )
        packer.flush()  # so the flow's part can share its files with what was just handed on
        encoder.forget_rebuilt()  # the generators themselves are wanted here, not keys for them
        random = {"process": generators.capture(), "own": baseline.generators, "hidden": hidden}
        started = [loader._iterator is not None for loader in baseline.loaders]
        tree.append(encoder.attributes(random | {"started": started}))
        graph = packer.finish(tree)
        kept = {graph.skeleton.digest, *(blob.digest for blob in private_blobs)} if changed else ()
        return OwnState(
            graph, changed, [d for d in files_of(graph) if d in kept], unsaved, import_path
        )

    def _operators_folder(self, module: str) -> str | None:
        is_theirs = module != "__main__" and not self._vocabulary.is_own(module)
        return self._finder.folder_of(module) if is_theirs else None

    def _find(self, key: Key) -> Any:
        return self._baseline.find(key)


def read_parts(
    saved: OwnState, shelf: Shelf, vocabulary: Vocabulary, find: Callable[[Key], Any]
) -> Callable[[int], dict[str, Any]]:
    """A function that decodes the graph's parts, which must be asked for in order."""
    tree, buffer = unpack(saved.graph, shelf)
    decoder = LocalDecoder(buffer, vocabulary, find)

    def read(part: int) -> dict[str, Any]:
        try:
            return decoder.attributes(tree[part])
        except Refused as refused:
            raise StorageError(
                f"This node's saved self.{refused.attribute} no longer loads. If its class was "
                "renamed or removed, put it back."
            ) from refused

    return read
