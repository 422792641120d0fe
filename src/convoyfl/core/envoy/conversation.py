"""An Envoy's side of its conversation with the Director: heartbeats go up, and orders come down.

Any message may be lost, repeated or overtaken, so both kinds are numbered. Orders carry a *serial*:
the number of the newest heartbeat that the Director had heard, and a count of the orders that it
has sent to this site. Only orders with a greater serial than the last are obeyed.

Orders are whole, so later ones make up for any that were lost, with one exception. A *settlement*,
the news that a run is over for good, is sent only once. Whenever one may have been missed, the
Envoy *asks*: each heartbeat lists its unsettled runs, until the Director has answered one of those.

    state       event                                       next state
    ----------  ------------------------------------------  ----------------------------------
    any         the first heartbeat on a connection         asking, from this heartbeat on
    any         orders whose count skips one                asking, from the next heartbeat on
    any         the site takes up a run                     asking, from the next heartbeat on
    asking      orders that name a heartbeat which asked    up to date
    any         orders that are repeated or overtaken       the same; they are ignored

This machine gives no commands. Its state is `is_asking`.
"""

from convoyfl.core.past import includes
from convoyfl.protocol.messages import Moment, Orders, TaskId


class Conversation:
    """Numbers the heartbeats, and remembers what the latest orders said of the run's past."""

    def __init__(self) -> None:
        self.past: list[Moment] = []  # as in `Orders`
        self.received: TaskId | None = None  # as in `Orders`
        self._last_heartbeat = 0
        self._last_serial = (0, 0)
        self._ask_from = 0  # the number of the first heartbeat that asks

    @property
    def is_asking(self) -> bool:
        """Whether heartbeats must list the unsettled runs."""
        return self._last_serial <= (self._ask_from, 0)

    def number_heartbeat(self, first: bool) -> int:
        """The number of the next heartbeat. `first` says that it opens a connection."""
        self._last_heartbeat += 1
        if first:
            # Orders from an earlier connection name an earlier heartbeat, so they become stale.
            self._last_serial = (self._last_heartbeat, 0)
            self._ask_from = self._last_heartbeat
        return self._last_heartbeat

    def ask_again(self) -> None:
        """From the next heartbeat on, since an answer that is under way may not be enough."""
        self._ask_from = self._last_heartbeat + 1

    def is_stale(self, orders: Orders) -> bool:
        """Whether these orders are repeated or overtaken."""
        return orders.serial <= self._last_serial

    def has_gone_back(self, orders: Orders) -> bool:
        """Whether these orders come from a Director that lacks the moment of the last ones."""
        return bool(self.past) and not includes(orders.past, self.past[-1])

    def accept(self, orders: Orders) -> None:
        """Take orders that are not stale as the latest."""
        if self._follows_a_gap(orders):
            self.ask_again()
        self._last_serial = orders.serial
        self.past = orders.past
        self.received = orders.received

    def _follows_a_gap(self, orders: Orders) -> bool:
        _, count = orders.serial
        _, last_count = self._last_serial
        return count != last_count + 1
