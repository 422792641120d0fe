"""What the Aggregator and the Collaborator share: the flow, its codec and their own state."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from convoyfl import limits
from convoyfl.bundle.load import differing_numbers, install, vocabulary_of
from convoyfl.bundle.working_files import put_in_place
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard
from convoyfl.errors import AGGREGATOR
from convoyfl.flow.spec import FLSpec, RuntimeView, blank
from convoyfl.protocol.jobs import FIRST_FILES, SENT_FILES, Ready, Reply, Setup
from convoyfl.protocol.messages import OwnState, Packed
from convoyfl.recovery.keeper import OwnStateKeeper, Terms
from convoyfl.worker.pulse import Pulse
from convoyfl.worker.reporting import source_words, without_quoted
from convoyfl.worker.sources import participant_from

_SITE_COPIES = 1024 * limits.MIB  # of each round's new files, read into memory and not mapped


class Role(ABC):
    """Making one imports the flow, loads the private attributes and restores the own state."""

    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        experiment = setup.experiment
        bundle = experiment.bundle
        self._setup = setup
        self._pulse = pulse
        self._blob_store = BlobStore(
            Path(setup.blobs), copy_up_to=_SITE_COPIES if setup.site else 0
        )
        self._vocabulary = vocabulary_of(bundle)
        self._runtime = RuntimeView(experiment.sites)
        self._guard = Guard([setup.site_rule, experiment.type_rule], bundle.main)
        put_in_place(bundle.files, Path.cwd(), Path(setup.blobs).parent / SENT_FILES)
        self._own = OwnStateKeeper(self._import, self._blob_store, self._vocabulary, _terms(setup))
        self._flow: FLSpec = self._own.flow
        self._class = type(self._flow)
        self._told_unsaved: set[str] = set()

    def _import(self) -> tuple[FLSpec, Callable[[], dict[str, Any]]]:
        """A blank flow, and the function that builds the private attributes."""
        setup = self._setup
        bundle = setup.experiment.bundle
        flow_class = install(bundle, Path(os.environ["TMPDIR"], "source"))
        participant = participant_from(setup.private, setup.site or AGGREGATOR, bundle)
        return blank(flow_class, self._runtime, {}), participant.load_private_attributes

    @abstractmethod
    def do(self, job: Any) -> Reply:
        """Carry out one of the jobs that this role is sent."""

    def ready(self) -> Ready:
        return Ready(list(self._differing_constants()), self._own.build)

    @property
    def _node(self) -> str:
        return self._setup.site or "the aggregator"

    def _differing_constants(self) -> Iterator[str]:
        """A notice for each. The value here may come from data, so safe errors leave it out."""
        for name, theirs, ours in differing_numbers(self._setup.experiment.bundle):
            contrast = " than" if self._setup.safe_errors else f": {ours}, and not"
            yield (
                f"{name} is computed at the top level, and comes out differently at {self._node}"
                f"{contrast} {theirs} as it did for you. If it should be the same, make it a flow "
                "attribute."
            )

    def news(self, own: OwnState) -> Iterator[str]:
        """Says, once, what a restart would miss, while there is still time to change the flow."""
        for name in own.unsaved.keys() - self._told_unsaved:
            self._told_unsaved.add(name)
            words = source_words(self._setup.experiment.bundle)
            shown = own.unsaved[name]
            if self._setup.safe_errors:
                attribute = name.partition(".")[2]
                if attribute not in words:  # with `setattr`, its name may have been made from data
                    shown = shown.replace(attribute, "...", 1)
                shown = without_quoted(shown, words)
            yield f"A restart of {self._node} would fail just now: {shown}"

    def _load(self, packed: Packed, first: Path | None = None) -> dict[str, Any]:
        return load(packed, self._blob_store, self._vocabulary, first)

    def _pack(self, values: dict[str, Any], guard: Guard) -> Packed:
        return pack(values, self._blob_store, self._vocabulary, guard)


def _terms(setup: Setup) -> Terms:
    node = "envoy" if setup.site else "director"
    return Terms(
        setup.own,
        Path.cwd(),
        Path(setup.blobs).parent / FIRST_FILES,
        setup.experiment.bundle.source_hash,
        setup.private.function or setup.private.mapping or "",
        setup.seed,
        setup.accepted_build,
        f"convoy {node} accept DIR {setup.run}",
    )
