"""The Aggregator: decode the results, run one step, encode the checkpoint and the broadcast."""

import functools
from typing import Any

from msgspec.structs import replace

from convoyfl.codec.decoder import attribute_names
from convoyfl.codec.refusal import Refused, skipping_refused
from convoyfl.flow.aggregator_guard import AggregatorGuard
from convoyfl.flow.sides import AggregatorSide, Inputs, agreed_join
from convoyfl.flow.spec import FLSpec, blank
from convoyfl.flow.transitions import filtered_out, is_public
from convoyfl.protocol.jobs import (
    Advance,
    Cursor,
    Failed,
    FanOut,
    Setup,
    SiteInput,
    StepDone,
    site_folder,
)
from convoyfl.protocol.messages import Packed
from convoyfl.text import bounded, listing, nearest
from convoyfl.worker.pulse import Pulse
from convoyfl.worker.reporting import BadInput
from convoyfl.worker.role import Role

_GOES_TO_THE_USER = (
    " In a federation the run's owner receives the flow's attributes after every step, even those "
    "that a fan-out withholds. One whose name starts with an underscore would stay here."
)


class AggregatorRole(Role):
    """Holds the aggregator's copy of the flow from step to step."""

    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        super().__init__(setup, pulse)
        self._side = AggregatorSide(self._flow, self._own.private, pulse.enter)
        self._side.hidden = self._own.hidden
        main = setup.experiment.bundle.main
        self._guard = AggregatorGuard(self._side, [setup.experiment.type_rule], main)
        self._checkpoint_guard = AggregatorGuard(self._side, [], main, _GOES_TO_THE_USER)
        self._folder_of = functools.cache(functools.partial(site_folder, self._blob_store.folder))

    def do(self, job: Advance) -> StepDone | Failed:
        """Replies `Failed`, and runs nothing, if a join cannot do without the absent sites."""
        side = self._side
        step = None
        if job.initial:
            vars(self._flow).update(self._load(job.initial))
        updates = self._merged(job.updates)
        self._own.require_whole(updates.__contains__)
        if job.revise:
            cursor = self._revise(job.cursor, updates)
            sites = side.sites(cursor, "The resumed round")
        else:
            step = job.cursor.step or ""
            inputs = None
            if job.inputs is not None:
                step = agreed_join({each.site: each.join for each in job.inputs})
                if job.absent and (reason := self._objection(job, step)):
                    text = bounded(self._setup.experiment.bundle.with_cells(reason))
                    return Failed("exception", step, text, needs_absent_sites=True)
                states = [(each.state, self._folder_of(each.site)) for each in job.inputs]
                with self._blob_store.checking_ahead(states):
                    inputs = Inputs(map(self._input, job.inputs), job.absent)
            self._blob_store.settle()
            cursor, sites = side.step(step, inputs)
            del inputs  # so that their memory is free before the new state is encoded
        self._pulse.finish()
        fan_out = self._fan_out(cursor, sites, is_new=step is not None) if sites else None
        checkpoint, left_out = self._checkpoint()
        own = self._own.save(vars(self._flow), side.hidden)
        return StepDone(step, cursor, checkpoint, left_out, own, fan_out, side.take_metrics())

    def _objection(self, job: Advance, join: str) -> str | None:
        """Why the join must not run without the absent sites, where the flow has not said."""
        if job.cursor.require is not None:
            return None
        from convoyfl.flow.joins import advice, fan_outs, verdict  # slow to import, and seldom used
        from convoyfl.flow.joins.reading import Attendance

        site_step = job.cursor.step or ""
        private = self._side.private
        calls = fan_outs.calls_leading_to(self._flow, private, site_step)
        added = fan_outs.stated_by(calls, job.cursor.made_by)
        if added is not None:
            lacking = [site for site in job.absent if added == "all" or site in added]
            return f"The fan-out requires {listing(lacking)}." if lacking else None
        asked = [*(each.site for each in job.inputs or ()), *job.absent]
        attendance = Attendance(self._runtime.collaborators, asked, job.absent)
        doubt = verdict.doubt_about(self._flow, private, site_step, join, attendance)
        return advice.in_an_absence(join, doubt, job.absent, calls) if doubt else None

    def _merged(self, updates: list[Packed]) -> dict[str, Any]:
        """The attributes of all the updates, where later ones win.

        An update that later ones wholly replace is not loaded. Its failing to load may be the very
        reason for them.
        """
        merged: dict[str, Any] = {}
        for update in reversed(updates):
            if not merged or not merged.keys() >= set(attribute_names(update, self._blob_store)):
                merged = self._load(update) | merged
        return merged

    def _input(self, given: SiteInput) -> FLSpec:
        """A site's result as the join sees it: a flow with the attributes that it handed on."""
        try:
            attributes = self._load(given.state, self._folder_of(given.site))
        except Refused as refused:
            raise BadInput(given.site, refused) from None
        public = {name: value for name, value in attributes.items() if is_public(name)}
        flow: FLSpec = blank(self._class, self._runtime, public | {"input": given.site})
        return flow

    def _revise(self, cursor: Cursor, updates: dict[str, Any]) -> Cursor:
        """Apply a resume's `update=`. The cursor that is returned filters new attributes too."""
        attributes = vars(self._flow)
        private = self._side.private
        private.update({name: updates[name] for name in updates.keys() & private.keys()})
        updates = {
            name: value
            for name, value in updates.items()
            if name in attributes or name not in private
        }
        added = [name for name in updates if name not in attributes]
        for name in added:
            print(f"update= adds the new attribute {name!r}.{nearest(name, attributes)}")
        attributes.update(updates)
        return replace(cursor, withheld=cursor.withheld + filtered_out(added, cursor.filter))

    def _fan_out(self, cursor: Cursor, sites: list[str], is_new: bool) -> FanOut:
        """Encode the broadcast. `is_new` is False when a resume hands the same round over again."""
        self._guard.protect(self._side.private)
        required = sites if cursor.require == "all" else list(cursor.require or [])
        # The source of a resumed round may have gained a `require=` that its cursor lacks. So that
        # round is not held to all sites here, and `_objection` decides at the join.
        is_positional = cursor.step in self._setup.experiment.positional
        awaits_all = is_new and cursor.require is None and is_positional
        state = self._pack(self._side.broadcast(cursor), self._guard)
        return FanOut(sites, required, state, awaits_all)

    def _checkpoint(self) -> tuple[Packed, list[str]]:
        """The last known state. An underscore attribute that cannot travel stays at this node."""
        self._checkpoint_guard.protect(self._side.private)
        encode = functools.partial(self._pack, guard=self._checkpoint_guard)
        return skipping_refused(vars(self._flow), encode, lambda name: not is_public(name))
