"""What the Director does for users."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from convoyfl import limits
from convoyfl.core.director.state import RunState
from convoyfl.director.hub import Hub
from convoyfl.director.incoming import IncomingCall
from convoyfl.director.journal import require_sound
from convoyfl.director.members import Caller, Register
from convoyfl.director.site_calls import SiteCalls
from convoyfl.disk.files import files_under
from convoyfl.errors import AGGREGATOR, StorageError, UnknownRun
from convoyfl.node import crashpoints
from convoyfl.protocol.events import Resumed, StepKept, kinds_of
from convoyfl.protocol.messages import (
    ENDED,
    Empty,
    Experiment,
    Offer,
    Packed,
    Resumption,
    Submission,
    encode,
    files_of,
)
from convoyfl.protocol.names import check_name
from convoyfl.protocol.reports import (
    EnvoyInfo,
    FederationInfo,
    FlowState,
    OwnResults,
    Progress,
    RunQuery,
)
from convoyfl.text import bounded, listing, nearest, nearest_run
from convoyfl.transport.transfer import CHUNK, read_chunks

_LONGEST_SILENCE = 1.0  # to a watcher, so that it can tell a quiet run from a dead link
_SHORTEST_SILENCE = 0.1  # so that watching does not slow quick rounds
_RUNS_PER_PAGE = 500


class UserCalls:
    """Each public method serves the call of its name in `transport/calls.py`.

    A user may send a request again after losing the reply, so doing one twice is harmless. Other
    calls run during each `await`, so what was checked before one is checked again after it.
    """

    def __init__(self, hub: Hub, register: Register, sites: SiteCalls) -> None:
        self._hub = hub
        self._core = hub.core
        self._register = register
        self._sites = sites

    async def put_blobs(self, incoming: IncomingCall, offer: Offer) -> None:
        """Take the files of a submission or a resume, which follows in a call of its own."""
        self._hub.files.drop_abandoned_uploads()
        folder = self._hub.files.uploads(incoming.caller.name, offer.run)
        blobs = {blob.digest: blob for blob in offer.blobs}
        await self._sites.transfers.receive_from_user(incoming, folder, blobs)

    async def submit(self, incoming: IncomingCall) -> None:
        submission: Submission = await incoming.receive()
        with self._hub.files.dropping_if_refused(incoming.caller.name, submission.run):
            await self._submit(incoming.caller.name, submission)
        await incoming.send(self._hub.describe(self._own_run(incoming.caller, submission.run)))

    async def _submit(self, owner: str, submission: Submission) -> None:
        hub = self._hub
        run = submission.run
        if hub.state_of(run):
            return  # a repetition, after a lost reply
        if hub.journal.was_deleted(run):
            raise ValueError(f"Run {run} has been deleted. Submit the flow as a new run.")
        self._check(submission.experiment)
        blobs = files_of(submission.state, submission.seed)
        uploads = await hub.files.adopt_uploads(owner, run, blobs)
        if hub.state_of(run):
            return  # a repetition has overtaken this call
        hub.files.move_in(uploads, run, blobs)
        source = submission.experiment.bundle.source_hash
        hub.journal.audit(owner, "submitted", f"run {run}, source {source}")
        hub.recorder.admit(run, submission.experiment)
        self._core.submit(submission, owner, time.time(), hub.now())
        self._act_durably()
        crashpoints.reach("director.after_submit")

    async def resume(self, incoming: IncomingCall) -> None:
        request: Resumption = await incoming.receive()
        with self._hub.files.dropping_if_refused(incoming.caller.name, request.run):
            await self._resume(incoming.caller, request)
        # The event's number tells the user's process from where to show the history.
        resumes, _ = self._hub.recorder.events(request.run, 0, kinds_of(Resumed))
        await incoming.send(resumes[-1])

    async def _resume(self, caller: Caller, request: Resumption) -> None:
        hub = self._hub
        run = request.run
        if require_sound(self._own_run(caller, run)).token == request.token:
            return  # a repetition, after a lost reply
        if request.experiment:
            self._check(request.experiment)
        blobs = files_of(request.update)
        uploads = await hub.files.adopt_uploads(caller.name, run, blobs)
        await self._wait_until_tidy(run)
        state = require_sound(self._own_run(caller, run))
        if state.token == request.token:
            return  # a repetition has overtaken this call
        if caller.name != state.owner and (request.experiment or request.update):
            # Sites decide by the owner's name whose code they run.
            raise PermissionError(f"Only {state.owner} may change what run {run} does.")
        if request.seeded:
            _require_seeded(request.seeded, hub.recorder.experiment(run))
        source = (request.experiment or hub.recorder.experiment(run)).bundle.source_hash
        if state.status in ("failed", "stopped"):  # else the core refuses
            hub.files.move_in(uploads, run, blobs)
            hub.journal.audit(caller.name, "resumed", f"run {run}, source {source}")
        self._core.resume(state, request, source, hub.now())
        hub.recorder.admit(run, request.experiment)
        self._act_durably()

    async def stop(self, incoming: IncomingCall) -> None:
        hub = self._hub
        caller = incoming.caller
        state = self._own_run(caller, (await incoming.receive()).run)
        if state.status not in ENDED:
            self._core.stop(state.id, caller.name, hub.now())
            self._act_durably()
            with suppress(StorageError):  # a full disk must not keep a run from being stopped
                hub.journal.audit(caller.name, "stopped", f"run {state.id}")
        await self._wait_until_tidy(state.id)
        await incoming.send(hub.describe(state))

    async def skip(self, incoming: IncomingCall) -> None:
        query: RunQuery = await incoming.receive()
        state = self._own_run(incoming.caller, query.run)
        if query.site not in state.sites:
            raise ValueError(
                f"{query.site!r} is not in this run.{nearest(query.site, state.sites)}"
            )
        self._core.skip(state.id, query.site, incoming.caller.name, self._hub.now())
        self._act_durably()
        self._hub.journal.audit(incoming.caller.name, "skipped", f"{query.site} in run {state.id}")
        await incoming.send(self._hub.describe(state))

    async def delete(self, incoming: IncomingCall) -> None:
        hub = self._hub
        run = (await incoming.receive()).run
        self._own_run(incoming.caller, run)
        await self._wait_until_tidy(run)
        state = self._own_run(incoming.caller, run)
        if state.status not in ENDED:
            raise ValueError(f"Run {run} is {state.status}. Stop it first: convoy stop {run}")
        hub.journal.spend_reserve()  # deleting is how a full disk gets its room back
        hub.recorder.delete(state)
        hub.files.delete(run)
        self._core.deleted(state)
        hub.act()
        hub.journal.audit(incoming.caller.name, "deleted", f"run {run}")
        hub.journal.hold_reserve()
        await incoming.send(Empty())

    async def get_run(self, incoming: IncomingCall) -> None:
        await incoming.send(self._progress(incoming.caller, await incoming.receive()))

    async def watch_run(self, incoming: IncomingCall) -> None:
        """Send the run's progress again and again, with each event once, until it has ended."""
        query: RunQuery = await incoming.receive()
        while True:
            progress = self._progress(incoming.caller, query)
            seen = self._hub.recorder.commits
            await incoming.send(progress)
            if progress.events:
                query = msgspec.structs.replace(query, after=progress.events[-1].number)
            if progress.more:
                continue
            if progress.run.status in ENDED:
                return
            if self._core.find(query.run):
                await self._hub.recorder.changed(query.run, _SHORTEST_SILENCE, only_end=True)
            if self._hub.recorder.commits == seen:
                await self._hub.recorder.changed(query.run, _LONGEST_SILENCE)

    async def get_flow_state(self, incoming: IncomingCall) -> None:
        """The last known state, or with `after` the state that an event of kind "step" names."""
        hub = self._hub
        query: RunQuery = await incoming.receive()
        state = require_sound(self._own_run(incoming.caller, query.run))
        packed = state.checkpoint
        folder = aggregators = hub.files.blobs(state.id)
        if query.after:
            origin, packed = self._kept_step(state.id, query.after)
            if origin != AGGREGATOR:
                folder = hub.files.blobs(state.id, origin)
        main, modules = hub.recorder.bundle_names(state.id)
        header = FlowState(hub.describe(state), packed, main, modules, state.left_out)
        # What a site handed back unchanged lies only in the aggregator's folder.
        files = [
            ((folder if folder.has(blob) else aggregators).path / digest, blob.size)
            for digest, blob in files_of(packed).items()
        ]
        await self._send_files(incoming, header, state.id, files)

    def _kept_step(self, run: str, number: int) -> tuple[str | None, Packed]:
        """Where the step with this event's number ran, and the state that it handed on."""
        steps, _ = self._hub.recorder.events(run, number - 1, kinds_of(StepKept))
        step = steps[0] if steps else None
        if not isinstance(step, StepKept) or step.number != number or step.state is None:
            raise ValueError(f"Run {run} has kept no such step.")
        return step.site, step.state.packed()

    async def get_results(self, incoming: IncomingCall) -> None:
        """The aggregator's changed private attributes and, after the end, the files it wrote."""
        hub = self._hub
        state = require_sound(self._own_run(incoming.caller, (await incoming.receive()).run))
        own = state.own if state.own and state.own.changed else None
        blobs = own.private_blobs() if own else {}
        work = hub.files.work(state.id)
        written = await asyncio.to_thread(files_under, work) if state.status in ENDED else []
        files = [(hub.files.blobs(state.id).path / d, blob.size) for d, blob in blobs.items()]
        files += [(work / name, size) for name, size in written]
        header = OwnResults(hub.recorder.experiment(state.id).bundle, own, written)
        await self._send_files(incoming, header, state.id, files)

    async def list_runs(self, incoming: IncomingCall) -> None:
        """In pages, ending with an empty one."""
        await incoming.receive()
        hub = self._hub
        caller = incoming.caller
        hub.commit()
        runs = []
        for run, summary in hub.journal.summaries(_only_owner(caller)).items():
            if summary and run not in hub.recorder.unsaved:
                runs.append(summary)
            else:
                runs.append(hub.describe(self._own_run(caller, run)))
        for start in range(0, len(runs), _RUNS_PER_PAGE):
            await incoming.send(runs[start : start + _RUNS_PER_PAGE])
        await incoming.send([])

    async def get_federation(self, incoming: IncomingCall) -> None:
        await incoming.receive()
        hub = self._hub
        statuses = [run.state.status for run in self._core.active.values()]
        running = hub.aggregators.is_busy or "running" in statuses
        envoys = [self._envoy(site, incoming.caller) for site in self._register.sites()]
        await incoming.send(FederationInfo("running" if running else "waiting", envoys))

    def _envoy(self, site: str, caller: Caller) -> EnvoyInfo:
        presence = self._core.presence.get(site)
        if presence is None or not presence.ever_heard:
            return EnvoyInfo(site, "offline", last_heard=None, version="", run=None, load=None)
        run = self._core.run_of(site)
        is_working = presence.busy or self._core.task_of(site) is not None
        return EnvoyInfo(
            site,
            ("running" if is_working else "waiting") if presence.is_up else "offline",
            last_heard=self._hub.now() - presence.heard,
            version=self._sites.versions.get(site, ""),
            run=run.state.id if run and _may_see(caller, run.state) else None,
            load=self._sites.loads.get(site) if presence.is_up else None,
        )

    async def _send_files(
        self, incoming: IncomingCall, header: object, run: str, files: list[tuple[Path, int]]
    ) -> None:
        # Pinned, or the next round could sweep them away under a slow download.
        with self._hub.files.blobs(run).pinned({path.name for path, _ in files}):
            await incoming.send(header)
            async for data in read_chunks([(path, 0, size) for path, size in files], CHUNK):
                await incoming.send_bytes(data)
        if not self._core.find(run):
            self._hub.files.forget(run)

    def _progress(self, caller: Caller, query: RunQuery) -> Progress:
        state = self._own_run(caller, query.run)
        if query.kinds == []:
            return Progress(self._hub.describe(state), [], more=False)
        kinds = query.kinds and query.kinds[:50]  # each becomes a parameter of an SQL query
        events, more = self._hub.recorder.events(state.id, query.after, kinds)
        return Progress(self._hub.describe(state), events, more)

    def _own_run(self, caller: Caller, run: str) -> RunState:
        """Raises unless the run exists, and the caller owns it or is an administrator."""
        self._hub.commit()  # users are shown only what a crash cannot take back
        state = self._hub.state_of(run)
        if state is None:
            known = self._hub.journal.run_ids(_only_owner(caller))
            run = bounded(run, 200)
            hint = nearest_run(run, known) or " `convoy runs` lists them."
            raise UnknownRun(f"There is no run {run!r}.{hint}")
        if not _may_see(caller, state):
            raise PermissionError(f"Run {run} belongs to another user.")
        return state

    def _check(self, experiment: Experiment) -> None:
        """Raises ValueError for an experiment that could never run here."""
        if len(encode(experiment.bundle)) > limits.SOURCE_BYTES:
            raise ValueError("The flow's source is over the limit of 16 MiB.")
        if len(set(experiment.sites)) != len(experiment.sites):
            raise ValueError("The list of collaborators names a site twice.")
        enrolled = self._register.sites()
        # Without invitations a site is known only once it has connected, which may be later.
        for site in sorted(set(experiment.sites) - set(enrolled)):
            check_name(site, "A site's name")
            if self._register.home:
                raise ValueError(
                    f"No site named {site!r} is enrolled.{nearest(site, enrolled)} The sites are: "
                    f"{listing(enrolled, most=20) or 'none yet'}."
                )

    def _act_durably(self) -> None:
        self._hub.act()
        self._hub.commit()

    async def _wait_until_tidy(self, run: str) -> None:
        """Wait until an ended run's Aggregator is gone and its folder is tidy."""
        if not self._core.find(run):
            await self._hub.aggregators.wait_until_gone(run)


def _only_owner(caller: Caller) -> str | None:
    """Whose runs the caller may see, or None for everybody's."""
    return None if caller.role == "admin" else caller.name


def _may_see(caller: Caller, state: RunState) -> bool:
    return _only_owner(caller) in (None, state.owner)


def _require_seeded(names: list[str], stored: Experiment) -> None:
    """Refuse a resume whose site steps name an underscore attribute that the sites never got.

    Such a step would go without the value, or silently use its class's default.
    """
    if stored.underscored is not None and (new := sorted(set(names) - set(stored.underscored))):
        raise ValueError(
            f"A site step now names {listing(new)}, but sites get underscore attributes only when "
            "a run starts. Use a name without the underscore, and set it with update=."
        )
