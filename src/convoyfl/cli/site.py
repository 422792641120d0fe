"""The commands of a site's operator."""

import shutil
from argparse import Namespace
from contextlib import closing

from convoyfl.cli import exporting
from convoyfl.cli.output import show, show_audit, when
from convoyfl.disk.files import make_private
from convoyfl.envoy.operator import Site
from convoyfl.envoy.results import own_results
from convoyfl.node.supervisor.environment import python_for
from convoyfl.text import listing, one_line, quoted, size, table


def status(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        (run, doing), runs = site.activity(), site.runs()

    def as_text() -> str:
        rows = (
            (
                *(each["run"], each["owner"], (each["source"] or "")[:12], each["state"]),
                f"{each['results_sent']} ({size(each['bytes_sent'])})",
                listing(f"{name}: {kind}" for name, kind in each["attributes_sent"].items())
                or None,
                listing([*each["private_attributes_kept"], f"{each['files_kept']} files"]),
            )
            for each in runs
        )
        headings = [
            "RUN",
            "OWNER",
            "SOURCE",
            "STATE",
            "RESULTS SENT",
            "ATTRIBUTES SENT",
            "KEPT HERE",
        ]
        return f"Envoy: {doing}{f' (run {run})' if run else ''}\n\n{table(headings, rows)}"

    show(options, {"envoy": doing, "run": run, "runs": runs}, as_text)


def errors(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        found = site.errors(options.run)
    blocks = (
        one_line(f"{when(e['time'])}  run {e['run']}, round {e['round']}, step {e['step'] or '-'}")
        + f"\n{quoted(e['text'])}"
        for e in found
    )
    show(options, found, lambda: "\n\n".join(blocks) or "No errors.")


def pending(options: Namespace) -> None:
    with closing(Site(options.dir)) as site:
        found = site.pending()

    def as_text() -> str:
        lines = []
        for each in found:
            short = each["source"][:12]
            lines += [
                one_line(f"Run {each['run']}: {each['flow']} from {each['owner']}, source {short}")
            ]
            if not each["is_waiting"]:
                lines += ["This run is not waiting for the site now."]
            lines += [quoted(each["text"])]
            if each["diff"] is not None:
                lines += ["Changes from the last source that you approved:", quoted(each["diff"])]
            lines += [f"To decide: convoy envoy approve {options.dir} {short}  (or reject)", ""]
        return "\n".join(lines).rstrip() or "Nothing awaits approval."

    show(options, found, as_text)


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
        exporting.export_private(bundle, own, blobs, out, python)  # last: the likeliest to fail
        holding = site.journal.holding(options.run)
    print(exporting.summary(own, out))
    if holding and holding.lacks_last_state and not holding.is_deleted:
        print(
            "These are not the run's final results: the site no longer had the state of its last "
            "counted task when the run ended. If its folder is an old copy, restore the latest."
        )
    for task, state in holding.states if holding and not holding.settled else ():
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
