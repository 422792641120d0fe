"""What a site's operator can see and decide. It works on the folder, with or without its Envoy."""

import difflib
from pathlib import Path
from typing import Any

import msgspec

from convoyfl.core.envoy.holding import Holding
from convoyfl.disk.files import files_under
from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.journal import Journal
from convoyfl.envoy.records import ACTIVITY, REQUESTS, SOURCES
from convoyfl.errors import ConvoyError
from convoyfl.node.folder import is_running, operator_name, ring
from convoyfl.node.journal import sqlite, witness
from convoyfl.protocol.messages import Bundle
from convoyfl.text import nearest_run
from convoyfl.transport.identity import AUTHORITY_KEY, CARD, Identity


class Site:
    def __init__(self, folder: Path) -> None:
        has_run = any((folder / name).exists() for name in (sqlite.FILE, witness.NAME))
        if not has_run and not (folder / CARD).exists():
            raise ConvoyError(f"{folder} is not an Envoy's folder. `convoy join` makes one.")
        if (folder / AUTHORITY_KEY).exists():
            raise ConvoyError(f"{folder} belongs to a Director, not to an Envoy.")
        if not has_run and Identity.load(folder).role != "envoy":
            raise ConvoyError(f"{folder} belongs to a user, not to an Envoy.")
        self.files = SiteFiles(folder)
        self.journal = Journal(folder)
        self.folder = folder

    def close(self) -> None:
        self.journal.close()

    def activity(self) -> tuple[str | None, str]:
        found = self.journal.get(ACTIVITY, 1) if is_running(self.folder) else None
        return (found.run, found.doing) if found else (None, "not running")

    def runs(self) -> list[dict[str, Any]]:
        current = self.activity()[0]
        return [
            {
                "run": holding.run,
                "owner": holding.owner,
                "source": self.journal.source_of(holding.run),
                "state": "running" if holding.run == current else _state_of(holding),
                "results_sent": holding.results_sent,
                "bytes_sent": holding.bytes_sent,
                "attributes_sent": holding.attributes_sent,
                "private_attributes_kept": holding.states[-1][1].changed if holding.states else [],
                "files_kept": len(files_under(self.files.work(holding.run))),
            }
            for holding in self.journal.holdings()
            if not holding.is_deleted
        ]

    def errors(self, run: str | None) -> list[dict[str, Any]]:
        errors = [each for each in self.journal.errors() if run in (None, each.run)]
        if run is not None and not errors:
            self.require(run)
        return [msgspec.structs.asdict(each) for each in errors]

    def pending(self) -> list[dict[str, Any]]:
        """Each source that awaits a decision, in full and as changed from the last approved."""
        approved = self.journal.sources_that_are("approved")[-1:]
        before = _as_text(self.journal.bundle(approved[0])).splitlines() if approved else None
        found = []
        for run, owner, source in self._awaiting():
            bundle = self.journal.bundle(source)
            text, diff = _as_text(bundle), None
            if before is not None:
                lines = difflib.unified_diff(
                    before, text.splitlines(), approved[0][:12], source[:12], lineterm=""
                )
                diff = "\n".join(lines)
            found.append(
                {
                    "run": run,
                    "is_waiting": run == self.activity()[0],
                    "owner": owner,
                    "flow": bundle.flow_class,
                    "source": source,
                    "text": text,
                    "diff": diff,
                }
            )
        return found

    def decide(self, which: str | None, verdict: str) -> str:
        """`which` is a run's id or the start of a hash. None means the one that waits."""
        if which is None:
            sources = {source for *_, source in self._awaiting()}
        else:
            known = (source for source, _ in self.journal.scan(SOURCES))
            sources = {each for each in known if len(which) >= 6 and each.startswith(which)}
            sources |= set(filter(None, [self.journal.source_of(which)]))
        if len(sources) != 1:
            raise ConvoyError(
                f"{len(sources) or 'No'} sources match. Name one by the hash that "
                f"`convoy envoy pending {self.folder}` shows."
            )
        (source,) = sources
        if verdict == "approved" and self._may_have_been_replaced(which):
            raise ConvoyError(
                "More than one source has been offered, and this may not be the one that you read. "
                f"Name it by the hash that `convoy envoy pending {self.folder}` shows."
            )
        with self.journal.transaction():
            self.journal.set_verdict(source, verdict)
            self.journal.audit(operator_name(), verdict, f"source {source}")
        ring(self.folder)
        return source

    def leave(self, run: str | None) -> str:
        run = run or self.activity()[0]
        if run is None:
            raise ConvoyError("This site is in no run now. Name the run to leave.")
        self.require(run)
        with self.journal.transaction():
            self.journal.withdraw(run)
            self.journal.audit(operator_name(), "left", f"run {run}")
        ring(self.folder)
        return run

    def accept(self, run: str) -> None:
        """Let the run go on from the states that the site holds, with the data as it is now."""
        self.require(run)
        holding = self.journal.sound_holding(run)
        if holding and holding.settled:
            raise ConvoyError(f"Run {run} is over, so there is nothing to accept.")
        self.journal.accept_new_data(run, [own for _, own in holding.states] if holding else [])
        ring(self.folder)

    def delete(self, run: str) -> bool:
        """Returns whether the run's content has also gone from the journal's files by now."""
        self.require(run)
        if run == self.activity()[0] and not self.journal.has_left(run):
            raise ConvoyError(
                f"Run {run} is going on here. First: convoy envoy leave {self.folder} {run}"
            )
        with self.journal.transaction():
            self.journal.delete_run(run)
            self.journal.audit(operator_name(), "deleted", f"run {run}")
        is_scrubbed = self.journal.scrub()
        self.files.delete(run)
        ring(self.folder)
        return is_scrubbed

    def _may_have_been_replaced(self, which: str | None) -> bool:
        if which is not None:
            return self.journal.times_offered(which) > 1
        return len(self.journal.sources_that_are("pending")) > 1

    def _awaiting(self) -> list[tuple[str, str, str]]:
        """One run for each pending source: that which waits now, or else the latest."""
        current = self.activity()[0]
        pending = self.journal.sources_that_are("pending")
        requests = sorted(
            self.journal.all(REQUESTS).items(), key=lambda each: (each[0] == current, each[1].time)
        )
        by_source = {
            request.source: (run, request.owner, request.source)
            for run, request in requests
            if request.source in pending and not request.withdrawn
        }
        return list(by_source.values())

    def require(self, run: str) -> str:
        source = self.journal.source_of(run)
        if source is None:
            runs = list(self.journal.all(REQUESTS))
            hint = nearest_run(run, runs) or f" `convoy envoy status {self.folder}` lists them."
            raise ConvoyError(f"This site has had no run {run!r}.{hint}")
        return source


def _state_of(holding: Holding) -> str:
    if holding.is_damaged:
        return "damaged"
    if holding.lacks_last_state and holding.states:
        return "over, outdated"
    return "over" if holding.settled else "resumable"


def _as_text(bundle: Bundle) -> str:
    """All of a bundle that will be executed or installed."""
    parts = [f"# flow: {bundle.main}.{bundle.flow_class}"]
    wanted = [*bundle.requirements, *filter(None, bundle.needs.values())]
    parts += [f"# requires: {requirement!r}" for requirement in wanted]
    parts += [f"# imports: {', '.join(bundle.imports)}"] if bundle.imports else []
    parts += [f"# its state may call: {name!r}" for name in bundle.trusted_types]
    for module in bundle.modules:
        parts += ["", f"# ===== module {module.name} =====", module.source.rstrip()]
    if bundle.values:
        parts += ["", "# ===== set from outside the top level ====="]
        parts += [f"{name.replace(':', '.')} = {text}" for name, text in bundle.values.items()]
    return "\n".join(parts)
