"""One run's sites on Ray, as the user's process sees them: one call to each actor each round."""

import hashlib
import operator
import pickle
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import ray

from convoyfl.bundle.collect import Extras
from convoyfl.codec import generators
from convoyfl.codec.libraries import LIBRARIES
from convoyfl.errors import ConvoyError
from convoyfl.flow.participants import Collaborator
from convoyfl.local.ray.actor import Raised, Seeds, WrappedReport
from convoyfl.local.ray.code import Courier, Lesson
from convoyfl.local.ray.parcels import Parcel, name_the_unpicklable
from convoyfl.local.ray.pool import Actor, Pool
from convoyfl.local.sites import Report, SiteRecipe
from convoyfl.protocol.jobs import Cursor
from convoyfl.text import listing

_START_SECONDS = 120
_GRACE_SECONDS = 0.5  # for sites that are still at work when the run ends
_SLICE_SECONDS = 0.2  # `stop` can interrupt this thread only between waits


class SiteTraceback(Exception):
    """Shows, as the cause of a site's exception, where in the actor it was raised."""


class RaySites:
    """The `Sites` of one run, in a pool's actors. A site's exception is raised here as it was."""

    def __init__(
        self, pool: Pool, recipe: SiteRecipe, participants: Iterable[Collaborator], extras: Extras
    ) -> None:
        self.running: tuple[str, str | None] | None = None
        self._id = secrets.token_hex(8)
        self._recipe = recipe
        self._participants = {each.name: each for each in participants}
        self._classes = pool.taught.classes
        self._actors = pool.actors()
        self._actor_of = {site: actor for actor in self._actors for site in actor.share.sites}
        self._courier = Courier(recipe.flow_class, pool.taught, extras)
        self._lessons_sent = dict.fromkeys(self._actors, 0)
        # The calls that have not been answered, each with its actor and the sites that it is for.
        self._pending: dict[ray.ObjectRef, tuple[Actor, list[str]]] = {}

    def start(self) -> None:
        """Send the actors the flow and any new data, and wait until they have built their sites."""
        entropy = _generator_digests()
        data = {name: self._new_data(name) for name in self._participants}
        setups = {}
        for actor in self._actors:
            names = actor.share.sites
            callables = {
                name: self._participants[name].private_attributes_callable for name in names
            }
            parcels = {name: data[name] for name in names if data[name]}
            setups[actor] = self._courier.wrap((self._recipe, callables, parcels))
        self._await_actors()
        for actor, setup in setups.items():
            seeds = {name: _seeds(entropy, name) for name in actor.share.sites}
            call = actor.host.begin.remote(self._id, self._lessons(actor), seeds, setup)
            self._pending[call] = actor, list(seeds)
        list(self._await_reports(list(self._participants)))  # there are none, but a site may raise
        for name, participant in self._participants.items():
            self._actor_of[name].holds[name] = _sources(participant)

    def run_round(self, cursor: Cursor, names: list[str], sent: dict[str, Any]) -> list[Report]:
        """Run a step at these sites, and return their reports in the same order."""
        broadcast = ray.put(self._wrap(sent, sent))
        shares: dict[Actor, list[str]] = {}
        for name in names:
            shares.setdefault(self._actor_of[name], []).append(name)
        for actor, share in shares.items():
            lessons = self._lessons(actor)
            call = actor.host.run_round.remote(self._id, lessons, cursor, share, broadcast)
            self._pending[call] = actor, share
        reports = {
            site: Report(site, join, parcel.open(self._classes), metrics, output)
            for site, join, parcel, metrics, output in self._await_reports(names)
        }
        return [reports[name] for name in names]

    def close(self) -> None:
        """End the run. An actor that is still at work is killed, and the next run replaces it."""
        if self._pending:
            calls = list(self._pending)
            _, unfinished = ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS)
            for call in unfinished:
                actor, _ = self._pending[call]
                actor.kill()
        for actor in self._actors:
            if actor.is_alive:
                actor.host.finish.remote(self._id)
        # An actor lives as long as any handle to it, and a finished run may be kept for long.
        self._pending = {}
        self._actors = []
        self._actor_of = {}
        self._lessons_sent = {}
        # So that the next run gets other seeds. This waits for the run's end, so that aggregator
        # steps draw what they would without Ray.
        generators.advance()

    def _new_data(self, name: str) -> Parcel | None:
        """A site's dict and keywords, unless its actor has them, with what steps did to them."""
        participant = self._participants[name]
        held = self._actor_of[name].holds.get(name, [])
        sources = _sources(participant)
        if len(held) == len(sources) and all(map(operator.is_, held, sources)):
            return None
        data = participant.private_attributes, participant.kwargs
        return self._wrap(data, {**participant.private_attributes, **participant.kwargs})

    def _wrap(self, value: object, attributes: dict[str, Any]) -> Parcel:
        """If `value` cannot be pickled, the error names which of `attributes` is to blame."""
        try:
            return self._courier.wrap(value)
        except Exception:
            name_the_unpicklable(attributes, self._courier.numbers)
            raise

    def _lessons(self, actor: Actor) -> list[Lesson]:
        """Those that this actor has not been sent. They count as sent from here on."""
        lessons = self._courier.lessons[self._lessons_sent[actor] :]
        self._lessons_sent[actor] += len(lessons)
        return lessons

    def _await_actors(self) -> None:
        calls = {actor.host.ready.remote(): actor for actor in self._actors if not actor.holds}
        waiting = list(calls)
        deadline = time.monotonic() + _START_SECONDS
        while waiting:
            _, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=_SLICE_SECONDS)
            if waiting and time.monotonic() > deadline:
                share = calls[waiting[0]].share
                raise ConvoyError(
                    f"Ray has found no room for the actor of {listing(share.sites)}, which needs "
                    f"{share.needs}. If another LocalRuntime holds that, call its close()."
                )

    def _await_reports(self, order: list[str]) -> Iterator[WrappedReport]:
        """Yields reports as they come. Raises for the first site in `order` that fails.

        That is the error which one process would raise, so it waits for all the sites before it.
        """
        first: Raised | None = None
        while self._pending:
            if first and not self._is_any_pending(order[: order.index(first.site)]):
                break
            answered, _ = ray.wait(list(self._pending), timeout=_SLICE_SECONDS)
            for call in answered:
                for result in self._fetch(call):
                    if not isinstance(result, Raised):
                        yield result
                    elif not first or order.index(result.site) < order.index(first.site):
                        first = result
        if first:
            self.running = first.site, first.step
            text = "".join(first.traceback.open(self._classes).format()).rstrip()
            cause = SiteTraceback(f"at the site {first.site}\n{text}")
            raise first.error.open(self._classes) from cause

    def _is_any_pending(self, sites: list[str]) -> bool:
        return any(names[0] in sites for _, names in self._pending.values())

    def _fetch(self, call: ray.ObjectRef) -> list[WrappedReport | Raised]:
        actor, names = self._pending.pop(call)
        try:
            return list(ray.get(call))
        except ray.exceptions.RayActorError as error:
            actor.is_alive = False
            self.running = names[0], None
            raise ConvoyError(
                f"The Ray actor that ran {listing(names)} died, perhaps for lack of memory. The "
                "next run starts a new one."
            ) from error


def _sources(participant: Collaborator) -> list[object]:
    """The objects that make up a site's data. If the user replaces any, the data is sent again."""
    found: list[object] = []
    for mapping in (participant.private_attributes, participant.kwargs):
        found += [mapping, *mapping.keys(), *mapping.values()]
    return found


def _generator_digests() -> list[bytes]:
    """Sites are seeded from the user's generators, so a script that seeds those repeats itself."""
    np.random.get_state()  # NumPy imports its generator on first use, and we need its state
    python = pickle.dumps(generators.python_state()["python"])
    numpy = pickle.dumps(generators.numpy_state()["numpy"])
    # Only a library's main generator counts. Whether a GPU's is in use yet must change no seed.
    own = generators.library_states()
    libraries = b"".join(pickle.dumps(own[name]) for name in LIBRARIES if name in own)
    return [hashlib.sha256(part).digest() for part in (python, numpy, libraries or python)]


def _seeds(digests: list[bytes], site: str) -> Seeds:
    hashes = (hashlib.sha256(digest + site.encode()).digest() for digest in digests)
    return Seeds(*(int.from_bytes(each[:4]) for each in hashes))
