"""Turns a flow object into what the Director stores."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convoyfl.bundle import collect
from convoyfl.bundle.modules import ModuleFinder
from convoyfl.bundle.site_code import site_code
from convoyfl.codec.blob_store import BlobStore
from convoyfl.codec.encoder import pack
from convoyfl.codec.grammar import SCRIPT_MODULE
from convoyfl.codec.guard import Guard
from convoyfl.codec.vocabulary import Vocabulary
from convoyfl.flow import analysis
from convoyfl.flow.joins import advice, verdict
from convoyfl.flow.options import rules_of
from convoyfl.flow.policy import Policy
from convoyfl.flow.spec import FLSpec
from convoyfl.flow.steps import place_of
from convoyfl.protocol.messages import Bundle, Experiment, Packed, TypeRule
from convoyfl.text import listing


@dataclass(frozen=True)
class Terms:
    """The runtime's part of an experiment."""

    sites: list[str]
    policy: Policy
    type_rule: TypeRule | None
    trusted_types: list[str]
    notebook_path: Path | None
    requirements: list[str]
    extras: collect.Extras = collect.NO_EXTRAS


class Shipment:
    """One submission or resume in the making, whose blobs are written to `folder`.

    Pack every state before asking for the `experiment`. Packing finds the classes and functions
    that a state names, and their source must travel too.
    """

    def __init__(self, flow: FLSpec, terms: Terms, folder: Path) -> None:
        self._flow = flow
        self._class = type(flow)
        self._code = analysis.code_of(self._class)
        self._terms = terms
        self._blob_store = BlobStore(folder, at_node=False)
        self._finder = ModuleFinder(terms.extras.modules)
        self._unsent: list[str] = []  # a notice for each file or module that stays behind
        self._main = self._class.__module__
        self._vocabulary = Vocabulary(self._main, self._finder.is_own, (), terms.trusted_types)

    def pack(self, attributes: Mapping[str, object], guard: Guard | None = None) -> Packed:
        return pack(attributes, self._blob_store, self._vocabulary, guard)

    def seed(self) -> Packed | None:
        """The underscore attributes that each site starts with, checked against the type rule."""
        seed = analysis.site_seed(self._flow)
        return self.pack(seed, Guard([self._terms.type_rule], self._main)) if seed else None

    def experiment(self) -> Experiment:
        """The flow's code and the terms. Raises `FlowError` for code that cannot be sent."""
        terms = self._terms
        bundle = collect.whole_flow(
            self._code,
            self._finder,
            in_state=self._vocabulary.named(),
            notebook_path=terms.notebook_path,
            requirements=terms.requirements,
            trusted_types=terms.trusted_types,
            extras=terms.extras,
            notify=self._unsent.append,
        )
        script_on_nodes = bundle.main if self._main == "__main__" else SCRIPT_MODULE
        return Experiment(
            bundle,
            terms.sites,
            rules_of(terms.policy, script_on_nodes),
            self._site_code(bundle),
            terms.type_rule,
            keep_steps=self._flow.checkpoint,
            underscored=sorted(analysis.underscored_at_sites(self._class)),
            positional=verdict.steps_before_positional_joins(self._class),
            versions=_versions(bundle),
        )

    def notices(self, experiment: Experiment) -> list[str]:
        """What the user should know: the joins that need every site, and what is sent or not."""
        notices = [
            advice.at_submission(join, doubt)
            for join, doubt in verdict.positional_joins(self._class).items()
        ]
        if values := experiment.bundle.values:
            shown = (f"{key.partition(':')[2]} = {_short(text)}" for key, text in values.items())
            notices.append(f"Sending values set outside the top level: {listing(shown, 100)}")
        if files := experiment.bundle.files:
            notices.append(f"Sending files: {listing([file.path for file in files], 20)}")
        return [experiment.bundle.with_cells(notice) for notice in [*notices, *self._unsent]]

    def _site_code(self, bundle: Bundle) -> str:
        lineage = {
            base.__name__: [name for name in vars(base) if place_of(base, name) == "aggregator"]
            for base in self._class.__mro__
            if issubclass(base, FLSpec)
        }
        beside = self._code.flows_in(sys.modules[self._main]).values()
        return site_code(bundle, lineage, [*lineage, *(each.__name__ for each in beside)])


def _versions(bundle: Bundle) -> dict[str, str]:
    """Those that nodes compare with their own, and that `Bundle.needs` leaves out."""
    python = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    return (
        python | {"numpy": np.__version__.partition("+")[0]} if "numpy" in bundle.needs else python
    )


def _short(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
