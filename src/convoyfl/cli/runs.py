"""The commands of a user."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import msgspec

from convoyfl.cli import exporting
from convoyfl.cli.output import show, when
from convoyfl.cli.parser import usage_error
from convoyfl.client.calls import SILENCE, Client, user_identity
from convoyfl.client.progress import event_line, output_lines
from convoyfl.client.remote_run import RemoteRun
from convoyfl.disk.files import make_private
from convoyfl.errors import ConvoyError, Failure
from convoyfl.protocol.events import Event, Printed, StepKept
from convoyfl.protocol.messages import ENDED
from convoyfl.protocol.reports import OwnResults, RunInfo, RunQuery
from convoyfl.text import listing, one_line, quoted, table
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection, Stream

# How much of a large run `convoy status` shows.
_MOST_SITES = 20
_MOST_FAILURES = 10


def client_of(options: Namespace) -> Client:
    """A client for the user that --identity or the environment names."""
    try:
        return Client(user_identity(options.identity))
    except ValueError as error:
        usage_error(options, str(error))


def envoys(options: Namespace) -> None:
    info = client_of(options).federation()
    show(options, info.envoys, info.table)


def runs(options: Namespace) -> None:
    found = client_of(options).runs()
    headings = ["RUN", "FLOW", "OWNER", "STATUS", "ROUNDS", "SUBMITTED"]
    rows = (
        (run.id, run.flow, run.owner, run.status, run.round, when(run.submitted)) for run in found
    )
    show(options, found, lambda: table(headings, rows))


def status(options: Namespace) -> None:
    run = RemoteRun(options.run, client_of(options))
    info = run.info()
    failures = run.failures
    data = msgspec.structs.asdict(info) | {"failures": failures}
    show(options, data, lambda: _status_text(info, failures))


def _status_text(info: RunInfo, failures: list[Failure]) -> str:
    lines = [_headline(info), f"sites: {listing(info.sites, _MOST_SITES)}"]
    if info.open_round:
        reported = listing(info.reported, _MOST_SITES) or "none yet"
        lines.append(f"round {info.open_round}: reported: {reported}")
        for site, why in list(info.absent.items())[:_MOST_SITES]:
            lines.append(f"absent: {site} ({why})")
    lines += [wait.sentence for wait in info.waits]
    if len(failures) > _MOST_FAILURES:
        lines.append(f"{len(failures)} failures, of which the last {_MOST_FAILURES}:")
    for failure in failures[-_MOST_FAILURES:]:
        lines.append(f"failure: round {failure.round}, {failure.origin}: {failure.summary}")
    lines = [one_line(line) for line in lines]
    if info.failure:
        lines += ["", f"Origin: [{info.failure.origin}]", quoted(info.failure.error_traceback)]
    return "\n".join(lines)


def logs(options: Namespace) -> None:
    run = RemoteRun(options.run, client_of(options))
    run.info()  # so that following a wrong id, or a Director that is away, fails at once
    events = run.events() if options.follow else run.history()
    for event in events:
        if not isinstance(event, StepKept):
            show(options, event, partial(_log_entry, event))


def _log_entry(event: Event) -> str:
    time = when(event.time)
    if isinstance(event, Printed):
        return "\n".join(f"{time}  > {line}" for line in output_lines(event).split("\n"))
    entry = f"{time}  {event_line(event)}"
    # An error of one line is already in the entry.
    if event.failure and "\n" in event.failure.error_traceback:
        entry += f"\n{quoted(event.failure.error_traceback)}"
    return entry


def stop(options: Namespace) -> None:
    _show_run(options, client_of(options).stop(options.run))


def skip(options: Namespace) -> None:
    _show_run(options, client_of(options).skip(options.run, options.site))


def resume(options: Namespace) -> None:
    client = client_of(options)
    client.resume(options.run, options.redo)
    _show_run(options, client.info(options.run))


def delete(options: Namespace) -> None:
    client_of(options).ask(calls.DELETE, RunQuery(options.run))
    show(options, {"id": options.run, "deleted": True}, lambda: f"Deleted run {options.run}.")


def export(options: Namespace) -> None:
    from convoyfl.client.fetching import receive_blobs  # here, as it brings NumPy with it

    client = client_of(options)
    info = client.info(options.run)
    owner = info.owner
    has_ended = info.status in ENDED
    is_trusted = options.trust_source or owner == client.identity.name
    out = exporting.destination(options)
    with tempfile.TemporaryDirectory(prefix="convoy-") as blobs:

        async def download(connection: Connection) -> OwnResults:
            async with connection.open(calls.GET_RESULTS) as stream:
                await stream.send(RunQuery(options.run))
                header: OwnResults = await stream.receive(SILENCE)
                if header.own and not is_trusted:
                    raise ConvoyError(
                        f"Run {options.run} is {owner}'s, and reading its private attributes would "
                        f"run {owner}'s code here, with your rights. Ask {owner} to export it, or "
                        "give --trust-source."
                    )
                make_private(out)
                private_blobs = header.own.private_blobs() if header.own else {}
                await receive_blobs(stream, private_blobs, Path(blobs))
                await _receive_files(stream, header.files, out / "files")
                return header

        results = client.do(download)
        exporting.export_private(results.bundle, results.own, Path(blobs), out)
    show(options, {"out": str(out)}, lambda: exporting.summary(results.own, out, has_ended))


async def _receive_files(stream: Stream, files: list[tuple[str, int]], folder: Path) -> None:
    """Write the files that come next on the stream, of which `files` has each path and size."""
    for name, size in files:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ConvoyError(f"The path {name!r} leads outside the export.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while file.tell() < size:
                file.write(await stream.receive_bytes(SILENCE))


def _headline(info: RunInfo) -> str:
    return f"Run {info.id} ({info.flow}, {info.owner}) is {info.status} at round {info.round}."


def _show_run(options: Namespace, info: RunInfo) -> None:
    show(options, info, lambda: one_line(_headline(info)))
