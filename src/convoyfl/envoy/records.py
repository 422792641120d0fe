"""The tables of an Envoy's journal."""

from msgspec import Struct

from convoyfl.core.envoy.holding import Holding
from convoyfl.node.journal.tables import Table
from convoyfl.protocol.messages import Bundle


class Verdict(Struct):
    word: str  # "pending", "approved" or "rejected"
    decided: float


class Request(Struct):
    """A run that the site was invited to."""

    owner: str
    source: str  # the hash of the latest
    time: float
    withdrawn: bool = False
    times_offered: int = 1  # how often it has come with a source that it did not have just before


class Error(Struct):
    time: float
    run: str
    round: int
    step: str | None
    text: str


class Activity(Struct):
    run: str | None
    doing: str


HOLDINGS = Table("holdings", ("run",), Holding, is_vital=False)
SOURCES = Table("sources", ("hash",), Bundle, is_vital=False)
VERDICTS = Table("verdicts", ("hash",), Verdict)
REQUESTS = Table("requests", ("run",), Request)
ERRORS = Table("errors", ("number",), Error, is_vital=False)
ACTIVITY = Table("activity", ("only",), Activity, is_vital=False)

ALL = (HOLDINGS, SOURCES, VERDICTS, REQUESTS, ERRORS, ACTIVITY)
