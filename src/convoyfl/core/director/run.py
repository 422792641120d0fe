"""One run, from the moment that its sites are reserved until it ends.

    starting -> aggregator step -> round open -> round closed -> join -> ... -> completed
                      ^                                           |
                      +-------------------------------------------+

This module takes the events and moves the run from phase to phase. `start` judges the first phase,
`rounds` the open round, and `scribe` turns decisions into commands.
"""

from collections.abc import Mapping

from convoyfl import limits
from convoyfl.core.director import start
from convoyfl.core.director.presence import Presence
from convoyfl.core.director.rounds import Rounds
from convoyfl.core.director.scribe import Scribe
from convoyfl.core.director.state import Command, Round, RunState
from convoyfl.errors import AGGREGATOR
from convoyfl.protocol.jobs import Failed, StepDone
from convoyfl.protocol.messages import ENDED, Consent, Task, TaskId, TaskResult


class ActiveRun:
    def __init__(
        self, state: RunState, links: Mapping[str, Presence], out: list[Command], now: float
    ) -> None:
        self.state = state
        self.links = links
        self.since = now  # when the wait for sites, the round or the aggregator's step began
        self.scribe = Scribe(state, links, out)
        self.rounds = Rounds(self.scribe, now)

    @property
    def short_since(self) -> float | None:
        return self.rounds.short_since

    def task_of(self, site: str) -> TaskId | None:
        return self.scribe.task_of(site)

    def task(self, site: str) -> Task | None:
        return self.scribe.task(site)

    # From the Director and its users

    def recover(self, now: float) -> None:
        """Go on after the Director's restart. Sites are told when they connect."""
        state = self.state
        if state.round and not state.round.closed:
            return
        state.restarts += 1
        if state.restarts > limits.RESTARTS:
            text = f"The Director restarted {limits.RESTARTS} times before one step could finish."
            step = self._aggregator_step()
            self.scribe.fail(self.scribe.failure(AGGREGATOR, "crash", text, step))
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
        member = self.state.members[site]
        if consent.answer == "refused" and member.refusal is None:
            member.refusal = self.scribe.failure(site, "lost", consent.reason)
            self.scribe.save()
            if self.state.status == "running":
                self.rounds.site_failed(site, member.refusal)
        elif consent.answer == "willing" and consent.reason and not member.reported_unfit:
            member.reported_unfit = True
            self.rounds.site_failed(site, self.scribe.failure(site, "exception", consent.reason))
        self.availability_changed(site, now)

    def connected(self, site: str, instance: str, now: float) -> None:
        state, scribe, member = self.state, self.scribe, self.state.members[site]
        known, member.instance = member.instance, instance
        if state.round and site in self.rounds.pending and known not in ("", instance):
            state.round.parts[site].restarts += 1
            scribe.record("notice", f"The Envoy of {site} restarted.", site)
            scribe.save()
            if state.round.parts[site].restarts > limits.RESTARTS:
                text = f"The Envoy restarted {limits.RESTARTS} times before one task could finish."
                failure = scribe.failure(site, "crash", text, state.cursor.step)
                self.rounds.site_failed(site, failure)
                self.review(now)

    def availability_changed(self, site: str, now: float) -> None:
        link, member, away = self.links[site], self.state.members[site], self.rounds.away
        if link.lost or link.answer(self.state.assignment) == "deciding":
            away.add(site)
        else:
            away.discard(site)
        if member.reported_lost and site not in away:
            member.reported_lost = False
            self.scribe.record("notice", f"{site} is back.", site)
        self.rounds.report_if_lost(site)
        self.review(now)

    def result(self, site: str, result: TaskResult, now: float) -> None:
        if self.scribe.task_of(site) != result.task:
            return  # late, repeated, or from an earlier attempt
        self.rounds.take(site, result, now)
        self.review(now)

    # From the Aggregator

    def step_done(self, done: StepDone, now: float) -> None:
        state = self.state
        if state.round:
            self.rounds.count(state.round)
        state.cursor, state.checkpoint, state.left_out = done.cursor, done.checkpoint, done.left_out
        state.own, state.round, state.revise, state.updates = done.own, None, False, []
        state.tries = state.restarts = 0
        self.scribe.record_step(AGGREGATOR, done.step, done.checkpoint, done.metrics)
        if done.fan_out:
            self._dispatch(self.rounds.open(done.fan_out), now)
        elif done.cursor.step is None:
            self.scribe.end("completed")
        else:
            self._drive(now)

    def aggregator_failed(self, failed: Failed, now: float) -> None:
        state, scribe = self.state, self.scribe
        if failed.needs_absent_sites and state.round:
            if self.rounds.reopen(state.round, failed.text):
                scribe.dismiss()
                self._dispatch(state.round, now)
            return
        failure = scribe.failure(failed.origin or AGGREGATOR, failed.kind, failed.text, failed.step)
        if not failed.retry or state.tries >= state.rules.retries:
            scribe.fail(failure)
            return
        state.tries += 1
        scribe.record("failure", "trying again", failure=failure)
        scribe.save()
        scribe.dismiss()
        if state.round is None or state.round.closed:
            self._drive(now)

    # Moving on

    def review(self, now: float) -> None:
        """Act on whatever the run's state and the time now allow."""
        state, round_ = self.state, self.state.round
        if state.status == "running" and round_ and not round_.closed:
            self.rounds.review(round_, now)
            if round_.closed:
                self._drive(now)
        elif state.status == "queued" and start.review(self.scribe, now - self.since):
            if round_ and not round_.closed:
                self._dispatch(round_, now)
            else:
                self._drive(now)

    def _dispatch(self, round_: Round, now: float) -> None:
        self.since = now
        self.rounds.dispatch(round_, now)
        self.review(now)

    def _drive(self, now: float) -> None:
        self.since = now
        self.scribe.drive()

    def _aggregator_step(self) -> str | None:
        round_ = self.state.round
        results = (part.result for part in round_.parts.values()) if round_ else ()
        return next((result.join for result in results if result), self.state.cursor.step)
