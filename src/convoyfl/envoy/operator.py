"""What a site's operator can see and decide. It works on the folder, with or without its Envoy."""

import difflib
from pathlib import Path
from typing import Any

from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.journal import Journal
from convoyfl.errors import ConvoyError
from convoyfl.messages import Bundle
from convoyfl.store.folder import files_under, is_running, operator_name, ring
from convoyfl.text import nearest_run
from convoyfl.transport.identity import AUTHORITY_KEY, CARD, Identity


class Site:
    def __init__(self, folder: Path) -> None:
        if not (folder / "journal.sqlite").exists() and not (folder / CARD).exists():
            raise ConvoyError(f"{folder} is not an Envoy's folder. `convoy join` makes one.")
        if (folder / AUTHORITY_KEY).exists():
            raise ConvoyError(f"{folder} belongs to a Director, not to an Envoy.")
        if not (folder / "journal.sqlite").exists() and Identity.load(folder).role != "envoy":
            raise ConvoyError(f"{folder} belongs to a user, not to an Envoy.")
        self.files = SiteFiles(folder)
        self.journal = Journal(folder)
        self.folder = folder

    def close(self) -> None:
        self.journal.close()

    def activity(self) -> tuple[str | None, str]:
        row = self.journal.execute("SELECT run, doing FROM activity").fetchone()
        return row if row and is_running(self.folder) else (None, "not running")

    def runs(self) -> list[dict[str, Any]]:
        current = self.activity()[0]
        return [
            {
                "run": holding.run,
                "owner": holding.owner,
                "source": self.journal.source_of(holding.run),
                "state": "running"
                if holding.run == current
                else "over"
                if holding.settled
                else "resumable",
                "results_sent": holding.results_sent,
                "bytes_sent": holding.bytes_sent,
                "attributes_sent": holding.attributes_sent,
                "private_attributes_kept": holding.states[-1][1].changed if holding.states else [],
                "files_kept": len(files_under(self.files.work(holding.run))),
            }
            for holding in self.journal.holdings(settled_too=True)
        ]

    def errors(self, run: str | None) -> list[dict[str, Any]]:
        query = "SELECT * FROM errors WHERE run = coalesce(?, run)"
        rows = self.journal.execute(query, (run,)).fetchall()
        if run is not None and not rows:
            self.require(run)
        return [
            dict(zip(("time", "run", "round", "step", "text"), row, strict=True)) for row in rows
        ]

    def pending(self) -> list[dict[str, Any]]:
        """Each source that awaits a decision, in full and as changed from the last approved."""
        query = "SELECT hash FROM sources WHERE verdict = 'approved' ORDER BY decided DESC LIMIT 1"
        approved = self.journal.execute(query).fetchone()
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
            query = "SELECT hash FROM sources WHERE substr(hash, 1, ?) = ?"
            sources = {
                source for (source,) in self.journal.execute(query, (max(len(which), 6), which))
            }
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
            self.journal.execute("UPDATE requests SET withdrawn = 1 WHERE run = ?", (run,))
            self.journal.audit(operator_name(), "left", f"run {run}")
        ring(self.folder)
        return run

    def delete(self, run: str) -> None:
        self.require(run)
        if run == self.activity()[0] and not self.journal.has_left(run):
            raise ConvoyError(
                f"Run {run} is going on here. First: convoy envoy leave {self.folder} {run}"
            )
        with self.journal.transaction():
            self.journal.execute("DELETE FROM holdings WHERE run = ?", (run,))
            self.journal.execute("DELETE FROM errors WHERE run = ?", (run,))
            self.journal.audit(operator_name(), "deleted", f"run {run}")
        self.journal.scrub()
        self.files.delete(run)
        ring(self.folder)

    def _may_have_been_replaced(self, which: str | None) -> bool:
        if which is not None:
            return self.journal.times_offered(which) > 1
        query = "SELECT count(*) > 1 FROM sources WHERE verdict = 'pending'"
        return bool(self.journal.execute(query).fetchone()[0])

    def _awaiting(self) -> list[tuple[str, str, str]]:
        """One run for each pending source: that which waits now, or else the latest."""
        rows = self.journal.execute(
            "SELECT run, owner, source FROM requests JOIN sources ON source = hash "
            "WHERE verdict = 'pending' AND NOT withdrawn ORDER BY run IS ?, time",
            (self.activity()[0],),
        )
        return list({source: (run, owner, source) for run, owner, source in rows}.values())

    def require(self, run: str) -> str:
        source = self.journal.source_of(run)
        if source is None:
            runs = [each for (each,) in self.journal.execute("SELECT run FROM requests")]
            hint = nearest_run(run, runs) or f" `convoy envoy status {self.folder}` lists them."
            raise ConvoyError(f"This site has had no run {run!r}.{hint}")
        return source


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
