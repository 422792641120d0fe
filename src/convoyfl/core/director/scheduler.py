"""The Director's decisions across runs: who is online, and which run has which site."""

from collections.abc import Iterable

from msgspec.structs import replace

from convoyfl.core.director import quorum
from convoyfl.core.director.presence import Presence
from convoyfl.core.director.run import ActiveRun
from convoyfl.core.director.scribe import Scribe
from convoyfl.core.director.state import Command, Member, Part, Record, RunState, Save, Send
from convoyfl.errors import Failure
from convoyfl.protocol.jobs import Failed, StepDone
from convoyfl.protocol.messages import (
    ENDED,
    Heartbeat,
    Orders,
    Resumption,
    Settlement,
    Submission,
    TaskId,
    TaskResult,
)
from convoyfl.protocol.reports import Event


class DirectorCore:
    """Each method takes one event. The shell then carries out `take_commands()`, in order.

    `now` is in seconds that the Director has been awake, so its own pauses count against nobody.
    """

    def __init__(self, now: float, idle_lost_after: float = 30.0) -> None:
        self.links: dict[str, Presence] = {}
        self.active: dict[str, ActiveRun] = {}
        self.queue: list[RunState] = []
        self.queued_since: dict[str, float] = {}
        self._idle_lost_after = idle_lost_after
        self._started = now
        self._line_moved = False
        self._out: list[Command] = []

    def take_commands(self) -> list[Command]:
        commands = self._out.copy()
        self._out.clear()
        return commands

    def find(self, run: str) -> RunState | None:
        if run in self.active:
            return self.active[run].state
        return next((state for state in self.queue if state.id == run), None)

    def run_of(self, site: str) -> ActiveRun | None:
        link = self.links.get(site)
        return self.active.get(link.run or "") if link else None

    # Runs

    def recover(self, runs: Iterable[RunState], now: float) -> None:
        """Take up the journal's unfinished runs, given in the order in which they were queued."""
        for state in runs:
            if state.status == "running":
                self._reserve(state, now).recover(now)
            else:
                self._enqueue(state, now)
        self._settle(now)

    def submit(self, submission: Submission, owner: str, wall_time: float, now: float) -> None:
        experiment = submission.experiment
        state = RunState(
            id=submission.run,
            owner=owner,
            flow=experiment.bundle.flow_class,
            submitted=wall_time,
            sites=experiment.sites,
            rules=experiment.rules,
            site_code=experiment.site_code,
            keep_steps=experiment.keep_steps,
            checkpoint=submission.state,
            seed=submission.seed,
            members={site: Member() for site in experiment.sites},
        )
        source = {"source": experiment.bundle.source_hash}
        self._out.append(Record(state.id, Event("submitted", 0, f"by {owner}", data=source)))
        self._enqueue(state, now)
        self._settle(now)

    def resume(self, state: RunState, request: Resumption, source: str, now: float) -> None:
        if state.status not in ("failed", "stopped"):
            raise ValueError(
                f"Run {state.id} is {state.status}. Only a failed or stopped run can be resumed."
            )
        # Results that could not be loaded, or that other code made, must not be joined.
        redo = request.redo or request.update is not None
        redo |= state.failure is not None and state.failure.kind in ("storage", "policy")
        if experiment := request.experiment:
            redo |= experiment.site_code != state.site_code or experiment.sites != state.sites
            state.sites, state.rules = experiment.sites, experiment.rules
            state.site_code, state.flow = experiment.site_code, experiment.bundle.flow_class
        bases = {site: member.base for site, member in state.members.items()}
        state.members = {site: Member(bases.get(site)) for site in (*bases, *state.sites)}
        state.status, state.failure, state.token = "queued", None, request.token
        state.generation += 1
        state.tries = state.restarts = 0
        state.refused_joins = {}  # today's code may say otherwise, so its join is asked again
        if request.update:
            state.updates.append(request.update)
        if request.update or (redo and state.round):
            state.round, state.revise = None, True
        elif round_ := state.round:
            round_.awaits_all = False
            results = sum(part.result is not None for part in round_.parts.values())
            if not round_.closed or results < quorum.minimum(state.rules, len(round_.parts)):
                fresh = TaskId(state.id, state.generation, round_.number, 1)
                round_.parts = {s: p if p.result else Part(fresh) for s, p in round_.parts.items()}
                round_.closed = False
        text = "using the stored results" if state.round and state.round.closed else ""
        self._out.append(
            Record(state.id, Event("resumed", state.joined, text, data={"source": source}))
        )
        self._enqueue(state, now)
        self._settle(now)

    def stop(self, run: str, who: str, now: float) -> None:
        self._end(run, None, f"by {who}", now)

    def fail(self, run: str, failure: Failure, now: float) -> None:
        self._end(run, failure, "", now)

    def skip(self, run: str, site: str, who: str, now: float) -> None:
        if run not in self.active:
            raise ValueError(f"Run {run} is not running.")
        self.active[run].skip(site, who, now)
        self._settle(now)

    def deleted(self, state: RunState) -> None:
        self._tell_settled(state)

    def aggregator_replied(self, run: str, reply: StepDone | Failed, now: float) -> None:
        if run in self.active:
            if isinstance(reply, StepDone):
                self.active[run].step_done(reply, now)
            else:
                self.active[run].aggregator_failed(reply, now)
            self._settle(now)

    # Sites

    def heartbeat(
        self, site: str, beat: Heartbeat, now: float, settled: list[Settlement] | None = None
    ) -> None:
        link = self._link(site)
        if link.connected and beat.number < link.beat:
            return  # overtaken
        link.beat = beat.number
        is_new, link.connected, link.busy = not link.connected, True, beat.busy
        changed, link.consent = link.consent != beat.consent, beat.consent
        if is_new and (run := self.run_of(site)):
            run.connected(site, beat.instance, now)
        self.heard(site, now)
        if (is_new or changed) and (run := self.run_of(site)):
            if beat.consent and beat.consent.assignment == run.state.assignment:
                run.state.members[site].instance = beat.instance
                run.answered(site, beat.consent, now)
            self._settle(now)
        self._out.append(Send(site, self.orders(site, beat, settled)))

    def heard(self, site: str, now: float) -> None:
        """Any sign of life, bulk bytes included."""
        link = self._link(site)
        link.heard, link.ever_heard = now, True
        if link.lost:
            link.lost = False
            if run := self.run_of(site):
                run.availability_changed(site, now)
        self._settle(now)

    def disconnected(self, site: str) -> None:
        self._link(site).connected = False

    def result(self, site: str, result: TaskResult, now: float) -> None:
        self.heard(site, now)
        if run := self.run_of(site):
            run.result(site, result, now)
            self._settle(now)

    def lost_after(self, site: str) -> float:
        run = self.run_of(site)
        return run.state.rules.lost_after if run else self._idle_lost_after

    def tick(self, now: float) -> None:
        for site, link in self.links.items():
            if not link.lost and now >= link.lost_at(self.lost_after(site)):
                link.lost = True
                if run := self.run_of(site):
                    run.availability_changed(site, now)
        for run in self.active.values():
            run.tick(now)
        self._settle(now)

    # Reserving sites

    def _link(self, site: str) -> Presence:
        if site not in self.links:
            self.links[site] = Presence(heard=self._started)
        return self.links[site]

    def orders(
        self, site: str, beat: Heartbeat | None = None, settled: list[Settlement] | None = None
    ) -> Orders:
        run = self.run_of(site)
        if run is None:
            serial = self._link(site).next_serial()
            return Orders(self._idle_lost_after, settled=settled or [], serial=serial)
        orders = run.scribe.orders(site, beat.task if beat else None, bool(beat and beat.finished))
        return replace(orders, settled=settled) if settled else orders

    def _end(self, run: str, failure: Failure | None, text: str, now: float) -> None:
        state = self.find(run)
        if state is None:
            return
        scribe = Scribe(state, self.links, self._out)
        if failure:
            scribe.fail(failure)
        else:
            scribe.end("stopped", text=text)
        self.queue = [each for each in self.queue if each is not state]
        self.queued_since.pop(run, None)
        self._line_moved = True
        self._settle(now)

    def _enqueue(self, state: RunState, now: float) -> None:
        self.queue.append(state)
        self.queued_since[state.id] = now
        self._line_moved = True
        self._out.append(Save(state))

    def _reserve(self, state: RunState, now: float) -> ActiveRun:
        run = self.active[state.id] = ActiveRun(state, self.links, self._out, now)
        for site in state.sites:
            link = self._link(site)
            link.run = state.id
            if link.is_up:
                link.heard = now  # until it gets these orders, it beats at the idle pace
            if link.lost:
                run.rounds.away.add(site)
            run.scribe.send_orders(site)
        return run

    def _settle(self, now: float) -> None:
        """Free the sites of runs that have ended, and start the runs whose turn it is."""
        while True:
            for state in [run.state for run in self.active.values() if run.state.status in ENDED]:
                del self.active[state.id]
                self._line_moved = True
                for site in state.sites:
                    self.links[site].run = None
                    if self.links[site].connected and state.status != "completed":
                        self._out.append(Send(site, self.orders(site)))
                if state.status == "completed":
                    self._tell_settled(state)
            following = self._next_in_line() if self._line_moved else None
            if following is None:
                self._line_moved = False
                return
            self.queue = [each for each in self.queue if each is not following]
            del self.queued_since[following.id]
            self._reserve(following, now).review(now)

    def _next_in_line(self) -> RunState | None:
        claimed: set[str] = set()  # by runs further ahead, which must not be overtaken
        for state in self.queue:
            if not any(site in claimed or self._link(site).run for site in state.sites):
                return state
            claimed.update(state.sites)
        return None

    def _tell_settled(self, state: RunState) -> None:
        for site, member in state.members.items():
            if self._link(site).connected:
                settled = [Settlement(state.id, member.base)]
                self._out.append(Send(site, self.orders(site, settled=settled)))
