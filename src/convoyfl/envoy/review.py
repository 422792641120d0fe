"""Whether this site takes part in a run, by its settings and its operator's decisions."""

import asyncio
from collections.abc import Callable

from convoyfl.envoy.bulk import BulkLink
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.link import Link
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.node import background
from convoyfl.node.settings import EnvoySettings
from convoyfl.node.supervisor import environment
from convoyfl.node.supervisor.process import supervision_failure
from convoyfl.protocol.messages import Assignment, Bundle, Consent, Experiment, Output


class Reviewer:
    """Fetches an assignment's experiment, judges it, and prepares its packages.

    The answer goes to `decided`. If packages must be installed, a "deciding" comes before it. Any
    error on the way makes the answer a refusal.
    """

    def __init__(
        self,
        plan: EnvoyPlan,
        journal: Journal,
        link: Link,
        bulk: BulkLink,
        decided: Callable[[Consent], None],
    ) -> None:
        self.experiment: Experiment | None = None
        self.python = environment.Environment()  # the one that has the experiment's packages
        self._plan = plan
        self._journal = journal
        self._link = link
        self._bulk = bulk
        self._decided = decided
        self._review: asyncio.Future[None] | None = None

    def start(self, assignment: Assignment, is_taking_part: bool = False) -> None:
        """Judge anew. A site that `is_taking_part` gets an answer only if it must stop."""
        self._cancel()
        self._review = background.start(self._decide(assignment, is_taking_part))

    def forget(self) -> None:
        """Give up the review, and fetch the experiment anew for the next."""
        self.experiment = None
        self._cancel()

    async def close(self) -> None:
        if self._review:
            self._review.cancel()
            await asyncio.wait([self._review])

    def _cancel(self) -> None:
        if self._review:
            self._review.cancel()

    async def _decide(self, assignment: Assignment, is_taking_part: bool) -> None:
        site = self._plan.identity.name
        try:
            if self.experiment is None:
                self.experiment = await self._bulk.get_experiment(assignment)
            bundle = self.experiment.bundle
            consent = judge(assignment, bundle, site, self._plan.settings, self._journal)
            if consent.answer == "willing":
                if is_taking_part:
                    return
                consent = await self._prepare(assignment, self.experiment)
        except Exception as error:
            consent = Consent(assignment, "refused", supervision_failure(error).text)
        self._decided(consent)

    async def _prepare(self, assignment: Assignment, experiment: Experiment) -> Consent:
        """Find or install the packages. If they are lacking, the consent's reason says so."""
        plan = self._plan
        found = await environment.prepare(
            experiment.bundle,
            plan.identity.name,
            plan.settings.install_requirements,
            plan.folder / "environments",
            lambda: self._decided(Consent(assignment, "deciding", "installing packages")),
            sent_with=experiment.versions,
        )
        self.python = found
        for notice in found.notices:
            self._link.send(Output(assignment.run, "notice", notice))
        return Consent(assignment, "willing", found.problem)


def judge(
    assignment: Assignment, bundle: Bundle, site: str, settings: EnvoySettings, journal: Journal
) -> Consent:
    """The site's answer as things stand. The journal gets what the operator needs to change it."""
    run = assignment.run
    owner = assignment.owner
    source = bundle.source_hash
    if settings.users is not None and owner not in settings.users:
        journal.audit(owner, "was refused", f"run {run}, as not in `users`")
        reason = (
            f"{site} does not accept runs from {owner}. Its operator can add that name to `users`."
        )
        return Consent(assignment, "refused", reason)
    if journal.source_of(run) != source:
        journal.add_request(run, owner, bundle)
    verdict = journal.verdict(source)
    if journal.has_left(run):
        return Consent(assignment, "refused", f"The operator of {site} withdrew it from this run.")
    if verdict == "rejected":
        return Consent(
            assignment, "refused", f"The operator of {site} rejected source {source[:12]}."
        )
    if settings.approval == "manual" and verdict != "approved":
        journal.set_verdict(source, "pending")
        reason = f"awaiting its operator's approval of source {source[:12]}"
        return Consent(assignment, "deciding", reason)
    return Consent(assignment, "willing")
