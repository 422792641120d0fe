"""The arithmetic of a round: how many results it needs, and when it may close."""

import math

from convoyfl.protocol.rules import Rules


def minimum(rules: Rules, sites: int) -> int:
    """The fewest results that a join runs on."""
    return min(rules.min_collaborators or rules.minimum_reporting or math.ceil(sites / 2), sites)


def may_leave_stragglers(rules: Rules, sites: int, reported: int, elapsed: float) -> bool:
    if rules.minimum_reporting is None or reported < min(rules.minimum_reporting, sites):
        return False
    if rules.cutoff is not None:
        return elapsed >= rules.cutoff
    # Rounded first, or 0.7 of 10 sites would come to 8.
    return reported >= math.ceil(round((rules.fraction or 0) * sites, 9))


def rounds_to_rest(rules: Rules, errors_in_a_row: int) -> int:
    """How many rounds a failing site sits out, so that it is invited at doubling intervals."""
    return (1 << min(max(errors_in_a_row - rules.max_failures + 1, 0), 40)) - 1
