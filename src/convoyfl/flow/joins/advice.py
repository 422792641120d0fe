"""What a user is told about a join that needs all its sites."""

from collections.abc import Collection

from convoyfl.flow.joins.fan_outs import FanOutCall
from convoyfl.flow.joins.values import Doubt
from convoyfl.text import listing


def at_submission(join: str, doubt: Doubt) -> str:
    """The notice for a join whose source alone shows that it needs every site."""
    return (
        f"The join {join!r} needs all its sites, because {doubt.where} {doubt.problem}, and an "
        'absence would shift that. To go on without a site, use inputs["name"], or give require= '
        "to the fan-out."
    )


def in_an_absence(join: str, doubt: Doubt, absent: Collection[str], calls: list[FanOutCall]) -> str:
    """The failure of a run whose join was not run, with the line to change."""
    places = sorted({call.where for call in calls if call.require is None})
    fan_out = f"the fan-out at {' and at '.join(places)}" if places else "the fan-out"
    return (
        f"The join {join!r} was not run without {listing(absent, most=20)}, because "
        f"{doubt.where} {doubt.problem}.\n"
        f'Add require="all" to {fan_out} to insist on every site, or require=[] if the join is '
        "right as it is. Then resume the run: it keeps the results that it has, and asks the "
        "absent sites again."
    )
