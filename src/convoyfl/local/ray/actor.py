"""What runs inside a Ray actor: several sites, which take turns."""

import os
import pkgutil
import random
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from convoyfl.bundle.load import install
from convoyfl.codec import generators
from convoyfl.codec.refusal import Refused
from convoyfl.flow.participants import Collaborator
from convoyfl.local.ray.code import Lesson
from convoyfl.local.ray.parcels import Parcel, Wrapper, name_the_unpicklable
from convoyfl.local.sites import Report, SimulatedSite
from convoyfl.protocol.jobs import Cursor
from convoyfl.protocol.messages import Bundle

Seeds = tuple[int, int, int]  # for Python's generator, NumPy's and torch's


@dataclass
class Raised:
    site: str
    step: str | None
    error: Parcel
    traceback: Parcel


@dataclass
class _Site:
    seeds: Seeds
    random: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def own_generators(self) -> Iterator[None]:
        if self.random:
            generators.restore(self.random)
        else:
            random.seed(self.seeds[0])
            np.random.seed(self.seeds[1])
        if "torch" in sys.modules and "torch" not in self.random:
            sys.modules["torch"].manual_seed(self.seeds[2])
        yield
        self.random = generators.capture()


def _source_folder() -> tempfile.TemporaryDirectory[str]:
    """Ray may kill an actor before it can tidy up, so each clears away what dead ones left."""
    for path in Path(tempfile.gettempdir()).glob("convoy-actor-*-*"):
        pid = path.name.split("-")[2]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(path, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=f"convoy-actor-{os.getpid()}-")


class SiteHost:
    def __init__(self) -> None:
        self._folder = _source_folder()
        self._bundle: Bundle | None = None
        self._sources: dict[str, str] = {}
        self._classes: dict[int, type] = {}
        self._numbers: dict[int, int] = {}
        self._data: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._runs: dict[str, dict[str, tuple[_Site, SimulatedSite]]] = {}

    def ready(self) -> None:
        pass

    def begin(
        self, run: str, lessons: list[Lesson], seeds: dict[str, Seeds], setup: Parcel
    ) -> list[Raised]:
        """Build each site's copy of the flow, and its private attributes."""
        name = next(iter(seeds))
        try:
            self._learn(lessons)
            recipe, callables, data = setup.open(self._classes)
            self._data |= {name: parcel.open(self._classes) for name, parcel in data.items()}
            sites = self._runs[run] = {}
            for name in seeds:
                participant, site = Collaborator(name, callables[name]), _Site(seeds[name])
                participant.private_attributes, participant.kwargs = self._data[name]
                with site.own_generators():
                    sites[name] = site, SimulatedSite(recipe, participant)
        except BaseException as error:
            return [self._raised(name, None, error)]
        return []

    def run_round(
        self, run: str, lessons: list[Lesson], cursor: Cursor, names: list[str], sent: Parcel
    ) -> list[Any]:
        """Each site's report, as the tuple of its fields, or only what the first to fail raised."""
        reports, name, simulated = [], names[0], None
        try:
            self._learn(lessons)
            for name in names:
                site, simulated = self._runs[run][name]
                own_copy = sent.open(self._classes)
                with site.own_generators():
                    reports.append(self._wrap(simulated.run(cursor, own_copy)))
        except BaseException as error:
            return [self._raised(name, simulated.step if simulated else None, error)]
        finally:
            sys.stdout.flush()
        return reports

    def finish(self, run: str) -> None:
        self._runs.pop(run, None)

    def _wrap(self, report: Report) -> tuple[Any, ...]:
        try:
            parcel = Wrapper(self._numbers).wrap(report.attributes)
        except Exception:
            name_the_unpicklable(report.attributes, self._numbers)
            raise
        return report.site, report.join, parcel, report.metrics, report.output

    def _learn(self, lessons: list[Lesson]) -> None:
        for lesson in lessons:
            if lesson.bundle:
                self._install(lesson.bundle)
            if lesson.classes:
                self._classes |= lesson.classes.open(self._classes)
                self._numbers = {id(kind): number for number, kind in self._classes.items()}
            if lesson.values:
                for key, value in lesson.values.open(self._classes).items():
                    module, _, path = key.partition(":")
                    owner, _, name = path.rpartition(".")
                    if module in sys.modules:  # else the bundle sets it on import
                        setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, value)

    def _install(self, bundle: Bundle) -> None:
        """Modules stay loaded unless they have changed, since private objects refer to them."""
        sources = {module.name: module.source for module in bundle.modules}
        if any(self._sources.get(name, source) != source for name, source in sources.items()):
            for name in self._sources:
                sys.modules.pop(name, None)
        self._sources |= sources
        if bundle != self._bundle:
            install(bundle, Path(self._folder.name))
            self._bundle = bundle

    def _raised(self, site: str, step: str | None, error: BaseException) -> Raised:
        # The source lines are looked up in the user's process, which alone has a notebook's cells.
        frames = traceback.TracebackException.from_exception(error, lookup_lines=False)
        if isinstance(error, Refused):
            error.within(None, (), "")  # lets go of the value, which may be private
        parcel = self._survives(error)
        if parcel is None:  # its constructor takes other arguments, or it holds a handle
            args = tuple(each if self._survives(each) else repr(each) for each in error.args)
            state = {name: value for name, value in vars(error).items() if self._survives(value)}
            parcel = Wrapper(self._numbers).wrap(_Rebuilt(type(error), args, state))
        return Raised(site, step, parcel, Wrapper(self._numbers).wrap(frames))

    def _survives(self, value: Any) -> Parcel | None:
        with suppress(Exception):
            parcel = Wrapper(self._numbers).wrap(value)
            copy = parcel.open(self._classes)
            if not isinstance(value, BaseException) or str(copy) == str(value):
                return parcel
        return None


@dataclass
class _Rebuilt:
    kind: type[BaseException]
    args: tuple[Any, ...]
    state: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, (self.kind, self.args), self.state


def _without_constructor(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
