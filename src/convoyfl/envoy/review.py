"""Whether this site takes part in a run, by its settings and its operator's decisions."""

from convoyfl.envoy.journal import Journal
from convoyfl.messages import Bundle, Invitation, Stance
from convoyfl.settings import EnvoySettings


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
        journal.audit(owner, "submitted", f"run {run}, source {source}")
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
