"""What the Aggregator and the Collaborator share: the flow, its codec and their own state."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convoyfl import limits
from convoyfl.bundle.load import differing_numbers, install, vocabulary_of
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard
from convoyfl.codec.shelf import Shelf
from convoyfl.errors import AGGREGATOR
from convoyfl.flow.spec import RuntimeView, blank
from convoyfl.jobs import (
    Setup,
)
from convoyfl.messages import OwnState, Packed
from convoyfl.worker.own_state import OwnStateKeeper
from convoyfl.worker.pulse import Pulse
from convoyfl.worker.sources import participant_from

_SITE_COPIES = 1024 * limits.MIB


class Role:
    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        experiment, bundle = setup.experiment, setup.experiment.bundle
        self._setup = setup
        self._pulse = pulse
        self._shelf = Shelf(Path(setup.blobs), copy_up_to=_SITE_COPIES if setup.site else 0)
        self._vocabulary = vocabulary_of(bundle)
        self._class = install(bundle, Path(os.environ["TMPDIR"], "source"))
        self._runtime = RuntimeView(experiment.sites)
        self._guard = Guard([setup.site_rule, experiment.type_rule], bundle.main)
        participant = participant_from(setup.private, setup.site or AGGREGATOR, bundle)
        self._own = OwnStateKeeper(
            participant.load_private_attributes, setup.own, self._shelf, self._vocabulary
        )
        self._flow = blank(self._class, self._runtime, self._own.attributes)
        self._own.attributes = {}
        self._told_unsaved: set[str] = set()

    def notices(self) -> list[str]:
        node = self._setup.site or "the aggregator"
        return [
            f"{name} is computed at the top level, and comes out differently at {node}"
            + (" than " if self._setup.safe_errors else f": {ours}, and not ")
            + f"{theirs} as it did for you. If it should be the same, make it a flow attribute."
            for name, theirs, ours in differing_numbers(self._setup.experiment.bundle)
        ]

    def news(self, own: OwnState) -> Iterator[str]:
        """Says, once, what a restart would miss, while there is still time to change the flow."""
        for name in own.unsaved.keys() - self._told_unsaved:
            self._told_unsaved.add(name)
            shown = (
                name
                if any(name in m.source for m in self._setup.experiment.bundle.modules)
                else "..."
            )
            node = self._setup.site or "the aggregator"
            yield f"A restart of {node} would fail just now: self.{shown} {own.unsaved[name]}"

    def _load(self, packed: Packed, first: Path | None = None) -> dict[str, Any]:
        return load(packed, self._shelf, self._vocabulary, first)

    def _pack(self, values: dict[str, Any], guard: Guard) -> Packed:
        return pack(values, self._shelf, self._vocabulary, guard)
