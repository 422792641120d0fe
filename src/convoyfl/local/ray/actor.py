"""What runs inside a Ray actor: several sites, which take turns."""

import os
import random
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from convoyfl.bundle.collect import OwnModules
from convoyfl.bundle.load import make_importable, set_globals
from convoyfl.codec import generators
from convoyfl.codec.refusal import Refused
from convoyfl.flow.participants import Collaborator
from convoyfl.local.ray.code import Lesson
from convoyfl.local.ray.parcels import Parcel, Wrapper, name_the_unpicklable
from convoyfl.local.sites import Report, SimulatedSite
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import Metric

# The fields of a `Report`, with its attributes in a parcel.
WrappedReport = tuple[str, str, Parcel, list[Metric], str]


class Seeds(NamedTuple):
    """One site's seeds for the global random generators."""

    python: int
    numpy: int
    libraries: int  # for those that keep generators of their own


@dataclass
class Raised:
    """A site's exception, returned as a result: Ray would wrap a raised one in its own type."""

    site: str
    step: str | None
    error: Parcel
    traceback: Parcel


@dataclass
class _Generators:
    """A site's own states of the global generators, so that its draws depend on no other site."""

    seeds: Seeds
    states: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self.states:
            generators.restore(self.states)
        else:
            random.seed(self.seeds.python)
            np.random.seed(self.seeds.numpy)
        # A library may have been imported only after this site's first turn.
        generators.seed_libraries(self.seeds.libraries, self.states)
        yield
        self.states = generators.capture()


def _source_folder() -> tempfile.TemporaryDirectory[str]:
    """Ray may kill an actor before it can tidy up, so each clears away what dead ones left."""
    for path in Path(tempfile.gettempdir()).glob("convoy-actor-*-*"):
        pid = path.name.split("-")[2]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(path, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"convoy-actor-{os.getpid()}-")


class SiteHost:
    """The actor. A run calls `begin`, then `run_round` for each round, and then `finish`."""

    def __init__(self) -> None:
        self._folder = _source_folder()
        self._installed: OwnModules | None = None
        self._sources: dict[str, str] = {}  # of every module that was ever sent, by its name
        self._classes: dict[int, type] = {}  # those that came by value, by their number
        self._numbers: dict[int, int] = {}  # the same numbers, by the class's `id` in this process
        # Each site's private attributes, and the keywords for its callable. They outlast a run.
        self._data: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._runs: dict[str, dict[str, tuple[_Generators, SimulatedSite]]] = {}

    def ready(self) -> None:
        """Returns once Ray has found room for this actor, and has started it."""

    def begin(
        self, run: str, lessons: list[Lesson], seeds: dict[str, Seeds], setup: Parcel
    ) -> list[Raised]:
        """Build each site's copy of the flow and its private attributes. Returns any error."""
        name = next(iter(seeds))  # the site to blame, if an error comes before any site's turn
        try:
            self._learn(lessons)
            recipe, callables, data = setup.open(self._classes)
            self._data |= {name: parcel.open(self._classes) for name, parcel in data.items()}
            sites = self._runs[run] = {}
            for name in seeds:
                participant = Collaborator(name, callables[name])
                participant.private_attributes, participant.kwargs = self._data[name]
                own_generators = _Generators(seeds[name])
                with own_generators.in_use():
                    sites[name] = own_generators, SimulatedSite(recipe, participant)
        except BaseException as error:
            return [self._raised(name, None, error)]
        return []

    def run_round(
        self, run: str, lessons: list[Lesson], cursor: Cursor, names: list[str], sent: Parcel
    ) -> list[WrappedReport] | list[Raised]:
        """Each site's report, or only what the first to fail raised."""
        reports = []
        name = names[0]
        site = None
        try:
            self._learn(lessons)
            for name in names:
                own_generators, site = self._runs[run][name]
                own_copy = sent.open(self._classes)
                with own_generators.in_use():
                    reports.append(self._wrap(site.run(cursor, own_copy)))
        except BaseException as error:
            return [self._raised(name, site.step if site else None, error)]
        finally:
            sys.stdout.flush()
        return reports

    def finish(self, run: str) -> None:
        """Forget a run's sites. The dicts of private attributes that they were given stay."""
        self._runs.pop(run, None)

    def _wrap(self, report: Report) -> WrappedReport:
        try:
            parcel = Wrapper(self._numbers).wrap(report.attributes)
        except Exception:
            name_the_unpicklable(report.attributes, self._numbers)
            raise
        return report.site, report.join, parcel, report.metrics, report.output

    def _learn(self, lessons: list[Lesson]) -> None:
        for lesson in lessons:
            if lesson.source:
                self._install(lesson.source)
            if lesson.classes:
                self._classes |= lesson.classes.open(self._classes)
                self._numbers = {id(kind): number for number, kind in self._classes.items()}
            if lesson.values:
                # For the modules that are loaded already. The others get theirs on import.
                set_globals(lesson.values.open(self._classes))

    def _install(self, own: OwnModules) -> None:
        """Modules stay loaded unless they have changed, since private objects refer to them."""
        sources = {module.name: module.source for module in own.modules}
        if any(self._sources.get(name, source) != source for name, source in sources.items()):
            for name in self._sources:
                sys.modules.pop(name, None)
        self._sources |= sources
        if own != self._installed:
            make_importable(own.modules, own.values, Path(self._folder.name), own.files)
            self._installed = own

    def _raised(self, site: str, step: str | None, error: BaseException) -> Raised:
        # The source lines are looked up in the user's process, which alone has a notebook's cells.
        frames = traceback.TracebackException.from_exception(error, lookup_lines=False)
        if isinstance(error, Refused):
            error.within(None, (), "")  # lets go of the value, which may be private
        parcel = self._wrap_intact(error)
        if parcel is None:  # its constructor takes other arguments, or it holds a handle
            args = tuple(each if self._wrap_intact(each) else repr(each) for each in error.args)
            state = {name: each for name, each in vars(error).items() if self._wrap_intact(each)}
            parcel = Wrapper(self._numbers).wrap(_Rebuilt(type(error), args, state))
        return Raised(site, step, parcel, Wrapper(self._numbers).wrap(frames))

    def _wrap_intact(self, value: object) -> Parcel | None:
        """None if the value cannot be unpickled, or is an error whose message that would change."""
        with suppress(Exception):
            parcel = Wrapper(self._numbers).wrap(value)
            copy = parcel.open(self._classes)
            if not isinstance(value, BaseException) or str(copy) == str(value):
                return parcel
        return None


@dataclass
class _Rebuilt:
    """Unpickles as an exception of this kind, without a call to its constructor."""

    kind: type[BaseException]
    args: tuple[object, ...]
    state: dict[str, object]

    def __reduce__(self) -> tuple[object, ...]:
        return _without_constructor, (self.kind, self.args), self.state


def _without_constructor(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
