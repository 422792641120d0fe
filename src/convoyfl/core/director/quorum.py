"""The arithmetic of a round: how many results it needs, and when it may close."""

import math

from convoyfl.protocol.rules import Rules


def minimum(rules: Rules, sites: int) -> int:
    """The fewest results that a join runs on, in a round of so many sites."""
    wanted = rules.min_collaborators or rules.minimum_reporting or math.ceil(sites / 2)
    return min(wanted, sites)


def may_leave_stragglers(rules: Rules, sites: int, reported: int, elapsed: float) -> bool:
    """Whether the straggler policy lets a round close while sites are still working."""
    if rules.minimum_reporting is None or reported < min(rules.minimum_reporting, sites):
        return False
    if rules.cutoff is not None:
        return elapsed >= rules.cutoff
    # The product is rounded first, since a float's error could otherwise ask for one site more.
    return reported >= math.ceil(round((rules.fraction or 0) * sites, 9))


def rounds_to_rest(rules: Rules, errors_in_a_row: int) -> int:
    """How many rounds a failing site sits out: none until `max_failures`, then 1, 3, 7 and on."""
    doublings = max(errors_in_a_row - rules.max_failures + 1, 0)
    return (1 << min(doublings, 40)) - 1  # capped, to fit the journal's integers
