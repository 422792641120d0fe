"""A real federation on one machine, for demos, tests and rehearsing faults."""

from convoyfl.testing.federation import Federation

__all__ = ["Federation"]
