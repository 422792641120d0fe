"""How a site tells its Director from an old copy of it, and the Director a site from one.

An old copy of the Director is sound in itself, and goes on to make task ids that were made before,
for other broadcasts. So ids cannot tell, and each run has a *past*: for every life of the Director,
how often it saved the run. Orders carry the past, and a site notes the *moment*, the past's last
entry, at which it was first told of its latest task.

    the Director    (A, 9) (B, 7)       told the site of a task at (B, 3)
    an old copy     (A, 9) (C, 40)      lacks that moment, however far it goes on

A Director whose past includes the moment has made every decision that the site has acted on. From
any other, the site takes no task and no settlement.

In turn the Director notes each site's last result that no join has counted. A site that knows
nothing of that result is an old copy, and would draw its random numbers a second time.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from convoyfl.core.director.state import RunState
from convoyfl.protocol.messages import Moment, Orders, TaskId


class Recollection(Struct, frozen=True):
    """What the Director commits beside a run's state."""

    past: list[Moment] = []
    received: dict[str, TaskId] = {}

    def after_saving(self, state: RunState, life: int) -> "Recollection":
        if self.past and self.past[-1].life == life:
            past = [*self.past[:-1], Moment(life, self.past[-1].saves + 1)]
        else:
            past = [*self.past, Moment(life, 1)]
        parts = state.round.parts if state.round else {}
        received = {s: task for s, task in self.received.items() if task != state.members[s].base}
        received |= {site: part.task for site, part in parts.items() if part.result}
        return Recollection(past, received)


def includes(past: list[Moment], moment: Moment | None) -> bool:
    if moment is None:
        return True
    return any(each.life == moment.life and each.saves >= moment.saves for each in past)


def with_past(orders: Orders, site: str, recall: Callable[[str], Recollection]) -> Orders:
    """The orders as they are sent. `recall` gives what has been committed of a run."""
    if orders.settled:
        settled = [replace(each, past=recall(each.run).past) for each in orders.settled]
        orders = replace(orders, settled=settled)
    if orders.assignment:
        recalled = recall(orders.assignment.run)
        orders = replace(orders, past=recalled.past, received=recalled.received.get(site))
    return orders
