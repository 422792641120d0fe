"""All that an Envoy is started with."""

from dataclasses import dataclass
from pathlib import Path

from convoyfl.node.settings import EnvoySettings
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.transport.identity import Identity


@dataclass(frozen=True)
class EnvoyPlan:
    """An Envoy's folders, identity and settings, none of which change while it runs."""

    folder: Path  # holds the journal and the runs' states
    work_root: Path  # holds the steps' working directories; mostly the same as `folder`
    identity: Identity
    settings: EnvoySettings
    private: PrivateSource
