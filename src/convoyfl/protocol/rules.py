"""How a run treats sites that fail, lag or vanish, as the nodes are told it."""

from typing import Annotated

from msgspec import Meta, Struct, field

Seconds = Annotated[float, Meta(gt=0, le=1e300)]  # the upper bound keeps infinity out

RETRY_ON = (ConnectionError, TimeoutError)


def _retried_by_default() -> list[str]:
    return [f"{kind.__module__}.{kind.__qualname__}" for kind in RETRY_ON]


class Rules(Struct, frozen=True):
    """A `Policy` as plain data, which explains each field and takes its defaults from here.

    The straggler policy is spread over `minimum_reporting`, `cutoff` and `fraction`. With none of
    them set, a round waits for all its sites.
    """

    stop_on_error: bool = False
    min_collaborators: Annotated[int, Meta(ge=1)] | None = None
    minimum_reporting: Annotated[int, Meta(ge=1)] | None = None
    cutoff: Seconds | None = None
    fraction: Annotated[float, Meta(ge=0, le=1)] | None = None
    retries: Annotated[int, Meta(ge=0)] = 1
    retry_on: list[str] = field(default_factory=_retried_by_default)  # dotted names
    max_failures: Annotated[int, Meta(ge=1)] = 3
    lost_after: Seconds = 30.0
    start_timeout: Seconds = 600.0
    quorum_timeout: Seconds = 43200.0
    stall_timeout: Seconds | None = 900.0
    step_timeout: Seconds | None = None
