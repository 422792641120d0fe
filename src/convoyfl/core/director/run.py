"""One run, from the moment that its sites are reserved until it ends.

A run takes turns: either its Aggregator is running a step, or a round is collecting the sites'
results. A join is the aggregator step that follows a round. Whose turn it is can be read from the
`RunState` alone, so a Director that restarts, and a run that is resumed, go on from the journal.

    state       which is                        event                     next        commands
    starting    "queued", with its sites        enough are willing        stepping*   Drive
                reserved                        too many refuse           failed      Dismiss
                                                start_timeout             failed      Dismiss
    stepping    "running", with no round, or    the step names another    stepping    Drive
                with one that is JOINING        the step fans out         collecting  Send
                                                the flow ends             completed   Dismiss
                                                it fails; retries left    stepping    Dismiss; Drive
                                                it fails otherwise        failed      Dismiss
                                                the join refuses to run   collecting  Dismiss; Send
                                                the Director restarts     stepping    Drive
    collecting  "running", with a round         the round closes          stepping    Drive
                that is COLLECTING              it cannot be joined       failed      Dismiss
    any                                         a user stops it           stopped     Dismiss

    * or collecting, with a Send, if the run is resumed in the middle of a round

Every row also saves the run. This module takes the events and moves the run on. `start` judges the
first state, and `rounds` the last.
"""

from collections.abc import Mapping

from convoyfl import limits
from convoyfl.core.director import start
from convoyfl.core.director.commands import Command, RunCommands
from convoyfl.core.director.presence import Presence
from convoyfl.core.director.rounds import Rounds
from convoyfl.core.director.state import RunState
from convoyfl.errors import AGGREGATOR
from convoyfl.protocol.jobs import Failed, StepDone
from convoyfl.protocol.messages import ENDED, Consent, TaskResult


class ActiveRun:
    """A run that holds its sites. Each public method takes one event."""

    def __init__(
        self, state: RunState, presence: Mapping[str, Presence], out: list[Command], now: float
    ) -> None:
        self.state = state
        self.presence = presence
        self.since = now  # when the wait for sites, the round or the aggregator's step began
        self.commands = RunCommands(state, presence, out)
        self.rounds = Rounds(state, presence, self.commands, now)

    # From the Director and its users

    def recover(self, now: float) -> None:
        """Go on after the Director's restart. Sites are told when they connect."""
        state = self.state
        if state.collecting:
            return
        # Counted, in case it is the step that brings the Director's machine down.
        state.restarts += 1
        if state.restarts > limits.RESTARTS:
            text = f"The Director restarted {limits.RESTARTS} times before one step could finish."
            step = self._aggregator_step()
            self.commands.fail(self.commands.failure(AGGREGATOR, "crash", text, step))
        else:
            self._drive(now)

    def tick(self, now: float) -> None:
        self.review(now)
        if self.state.status not in ENDED:
            self.rounds.point_out_slow_sites(now)

    def skip(self, site: str, who: str, now: float) -> None:
        self.rounds.skip(site, who)
        self.review(now)

    # From the sites

    def answered(self, site: str, consent: Consent, now: float) -> None:
        """A site has answered this run's assignment, or has changed its answer."""
        member = self.state.members[site]
        if consent.answer == "refused" and member.refusal is None:
            member.refusal = self.commands.failure(site, "lost", consent.reason)
            self.commands.save()
            if self.state.status == "running":  # else `start` weighs the refusal
                self.rounds.site_failed(site, member.refusal)
        elif consent.answer == "willing" and consent.reason and not member.reported_unfit:
            member.reported_unfit = True
            self.rounds.site_failed(site, self.commands.failure(site, "exception", consent.reason))
        self.availability_changed(site, now)

    def connected(self, site: str, instance: str, now: float) -> None:
        """A site has connected. A task fails if its Envoy restarts too often while it runs."""
        state = self.state
        member = state.members[site]
        has_restarted = member.instance not in ("", instance)
        member.instance = instance
        if not (has_restarted and state.round and site in self.rounds.pending):
            return
        part = state.round.parts[site]
        part.restarts += 1
        self.commands.record_notice(f"The Envoy of {site} restarted.", site)
        self.commands.save()
        if part.restarts > limits.RESTARTS:
            text = f"The Envoy restarted {limits.RESTARTS} times before one task could finish."
            failure = self.commands.failure(site, "crash", text, state.cursor.step)
            self.rounds.site_failed(site, failure)
            self.review(now)

    def availability_changed(self, site: str, now: float) -> None:
        """A site is lost or back, or its operator has begun or finished deciding."""
        envoy = self.presence[site]
        member = self.state.members[site]
        if envoy.lost or envoy.answer(self.state.assignment) == "deciding":
            self.rounds.away.add(site)
        else:
            self.rounds.away.discard(site)
            if member.reported_lost:
                member.reported_lost = False
                self.commands.record_notice(f"{site} is back.", site)
        self.rounds.report_if_lost(site)
        self.review(now)

    def result(self, site: str, result: TaskResult, now: float) -> None:
        if self.state.task_of(site) != result.task:
            return  # late, repeated, or from an earlier attempt
        self.rounds.take(site, result, now)
        self.review(now)

    # From the Aggregator

    def step_done(self, done: StepDone, now: float) -> None:
        """Take the step's checkpoint, count its round if it was a join, and go on."""
        state = self.state
        if state.round:
            self.rounds.count(state.round)
        state.round = None
        state.cursor = done.cursor
        state.checkpoint = done.checkpoint
        state.left_out = done.left_out
        state.own = done.own
        state.revise = False
        state.updates = []
        state.tries = state.restarts = 0
        self.commands.record_step(AGGREGATOR, done.step, done.checkpoint, done.metrics)
        if done.fan_out:
            self.rounds.open(done.fan_out)
            self._dispatch(now)
        elif done.cursor.step is None:
            self.commands.complete()
        else:
            self._drive(now)

    def aggregator_failed(self, failed: Failed, now: float) -> None:
        """The worker is at its end. If the run goes on, a new one starts from `state.own`."""
        state = self.state
        commands = self.commands
        if failed.needs_absent_sites and state.round:
            if self.rounds.reopen(failed.text):
                commands.dismiss()
                self._dispatch(now)
            return
        origin = failed.origin or AGGREGATOR
        failure = commands.failure(origin, failed.kind, failed.text, failed.step)
        if not failed.retry or state.tries >= state.rules.retries:
            commands.fail(failure)
            return
        state.tries += 1
        commands.record_retry(failure)
        commands.save()
        commands.dismiss()
        if not state.collecting:  # else it died while idle, and the join starts the next one
            self._drive(now)

    # Moving on

    def review(self, now: float) -> None:
        """Act on whatever the run's state and the time now allow."""
        state = self.state
        if state.status == "queued":
            if not start.review(state, self.presence, self.commands, now - self.since):
                return
            if state.collecting:
                self._dispatch(now)
            else:
                self._drive(now)
        elif state.status == "running" and (round_ := state.collecting):
            self.rounds.review(round_, now)
            if not state.collecting:
                self._drive(now)

    def _dispatch(self, now: float) -> None:
        self.since = now
        self.rounds.dispatch(now)
        self.review(now)

    def _drive(self, now: float) -> None:
        self.since = now
        self.commands.drive()

    def _aggregator_step(self) -> str | None:
        """The step that the Aggregator is to run. After a round, the sites' results name it."""
        results = self.state.round.results() if self.state.round else {}
        return next((result.join for result in results.values()), self.state.cursor.step)
