"""The Ray actors of one runtime. They outlast its runs, and so do the private dicts in them."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from convoyfl.flow.participants import Collaborator
from convoyfl.local.ray.actor import SiteHost
from convoyfl.local.ray.code import Taught
from convoyfl.text import listing

_RemoteHost = ray.remote(SiteHost)


@dataclass(frozen=True)
class Share:
    """One actor's sites. They take turns, so it reserves the largest of their requests."""

    sites: tuple[str, ...]
    needs: dict[str, float]  # by Ray's names, "CPU" and "GPU"


def deal(sites: Sequence[Collaborator], actors: int) -> list[Share]:
    """Deal the sites out like cards. There are never more shares than sites."""
    hands = [sites[first::actors] for first in range(min(actors, len(sites)))]
    return [
        Share(
            tuple(site.name for site in hand),
            {"CPU": max(s.num_cpus for s in hand), "GPU": max(s.num_gpus for s in hand)},
        )
        for hand in hands
    ]


class Actor:
    """The handle of one Ray actor, with what the user's process knows of it."""

    def __init__(self, share: Share) -> None:
        self.share = share
        # For each site, the user's objects from which the actor's copy of its data was made.
        self.holds: dict[str, list[object]] = {}
        self.is_alive = True
        self.host = _RemoteHost.options(
            num_cpus=share.needs["CPU"], num_gpus=share.needs["GPU"], scheduling_strategy="SPREAD"
        ).remote()

    def kill(self) -> None:
        self.is_alive = False
        ray.kill(self.host)


class Pool:
    """An actor for each share of `plan`. `job` names the connection to Ray that they belong to.

    Raises `ValueError` if the cluster could never hold them all.
    """

    def __init__(self, job: str, plan: list[Share]) -> None:
        self.job = job
        self.plan = plan
        self.taught = Taught()
        _check_fit(plan)
        if any(any(share.needs.values()) for share in plan):
            gc.collect()  # a discarded runtime's actors hold their resources until it is collected
        self._actors = [Actor(share) for share in plan if share.needs["GPU"]]
        others = [share for share in plan if not share.needs["GPU"]]
        if self._actors and others:
            # Actors with GPUs are placed first, or the others could take their nodes' CPUs.
            calls = [actor.host.ready.remote() for actor in self._actors]
            ray.wait(calls, num_returns=len(calls), timeout=30)
        self._actors += map(Actor, others)

    def actors(self) -> list[Actor]:
        """The actors, with a new one in place of each that has died."""
        self._actors = [each if each.is_alive else Actor(each.share) for each in self._actors]
        return self._actors

    def close(self) -> None:
        self._actors = []  # Ray ends an actor with its last handle, so a run in progress goes on


def _check_fit(plan: list[Share]) -> None:
    """Refuse resources that do not exist, for which Ray would wait for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for kind in ("CPU", "GPU"):
        keyword = f"num_{kind.lower()}s"
        sizes = [node.get(kind, 0) for node in nodes]
        for share in plan:
            if share.needs[kind] > max(sizes):
                raise ValueError(
                    f"The actor for {listing(share.sites)} needs {share.needs[kind]:g} {kind}s, "
                    f"and Ray's largest node has {max(sizes):g}. Lower {keyword}."
                )
        if (total := sum(share.needs[kind] for share in plan)) > sum(sizes) + 1e-9:
            raise ValueError(
                f"{len(plan)} actors need {total:g} {kind}s, and Ray has {sum(sizes):g}. Lower "
                f"{keyword} or num_actors."
            )
