"""Random histories of faults, checked against the promises.

python -m simulation.histories FIRST_SEED COUNT      (from the tests folder)
"""

import sys

from convoyfl.core import quorum
from convoyfl.messages import ENDED, TaskId
from simulation.world import CRASHED, RAISED, World, unpacked


class Invariants:
    def __init__(self, world):
        self.world = world
        self.inputs = {}

    def committed(self, before, after):
        if before is None:
            return
        joins, earlier = unpacked(after.checkpoint), unpacked(before.checkpoint)
        assert joins[: len(earlier)] == earlier, "a finished round was lost or changed"
        assert len(joins) == after.joined, "a round was counted twice, or not at all"
        if before.status in ENDED and after.generation == before.generation:
            assert after.status == before.status, "an ended run came back without a resume"
        assert before.status != "completed" or after.status == "completed"

    def joining(self, state, job):
        stored = self.world.director.stored(state.id)
        assert stored.round and stored.round.closed, "a join began before its inputs were committed"
        sites = [each.site for each in job.inputs]
        assert len(sites) >= quorum.minimum(state.rules, len(state.sites)), (
            "joined below the minimum"
        )
        assert len(sites) >= min(state.rules.min_collaborators or 1, len(state.sites))
        assert set(self.world.required[state.id]) <= set(sites), "joined without a required site"
        assert sorted([*sites, *job.absent]) == sorted(state.sites), "a site is unaccounted for"
        given = {each.site: unpacked(each.state) for each in job.inputs}
        key = state.id, state.generation, state.joined
        assert self.inputs.setdefault(key, given) == given, "a repeated join got other inputs"
        for site, (*history, last) in given.items():
            assert TaskId(*last) == stored.round.parts[site].task, "a stale result was counted"
            assert last[2] == state.joined + 1, "a result entered another round"
            assert history == self._counted(stored, site), "a site drifted from what was counted"

    def running(self, envoy, task, history):
        stored = self.world.director.stored(task.id.run)
        assert stored.joined >= task.id.round - 1, (
            "a task began before its checkpoint was committed"
        )
        if stored.joined == task.id.round - 1:
            assert history == self._counted(stored, envoy.name), "a site started from a wrong state"

    @staticmethod
    def _counted(state, site):
        return [join[site][-1] for join in unpacked(state.checkpoint) if site in join]


def random_rules(random, sites):
    rules = {
        "lost_after": random.choice([10, 30]),
        "quorum_timeout": random.choice([20, 1000]),
        "start_timeout": random.choice([20, 1000]),
        "retries": random.randint(0, 2),
        "max_failures": random.randint(1, 3),
        "stop_on_error": random.random() < 0.1,
        "min_collaborators": random.choice([None, random.randint(1, sites)]),
    }
    stragglers = random.choice(
        [{}, {"cutoff": random.uniform(0.5, 4)}, {"fraction": random.random()}]
    )
    return (
        rules | stragglers | ({"minimum_reporting": random.randint(1, sites)} if stragglers else {})
    )


def play(seed, sites=None):
    """One history: faults for a while, then calm, in which every run must be able to finish."""
    world = World([f"s{n}" for n in range(sites or 1 + seed % 5)], seed, tick=1)
    random, director, names = world.random, world.director, list(world.envoys)
    world.watcher, world.repeats = Invariants(world), 0.1
    world.latency = lambda: random.choice([0.001, 0.01, 0.1, 1]) * random.random()
    trouble = [None] * (5 * len(names)) + [RAISED, CRASHED]
    world.outcome = lambda site, task: (random.expovariate(1), random.choice(trouble))
    world.step_outcome = lambda run: (
        random.random(),
        random.choice([None] * 20 + [RAISED, CRASHED]),
    )
    runs = [f"r{n}" for n in range(random.randint(1, 3))]
    for run in runs:
        chosen = random.sample(names, random.randint(-(-len(names) // 2), len(names)))
        required = random.choice([[], [], chosen[:1], chosen])
        world.submit(
            run, chosen, random.randint(1, 4), required, **random_rules(random, len(chosen))
        )
    for _ in range(random.randint(0, 16)):
        world.advance(random.choice([0.05, 0.5, 2, 10]) * random.random())
        strike(world, random.choice(runs), world.envoys[random.choice(names)])

    world.outcome, world.step_outcome = lambda site, task: (0.5, None), lambda run: (0.1, None)
    for process in (director, *world.envoys.values()):
        process.is_cut = False
        if process.core is None:
            process.start()

    def idle():
        return not (director.core.active or director.core.queue)

    assert idle() or world.advance(600, idle), "a run hung after the faults had ceased"
    world.advance(6)  # for the last failures that are still under way
    for run in runs:
        if world.state(run).status != "completed":
            director.resume(run)
    assert idle() or world.advance(600, idle), "a resumed run hung"
    world.advance(8)
    for run in runs:
        assert world.state(run).status == "completed", world.state(run).failure
        assert len(world.joins(run)) == world.rounds[run]
    assert not director.workers, "an Aggregator was left running"
    for envoy in world.envoys.values():
        assert envoy.worker is None and envoy.core.invitation is None, "a site is not waiting"
        assert not envoy.core.holdings, "a site keeps what only a finished run needed"
    assert all(kind != "storage" for run in runs for _, kind, _ in world.failures(run)), (
        "lost state"
    )


def strike(world, run, envoy):
    random, director = world.random, world.director
    fault = random.choice(["director", "envoy", "cut", "reset", "user", "user", "skip"])
    if director.core is None and random.random() < 0.7:
        director.start()
    if fault in ("director", "envoy"):
        process = director if fault == "director" else envoy
        if process.core:
            process.crash()
        if random.random() < 0.7:
            process.start()
    elif fault == "cut":
        envoy.is_cut = not envoy.is_cut
    elif fault == "reset" and envoy.connection:
        envoy.connection.close()
    elif fault == "user" and director.core:
        if director.core.find(run):
            director.stop(run)
        if world.state(run).status != "completed" and random.random() < 0.8:
            director.resume(run, redo=random.random() < 0.4)
    elif fault == "skip" and director.core:
        try:
            director.core.skip(run, envoy.name, "user", world.now)
        except ValueError:
            return
        director.act()


def play_all(seeds, sites=None):
    for seed in seeds:
        try:
            play(seed, sites)
        except Exception as error:
            error.add_note(
                f"To replay, in tests/: python -m simulation.histories {seed} 1 {sites or ''}"
            )
            raise


if __name__ == "__main__":
    first, count, *sites = map(int, sys.argv[1:])
    play_all(range(first, first + count), *sites)
    print(f"{count} histories passed")
