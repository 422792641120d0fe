"""What stands in a cursor's `require` when the fan-out gave none.

A flow can put only a list or "all" there, so any other text is free for the runtime's own note.
"""

from dataclasses import dataclass

from convoyfl.jobs import Cursor

_AWAITS_ALL = "awaits all after "
_OPEN = "unstated after "


@dataclass(frozen=True)
class Unstated:
    step: str  # the one that fanned out, whose source a resume reads again; empty if not known
    awaits_all: bool = False  # the join is already known to need every site

    @staticmethod
    def of(cursor: Cursor) -> "Unstated | None":
        """None if the flow has said which sites it requires."""
        note = _OPEN if cursor.require is None else cursor.require
        if isinstance(note, list) or note == "all":
            return None
        return Unstated(note.rpartition(" ")[2], note.startswith(_AWAITS_ALL))

    @property
    def note(self) -> str:
        return (_AWAITS_ALL if self.awaits_all else _OPEN) + self.step
