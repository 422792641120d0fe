"""A run's rounds: who is asked, who has answered, and when a round closes.

A round has a *part* for each of its sites. In an *exchange*, the sites whose parts are pending are
sent a task, and each part then gets a result or is marked absent. The first exchange asks all the
sites, and sends them the round's broadcast. A later one, which `ask` sets up, may ask only some,
and send each a message of its own.

A site that raised, crashed, lags or is gone takes one path: its part is marked absent, and
`review` then decides whether the round closes, goes on waiting, or fails the run.

The round, whose changes of phase `state.TRANSITIONS` enforces:

    phase       event                                next        commands
    (none)      an aggregator step fans out          COLLECTING  Save; Send to each site
    COLLECTING  it has enough, and waits no longer   JOINING     Save; Drive the join
    COLLECTING  it can never have enough             (run ends)  Save; Dismiss
    COLLECTING  quorum_timeout, with sites away      (run ends)  Save; Dismiss
    JOINING     the join refuses to run in absences  COLLECTING  Save; Send to the absent sites
    JOINING     the join finishes                    (none)      Save, with the sites' new bases
    either      a resume finds too few results       COLLECTING  Save; Send to sites without one

A site's part:

    part        event                                next        commands
    pending     its result                           reported    Save
    pending     a failure, with retries left         pending     Save; Send the next attempt
    pending     any other failure, or a refusal      absent      Save; Send, with no task
    pending     the site is lost                     pending     Save (it may yet report)
    pending     it is skipped, or the round closes   absent      Save; Send, with no task
    any         it is asked again                    pending     Save; Send the next attempt

Only the join's end makes a result count. Until then a site's base stays where it was, so a round
that is dropped leaves no trace in the site's state.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from convoyfl.core.director import quorum
from convoyfl.core.director.commands import RunCommands
from convoyfl.core.director.presence import Presence
from convoyfl.core.director.state import Part, Round, RunState, Trigger
from convoyfl.errors import Failure
from convoyfl.protocol.events import Attendance, RoundJoined, RoundOpened, SiteReported, Timing
from convoyfl.protocol.jobs import FanOut
from convoyfl.protocol.messages import Packed, TaskId, TaskResult
from convoyfl.text import duration, listing

# The kinds of failure that are a site's own fault, unlike being lost or late.
ERRORS = ("exception", "crash", "unresponsive", "storage")


def _is_error_in(round_: Round, failure: Failure) -> bool:
    """A resting site is absent with its error from an earlier round, which does not count again."""
    return failure.kind in ERRORS and failure.round == round_.number


class Rounds:
    """Decides a run's rounds, one after another.

    It keeps a tally of the present one, so that no result makes it go through all the parts.
    """

    def __init__(
        self, state: RunState, presence: Mapping[str, Presence], commands: RunCommands, now: float
    ) -> None:
        self.pending: set[str] = set()
        self.away: set[str] = set()  # lost, or waiting for their operator
        self.short_since: float | None = None  # since when the round has needed sites that are away
        self._opened = now
        self._reported = 0
        self._slow: set[str] = set()  # those that the user has been told of
        self._state = state
        self._presence = presence
        self._commands = commands
        self._count_parts()

    @property
    def _round(self) -> Round:
        assert self._state.round
        return self._state.round

    # Asking

    def open(self, fan_out: FanOut) -> None:
        """Set up the next round's first exchange. `dispatch` begins it."""
        state = self._state
        number = state.joined + 1
        task = TaskId(state.id, state.generation, number, 1)
        parts = {site: Part(task) for site in fan_out.sites}
        state.round = Round(number, fan_out.required, fan_out.state, parts)
        if state.cursor.require is None:
            state.round.awaits_all = fan_out.awaits_all or state.cursor.step in state.refused_joins
        if not state.round.awaits_all:
            self._leave_out_resting_sites(state.round)

    def _leave_out_resting_sites(self, round_: Round) -> None:
        """Sites that keep failing sit some rounds out, unless the round would be short of sites."""
        members = self._state.members
        resting = [
            site
            for site in round_.parts
            if members[site].rests_until > round_.number and site not in round_.required
        ]
        usable = sum(site not in self.away and not members[site].refusal for site in round_.parts)
        if usable - len(resting) >= self._needed():
            for site in resting:
                round_.parts[site].absent = members[site].last_error

    def ask(self, messages: Mapping[str, Packed | None]) -> None:
        """Set up another exchange, with these of the round's sites. `dispatch` begins it.

        Each is sent its own message, or the round's broadcast for None. What it gave before is
        dropped. The task is its next attempt, so no late answer to the old one is accepted, and
        it has one retry fewer.
        """
        round_ = self._round
        for site, message in messages.items():
            attempt = round_.parts[site].task.attempt + 1
            task = TaskId(self._state.id, self._state.generation, round_.number, attempt)
            round_.parts[site] = Part(task, message=message)

    def reopen(self, reason: str) -> bool:
        """The join has refused to run without the absent sites. Returns whether the run goes on.

        Sites that were only lost, slow or resting are asked again and waited for. If one has
        failed, so does the run, and the round is left open so that a resume asks that site again.
        """
        state = self._state
        round_ = self._round
        round_.move(Trigger.JOIN_REFUSED)
        absent = round_.absences()
        failed = [
            site
            for site, failure in absent.items()
            if state.members[site].refusal or _is_error_in(round_, failure)
        ]
        if failed or round_.awaits_all:
            self._fail_for_absence(absent, failed or list(absent), reason)
            return False
        round_.awaits_all = True
        state.refused_joins = state.refused_joins | {state.cursor.step or "": reason}
        self.ask({site: round_.parts[site].message for site in absent})
        text = f"Round {round_.number} waits for {listing(absent, most=20)} after all."
        self._commands.record_notice(f"{text} {reason}")
        return True

    def dispatch(self, now: float) -> None:
        """Begin an exchange: send a task to each site whose part is pending."""
        round_ = self._round
        for site, part in round_.parts.items():
            if part.is_pending:
                part.absent = self._state.members[site].refusal
        self._opened = now
        self.short_since = None
        self._count_parts()
        self._commands.record(RoundOpened(round=round_.number))
        self._commands.save()
        for site in round_.parts:
            if site in self.pending:
                self._commands.send_orders(site)
        for site in sorted(self.away):
            self.report_if_lost(site)

    def _count_parts(self) -> None:
        parts = self._state.round.parts if self._state.round else {}
        self._reported = sum(part.result is not None for part in parts.values())
        self.pending = {site for site, part in parts.items() if part.is_pending}

    def _needed(self) -> int:
        return quorum.minimum(self._state.rules, len(self._round.parts))

    # Results and absences

    def take(self, site: str, result: TaskResult, now: float) -> None:
        """Accept a site's result or failure, which must be for its present task."""
        if result.failure:
            self._take_failure(site, result.failure, result.retry)
            return
        round_ = self._round
        part = round_.parts[site]
        part.result = result
        part.took = now - self._opened
        self.pending.remove(site)
        self._reported += 1
        self._commands.record(SiteReported(round=round_.number, site=site))
        self._commands.save()

    def _take_failure(self, site: str, claimed: Failure, may_retry: bool) -> None:
        # The site's word is taken for what happened, but not for its name or the round.
        kind = claimed.kind if claimed.kind in (*ERRORS, "policy") else "exception"
        step = claimed.step and claimed.step[:200]
        failure = self._commands.failure(site, kind, claimed.error_traceback, step)
        part = self._round.parts[site]
        if may_retry and kind != "policy" and part.task.attempt <= self._state.rules.retries:
            part.task = replace(part.task, attempt=part.task.attempt + 1)
            self._commands.record_retry(failure, site)
            self._commands.save()
            self._commands.send_orders(site)
        else:
            self.site_failed(site, failure)

    def site_failed(self, site: str, failure: Failure) -> None:
        """A failure that is not tried again. It ends the run, or else the site's part."""
        if self._is_fatal(failure):
            self._commands.fail(failure)
            return
        self._commands.record_failure(failure, site)
        self._commands.save()
        if site in self.pending:
            self._mark_absent(site, failure)

    def _is_fatal(self, failure: Failure) -> bool:
        return failure.kind == "policy" or self._state.rules.stop_on_error

    def report_if_lost(self, site: str) -> None:
        """Tell the user, once, that a site has fallen silent while the round was waiting for it."""
        state = self._state
        member = state.members[site]
        if member.reported_lost or not self._presence[site].lost or not state.task_of(site):
            return
        member.reported_lost = True
        text = f"Nothing was heard from {site} for {duration(state.rules.lost_after)} (lost_after)."
        failure = self._commands.failure(site, "lost", text, state.cursor.step)
        if self._is_fatal(failure):
            self._commands.fail(failure)
        else:
            # Its part stays pending: a result still counts if it comes before the round closes.
            self._commands.record_failure(failure, site, "it rejoins when it is back")
            self._commands.save()

    def skip(self, site: str, who: str) -> None:
        """Stop waiting for a site. Raises ValueError if the round cannot do without it."""
        round_ = self._state.round
        if round_ is None or site not in self.pending:
            raise ValueError(f"The run is not waiting for a result from {site}.")
        is_needed = site in round_.required or self._is_awaiting_all(round_)
        if is_needed or self._reported + len(self.pending) <= self._needed():
            raise ValueError(
                f"Round {round_.number} cannot be joined without {site}. Stop the run, and "
                "resume it with a policy that allows that."
            )
        self._leave_straggler(site, f"{who} chose not to wait for {site} in this round.")

    def point_out_slow_sites(self, now: float) -> None:
        """Once half have reported, tell the user of sites that take far longer. Once for each."""
        slow = self.pending - self.away - self._slow
        if not slow or self._reported < len(self.pending):
            return
        times = sorted(part.took for part in self._round.parts.values() if part.result)
        usual = times[len(times) // 2]
        elapsed = now - self._opened
        if elapsed >= max(3 * usual, usual + 2):
            self._slow |= slow
            for site in sorted(slow):
                text = (
                    f"{site} is far slower than the others: it has taken {duration(elapsed)} so "
                    f"far, and they took about {duration(usual)}. A straggler policy, or "
                    f"run.skip({site!r}), would go on without it."
                )
                self._commands.record_notice(text, site)

    def _leave_straggler(self, site: str, text: str) -> None:
        failure = self._commands.failure(site, "straggler", text, self._state.cursor.step)
        self._commands.record_failure(failure, site)
        self._mark_absent(site, failure)

    def _leave_away(self, site: str) -> None:
        state = self._state
        text = f"{site} was absent: {self._presence[site].why_away(state.assignment)}."
        failure = self._commands.failure(site, "lost", text, state.cursor.step)
        if not state.members[site].reported_lost:
            state.members[site].reported_lost = True
            self._commands.record_failure(failure, site)
        self._mark_absent(site, failure)

    def _mark_absent(self, site: str, failure: Failure) -> None:
        self._round.parts[site].absent = failure
        self.pending.remove(site)
        self._commands.save()
        self._commands.send_orders(site)

    # Closing

    def review(self, round_: Round, now: float) -> None:
        """Close the collecting round, fail the run or go on waiting."""
        needed = self._needed()
        required_absent = [site for site in round_.required if round_.parts[site].absent]
        if required_absent or self._reported + len(self.pending) < needed:
            self._fail_for_too_few(round_, required_absent)
            return
        awaited = self._indispensable(round_)
        away = self.away & self.pending
        working = len(self.pending) - len(away)
        if self._has_quorum() and not awaited and (not working or self._may_leave_stragglers(now)):
            self._close(round_, now)
        elif self._reported + working >= needed and away.isdisjoint(awaited):
            self.short_since = None  # the sites that are working will do
        elif self.short_since is None:
            self.short_since = now
        elif now - self.short_since >= self._state.rules.quorum_timeout:
            self._fail_for_timeout(round_, away, min(away.intersection(awaited) or away))

    def _has_quorum(self) -> bool:
        return self._reported >= self._needed()

    def _indispensable(self, round_: Round) -> Collection[str]:
        """The pending sites without which the round must not close."""
        if self._is_awaiting_all(round_):
            return self.pending
        return self.pending.intersection(round_.required)

    def _is_awaiting_all(self, round_: Round) -> bool:
        """Once any site is absent, waiting for the rest would not help the join."""
        return round_.awaits_all and self._reported + len(self.pending) == len(round_.parts)

    def _may_leave_stragglers(self, now: float) -> bool:
        sites = len(self._round.parts)
        elapsed = now - self._opened
        return quorum.may_leave_stragglers(self._state.rules, sites, self._reported, elapsed)

    def _close(self, round_: Round, now: float) -> None:
        for site in sorted(self.pending):
            if site in self.away:
                self._leave_away(site)
            else:
                waited = duration(now - self._opened)
                text = f"{site} had not reported when the round closed, {waited} in."
                self._leave_straggler(site, text)
        round_.move(Trigger.CLOSED)

    def _fail_for_timeout(self, round_: Round, away: set[str], origin: str) -> None:
        state = self._state
        text = (
            f"Round {round_.number} waited {duration(state.rules.quorum_timeout)} (quorum_timeout) "
            f"for {listing(sorted(away))}, and cannot be joined without them."
        )
        if reason := state.refused_joins.get(state.cursor.step or ""):
            text += f"\n{reason}"
        elif round_.awaits_all:
            text += " If the join is right without them, add require=[] to the fan-out."
        self._commands.fail(self._commands.failure(origin, "lost", text, state.cursor.step))

    def _fail_for_too_few(self, round_: Round, required: list[str]) -> None:
        absent = round_.absences()
        errors = [site for site, failure in absent.items() if failure.kind in ERRORS]
        if required:
            reason = f"Round {round_.number} requires {listing(required)}."
        else:
            reason = (
                f"Round {round_.number} needs {self._needed()} of its {len(round_.parts)} sites "
                f"(min_collaborators), and lacks {listing(absent, most=20)}."
            )
        self._fail_for_absence(absent, required or errors or list(absent), reason)

    def _fail_for_absence(self, absent: dict[str, Failure], blamed: list[str], reason: str) -> None:
        """Fail the run with the first blamed site's failure, and why the round cannot bear it."""
        cause = absent[blamed[0]]
        others = [f"  {site}: {each.summary}" for site, each in absent.items() if each is not cause]
        text = "\n".join([cause.error_traceback.rstrip(), "", reason, *others[:20]])
        self._commands.fail_for_recorded(replace(cause, error_traceback=text))

    # Counting

    def count(self, round_: Round) -> None:
        """The join has finished, so only now do the sites' states advance."""
        state = self._state
        reported: dict[str, Timing | None] = {}
        for site, part in round_.parts.items():
            if result := part.result:
                member = state.members[site]
                member.base = part.task
                member.errors_in_a_row = member.rests_until = 0
                reported[site] = Timing(part.took, result.seconds)
                self._commands.record_step(site, state.cursor.step, result.state, result.metrics)
            elif part.absent and _is_error_in(round_, part.absent):
                self._count_error(site, part.absent)
        state.joined = round_.number
        attendance = Attendance(reported, round_.absence_summaries())
        self._commands.record(RoundJoined(attendance, round=round_.number))

    def _count_error(self, site: str, error: Failure) -> None:
        member = self._state.members[site]
        member.errors_in_a_row += 1
        member.last_error = error
        rest = quorum.rounds_to_rest(self._state.rules, member.errors_in_a_row)
        member.rests_until = error.round + 1 + rest
        if rest:
            text = (
                f"{site} has failed {member.errors_in_a_row} times in a row, and is next "
                f"invited in round {member.rests_until}."
            )
            self._commands.record_notice(text, site)
