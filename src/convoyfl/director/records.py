"""The tables of the Director's journal."""

from typing import cast

from msgspec import Raw, Struct

from convoyfl.core.director.recollection import Recollection
from convoyfl.node.journal.tables import Table
from convoyfl.protocol.events import HistoryEvent
from convoyfl.protocol.messages import Experiment, Moment, Status, TaskId


class Membership(Struct):
    """A site or a user that has enrolled."""

    role: str
    key: str | None  # None under the operator's own certificate authority
    revoked: bool = False


class Invited(Struct):
    """An invitation. It is kept after its use, so that nobody can use it again."""

    name: str
    role: str
    used_by: str | None = None  # the key that it enrolled


class Admission(Struct):
    """Written when a run is submitted or resumed. It tells whose a run is if that is damaged."""

    owner: str
    flow: str
    sites: list[str]
    submitted: float
    place: int  # in the queue
    experiment: int  # the seal of the one that it runs


class SavedRun(Struct):
    """A run as it was last saved. The large parts are decoded only when they are needed."""

    owner: str
    status: Status
    recollection: Recollection
    summary: Raw  # a `RunInfo` once it has ended, and None until then
    state: Raw  # a `RunState`


class Deletion(Struct):
    """All that stays of a deleted run. Without it, no site could be told that the run is over."""

    bases: dict[str, TaskId | None] = {}
    past: list[Moment] = []


MEMBERS = Table("members", ("name",), Membership)
INVITATIONS = Table("invitations", ("key",), Invited)
ADMISSIONS = Table("admissions", ("run",), Admission)
DELETIONS = Table("deletions", ("run",), Deletion)
RUNS = Table("runs", ("id",), SavedRun, is_vital=False)
EXPERIMENTS = Table("experiments", ("run",), Experiment, is_vital=False, is_tallied=False)
# With the kind in its key, a search for one kind reads no other rows.
EVENTS = Table(
    "events",
    ("run", "number", "kind"),
    cast("type[HistoryEvent]", HistoryEvent),
    is_vital=False,
    is_tallied=False,
)

ALL = (MEMBERS, INVITATIONS, ADMISSIONS, DELETIONS, RUNS, EXPERIMENTS, EVENTS)
