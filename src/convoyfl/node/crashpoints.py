"""Named moments at which a test can have a node killed, as a power cut would.

With `CONVOY_CRASH_AT=name:3` the process dies the third time that it gets there. With
`CONVOY_REHEARSAL=1` the node replaces its worker after every task or step.
"""

import os

from convoyfl.linux import processes

_name, _, _count = os.environ.pop("CONVOY_CRASH_AT", "").partition(":")
_left = int(_count or 1)

RESTARTS_WORKERS = bool(os.environ.pop("CONVOY_REHEARSAL", ""))


def reach(point: str) -> None:
    """Mark a moment. This does nothing, unless the environment has named it."""
    global _left
    if point == _name:
        _left -= 1
        if not _left:
            processes.die()
