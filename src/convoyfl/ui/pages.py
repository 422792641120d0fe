"""Turns what the Director said into HTML. Templates escape every value that they print."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Generic, TypeVar
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from convoyfl import text
from convoyfl.protocol.reports import FederationInfo, RunInfo
from convoyfl.ui.charts import chart
from convoyfl.ui.history import History
from convoyfl.ui.timeline import Timeline, slowest_first
from convoyfl.version import __version__

T = TypeVar("T")

# How many of each a page of the dashboard holds, and how many a report.
_PAGE = {"envoys": 50, "runs": 20, "sites": 25, "slow": 10, "charts": 12, "failures": 20}
_REPORT = {"sites": 100, "slow": 100, "charts": 100, "failures": 1000}


def static(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


@dataclass(frozen=True)
class Page(Generic[T]):
    """A part of a list. `key` names it in the address."""

    key: str
    items: Sequence[T]
    number: int
    start: int
    total: int


@dataclass(frozen=True)
class Choices:
    """What the reader has chosen, which is all in the address."""

    query: Mapping[str, str]
    sizes: Mapping[str, int]

    def number(self, key: str) -> int | None:
        """A number from 1 up, or None if the address has none or has nonsense."""
        given = self.query.get(key, "")
        return max(int(given), 1) if given.isdecimal() and len(given) < 10 else None

    def page(self, key: str, items: Sequence[T]) -> Page[T]:
        size = self.sizes[key]
        number = min(self.number(key) or 1, math.ceil(len(items) / size) or 1)
        start = (number - 1) * size
        return Page(key, items[start : start + size], number, start, len(items))

    def finds(self, name: str) -> bool:
        """Whether the search box lets this name through."""
        return self.query.get("find", "").casefold() in name.casefold()

    def link(self, **changes: object) -> str:
        """The address of this page with other choices. None takes a choice back."""
        chosen = {**self.query, **changes}
        return "?" + urlencode({key: value for key, value in chosen.items() if value})


def overview(federation: FederationInfo, runs: list[RunInfo], query: Mapping[str, str]) -> str:
    """The first page: runs and sites, with unfinished runs and offline sites on top."""
    choices = Choices(query, _PAGE)
    envoys = [each for each in federation.envoys if choices.finds(each.name)]
    envoys.sort(key=lambda each: each.state != "offline")
    runs = sorted(runs, key=lambda run: (run.status not in ("running", "queued"), -run.submitted))
    return _render(
        "overview.html",
        live=True,
        choices=choices,
        states=Counter(each.state for each in federation.envoys),
        statuses=Counter(run.status for run in runs),
        envoys=choices.page("envoys", envoys),
        runs=choices.page("runs", runs),
    )


def run(info: RunInfo, history: History, query: Mapping[str, str]) -> str:
    """A run's page in the dashboard, which keeps itself up to date."""
    return _run(info, history, Choices(query, _PAGE), live=True)


def report(info: RunInfo, history: History) -> str:
    """One file that needs no script and loads nothing."""
    return _run(info, history, Choices({}, _REPORT), live=False)


def problem(message: str, keeps_trying: bool) -> str:
    return _render("problem.html", live=True, message=message, keeps_trying=keeps_trying)


def _run(info: RunInfo, history: History, choices: Choices, live: bool) -> str:
    timeline = Timeline(info, history, choices.number("first") or 1, choices.number("last"))
    names = timeline.names()
    is_long = len(names) > _PAGE["sites"]
    sites = timeline.worst_first() if is_long else names
    slow = slowest_first(history)
    return _render(
        "run.html",
        live=live,
        choices=choices,
        info=info,
        history=history,
        timeline=timeline,
        is_long=is_long,
        sites=choices.page("sites", [site for site in sites if choices.finds(site)]),
        slow=choices.page("slow", slow),
        longest=max((split.total for _, split, _ in slow), default=0),
        charts=choices.page("charts", list(history.curves)),
        chart_of=lambda name: chart(history.curves[name], names),
        failures=choices.page("failures", list(reversed(history.troubles.values()))),
    )


def _render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(now=time.time(), **values)


def _seconds(value: float) -> str:
    if value < 1:
        return f"{value * 1000:.{0 if value >= 0.01 else 1}f} ms"
    return f"{value:.1f} s" if value < 100 else text.duration(value)


def _printed(value: object) -> object:
    """Every value that a template prints goes through this, before it is escaped."""
    if isinstance(value, float):  # a position
        return round(value, 2)
    # Escaping leaves characters that can reorder the text around them, or cannot be encoded.
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return text.printable(str(value)) if is_text else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_printed,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(version=__version__, style=Markup(static("style.css")))
_templates.filters.update(
    seconds=_seconds,
    duration=text.duration,
    listing=text.listing,
    count=lambda number, noun: f"{number:,} {noun}{'s' * (number != 1)}",
    when=lambda at, form="%Y-%m-%d %H:%M %Z": time.strftime(form, time.localtime(at)),
    points=lambda points: " ".join(f"{x:g},{y:g}" for x, y in points),
)
