"""How a run treats sites that fail, lag or vanish."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal


def _seconds(policy: object, name: str, *, optional: bool = False) -> None:
    value = getattr(policy, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        or_none = ", or None for no limit" if optional else ""
        raise ValueError(f"{name} must be a positive number of seconds{or_none}, not {value!r}.")
    object.__setattr__(policy, name, float(value))


def _count(policy: object, name: str, *, least: int) -> None:
    value = getattr(policy, name)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    object.__setattr__(policy, name, int(value))


@dataclass(frozen=True)
class WaitForAllPolicy:
    """Wait for every site that has neither failed nor been lost."""


@dataclass(frozen=True)
class CutoffTimePolicy:
    """Close a round after so many seconds, as soon as `minimum_reporting` sites have reported."""

    straggler_cutoff_time: float
    minimum_reporting: int

    def __post_init__(self) -> None:
        _seconds(self, "straggler_cutoff_time")
        _count(self, "minimum_reporting", least=1)


@dataclass(frozen=True)
class PercentagePolicy:
    """Close a round once a fraction of its sites, and at least `minimum_reporting`, reported."""

    percent_collaborators_needed: float
    minimum_reporting: int

    def __post_init__(self) -> None:
        share = self.percent_collaborators_needed
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise ValueError(
                "percent_collaborators_needed must be a fraction from 0 to 1, such as 0.8 for "
                f"80%, not {share!r}."
            )
        object.__setattr__(self, "percent_collaborators_needed", float(share))
        _count(self, "minimum_reporting", least=1)


@dataclass(frozen=True)
class Policy:
    """A run's fault tolerance. Times are in seconds; `docs/reference.md` explains each field."""

    on_collaborator_error: Literal["continue", "stop"] = "continue"
    min_collaborators: int | None = None
    stragglers: WaitForAllPolicy | CutoffTimePolicy | PercentagePolicy = field(
        default_factory=WaitForAllPolicy
    )
    retries: int = 1
    retry_on: tuple[type[BaseException], ...] = (ConnectionError, TimeoutError)
    max_failures: int = 3
    lost_after: float = 30
    start_timeout: float = 600
    quorum_timeout: float = 43200
    stall_timeout: float | None = 900
    step_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.on_collaborator_error not in ("continue", "stop"):
            raise ValueError(
                'on_collaborator_error must be "continue" or "stop", '
                f"not {self.on_collaborator_error!r}."
            )
        if not isinstance(self.stragglers, WaitForAllPolicy | CutoffTimePolicy | PercentagePolicy):
            raise ValueError(
                "stragglers must be WaitForAllPolicy(), CutoffTimePolicy(...) or "
                f"PercentagePolicy(...), not {self.stragglers!r}."
            )
        kinds = self.retry_on if isinstance(self.retry_on, tuple | list) else (self.retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ValueError(f"retry_on must hold exception classes, not {self.retry_on!r}.")
        object.__setattr__(self, "retry_on", tuple(kinds))
        if self.min_collaborators is not None:
            _count(self, "min_collaborators", least=1)
        _count(self, "retries", least=0)
        _count(self, "max_failures", least=1)
        for name in ("lost_after", "start_timeout", "quorum_timeout"):
            _seconds(self, name)
        for name in ("stall_timeout", "step_timeout"):
            _seconds(self, name, optional=True)
