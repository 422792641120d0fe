"""What the Director knows of each Envoy. None of it outlives the Director's process."""

from dataclasses import dataclass

from convoyfl.protocol.messages import Assignment, Consent, heartbeat_period


@dataclass(slots=True)
class Presence:
    """One Envoy. A broken connection does not make it `lost`: only a long silence does."""

    heard: float  # when it last gave a sign of life, or else when the Director started
    connected: bool = False
    ever_heard: bool = False
    lost: bool = False
    busy: bool = False
    consent: Consent | None = None  # its latest answer, which may be to an earlier assignment
    run: str | None = None  # the run that has this site reserved
    beat: int = 0  # the number of its newest heartbeat
    orders_sent: int = 0

    @property
    def is_up(self) -> bool:
        return self.connected and not self.lost

    def next_serial(self) -> tuple[int, int]:
        """The `Orders.serial` of the next orders to this site."""
        self.orders_sent += 1
        return self.beat, self.orders_sent

    def answer(self, assignment: Assignment) -> str | None:
        """What the site has said to this assignment, if anything."""
        if self.consent and self.consent.assignment == assignment:
            return self.consent.answer
        return None

    def why_away(self, assignment: Assignment) -> str:
        """Why the site is not working on this assignment, in words for the user."""
        if not self.is_up:
            return "offline"
        if self.consent and self.answer(assignment) == "deciding":
            return self.consent.reason
        return "has not answered yet"

    def lost_at(self, lost_after: float) -> float:
        # The connection may have held until just before the next heartbeat was due.
        return self.heard + heartbeat_period(lost_after) + lost_after
