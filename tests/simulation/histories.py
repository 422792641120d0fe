"""Random histories of faults. A seed alone determines one."""

from collections import Counter
from contextlib import suppress

from convoyfl.core.director.waits import describe
from convoyfl.protocol.jobs import Failed
from convoyfl.protocol.messages import ENDED, Experiment
from convoyfl.protocol.rules import Rules
from simulation.world import BUNDLE, CRASHED, RAISED, World

NO_ROOM = Failed("storage", None, "No space left on device")
FORBIDDEN = Failed("policy", "train", "A private attribute would leave the site.")
ANSWERS = [("willing", "")] * 3 + [("deciding", "ask"), ("refused", "no"), ("willing", "unfit")]


def sites_for(seed):
    """A history costs in proportion to its sites, so large ones are rare."""
    if seed % 50_000 == 49_999:
        return 1000
    if seed % 10_000 == 4_999:
        return 100 + seed // 10_000 * 37 % 400
    if seed % 250 == 249:
        return 10 + seed // 250 % 40
    return (1, 2, 2, 3, 3, 4, 5)[seed % 7]


def reorders(seed):
    return seed % 11 < 5


class History:
    """Faults for a while, then calm, in which every run must be able to finish."""

    def __init__(self, seed):
        self.names = [f"s{n}" for n in range(sites_for(seed))]
        self.world = world = World(self.names, seed, tick=2)
        world.network.is_orderly = not reorders(seed)
        self.director = world.director
        self.envoys = list(world.envoys.values())
        self.draw = world.random.random
        self.runs = []
        self.faults = 0

    def pick(self, options):
        return options[int(self.draw() * len(options))]

    def up_to(self, most):
        return 1 + int(self.draw() * most)

    def play(self):
        self._make_trouble()
        self._end_trouble()
        self._finish_runs()
        self._check_that_all_wait()

    def _make_trouble(self):
        self._begin_trouble()
        for _ in range(self.pick([1, 1, 2, 2, 3])):
            self.submit()
        # Some bugs need one fault again and again, which an even mix would seldom bring.
        faults = self.pick([FAULTS, [self.pick(FAULTS) for _ in range(3)]])
        for _ in range(self.up_to(22) - 1):
            self.world.advance(self.pick([0.05, 0.05, 0.5, 0.5, 2, 2, 8]) * self.draw())
            if self.director.core is None and self.draw() < 0.7:
                self.director.start()
            self._strike(self.pick(faults))

    def _begin_trouble(self):
        world = self.world
        network = self.world.network
        draw = self.draw
        pick = self.pick
        network.repeats = pick([0, 0.1])
        scales = [0.001, 0.01, 0.1, 1] * 4 + ([] if network.is_orderly else [3, 6])
        network.delays = [scale * draw() for scale in scales]
        network.losses = 0 if network.is_orderly else pick([0, 0.05, 0.2])
        crowd = len(self.names)
        trouble = [None] * (20 * crowd) + [RAISED, CRASHED, CRASHED] * 3 + [FORBIDDEN]
        steps = [None] * 40 + [RAISED, CRASHED, CRASHED, NO_ROOM]
        mishaps = pick([0, 0, 0.2]) / crowd
        world.outcome = lambda site, task: (pick([0.3, 1, 3]) * draw(), pick(trouble))
        world.step_outcome = lambda run: (draw() / 2, pick(steps))
        world.mishap = lambda: NO_ROOM if draw() < mishaps else None
        for envoy in self.envoys:
            if draw() < 0.3 / crowd:
                envoy.decide(*pick(ANSWERS))

    def _some_sites(self):
        return [name for name in self.names if self.draw() < 0.8] or self.names

    def _rules(self, sites):
        pick = self.pick
        draw = self.draw
        most = len(sites) + 1
        rules = {
            "lost_after": pick([5, 10, 30, 30, 30, 30]),
            "quorum_timeout": pick([3, 20, 1000]),
            "start_timeout": pick([8, 20, 1000]),
            "retries": pick([0, 1, 2]),
            "max_failures": pick([1, 2, 3]),
            "stop_on_error": draw() < 0.1,
            "min_collaborators": pick([None, self.up_to(most)]),
        }
        stragglers = pick([None, ("cutoff", 0.2 + 3 * draw()), ("fraction", draw())])
        if stragglers:
            rules |= {stragglers[0]: stragglers[1], "minimum_reporting": self.up_to(most)}
        return rules

    def _strike(self, fault):
        run = self.pick(self.runs)
        if fault in NEED_DIRECTOR and not (self.director.core and run in self.director.disk):
            return
        # In a crowd a fault hits several sites, or it would hardly ever matter to a round.
        crowd = 0 if fault in NEED_DIRECTOR else int(self.draw() ** 3 * (len(self.envoys) // 6))
        for _ in range(1 + crowd):
            self.faults += bool(fault(self, run, self.pick(self.envoys)))
        if core := self.director.core:
            for state in (*core.queue, *(each.state for each in core.active.values())):
                assert describe(core, state, self.world.now).waits, "a run waits without a word"

    # Faults. Each returns whether it found something to hit.

    def _crash(self, process):
        if process.core is None:
            process.start()
            return False
        if self.draw() < 0.4:
            process.is_doomed = True
            return True
        process.crash()
        if self.draw() < 0.7:
            process.start()
        return True

    def crash_director(self, run, envoy):
        return self._crash(self.director)

    def crash_envoy(self, run, envoy):
        return self._crash(envoy)

    def crash_worker(self, run, envoy):
        found = bool(envoy.worker)
        envoy.worker_died(CRASHED)
        return found

    def crash_aggregator(self, run, envoy):
        if worker := self.director.workers.get(run):
            self.director.replied(worker.run, CRASHED)
        return worker

    def fill_disk(self, run, envoy):
        if state := self.director.core.find(run):
            self.director.storage_failed(run, OSError(NO_ROOM.text))
        return state

    def cut(self, run, envoy):
        envoy.is_cut = not envoy.is_cut
        return envoy.is_cut

    def reset(self, run, envoy):
        if found := envoy.core and envoy.connection:
            envoy.connection.close(noticed=self.draw() < 0.5)
            if self.draw() < 0.5:
                envoy.beat()
        return found

    def change_mind(self, run, envoy):
        before = envoy.answer
        envoy.decide(*self.pick(ANSWERS))
        return envoy.answer != before

    def skip(self, run, envoy):
        with suppress(ValueError):
            self.director.skip(run, envoy.name)
            return True
        return False

    def submit(self, run=None, envoy=None):
        if len(self.runs) == 4:
            return
        pick = self.pick
        sites = self._some_sites()
        run = f"r{len(self.runs)}"
        self.runs.append(run)
        rounds = pick([1, 2, 3, 4])
        required = pick([[], [], sites[:1], sites])
        samples, pauses = pick(SHAPES)
        self.world.submit(run, sites, rounds, required, samples, pauses, **self._rules(sites))

    def stop_and_resume(self, run, envoy):
        director = self.director
        draw = self.draw
        if stopped := director.core.find(run):
            director.stop(run)
        if director.core is None or draw() < 0.2:
            return stopped
        state = director.stored(run)
        if state.status == "completed":
            return False
        changes = {"redo": draw() < 0.2}
        if draw() < 0.2:
            changes["update"] = self.world.pack(draw())
        if draw() < 0.4:
            sites = self._some_sites() if draw() < 0.4 else state.sites
            code = state.site_code + self.pick(["", "", "", "'"])
            changes["experiment"] = Experiment(BUNDLE, sites, Rules(**self._rules(sites)), code)
        director.resume(run, **changes)
        return True

    def delete(self, run, envoy):
        if found := not self.director.core.find(run):
            self.director.delete(run)
        return found

    # Calm

    def _end_trouble(self):
        world = self.world
        network = self.world.network
        world.outcome = lambda site, task: (0.2, None)
        world.step_outcome = lambda run: (0.1, None)
        world.mishap = lambda: None
        network.losses = 0
        network.repeats = 0
        network.delays = [delay for delay in network.delays if delay < 0.1]
        for process in (self.director, *self.envoys):
            process.is_doomed = process.is_cut = False
            process.revive()
        for envoy in self.envoys:
            if envoy.answer != ANSWERS[0]:
                envoy.decide(*ANSWERS[0])

    def _until(self, done, problem):
        deadline = self.world.now + 300
        while not done():
            assert self.world.now < deadline, problem
            self.world.advance(0.5)

    def _is_idle(self):
        return not (self.director.core.active or self.director.core.queue)

    def _outlast_late_messages(self):
        self.world.advance(max(self.world.network.quiet_at - self.world.now, 0))

    def _finish_runs(self):
        director = self.director
        facts = self.world.invariants.runs
        self._until(self._is_idle, "a run hung after the faults had ceased")
        self._outlast_late_messages()
        if unfinished := [run for run in director.disk if facts[run].status != "completed"]:
            assert all(facts[run].status in ENDED for run in unfinished), "a run was forgotten"
            for envoy in self.envoys:
                envoy.beat()
            self._outlast_late_messages()
            for run in unfinished:
                director.resume(run)
            self._until(self._is_idle, "a resumed run hung")
        for run in director.disk:
            assert facts[run].status == "completed", director.stored(run).failure
            assert len(facts[run].joins) == self.world.flows[run].rounds

    def _check_that_all_wait(self):
        assert not self.director.workers, "an Aggregator was left running"
        self._outlast_late_messages()
        self._until(
            lambda: not any(e.worker or e.core.assignment or e.core.holdings for e in self.envoys),
            "a site is not waiting, or keeps what only a finished run needed",
        )


SHAPES = [(False, False), (False, False), (True, False), (False, True)]
# Each fault with its weight.
NEED_DIRECTOR = {
    History.stop_and_resume: 10,
    History.skip: 3,
    History.crash_aggregator: 2,
    History.fill_disk: 1,
    History.submit: 1,
    History.delete: 1,
}
NEED_NOTHING = {
    History.crash_envoy: 6,
    History.cut: 5,
    History.reset: 4,
    History.change_mind: 4,
    History.crash_worker: 2,
}
FAULTS = [*Counter(NEED_DIRECTOR | NEED_NOTHING).elements(), *[History.crash_director] * 6]


def play_all(seeds):
    """Returns counts of what happened. A failure says how to replay it."""
    counts = Counter()
    for seed in seeds:
        try:
            history = History(seed)
            history.play()
        except Exception as error:
            error.add_note(f'To replay: make simulate ARGS="{seed} 1"')
            raise
        counts["histories"] += 1
        counts["with reordering"] += reorders(seed)
        counts["events"] += history.world.events
        counts["faults"] += history.faults
        counts["runs"] += len(history.world.invariants.runs)
    return counts
