"""How a run treats sites that fail, lag or vanish."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal

from convoyfl.protocol.rules import RETRY_ON, Rules

_DEFAULTS = Rules()


def _seconds(policy: object, name: str, *, optional: bool = False) -> None:
    """Check a frozen policy's field, and make it a plain float, since messages take no other."""
    value = getattr(policy, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        or_none = ", or None for no limit" if optional else ""
        raise ValueError(f"{name} must be a positive number of seconds{or_none}, not {value!r}.")
    object.__setattr__(policy, name, float(value))


def _count(policy: object, name: str, *, least: int) -> None:
    """Check a frozen policy's field, and make it a plain int."""
    value = getattr(policy, name)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    object.__setattr__(policy, name, int(value))


@dataclass(frozen=True)
class WaitForAllPolicy:
    """Close a round only when every site has reported, failed or been lost.

    This is the default of `Policy(stragglers=...)`. No site is left out for being slow, so the
    result does not depend on the sites' speed. A slow site gets a notice, and `Run.skip` stops
    waiting for it.
    """


@dataclass(frozen=True)
class CutoffTimePolicy:
    """Close a round after a fixed time, if enough sites have reported by then::

        Policy(stragglers=CutoffTimePolicy(straggler_cutoff_time=600, minimum_reporting=3))

    A round in which every site reports closes at once. A site that misses the cutoff is absent as
    a `"straggler"`: its task is cancelled, and it takes part in the next round.

    Attributes:
        straggler_cutoff_time: Seconds, counted from the opening of the round.
        minimum_reporting: With fewer results than this, the round waits on past the cutoff. It
            also replaces the default of `Policy.min_collaborators`.

    A value out of range raises `ValueError`.
    """

    straggler_cutoff_time: float
    minimum_reporting: int

    def __post_init__(self) -> None:
        _seconds(self, "straggler_cutoff_time")
        _count(self, "minimum_reporting", least=1)


@dataclass(frozen=True)
class PercentagePolicy:
    """Close a round as soon as a fraction of its sites have reported::

        Policy(stragglers=PercentagePolicy(percent_collaborators_needed=0.8, minimum_reporting=3))

    The others are absent as `"straggler"`: their tasks are cancelled, and they take part in the
    next round. A site that is always among the slowest therefore never counts.

    Attributes:
        percent_collaborators_needed: A fraction from 0 to 1, in spite of the name: 0.8 is 80%.
        minimum_reporting: The fewest results, whatever the fraction comes to. It also replaces
            the default of `Policy.min_collaborators`.

    A value out of range raises `ValueError`.
    """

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
    """How a run in a federation treats sites that fail, lag or vanish::

        FederatedRuntime(policy=Policy(min_collaborators=3, step_timeout=3600))

    By default a site that fails is *absent* from that round and is invited to the next, and the
    run goes on as long as half of each round's sites report. Every absence is in `Run.failures`.
    A run that the policy ends raises `ExperimentFailed`, and can be resumed under another policy.

    Times are in seconds. A value of the wrong kind or out of range raises `ValueError`.

    Attributes:
        on_collaborator_error: With `"continue"`, a site that fails or is lost is absent from the
            round. With `"stop"` it fails the run. A straggler never does.
        min_collaborators: The fewest results that a join runs on, though never more than the
            round has sites. By default the straggler policy's `minimum_reporting`, or else half
            of the round's sites, rounded up.
        stragglers: When a round stops waiting for slow sites: `WaitForAllPolicy`,
            `CutoffTimePolicy` or `PercentagePolicy`.
        retries: Further tries of a site's task or an aggregator step that crashed, froze, or
            raised one of `retry_on`. A restart of a Director or an Envoy uses none.
        retry_on: The exceptions that are worth another try, with their subclasses.
        max_failures: How many rounds in a row a site's own errors may cost it. After that it is
            invited at doubling intervals, unless a round needs it.
        lost_after: The silence after which an Envoy counts as lost, and a worker that also uses
            no CPU as frozen. A link that breaks for less costs nothing but the time.
        start_timeout: How long a run waits for all its sites to be online and willing, or for
            `min_collaborators` of them where that is set.
        quorum_timeout: How long a round waits for lost sites that it cannot do without.
        stall_timeout: How long a worker may use no CPU and do no I/O before it counts as
            deadlocked. None is no limit.
        step_timeout: How long one step may take. None is no limit.
    """

    on_collaborator_error: Literal["continue", "stop"] = "continue"
    min_collaborators: int | None = _DEFAULTS.min_collaborators
    stragglers: WaitForAllPolicy | CutoffTimePolicy | PercentagePolicy = field(
        default_factory=WaitForAllPolicy
    )
    retries: int = _DEFAULTS.retries
    retry_on: tuple[type[BaseException], ...] = RETRY_ON
    max_failures: int = _DEFAULTS.max_failures
    lost_after: float = _DEFAULTS.lost_after
    start_timeout: float = _DEFAULTS.start_timeout
    quorum_timeout: float = _DEFAULTS.quorum_timeout
    stall_timeout: float | None = _DEFAULTS.stall_timeout
    step_timeout: float | None = _DEFAULTS.step_timeout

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
