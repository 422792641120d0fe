"""The promises, checked at each event that could break one: a commit, orders, a step or a task.

They are judged by a record of their own, which grows with each commit. So no check has to decode
a journal, or to go through all the sites when one of them reports.
"""

import math

from convoyfl.core.director.state import Phase
from convoyfl.protocol.events import FailureNoted, SiteReported
from convoyfl.protocol.messages import ENDED


class Facts:
    """What the Director has committed of a run."""

    def __init__(self):
        self.status = "queued"
        self.generation = 1
        self.sites = []
        self.joins = ()
        self.updates = ()
        self.counted = {}  # site -> its last work that a join counted
        self.accepted = {}  # site -> its work for the round that is not yet joined
        self.closed = False  # whether that round's join may begin
        self.inputs = None  # of this generation's first try at the join
        self.asked = None  # by the latest resume: its update, and whether the round runs again
        self.is_deleted = False


class Invariants:
    def __init__(self, world):
        self.world = world
        self.runs = {}
        self._on_disk = {}  # (site, run) -> the states that would survive the site's crash
        self._left = {}  # (site, run, base) -> the results that have left the site from that base
        self.issued = set()  # each site and task that the Director has committed

    # Users

    def acknowledged(self, run, **promised):
        for name, value in promised.items():
            assert getattr(self.runs.get(run), name, None) == value, "a user's request was lost"

    def resuming(self, state, request):
        new = request.experiment
        kind = state.failure and state.failure.kind
        redo = request.redo or request.update or kind in ("storage", "policy")
        redo = redo or (new and (new.sites, new.site_code) != (state.sites, state.site_code))
        self.runs[state.id].asked = request.update, redo

    def deleted(self, run):
        self.runs[run].is_deleted = True

    # The Director

    def committed(self, states, records):
        started = []
        for run, state in states.items():
            if run not in self.runs:
                self.runs[run] = Facts()
            facts = self.runs[run]
            if state.generation != facts.generation:
                self._resumed(facts, state)
            elif facts.status in ENDED:
                assert state.status == facts.status, "an ended run came back without a resume"
            if state.status == "running" and facts.status != "running":
                started.append(facts)
            memory = self.world.unpack(state.checkpoint)
            assert len(memory.joins) == state.joined, "a round was counted twice, or not at all"
            if memory.joins is not facts.joins:
                self._joined(facts, state, memory.joins)
            updates = (*memory.updates, *map(self.world.unpack, state.updates))
            assert updates == facts.updates, "an update was lost, or applied twice"
            facts.status = state.status
            facts.sites = state.sites
            facts.closed = bool(state.round and state.round.phase is Phase.JOINING)
            if state.round and self.world.notes_tasks:
                self.issued.update((site, part.task) for site, part in state.round.parts.items())
        for record in records:
            if isinstance(record.event, SiteReported):
                assert record.run in states, "a result was accepted and not saved"
                self._accepted(states[record.run], record.event.site)
            elif isinstance(record.event, FailureNoted):
                self._failed(states[record.run], record.event)
        for facts in started:
            others = (f for f in self.runs.values() if f.status == "running" and f is not facts)
            assert all(set(f.sites).isdisjoint(facts.sites) for f in others), "a site has two runs"

    def _resumed(self, facts, state):
        assert facts.status in ("failed", "stopped"), "a run was resumed that had no need"
        assert state.generation == facts.generation + 1
        facts.generation = state.generation
        facts.inputs = None
        update, redo = facts.asked
        if update:
            facts.updates += (self.world.unpack(update),)
        if redo:
            facts.accepted = {}

    def _accepted(self, state, site):
        facts = self.runs[state.id]
        part = state.round.parts[site]
        work = self.world.unpack(part.result.state)
        assert site not in facts.accepted, "a site's result was accepted twice"
        assert work.task == part.task, "a stale result was accepted"
        assert work.task.attempt <= state.rules.retries + 1, "a task was tried too often"
        assert work.before is facts.counted.get(site), "a site drifted from what was counted"
        facts.accepted[site] = work
        self._require_on_disk(site, state.id, work)

    def _failed(self, state, event):
        rules = state.rules
        kind = event.failure.kind
        text = event.failure.error_traceback
        if kind == "policy" or (rules.stop_on_error and kind in ("exception", "crash", "storage")):
            is_over = state.status in ENDED or event.is_retried
            assert is_over, "a run went on after an error that must end it"
        elif kind == "straggler" and "chose not to wait" not in text:
            reported = len(self.runs[state.id].accepted)
            sites = len(state.round.parts)
            enough = max(rules.minimum_reporting or sites, (rules.fraction or 0) * sites)
            assert reported >= enough, "a site was left behind against the policy"

    def _joined(self, facts, state, joins):
        assert joins[:-1] == facts.joins, "a finished round was lost or changed"
        assert joins[-1] == facts.accepted, "a join counted other results than were accepted"
        facts.counted |= facts.accepted
        facts.joins = joins
        facts.accepted = {}
        facts.inputs = None
        for site, member in state.members.items():
            work = facts.counted.get(site)
            assert member.base == (work and work.task), "a base is not the last counted task"

    def sending(self, orders):
        if assignment := orders.assignment:
            facts = self.runs.get(assignment.run)
            is_committed = facts is not None and facts.generation >= assignment.generation
            if is_committed and orders.task:
                is_committed = len(facts.joins) >= orders.task.round - 1
            assert is_committed, "orders told of what was not committed"

    def stepping(self, state, job):
        facts = self.runs[state.id]
        rules = state.rules
        assert state.tries <= rules.retries, "a step was tried too often"
        if job.inputs is None:
            assert job.revise or not job.cursor.foreach, "a round was passed over"
            return
        assert facts.closed, "a join began before its inputs were committed"
        given = {e.site: self.world.unpack(e.state) for e in job.inputs}
        parts = state.round.parts
        assert len(given) == len(job.inputs), "a result was counted twice"
        assert given == facts.accepted, "an accepted result was lost, or a discarded one joined"
        least = rules.min_collaborators or rules.minimum_reporting or math.ceil(len(parts) / 2)
        assert len(given) >= min(least, len(parts)), "joined below the minimum"
        required = self.world.flows[state.id].required
        assert required.isdisjoint(job.absent), "joined without a required site"
        assert sorted([*given, *job.absent]) == sorted(parts), "a site is unaccounted for"
        assert set(parts) <= set(state.sites), "a site outside the run was asked"
        assert facts.inputs in (None, (given, job.absent)), "a repeated join got other inputs"
        facts.inputs = given, job.absent
        sent = len(facts.joins), facts.updates, state.site_code
        assert all(w.given == sent for w in given.values()), "a result entered another round"

    # Sites

    def refused(self, text):
        raise AssertionError(f"a site refused its own Director: {text}")

    def leaving(self, site, work):
        self._left.setdefault((site, work.task.run, work.before), set()).add(work)

    def running(self, envoy, task, work, released):
        for left in self._left.get((envoy.name, task.run, work), ()):
            # A task draws the base's own random numbers unless it is told of another task.
            drew_them = left.released in (None, left.fingerprint)
            is_named = released == left.fingerprint if drew_them else released is not None
            assert is_named, "a task was not told of a result that had left from its base"
        facts = self.runs[task.run]
        assert envoy.core.is_willing(), "a site ran a task that it had not agreed to"
        is_committed = facts.generation >= task.generation and len(facts.joins) >= task.round - 1
        assert is_committed, "a task began before its checkpoint was committed"
        if len(facts.joins) == task.round - 1:
            assert work is facts.counted.get(envoy.name), "a site started from a wrong state"

    def kept(self, site, holding):
        facts = self.runs[holding.run]
        unpack = self.world.unpack
        self._on_disk[site, holding.run] = [unpack(own.graph) for _, own in holding.states]
        if not facts.is_deleted:
            assert not holding.settled or facts.status == "completed", "a live run was settled"
            for work in (facts.counted.get(site), facts.accepted.get(site)):
                if work:
                    self._require_on_disk(site, holding.run, work)

    def _require_on_disk(self, site, run, work):
        assert work in self._on_disk.get((site, run), ()), "a site could lose a state that counts"
