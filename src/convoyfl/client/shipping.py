"""Turns a flow object into what the Director stores."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from convoyfl.bundle.collect import Collector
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
from convoyfl.flow.steps import place_of, steps_of
from convoyfl.protocol.messages import Experiment, Packed, TypeRule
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


class Shipment:
    """Pack each state first: the source must include the classes that they name."""

    def __init__(self, flow: FLSpec, terms: Terms, folder: Path) -> None:
        self._flow = flow
        self._class = type(flow)
        self._terms = terms
        self._blob_store = BlobStore(folder, at_node=False)
        self._finder = ModuleFinder()
        self._main = self._class.__module__
        self._vocabulary = Vocabulary(self._main, self._finder.is_own, (), terms.trusted_types)

    def pack(self, attributes: Mapping[str, Any], guard: Guard | None = None) -> Packed:
        return pack(attributes, self._blob_store, self._vocabulary, guard)

    def seed(self) -> Packed | None:
        seed = analysis.site_seed(self._flow)
        return self.pack(seed, Guard([self._terms.type_rule], self._main)) if seed else None

    def experiment(self) -> Experiment:
        flow_class, terms, steps = self._class, self._terms, steps_of(self._class)
        functions = [each for step in steps for each in analysis.functions_used(flow_class, step)]
        collector = Collector(flow_class, terms.notebook_path, self._finder)
        bundle = collector.collect(functions, self._vocabulary.named(), terms.requirements)
        bundle = replace(bundle, trusted_types=terms.trusted_types)
        script = bundle.main if self._main == "__main__" else SCRIPT_MODULE
        lineage = {
            base.__name__: [name for name in vars(base) if place_of(base, name) == "aggregator"]
            for base in flow_class.__mro__
            if issubclass(base, FLSpec)
        }
        members = vars(sys.modules[self._main]).values()
        beside = [
            each.__name__ for each in members if isinstance(each, type) and issubclass(each, FLSpec)
        ]
        return Experiment(
            bundle,
            terms.sites,
            rules_of(terms.policy, script),
            site_code(bundle, lineage, [*lineage, *beside]),
            terms.type_rule,
            keep_steps=self._flow.checkpoint,
            underscored=sorted(analysis.underscored_at_sites(flow_class)),
        )

    def notices(self, experiment: Experiment) -> list[str]:
        notices = [
            advice.at_submission(join, doubt)
            for join, doubt in verdict.positional_joins(self._class).items()
        ]
        if values := experiment.bundle.values:
            shown = (f"{key.partition(':')[2]} = {_short(text)}" for key, text in values.items())
            notices.append(f"Sending values set outside the top level: {listing(shown, 100)}")
        return [experiment.bundle.with_cells(notice) for notice in notices]


def _short(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
