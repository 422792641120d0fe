"""Federated learning that finishes.

Write a flow as a subclass of `FLSpec`, whose steps are marked `@aggregator` or `@collaborator`.
Give it a `LocalRuntime` to simulate the sites, or a `FederatedRuntime` to reach real ones, and call
its `run`, which returns a `Run`. `convoyfl.testing` has a real federation on one machine.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from convoyfl.version import __version__ as __version__

# The public names stand twice: as imports, which type checkers and editors read, and in `_HOMES`,
# from which each is loaded on first use. A worker must never import gRPC, and `convoy --help` needs
# none of them. A test keeps the two alike.
if TYPE_CHECKING:
    from convoyfl.aggregation.averaging import fedavg as fedavg
    from convoyfl.client.federated import FederatedRuntime as FederatedRuntime
    from convoyfl.errors import ConvoyError as ConvoyError
    from convoyfl.errors import ExperimentFailed as ExperimentFailed
    from convoyfl.errors import ExperimentStopped as ExperimentStopped
    from convoyfl.errors import Failure as Failure
    from convoyfl.errors import FlowError as FlowError
    from convoyfl.flow.handle import Run as Run
    from convoyfl.flow.metrics import log_metrics as log_metrics
    from convoyfl.flow.participants import Aggregator as Aggregator
    from convoyfl.flow.participants import Collaborator as Collaborator
    from convoyfl.flow.policy import CutoffTimePolicy as CutoffTimePolicy
    from convoyfl.flow.policy import PercentagePolicy as PercentagePolicy
    from convoyfl.flow.policy import Policy as Policy
    from convoyfl.flow.policy import WaitForAllPolicy as WaitForAllPolicy
    from convoyfl.flow.sides import Inputs as Inputs
    from convoyfl.flow.spec import FLSpec as FLSpec
    from convoyfl.flow.steps import aggregator as aggregator
    from convoyfl.flow.steps import collaborator as collaborator
    from convoyfl.local.runtime import LocalRuntime as LocalRuntime
    from convoyfl.recovery.rebuilding import rebuilt as rebuilt

_HOMES = {
    "errors": ["ConvoyError", "ExperimentFailed", "ExperimentStopped", "Failure", "FlowError"],
    "aggregation.averaging": ["fedavg"],
    "flow.metrics": ["log_metrics"],
    "flow.participants": ["Aggregator", "Collaborator"],
    "flow.sides": ["Inputs"],
    "flow.spec": ["FLSpec"],
    "flow.steps": ["aggregator", "collaborator"],
    "flow.policy": ["CutoffTimePolicy", "PercentagePolicy", "Policy", "WaitForAllPolicy"],
    "recovery.rebuilding": ["rebuilt"],
    "client.federated": ["FederatedRuntime"],
    "flow.handle": ["Run"],
    "local.runtime": ["LocalRuntime"],
}

# Hidden from type checkers, which would take `__getattr__` to mean that any name exists.
if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"convoyfl.{module}"), name)
        raise AttributeError(f"module 'convoyfl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
