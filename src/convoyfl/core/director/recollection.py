"""What the Director remembers beside a run's state, so that old copies of nodes are found out.

The run's past lets a site tell its Director from an old copy of it, as `core/past.py` explains.

In turn the Director notes each site's last result that no join has counted. A site that knows
nothing of that result is an old copy, and would draw its random numbers a second time.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from convoyfl.core.director.state import RunState
from convoyfl.protocol.messages import Moment, Orders, TaskId


class Recollection(Struct, frozen=True):
    """Committed with each save of a run's state."""

    past: list[Moment] = []
    received: dict[str, TaskId] = {}  # site -> its last result, until a join counts that

    def after_saving(self, state: RunState, life: int) -> "Recollection":
        """What to commit with `state`, in this life of the Director."""
        if self.past and self.past[-1].life == life:
            past = [*self.past[:-1], Moment(life, self.past[-1].saves + 1)]
        else:
            past = [*self.past, Moment(life, 1)]
        received = {
            site: task for site, task in self.received.items() if task != state.members[site].base
        }
        if state.round:
            received |= {site: part.task for site, part in state.round.parts.items() if part.result}
        return Recollection(past, received)


def with_past(orders: Orders, site: str, recall: Callable[[str], Recollection]) -> Orders:
    """The orders as they are sent. `recall` gives what has been committed of a run."""
    if orders.settled:
        settled = [replace(each, past=recall(each.run).past) for each in orders.settled]
        orders = replace(orders, settled=settled)
    if orders.assignment:
        recalled = recall(orders.assignment.run)
        orders = replace(orders, past=recalled.past, received=recalled.received.get(site))
    return orders
