"""How a site tells its Director from an old copy of it.

An old copy of the Director is sound in itself, and goes on to make task ids that were made before,
for other broadcasts. So ids cannot tell, and each run has a *past*: for every life of the Director,
from a start to the next stop, how often it saved the run. Orders carry the past, and a site notes
the *moment*, the past's last entry, at which it was first told of its latest task.

    the Director    (A, 9) (B, 7)       told the site of a task at (B, 3)
    an old copy     (A, 9) (C, 40)      lacks that moment, however far it goes on

A Director whose past includes the moment has made every decision that the site has acted on. From
any other, the site takes no task and no settlement. `director/recollection.py` keeps the past.
"""

from convoyfl.protocol.messages import Moment


def includes(past: list[Moment], moment: Moment | None) -> bool:
    """Whether a Director with this past has lived through the moment. All have if there is none."""
    if moment is None:
        return True
    return any(each.life == moment.life and each.saves >= moment.saves for each in past)
