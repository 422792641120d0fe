"""The tables of an Envoy's journal. Their names and fields are part of the storage format."""

from typing import Literal

from msgspec import Struct

from convoyfl.core.envoy.holding import Holding
from convoyfl.node.journal.tables import Table
from convoyfl.protocol.messages import Bundle

VerdictWord = Literal["pending", "approved", "rejected"]


class Verdict(Struct):
    """What the operator has said of a source, or that the operator has yet to say."""

    word: VerdictWord
    decided: float  # when, in seconds since the epoch


class Request(Struct):
    """A run that the site was assigned to, whatever it answered."""

    owner: str
    source: str  # the hash of the latest source that the run came with
    time: float
    withdrawn: bool = False  # the operator has left the run
    times_offered: int = 1  # 1 for the first source, and 1 more for each change of source


class Error(Struct):
    """A failure at this site, with the full text that may not have left it."""

    time: float
    run: str
    round: int
    step: str | None
    text: str


class Activity(Struct):
    """What the running Envoy is doing, for commands in other processes to read."""

    run: str | None
    doing: str


HOLDINGS = Table("holdings", ("run",), Holding, is_vital=False)
SOURCES = Table("sources", ("hash",), Bundle, is_vital=False)
VERDICTS = Table("verdicts", ("hash",), Verdict)
REQUESTS = Table("requests", ("run",), Request)
ERRORS = Table("errors", ("number",), Error, is_vital=False)
ACTIVITY = Table("activity", ("only",), Activity, is_vital=False)

ALL = (HOLDINGS, SOURCES, VERDICTS, REQUESTS, ERRORS, ACTIVITY)
