"""The Director's decisions across runs: who is online, and which run has which site.

A site works for one run at a time. A run waits in the queue until it can reserve all its sites at
once, so no two runs can each hold a site that the other needs. It may pass runs with which it
shares no site, and no others, so none waits for ever. While it is active, `run.py` decides for it.

    run     event                              next    commands
    (none)  submitted                          queued  Save
    queued  its sites are free, and its turn   active  Send each site the assignment
    queued  stopped, or its storage fails      ended   Save
    active  it completes, fails or is stopped  ended   Save; Send each site orders with no run
    ended   resumed, unless it completed       queued  Save
    ended   deleted                            (none)  Send each site a settlement

A run that completes sends settlements too. They let a site drop what only a resume would need.

A site is lost by silence, and not by a broken connection, which it may well make again in time.

    site    event                              next    commands
    any     a heartbeat                        heard   Send its orders, whole
    any     a result, or bulk bytes            heard   those of its run
    heard   `lost_after` passes in silence     lost    those of its run
"""

from collections.abc import Iterable

from msgspec.structs import replace

from convoyfl.core.director import resume
from convoyfl.core.director.commands import Command, Record, RunCommands, Save, Send
from convoyfl.core.director.presence import Presence
from convoyfl.core.director.run import ActiveRun
from convoyfl.core.director.state import Member, RunState
from convoyfl.errors import Failure
from convoyfl.protocol.events import Resumed, Source, Submitted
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


class DirectorCore:
    """Each method that is given `now` takes one event. The shell then acts on `take_commands()`.

    `now` is in seconds that the Director has been awake, so its own pauses count against nobody.
    """

    def __init__(self, now: float, idle_lost_after: float = 30.0) -> None:
        self.presence: dict[str, Presence] = {}
        self.active: dict[str, ActiveRun] = {}
        self.queue: list[RunState] = []
        self.queued_since: dict[str, float] = {}
        self._idle_lost_after = idle_lost_after  # for sites that are in no run
        self._started = now
        self._may_start_a_run = False  # saves going through the queue after every event
        self._out: list[Command] = []

    def take_commands(self) -> list[Command]:
        """The commands given since the last call, in order."""
        commands = self._out.copy()
        self._out.clear()  # in place, as the active runs append to this same list
        return commands

    # Questions

    def find(self, run: str) -> RunState | None:
        """A run that is queued or active. The core forgets those that have ended."""
        if run in self.active:
            return self.active[run].state
        return next((state for state in self.queue if state.id == run), None)

    def run_of(self, site: str) -> ActiveRun | None:
        """The run that has reserved this site."""
        envoy = self.presence.get(site)
        return self.active.get(envoy.run or "") if envoy else None

    def task_of(self, site: str) -> TaskId | None:
        """The task whose result the Director is waiting for from this site."""
        run = self.run_of(site)
        return run.state.task_of(site) if run else None

    def lost_after(self, site: str) -> float:
        run = self.run_of(site)
        return run.state.rules.lost_after if run else self._idle_lost_after

    def orders(
        self, site: str, beat: Heartbeat | None = None, settled: list[Settlement] | None = None
    ) -> Orders:
        """The site's next orders, without what `beat` shows that it knows."""
        run = self.run_of(site)
        if run is None:
            orders = Orders(self._idle_lost_after, serial=self._presence_of(site).next_serial())
        elif beat:
            orders = run.commands.orders(site, beat.task, beat.finished)
        else:
            orders = run.commands.orders(site)
        return replace(orders, settled=settled) if settled else orders

    # Runs

    def recover(self, runs: Iterable[RunState], now: float) -> None:
        """Take up the journal's unfinished runs, given in the order in which they were queued."""
        for state in runs:
            if state.status == "running":
                self._reserve(state, now).recover(now)
            else:
                self._enqueue(state, now)
        self._schedule(now)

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
        source = Source(experiment.bundle.source_hash)
        self._out.append(Record(state.id, Submitted(source, round=0, text=f"by {owner}")))
        self._enqueue(state, now)
        self._schedule(now)

    def resume(self, state: RunState, request: Resumption, source: str, now: float) -> None:
        """Queue a run again. Raises ValueError unless it has failed or was stopped."""
        resume.begin_generation(state, request)
        text = "using the stored results" if state.round and not state.collecting else ""
        self._out.append(Record(state.id, Resumed(Source(source), round=state.joined, text=text)))
        self._enqueue(state, now)
        self._schedule(now)

    def stop(self, run: str, who: str, now: float) -> None:
        if state := self.find(run):
            RunCommands(state, self.presence, self._out).stop(who)
            self._dequeue(state)
            self._schedule(now)

    def fail(self, run: str, failure: Failure, now: float) -> None:
        """End a run for a fault of the Director's own, such as a full disk."""
        if state := self.find(run):
            RunCommands(state, self.presence, self._out).fail(failure)
            self._dequeue(state)
            self._schedule(now)

    def skip(self, run: str, site: str, who: str, now: float) -> None:
        if run not in self.active:
            raise ValueError(f"Run {run} is not running.")
        self.active[run].skip(site, who, now)
        self._schedule(now)

    def deleted(self, state: RunState) -> None:
        self._send_settlements(state)

    def aggregator_replied(self, run: str, reply: StepDone | Failed, now: float) -> None:
        if run not in self.active:
            return
        if isinstance(reply, StepDone):
            self.active[run].step_done(reply, now)
        else:
            self.active[run].aggregator_failed(reply, now)
        self._schedule(now)

    # Sites

    def heartbeat(
        self, site: str, beat: Heartbeat, now: float, settled: list[Settlement] | None = None
    ) -> None:
        """`settled` are those of `beat.unsettled` that the journal knows to be over."""
        envoy = self._presence_of(site)
        if envoy.connected and beat.number < envoy.beat:
            return  # overtaken
        is_new_connection = not envoy.connected
        is_new_answer = envoy.consent != beat.consent
        envoy.connected = True
        envoy.beat = beat.number
        envoy.busy = beat.busy
        envoy.consent = beat.consent
        # The site's run is looked up at each step, since the step before may have ended it.
        if is_new_connection and (run := self.run_of(site)):
            run.connected(site, beat.instance, now)
        self.heard(site, now)
        if (is_new_connection or is_new_answer) and (run := self.run_of(site)):
            if beat.consent and beat.consent.assignment == run.state.assignment:
                run.state.members[site].instance = beat.instance
                run.answered(site, beat.consent, now)
            self._schedule(now)
        self._out.append(Send(site, self.orders(site, beat, settled)))

    def heard(self, site: str, now: float) -> None:
        """Any sign of life, bulk bytes included."""
        envoy = self._presence_of(site)
        envoy.heard = now
        envoy.ever_heard = True
        if envoy.lost:
            envoy.lost = False
            if run := self.run_of(site):
                run.availability_changed(site, now)
        self._schedule(now)

    def disconnected(self, site: str) -> None:
        self._presence_of(site).connected = False

    def result(self, site: str, result: TaskResult, now: float) -> None:
        self.heard(site, now)
        if run := self.run_of(site):
            run.result(site, result, now)
            self._schedule(now)

    def tick(self, now: float) -> None:
        """Time has passed. Only deadlines depend on this event."""
        for site, envoy in self.presence.items():
            if not envoy.lost and now >= envoy.lost_at(self.lost_after(site)):
                envoy.lost = True
                if run := self.run_of(site):
                    run.availability_changed(site, now)
        for run in self.active.values():
            run.tick(now)
        self._schedule(now)

    def _presence_of(self, site: str) -> Presence:
        if site not in self.presence:
            self.presence[site] = Presence(heard=self._started)
        return self.presence[site]

    # The queue

    def _enqueue(self, state: RunState, now: float) -> None:
        self.queue.append(state)
        self.queued_since[state.id] = now
        self._may_start_a_run = True
        self._out.append(Save(state))

    def _dequeue(self, state: RunState) -> None:
        """Take a run out of the queue, if it is there. Those behind it may then have their turn."""
        self.queue = [each for each in self.queue if each is not state]
        self.queued_since.pop(state.id, None)
        self._may_start_a_run = True

    def _schedule(self, now: float) -> None:
        """Free the sites of runs that have ended, and start the runs whose turn it is."""
        while True:  # a run may end as soon as it is started
            for state in [run.state for run in self.active.values() if run.state.status in ENDED]:
                self._release(state)
            following = self._next_in_line() if self._may_start_a_run else None
            if following is None:
                self._may_start_a_run = False
                return
            self._dequeue(following)
            self._reserve(following, now).review(now)

    def _next_in_line(self) -> RunState | None:
        claimed: set[str] = set()  # by runs further ahead, which must not be overtaken
        for state in self.queue:
            if not any(site in claimed or self._presence_of(site).run for site in state.sites):
                return state
            claimed.update(state.sites)
        return None

    def _reserve(self, state: RunState, now: float) -> ActiveRun:
        run = self.active[state.id] = ActiveRun(state, self.presence, self._out, now)
        for site in state.sites:
            envoy = self._presence_of(site)
            envoy.run = state.id
            if envoy.is_up:
                # Until it gets these orders it beats at the idle pace, which may be too slow for
                # this run's `lost_after`.
                envoy.heard = now
            if envoy.lost:
                run.rounds.away.add(site)
            run.commands.send_orders(site)
        return run

    def _release(self, state: RunState) -> None:
        del self.active[state.id]
        self._may_start_a_run = True
        for site in state.sites:
            self.presence[site].run = None
        if state.status == "completed":
            self._send_settlements(state)
            return
        for site in state.sites:
            if self.presence[site].connected:
                self._out.append(Send(site, self.orders(site)))

    def _send_settlements(self, state: RunState) -> None:
        """Sites that are not connected ask for theirs when they are back."""
        for site, member in state.members.items():
            if self._presence_of(site).connected:
                settled = [Settlement(state.id, member.base)]
                self._out.append(Send(site, self.orders(site, settled=settled)))
