"""The commands of a site's operator. They work on its folder, whether or not the Envoy runs."""

import shutil
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from convoyfl.cli import exporting
from convoyfl.cli.output import show, show_audit, when
from convoyfl.disk.files import make_private
from convoyfl.envoy.exporting import own_results
from convoyfl.envoy.operator import ErrorRow, PendingRow, RunRow, Site
from convoyfl.node.supervisor.environment import python_for
from convoyfl.text import listing, one_line, quoted, size, table


def status(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        run, doing = site.activity()
        runs = site.runs()

    def as_text() -> str:
        headline = f"Envoy: {doing} (run {run})" if run else f"Envoy: {doing}"
        return f"{headline}\n\n{table(_RUN_HEADINGS, map(_run_row, runs))}"

    show(options, {"envoy": doing, "run": run, "runs": runs}, as_text)


_RUN_HEADINGS = ["RUN", "OWNER", "SOURCE", "STATE", "RESULTS SENT", "ATTRIBUTES SENT", "KEPT HERE"]


def _run_row(run: RunRow) -> list[object]:
    sent = listing(f"{name}: {kind}" for name, kind in run["attributes_sent"].items())
    kept = listing([*run["private_attributes_kept"], f"{run['files_kept']} files"])
    return [
        run["run"],
        run["owner"],
        _short(run["source"] or ""),
        run["state"],
        f"{run['results_sent']} ({size(run['bytes_sent'])})",
        sent or None,
        kept,
    ]


def _short(source_hash: str) -> str:
    """Enough of a source's hash to name it in a command."""
    return source_hash[:12]


def errors(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        found = site.errors(options.run)
    show(options, found, lambda: "\n\n".join(map(_error_text, found)) or "No errors.")


def _error_text(error: ErrorRow) -> str:
    where = f"run {error['run']}, round {error['round']}, step {error['step'] or '-'}"
    heading = one_line(f"{when(error['time'])}  {where}")
    return f"{heading}\n{quoted(error['text'])}"


def pending(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        found = site.pending()
    texts = (_offer_text(offer, options.dir) for offer in found)
    show(options, found, lambda: "\n\n".join(texts) or "Nothing awaits approval.")


def _offer_text(offer: PendingRow, folder: Path) -> str:
    source = _short(offer["source"])
    heading = f"Run {offer['run']}: {offer['flow']} from {offer['owner']}, source {source}"
    lines = [one_line(heading)]
    if not offer["is_waiting"]:
        lines.append("This run is not waiting for the site now.")
    lines.append(quoted(offer["text"]))
    if offer["diff"] is not None:
        lines.append("Changes from the last source that you approved:")
        lines.append(quoted(offer["diff"]))
    lines.append(f"To decide: convoy envoy approve {folder} {source}  (or reject)")
    return "\n".join(lines)


def approve(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        print(f"Approved source {site.decide(options.source, 'approved')}.")


def reject(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        print(f"Rejected source {site.decide(options.source, 'rejected')}.")


def leave(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        print(f"This site has left run {site.leave(options.run)}.")


def accept(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        site.accept(options.run)
    print(
        f"This site may go on with run {options.run} on the data that its next worker loads. "
        f"If the run has failed, its owner resumes it: convoy resume {options.run}"
    )


def export(options: Namespace) -> None:
    with closing(Site(options.dir)) as site, own_results(site, options.run) as (bundle, own, blobs):
        out = make_private(exporting.destination(options))
        if (work := site.files.work(options.run)).is_dir():
            shutil.copytree(work, out / "files", symlinks=True)
        if output := site.files.read_output(options.run):
            (out / "output.log").write_bytes(output)
        python = python_for(bundle, options.dir / "environments")
        # This is the likeliest part to fail, so it comes last and the operator has the rest.
        exporting.export_private(bundle, own, blobs, out, python)
        holding = site.journal.holding(options.run)
    print(exporting.summary(own, out))
    if holding is None:
        return
    if holding.lacks_last_state and not holding.is_deleted:
        print(
            "These are not the run's final results: the site no longer had the state of its last "
            "counted task when the run ended. If its folder is an old copy, restore the latest."
        )
    if holding.settled:
        return
    for task, state in holding.states:
        if state == own:
            print(
                f"The run has not completed. These are from the site's task in round {task.round}, "
                "whether or not a join has counted it."
            )
            break


def delete(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        is_scrubbed = site.delete(options.run)
    print(f"Deleted run {options.run} from this site.")
    if not is_scrubbed:
        print(
            "Another program is using the journal, so traces stay in its files for now. The Envoy "
            "removes them once that program is done, or at its next start."
        )


def audit(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        show_audit(options, site.journal.audit_trail())
