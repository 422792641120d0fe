"""How a run treats sites that fail, lag or vanish, as the nodes are told it."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(gt=0, le=1e300)]


class Rules(Struct, frozen=True):
    """A `Policy` as plain data."""

    stop_on_error: bool = False
    min_collaborators: Annotated[int, Meta(ge=1)] | None = None
    minimum_reporting: Annotated[int, Meta(ge=1)] | None = None
    cutoff: Seconds | None = None
    fraction: Annotated[float, Meta(ge=0, le=1)] | None = None
    retries: Annotated[int, Meta(ge=0)] = 1
    retry_on: list[str] = []
    max_failures: Annotated[int, Meta(ge=1)] = 3
    lost_after: Seconds = 30.0
    start_timeout: Seconds = 600.0
    quorum_timeout: Seconds = 43200.0
    stall_timeout: Seconds | None = 900.0
    step_timeout: Seconds | None = None
