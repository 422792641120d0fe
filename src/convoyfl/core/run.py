"""One run, from the moment that its sites are reserved until it ends.

    starting -> aggregator step -> round open -> round closed -> join -> ... -> completed
                      ^                                           |
                      +-------------------------------------------+

A site that raised, crashed, lags or is gone takes one path: its part is marked absent, and
`review` then decides whether the round closes, goes on waiting, or fails the run.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from convoyfl import limits
from convoyfl.core import quorum
from convoyfl.core.links import Link
from convoyfl.core.state import (
    Command,
    Dismiss,
    Drive,
    Part,
    Record,
    Round,
    RunState,
    Save,
    Send,
)
from convoyfl.errors import AGGREGATOR, Failure, Kind
from convoyfl.jobs import Advance, Failed, FanOut, SiteInput, StepDone
from convoyfl.messages import (
    Event,
    Metric,
    Orders,
    Packed,
    Stance,
    Status,
    Task,
    TaskId,
    TaskResult,
    encode,
)
from convoyfl.text import bounded, duration, listing

ERRORS = (
    "exception",
    "crash",
    "unresponsive",
    "storage",
)  # a site's own, unlike being lost or late


class ActiveRun:
    def __init__(
        self, state: RunState, links: Mapping[str, Link], out: list[Command], now: float
    ) -> None:
        self.state = state
        self.links = links
        self.since = now  # when the wait for sites, the round or the aggregator's step began
        self.short_since: float | None = None  # since when the round has needed sites that are away
        self.pending: set[str] = set()
        self.away: set[str] = set()  # lost, or waiting for their operator
        self.reported = 0
        self._slow: set[str] = set()
        self._out = out
        self._count_parts()

    # What comes in

    def recover(self, now: float) -> None:
        """Go on after the Director's restart. Sites are told when they connect."""
        state = self.state
        if state.round and not state.round.closed:
            return
        state.restarts += 1
        if state.restarts > limits.RESTARTS:
            text = f"The Director restarted {limits.RESTARTS} times before one step could finish."
            self.fail(self._failure(AGGREGATOR, "crash", text, self._aggregator_step()))
        else:
            self._drive(now)

    def answered(self, site: str, stance: Stance, now: float) -> None:
        member = self.state.members[site]
        if stance.answer == "refused" and member.refusal is None:
            member.refusal = self._failure(site, "lost", stance.reason)
            self._save()
            if self.state.status == "running":
                self._site_failed(site, member.refusal)
        elif stance.answer == "willing" and stance.reason and not member.reported_unfit:
            member.reported_unfit = True
            self._site_failed(site, self._failure(site, "exception", stance.reason))
        self.availability_changed(site, now)

    def connected(self, site: str, instance: str, now: float) -> None:
        member, round_ = self.state.members[site], self.state.round
        known, member.instance = member.instance, instance
        if round_ and site in self.pending and known not in ("", instance):
            round_.parts[site].restarts += 1
            self.record("notice", f"The Envoy of {site} restarted.", site)
            self._save()
            if round_.parts[site].restarts > limits.RESTARTS:
                text = f"The Envoy restarted {limits.RESTARTS} times before one task could finish."
                self._site_failed(site, self._failure(site, "crash", text, self.state.cursor.step))
                self.review(now)

    def availability_changed(self, site: str, now: float) -> None:
        link, member = self.links[site], self.state.members[site]
        if link.lost or link.answer(self.state.invitation) == "deciding":
            self.away.add(site)
        else:
            self.away.discard(site)
        if member.reported_lost and site not in self.away:
            member.reported_lost = False
            self.record("notice", f"{site} is back.", site)
        self._report_if_lost(site)
        self.review(now)

    def result(self, site: str, result: TaskResult, now: float) -> None:
        if self.task_of(site) != result.task:
            return  # late, repeated, or from an earlier attempt
        assert self.state.round
        part = self.state.round.parts[site]
        if result.failure is None:
            part.result, part.took = result, now - self.since
            self.pending.remove(site)
            self.reported += 1
            self._out.append(Record(self.state.id, self._event("reported", "", site), keep=False))
            self._save()
        else:
            # The site's word is taken for what happened, but not for who it is or where.
            kind = (
                result.failure.kind if result.failure.kind in (*ERRORS, "policy") else "exception"
            )
            step = result.failure.step and result.failure.step[:200]
            failure = self._failure(site, kind, result.failure.error_traceback, step)
            if result.retry and kind != "policy" and part.task.attempt <= self.state.rules.retries:
                part.task = replace(part.task, attempt=part.task.attempt + 1)
                self.record("failure", "trying again", site, failure)
                self._save()
                self.send_orders(site)
            else:
                self._site_failed(site, failure)
        self.review(now)

    def skip(self, site: str, who: str, now: float) -> None:
        round_ = self.state.round
        if round_ is None or site not in self.pending:
            raise ValueError(f"The run is not waiting for a result from {site}.")
        if site in round_.required or self.reported + len(self.pending) <= self.needed():
            raise ValueError(
                f"Round {round_.number} cannot be joined without {site}. Stop the run, and "
                "resume it with a policy that allows that."
            )
        self._straggled(site, f"{who} chose not to wait for {site} in this round.")
        self.review(now)

    def step_done(self, done: StepDone, now: float) -> None:
        state = self.state
        if state.round:
            self._count_round(state.round)
        state.cursor, state.checkpoint, state.left_out = done.cursor, done.checkpoint, done.left_out
        state.own, state.round, state.revise, state.updates = done.own, None, False, []
        state.tries = state.restarts = 0
        self._record_step(AGGREGATOR, done.step, done.checkpoint, done.metrics)
        if done.fan_out:
            self._open(done.fan_out, now)
        elif done.cursor.step is None:
            self.end("completed")
        else:
            self._drive(now)

    def aggregator_failed(self, failed: Failed, now: float) -> None:
        state = self.state
        failure = self._failure(failed.origin or AGGREGATOR, failed.kind, failed.text, failed.step)
        if not failed.retry or state.tries >= state.rules.retries:
            self.fail(failure)
            return
        state.tries += 1
        self.record("failure", "trying again", failure=failure)
        self._save()
        self._out.append(Dismiss(state))
        if state.round is None or state.round.closed:
            self._drive(now)

    # Decisions

    def review(self, now: float) -> None:
        """Act on whatever the run's state and the time now allow."""
        state, round_ = self.state, self.state.round
        if state.status == "queued":
            self._review_start(now)
        elif state.status == "running" and round_ and not round_.closed:
            self._review_round(round_, now)

    def needed(self) -> int:
        assert self.state.round
        return quorum.minimum(self.state.rules, len(self.state.round.parts))

    def unready(self) -> list[str]:
        """The sites that keep a starting run waiting."""
        state = self.state
        # A resumed run may have been going on without a lost site, and may do so again.
        excused = state.generation > 1
        return [
            site
            for site in state.sites
            if state.members[site].refusal is None
            and not (excused and self.links[site].lost)
            and not (self.links[site].answer(state.invitation) == "willing" and self._is_up(site))
        ]

    def _is_up(self, site: str) -> bool:
        return self.links[site].connected and not self.links[site].lost

    def _review_start(self, now: float) -> None:
        state = self.state
        refusals = [r for site in state.sites if (r := state.members[site].refusal)]
        needed = min(state.rules.min_collaborators or len(state.sites), len(state.sites))
        unready = self.unready()
        if len(state.sites) - len(refusals) < needed:
            self.fail(replace(refusals[0], kind="policy"))
        elif len(state.sites) - len(refusals) - len(unready) >= needed:
            state.status = "running"
            self.record("started")
            for refusal in refusals:
                self.record("failure", "going on without it", refusal.origin, refusal)
            if state.round and not state.round.closed:
                self._dispatch(state.round, now)
            else:
                self._drive(now)
        elif now - self.since >= state.rules.start_timeout:
            reasons = listing(f"{site} ({self.why_away(site)})" for site in unready)
            text = (
                f"The run waited {duration(state.rules.start_timeout)} (start_timeout) for "
                f"{reasons}. Resume it when they are ready, or set min_collaborators."
            )
            self.fail(self._failure(unready[0], "lost", text))

    def why_away(self, site: str) -> str:
        if not self._is_up(site):
            return "offline"
        deciding = self.links[site].answer(self.state.invitation) == "deciding"
        stance = self.links[site].stance
        return stance.reason if deciding and stance else "has not answered yet"

    def _review_round(self, round_: Round, now: float) -> None:
        rules, needed, sites = self.state.rules, self.needed(), len(round_.parts)
        missing = [site for site in round_.required if round_.parts[site].result is None]
        if self.reported + len(self.pending) < needed or not self.pending.issuperset(missing):
            self._fail_round(round_, [site for site in missing if site not in self.pending])
            return
        away = self.away & self.pending
        working = len(self.pending) - len(away)
        if self.reported >= needed and not missing:
            elapsed = now - self.since
            if not working or quorum.may_leave_stragglers(rules, sites, self.reported, elapsed):
                self._close(round_, now)
                return
        if self.reported + working >= needed and away.isdisjoint(missing):
            self.short_since = None
        elif self.short_since is None:
            self.short_since = now
        elif now - self.short_since >= rules.quorum_timeout:
            text = (
                f"Round {round_.number} waited {duration(rules.quorum_timeout)} (quorum_timeout) "
                f"for {listing(sorted(away))}, and cannot be joined without them."
            )
            origin = min(away.intersection(missing) or away)
            self.fail(self._failure(origin, "lost", text, self.state.cursor.step))

    def point_out_slow_sites(self, now: float) -> None:
        round_ = self.state.round
        slow = self.pending - self.away - self._slow
        if round_ is None or not slow or self.reported < len(self.pending):
            return
        times = sorted(part.took for part in round_.parts.values() if part.result)
        usual, elapsed = times[len(times) // 2], now - self.since
        if elapsed >= max(3 * usual, usual + 2):
            self._slow |= slow
            for site in sorted(slow):
                text = (
                    f"{site} is far slower than the others: it has taken {duration(elapsed)} so "
                    f"far, and they took about {duration(usual)}. A straggler policy, or "
                    f"run.skip({site!r}), would go on without it."
                )
                self.record("notice", text, site)

    # Rounds

    def _open(self, fan_out: FanOut, now: float) -> None:
        state, number = self.state, self.state.joined + 1
        task = TaskId(state.id, state.generation, number, 1)
        parts = {site: Part(task) for site in fan_out.sites}
        state.round = Round(number, fan_out.required, fan_out.state, parts)
        resting = [
            site
            for site in parts
            if state.members[site].rests_until > number and site not in fan_out.required
        ]
        spare = sum(s not in self.away and not state.members[s].refusal for s in parts)
        if spare - len(resting) >= self.needed():
            for site in resting:
                parts[site].absent = state.members[site].last_error
        self._dispatch(state.round, now)

    def _dispatch(self, round_: Round, now: float) -> None:
        for site, part in round_.parts.items():
            if part.result is None and part.absent is None:
                part.absent = self.state.members[site].refusal
        self.since, self.short_since = now, None
        self._count_parts()
        self.record("round_opened")
        self._save()
        for site in round_.parts:
            if site in self.pending:
                self.send_orders(site)
        for site in sorted(self.away):
            self._report_if_lost(site)
        self.review(now)

    def _count_parts(self) -> None:
        round_ = self.state.round
        parts = round_.parts if round_ else {}
        self.reported = sum(part.result is not None for part in parts.values())
        self.pending = {site for site, p in parts.items() if p.result is None and p.absent is None}

    def _close(self, round_: Round, now: float) -> None:
        for site in sorted(self.pending):
            if site in self.away:
                text = f"{site} was absent: {self.why_away(site)}."
                failure, member = (
                    self._failure(site, "lost", text, self.state.cursor.step),
                    self.state.members[site],
                )
                if not member.reported_lost:
                    member.reported_lost = True
                    self.record("failure", "", site, failure)
                self._absent(site, failure)
            else:
                waited = duration(now - self.since)
                self._straggled(
                    site, f"{site} had not reported when the round closed, {waited} in."
                )
        round_.closed = True
        self._drive(now)

    def _count_round(self, round_: Round) -> None:
        """The join has finished, so only now do the sites' states advance."""
        state = self.state
        for site, part in round_.parts.items():
            member = state.members[site]
            if part.result:
                member.base, member.errors_in_a_row, member.rests_until = part.task, 0, 0
                self._record_step(site, state.cursor.step, part.result.state, part.result.metrics)
            elif part.absent and part.absent.kind in ERRORS and part.absent.round == round_.number:
                member.errors_in_a_row += 1
                rest = quorum.rounds_to_rest(state.rules, member.errors_in_a_row)
                member.rests_until, member.last_error = round_.number + 1 + rest, part.absent
                if rest:
                    text = (
                        f"{site} has failed {member.errors_in_a_row} times in a row, and is next "
                        f"invited in round {member.rests_until}."
                    )
                    self.record("notice", text, site)
        state.joined = round_.number
        parts = round_.parts.items()
        self.record(
            "round_joined",
            reported={site: (p.took, p.result.seconds) for site, p in parts if p.result},
            absent={site: p.absent.summary for site, p in parts if p.absent},
        )

    def _record_step(
        self, origin: str, step: str | None, state: Packed | None, metrics: list[Metric]
    ) -> None:
        if metrics:
            self.record("metrics", site=origin, values=[(m.step, m.name, m.value) for m in metrics])
        if self.state.keep_steps and step:
            self.record("step", step, origin, state=encode(state))

    # Failures

    def _report_if_lost(self, site: str) -> None:
        member, rules = self.state.members[site], self.state.rules
        if self.state.status != "running" or site not in self.pending:
            return
        if self.links[site].lost and not member.reported_lost:
            member.reported_lost = True
            text = f"Nothing was heard from {site} for {duration(rules.lost_after)} (lost_after)."
            failure = self._failure(site, "lost", text, self.state.cursor.step)
            if rules.stop_on_error:
                self.fail(failure)
            else:  # its part stays pending: a result still counts if it beats the round's close
                self.record("failure", "it rejoins when it is back", site, failure)
                self._save()

    def _site_failed(self, site: str, failure: Failure) -> None:
        if failure.kind == "policy" or self.state.rules.stop_on_error:
            self.fail(failure)
            return
        self.record("failure", "", site, failure)
        self._save()
        if site in self.pending:
            self._absent(site, failure)

    def _straggled(self, site: str, text: str) -> None:
        failure = self._failure(site, "straggler", text, self.state.cursor.step)
        self.record("failure", "", site, failure)
        self._absent(site, failure)

    def _absent(self, site: str, failure: Failure) -> None:
        assert self.state.round
        self.state.round.parts[site].absent = failure
        self.pending.remove(site)
        self._save()
        self.send_orders(site)

    def _fail_round(self, round_: Round, required: list[str]) -> None:
        absent = {site: part.absent for site, part in round_.parts.items() if part.absent}
        errors = [site for site, failure in absent.items() if failure.kind in ERRORS]
        cause = absent[(required or errors or list(absent))[0]]
        if required:
            reason = f"Round {round_.number} requires {listing(required)}."
        else:
            reason = (
                f"Round {round_.number} needs {self.needed()} of its {len(round_.parts)} sites "
                f"(min_collaborators), and lacks {listing(absent, most=20)}."
            )
        others = [f"  {site}: {f.summary}" for site, f in absent.items() if f is not cause][:20]
        text = "\n".join([cause.error_traceback.rstrip(), "", reason, *others])
        self.end("failed", replace(cause, error_traceback=text))

    def fail(self, failure: Failure) -> None:
        self.record("failure", "", failure.origin, failure)
        self.end("failed", failure)

    def end(self, status: Status, failure: Failure | None = None, text: str = "") -> None:
        self.state.status, self.state.failure = status, failure
        self.pending.clear()
        self.record(status, text)
        self._save()
        self._out.append(Dismiss(self.state))

    def _failure(self, origin: str, kind: Kind, text: str, step: str | None = None) -> Failure:
        return Failure(origin, kind, step, self.state.current_round, bounded(text))

    # What goes out

    def task_of(self, site: str) -> TaskId | None:
        round_ = self.state.round
        if round_ and self.state.status == "running" and site in self.pending:
            return round_.parts[site].task
        return None

    def task(self, site: str) -> Task | None:
        state, task = self.state, self.task_of(site)
        if task is None or state.round is None or state.cursor.step is None:
            return None
        base = state.members[site].base
        seed = None if base else state.seed
        return Task(task, state.cursor.step, state.cursor.filter, state.round.state, base, seed)

    def orders(self, site: str, known: TaskId | None = None, finished: bool = False) -> Orders:
        task = self.task_of(site)
        details = None if task == known else self.task(site)
        resend = finished and task is not None and task == known
        state, serial = self.state, self.links[site].next_serial()
        return Orders(
            state.rules.lost_after, state.invitation, task, details, resend, serial=serial
        )

    def send_orders(self, site: str) -> None:
        if self.links[site].connected:
            self._out.append(Send(site, self.orders(site)))

    def _aggregator_step(self) -> str | None:
        round_ = self.state.round
        results = (part.result for part in round_.parts.values()) if round_ else ()
        return next((result.join for result in results if result), self.state.cursor.step)

    def _drive(self, now: float) -> None:
        state, inputs, absent = self.state, None, {}
        if state.round:
            parts = state.round.parts.items()
            inputs = [
                SiteInput(site, part.result.join, part.result.state)
                for site, part in parts
                if part.result and part.result.state
            ]
            absent = {site: part.absent for site, part in parts if part.absent}
        initial = None if state.own else state.checkpoint
        job = Advance(state.cursor, initial, inputs, absent, state.revise, state.updates)
        self.since = now
        self._save()
        self._out.append(Drive(state, job))

    def _save(self) -> None:
        self._out.append(Save(self.state))

    def _event(self, kind: str, text: str, site: str | None, **more: Any) -> Event:
        return Event(kind, self.state.current_round, text, site, **more)

    def record(
        self,
        kind: str,
        text: str = "",
        site: str | None = None,
        failure: Failure | None = None,
        **data: Any,
    ) -> None:
        event = self._event(kind, text, site, failure=failure, data=data)
        self._out.append(Record(self.state.id, event))
