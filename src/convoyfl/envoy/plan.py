"""All that an Envoy is started with."""

from dataclasses import dataclass
from pathlib import Path

from convoyfl.node.settings import EnvoySettings
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.transport.identity import Identity


@dataclass(frozen=True)
class EnvoyPlan:
    folder: Path
    work_root: Path
    identity: Identity
    settings: EnvoySettings
    private: PrivateSource
