"""Whether this site takes part in a run, by its settings and its operator's decisions."""

import asyncio
from collections.abc import Callable

from convoyfl import background
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.link import Link
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.messages import Bundle, Experiment, Invitation, Output, Stance
from convoyfl.settings import EnvoySettings
from convoyfl.supervisor import environment
from convoyfl.supervisor.process import supervision_failure


class Reviewer:
    """Fetches an invitation's experiment, judges it, and prepares its packages."""

    def __init__(
        self, plan: EnvoyPlan, journal: Journal, link: Link, decided: Callable[[Stance], None]
    ) -> None:
        self.experiment: Experiment | None = None
        self.python = ""  # the interpreter that has the experiment's packages
        self.task: asyncio.Future[None] | None = None
        self._plan = plan
        self._journal = journal
        self._link = link
        self._decided = decided

    def start(self, invitation: Invitation, is_taking_part: bool = False) -> None:
        if self.task:
            self.task.cancel()
        self.task = background.start(self._decide(invitation, is_taking_part))

    def forget(self) -> None:
        self.experiment = None
        if self.task:
            self.task.cancel()

    async def _decide(self, invitation: Invitation, is_taking_part: bool) -> None:
        site, settings = self._plan.identity.name, self._plan.settings
        try:
            self.experiment = self.experiment or await self._link.get_experiment(invitation)
            stance = judge(invitation, self.experiment.bundle, site, settings, self._journal)
            if stance.answer == "willing":
                if is_taking_part:
                    return
                stance = await self._prepare(invitation, self.experiment.bundle)
        except Exception as error:
            stance = Stance(invitation, "refused", supervision_failure(error).text)
        self._decided(stance)

    async def _prepare(self, invitation: Invitation, bundle: Bundle) -> Stance:
        plan = self._plan
        found = await environment.prepare(
            bundle,
            plan.identity.name,
            plan.settings.install_requirements,
            plan.folder / "environments",
            lambda: self._decided(Stance(invitation, "deciding", "installing packages")),
        )
        self.python = found.python
        for notice in found.notices:
            self._link.send(Output(invitation.run, "notice", notice))
        return Stance(invitation, "willing", found.problem)


def judge(
    invitation: Invitation, bundle: Bundle, site: str, settings: EnvoySettings, journal: Journal
) -> Stance:
    run, owner, source = invitation.run, invitation.owner, bundle.source_hash
    if settings.users is not None and owner not in settings.users:
        journal.audit(owner, "was refused", f"run {run}, as not in `users`")
        reason = (
            f"{site} does not accept runs from {owner}. Its operator can add that name to `users`."
        )
        return Stance(invitation, "refused", reason)
    if journal.source_of(run) != source:
        journal.add_request(run, owner, bundle)
    verdict = journal.verdict(source)
    if journal.has_left(run):
        return Stance(invitation, "refused", f"The operator of {site} withdrew it from this run.")
    if verdict == "rejected":
        return Stance(
            invitation, "refused", f"The operator of {site} rejected source {source[:12]}."
        )
    if settings.approval == "manual" and verdict != "approved":
        journal.set_verdict(source, "pending")
        reason = f"awaiting its operator's approval of source {source[:12]}"
        return Stance(invitation, "deciding", reason)
    return Stance(invitation, "willing")
