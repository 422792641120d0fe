"""A real federation on one machine, for demos, tests and rehearsing faults."""

from convoyfl.testing.federation import Federation
from convoyfl.testing.rehearsal import rehearse

__all__ = ["Federation", "rehearse"]
