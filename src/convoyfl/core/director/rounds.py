"""A run's rounds: who is asked, who has answered, and when a round closes.

A site that raised, crashed, lags or is gone takes one path: its part is marked absent, and
`review` then decides whether the round closes, goes on waiting, or fails the run. A closed round
opens again if its join finds that it cannot do without the absent sites.
"""

from msgspec.structs import replace

from convoyfl.core.director import quorum
from convoyfl.core.director.scribe import Scribe
from convoyfl.core.director.state import Part, Round
from convoyfl.errors import Failure
from convoyfl.protocol.jobs import FanOut
from convoyfl.protocol.messages import TaskId, TaskResult
from convoyfl.text import duration, listing

# A site's own, unlike being lost or late.
ERRORS = ("exception", "crash", "unresponsive", "storage")


class Rounds:
    """Keeps a tally of the open round, so that no result makes it go through all the parts."""

    def __init__(self, scribe: Scribe, now: float) -> None:
        self.pending: set[str] = set()
        self.away: set[str] = set()  # lost, or waiting for their operator
        self.short_since: float | None = None  # since when the round has needed sites that are away
        self._opened = now
        self._reported = 0
        self._slow: set[str] = set()
        self._state = scribe.state
        self._scribe = scribe
        self._count_parts()

    # Opening

    def open(self, fan_out: FanOut) -> Round:
        state, number = self._state, self._state.joined + 1
        task = TaskId(state.id, state.generation, number, 1)
        parts = {site: Part(task) for site in fan_out.sites}
        state.round = Round(number, fan_out.required, fan_out.state, parts)
        if state.cursor.require is None:
            state.round.awaits_all = fan_out.awaits_all or state.cursor.step in state.refused_joins
        resting = [
            site
            for site in parts
            if state.members[site].rests_until > number and site not in fan_out.required
        ]
        spare = sum(s not in self.away and not state.members[s].refusal for s in parts)
        if spare - len(resting) >= self._needed() and not state.round.awaits_all:
            for site in resting:
                parts[site].absent = state.members[site].last_error
        return state.round

    def reopen(self, round_: Round, reason: str) -> bool:
        """The join has refused to run without the absent sites. Returns whether the run goes on.

        Sites that were only lost, slow or resting are asked again and waited for. If one has
        failed, so does the run, and the round is left open so that a resume asks that site again.
        """
        state = self._state
        round_.closed = False
        absent = round_.absences()
        failed = [
            site
            for site, failure in absent.items()
            if state.members[site].refusal
            or (failure.kind in ERRORS and failure.round == round_.number)
        ]
        if failed or round_.awaits_all:
            self._end_for(absent, (failed or list(absent))[0], reason)
            return False
        round_.awaits_all = True
        state.refused_joins = state.refused_joins | {state.cursor.step or "": reason}
        for site in absent:
            task = round_.parts[site].task
            fresh = TaskId(state.id, state.generation, round_.number, task.attempt + 1)
            round_.parts[site] = Part(fresh)
        text = f"Round {round_.number} waits for {listing(absent, most=20)} after all."
        self._scribe.record("notice", f"{text} {reason}")
        return True

    def dispatch(self, round_: Round, now: float) -> None:
        for site, part in round_.parts.items():
            if part.result is None and part.absent is None:
                part.absent = self._state.members[site].refusal
        self._opened, self.short_since = now, None
        self._count_parts()
        self._scribe.record("round_opened")
        self._scribe.save()
        for site in round_.parts:
            if site in self.pending:
                self._scribe.send_orders(site)
        for site in sorted(self.away):
            self.report_if_lost(site)

    def _count_parts(self) -> None:
        round_ = self._state.round
        parts = round_.parts if round_ else {}
        self._reported = sum(part.result is not None for part in parts.values())
        self.pending = {site for site, p in parts.items() if p.result is None and p.absent is None}

    def _needed(self) -> int:
        assert self._state.round
        return quorum.minimum(self._state.rules, len(self._state.round.parts))

    # Results and absences

    def take(self, site: str, result: TaskResult, now: float) -> None:
        """`result` must be for the site's present task."""
        assert self._state.round
        scribe, part = self._scribe, self._state.round.parts[site]
        if result.failure is None:
            part.result, part.took = result, now - self._opened
            self.pending.remove(site)
            self._reported += 1
            scribe.record("reported", "", site, keep=False)
            scribe.save()
            return
        # The site's word is taken for what happened, but not for who it is or where.
        kind = result.failure.kind if result.failure.kind in (*ERRORS, "policy") else "exception"
        step = result.failure.step and result.failure.step[:200]
        failure = scribe.failure(site, kind, result.failure.error_traceback, step)
        if result.retry and kind != "policy" and part.task.attempt <= self._state.rules.retries:
            part.task = replace(part.task, attempt=part.task.attempt + 1)
            scribe.record("failure", "trying again", site, failure)
            scribe.save()
            scribe.send_orders(site)
        else:
            self.site_failed(site, failure)

    def skip(self, site: str, who: str) -> None:
        round_ = self._state.round
        if round_ is None or site not in self.pending:
            raise ValueError(f"The run is not waiting for a result from {site}.")
        is_needed = site in round_.required or self._is_awaiting_all(round_)
        if is_needed or self._reported + len(self.pending) <= self._needed():
            raise ValueError(
                f"Round {round_.number} cannot be joined without {site}. Stop the run, and "
                "resume it with a policy that allows that."
            )
        self._straggled(site, f"{who} chose not to wait for {site} in this round.")

    def site_failed(self, site: str, failure: Failure) -> None:
        if failure.kind == "policy" or self._state.rules.stop_on_error:
            self._scribe.fail(failure)
            return
        self._scribe.record("failure", "", site, failure)
        self._scribe.save()
        if site in self.pending:
            self._absent(site, failure)

    def report_if_lost(self, site: str) -> None:
        state, scribe = self._state, self._scribe
        member, rules = state.members[site], state.rules
        if scribe.links[site].lost and not member.reported_lost and scribe.task_of(site):
            member.reported_lost = True
            text = f"Nothing was heard from {site} for {duration(rules.lost_after)} (lost_after)."
            failure = scribe.failure(site, "lost", text, state.cursor.step)
            if rules.stop_on_error:
                scribe.fail(failure)
            else:  # its part stays pending: a result still counts if it beats the round's close
                scribe.record("failure", "it rejoins when it is back", site, failure)
                scribe.save()

    def point_out_slow_sites(self, now: float) -> None:
        round_ = self._state.round
        slow = self.pending - self.away - self._slow
        if round_ is None or not slow or self._reported < len(self.pending):
            return
        times = sorted(part.took for part in round_.parts.values() if part.result)
        usual, elapsed = times[len(times) // 2], now - self._opened
        if elapsed >= max(3 * usual, usual + 2):
            self._slow |= slow
            for site in sorted(slow):
                text = (
                    f"{site} is far slower than the others: it has taken {duration(elapsed)} so "
                    f"far, and they took about {duration(usual)}. A straggler policy, or "
                    f"run.skip({site!r}), would go on without it."
                )
                self._scribe.record("notice", text, site)

    def _straggled(self, site: str, text: str) -> None:
        failure = self._scribe.failure(site, "straggler", text, self._state.cursor.step)
        self._scribe.record("failure", "", site, failure)
        self._absent(site, failure)

    def _absent(self, site: str, failure: Failure) -> None:
        assert self._state.round
        self._state.round.parts[site].absent = failure
        self.pending.remove(site)
        self._scribe.save()
        self._scribe.send_orders(site)

    # Closing

    def review(self, round_: Round, now: float) -> None:
        """Close the open round, fail the run or go on waiting."""
        rules, needed, sites = self._state.rules, self._needed(), len(round_.parts)
        missing = [site for site in round_.required if round_.parts[site].result is None]
        if self._reported + len(self.pending) < needed or not self.pending.issuperset(missing):
            self._fail(round_, [site for site in missing if site not in self.pending])
            return
        if self._is_awaiting_all(round_):
            missing = list(self.pending)
        away = self.away & self.pending
        working = len(self.pending) - len(away)
        if self._reported >= needed and not missing:
            elapsed = now - self._opened
            if not working or quorum.may_leave_stragglers(rules, sites, self._reported, elapsed):
                self._close(round_, now)
                return
        if self._reported + working >= needed and away.isdisjoint(missing):
            self.short_since = None
        elif self.short_since is None:
            self.short_since = now
        elif now - self.short_since >= rules.quorum_timeout:
            text = (
                f"Round {round_.number} waited {duration(rules.quorum_timeout)} (quorum_timeout) "
                f"for {listing(sorted(away))}, and cannot be joined without them."
            )
            if reason := self._state.refused_joins.get(self._state.cursor.step or ""):
                text += f"\n{reason}"
            elif round_.awaits_all:
                text += " If the join is right without them, add require=[] to the fan-out."
            origin = min(away.intersection(missing) or away)
            self._scribe.fail(self._scribe.failure(origin, "lost", text, self._state.cursor.step))

    def _is_awaiting_all(self, round_: Round) -> bool:
        """Once any site is absent, waiting for the rest would not help the join."""
        return round_.awaits_all and self._reported + len(self.pending) == len(round_.parts)

    def _close(self, round_: Round, now: float) -> None:
        state, scribe = self._state, self._scribe
        for site in sorted(self.pending):
            if site in self.away:
                text = f"{site} was absent: {scribe.links[site].why_away(state.assignment)}."
                failure = scribe.failure(site, "lost", text, state.cursor.step)
                if not state.members[site].reported_lost:
                    state.members[site].reported_lost = True
                    scribe.record("failure", "", site, failure)
                self._absent(site, failure)
            else:
                waited = duration(now - self._opened)
                self._straggled(
                    site, f"{site} had not reported when the round closed, {waited} in."
                )
        round_.closed = True

    def _fail(self, round_: Round, required: list[str]) -> None:
        absent = round_.absences()
        errors = [site for site, failure in absent.items() if failure.kind in ERRORS]
        if required:
            reason = f"Round {round_.number} requires {listing(required)}."
        else:
            reason = (
                f"Round {round_.number} needs {self._needed()} of its {len(round_.parts)} sites "
                f"(min_collaborators), and lacks {listing(absent, most=20)}."
            )
        self._end_for(absent, (required or errors or list(absent))[0], reason)

    def _end_for(self, absent: dict[str, Failure], culprit: str, reason: str) -> None:
        """Fail the run with one absent site's own failure, and why the round cannot bear it."""
        cause = absent[culprit]
        others = [f"  {site}: {f.summary}" for site, f in absent.items() if f is not cause][:20]
        text = "\n".join([cause.error_traceback.rstrip(), "", reason, *others])
        self._scribe.end("failed", replace(cause, error_traceback=text))

    def count(self, round_: Round) -> None:
        """The join has finished, so only now do the sites' states advance."""
        state, scribe = self._state, self._scribe
        for site, part in round_.parts.items():
            member = state.members[site]
            if part.result:
                member.base, member.errors_in_a_row, member.rests_until = part.task, 0, 0
                scribe.record_step(site, state.cursor.step, part.result.state, part.result.metrics)
            elif part.absent and part.absent.kind in ERRORS and part.absent.round == round_.number:
                member.errors_in_a_row += 1
                rest = quorum.rounds_to_rest(state.rules, member.errors_in_a_row)
                member.rests_until, member.last_error = round_.number + 1 + rest, part.absent
                if rest:
                    text = (
                        f"{site} has failed {member.errors_in_a_row} times in a row, and is next "
                        f"invited in round {member.rests_until}."
                    )
                    scribe.record("notice", text, site)
        state.joined = round_.number
        parts = round_.parts.items()
        scribe.record(
            "round_joined",
            reported={site: (p.took, p.result.seconds) for site, p in parts if p.result},
            absent={site: p.absent.summary for site, p in parts if p.absent},
        )
