"""Histories in which the Director's folder is at last replaced by a copy from any moment.

Most promises cannot hold then, since the Director has forgotten what it decided. These must.
"""

from simulation.histories import History


class AfterGoingBack:
    """Takes the place of `Invariants`. It ignores the events that it does not name."""

    def __init__(self, world, known_to_the_copy):
        self.world = world
        self.guarded = {}  # (site, run) -> its holding, which is ahead of the copy
        for site, envoy in world.envoys.items():
            for holding in map(envoy.stored, envoy.disk):
                tasks = {(site, task) for task, _ in holding.states}
                if holding.settled or not tasks <= known_to_the_copy:
                    self.guarded[site, holding.run] = self._contents(holding, envoy)

    def __getattr__(self, event):
        return lambda *arguments, **keywords: None

    def _contents(self, holding, envoy):
        """What is in memory may be further on, and is still to be written."""
        forms = [holding]
        if envoy.core and holding.run in envoy.core.holdings:
            forms.append(envoy.core.holdings[holding.run])
        return [(list(each.states), list(each.releases), each.settled) for each in forms]

    def kept(self, site, holding):
        if before := self.guarded.get((site, holding.run)):
            now = holding.states, holding.releases, holding.settled
            assert now in before, "an old copy of the Director changed what a site holds"

    def running(self, envoy, task, work, released):
        assert (envoy.name, task.run) not in self.guarded, "a site worked for an old copy"

    def stepping(self, state, job):
        unpack = self.world.unpack
        joins = unpack(state.checkpoint).joins
        for each in job.inputs or ():
            work = unpack(each.state)
            counted = [join[each.site] for join in joins if each.site in join]
            assert work.given is unpack(state.round.state), "a result answered another broadcast"
            assert work.before is (counted[-1] if counted else None), "a site had a stale base"


class OldCopy(History):
    def __init__(self, seed):
        super().__init__(seed)
        self.world.notes_tasks = True
        self.copies = []

    def _strike(self, fault):
        self.copies.append((self.director.copy_folder(), set(self.world.invariants.issued)))
        super()._strike(fault)

    def play(self):
        """Returns how many holdings were ahead of the copy."""
        world = self.world
        director = self.director
        self._make_trouble()
        self._end_trouble()
        if self.draw() < 0.5:
            self._finish_runs()
        world.advance(self.draw())
        if not self.copies:
            return 0
        folder, known = self.pick(self.copies)
        director.crash()
        self._let_the_sites_finish()
        world.invariants = AfterGoingBack(world, known)
        director.restore_folder(folder)
        for _ in range(6):
            if runs := list(director.disk):
                self.pick([self.stop_and_resume] * 4 + [self.delete])(self.pick(runs), None)
            for envoy in self.envoys:
                envoy.is_cut = False
            world.advance(self.pick([0.1, 1, 8]))
        return len(world.invariants.guarded)

    def _let_the_sites_finish(self):
        """Then the sites stay away, so that the copy can reach their task's id by another way."""
        self._outlast_late_messages()
        self.world.advance(15)  # the longest that a review, a start and a task can take
        for envoy in self.envoys:
            envoy.is_cut = True


def play_old_copies(seeds):
    guarded = 0
    for seed in seeds:
        try:
            guarded += OldCopy(seed).play()
        except Exception as error:
            error.add_note(f"To replay: OldCopy({seed}).play()")
            raise
    return guarded
