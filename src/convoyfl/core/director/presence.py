"""What the Director knows of each Envoy. None of it outlives the Director's process."""

from dataclasses import dataclass

from convoyfl.protocol.messages import Assignment, Consent, heartbeat_period


@dataclass(slots=True)
class Presence:
    heard: float
    connected: bool = False
    ever_heard: bool = False
    lost: bool = False
    busy: bool = False
    consent: Consent | None = None
    run: str | None = None  # the run that has this site reserved
    beat: int = 0  # the number of its newest heartbeat
    orders_sent: int = 0

    @property
    def is_up(self) -> bool:
        return self.connected and not self.lost

    def next_serial(self) -> tuple[int, int]:
        self.orders_sent += 1
        return self.beat, self.orders_sent

    def answer(self, assignment: Assignment) -> str | None:
        return (
            self.consent.answer if self.consent and self.consent.assignment == assignment else None
        )

    def why_away(self, assignment: Assignment) -> str:
        if not self.is_up:
            return "offline"
        deciding = self.answer(assignment) == "deciding"
        return self.consent.reason if deciding and self.consent else "has not answered yet"

    def lost_at(self, lost_after: float) -> float:
        # The link may have held until just before the next heartbeat was due.
        return self.heard + heartbeat_period(lost_after) + lost_after
