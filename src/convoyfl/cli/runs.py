"""The commands of a user."""

import secrets
import tempfile
from argparse import Namespace
from pathlib import Path

import msgspec

from convoyfl.cli import exporting
from convoyfl.cli.output import show, when
from convoyfl.client.calls import SILENCE, Client, user_identity
from convoyfl.client.progress import event_line, output_lines
from convoyfl.client.remote_run import RemoteRun
from convoyfl.disk.files import make_private
from convoyfl.errors import ConvoyError
from convoyfl.protocol.messages import ENDED, Empty, Resumption
from convoyfl.protocol.reports import Event, OwnResults, RunInfo, RunQuery
from convoyfl.text import listing, one_line, quoted, table
from convoyfl.transport import calls
from convoyfl.transport.connection import Connection


def client_of(options: Namespace) -> Client:
    try:
        return Client(user_identity(options.identity))
    except ValueError as error:
        raise options.usage_error(str(error)) from None


def envoys(options: Namespace) -> None:
    info = client_of(options).ask(calls.GET_FEDERATION, Empty())
    show(options, info.envoys, info.table)


def runs(options: Namespace) -> None:
    found = client_of(options).runs()
    rows = ((r.id, r.flow, r.owner, r.status, r.round, when(r.submitted)) for r in found)
    show(
        options,
        found,
        lambda: table(["RUN", "FLOW", "OWNER", "STATUS", "ROUNDS", "SUBMITTED"], rows),
    )


def status(options: Namespace) -> None:
    run = RemoteRun(options.run, client_of(options))
    info, failures = run.info(), run.failures

    def as_text() -> str:
        lines = [_headline(info), f"sites: {listing(info.sites, most=20)}"]
        if info.open_round:
            lines += [
                f"round {info.open_round}: reported: {listing(info.reported, 20) or 'none yet'}"
            ]
            lines += [f"absent: {site} ({why})" for site, why in list(info.absent.items())[:20]]
        lines += [wait.sentence for wait in info.waits]
        if len(failures) > 10:
            lines += [f"{len(failures)} failures, of which the last 10:"]
        lines += [f"failure: round {f.round}, {f.origin}: {f.summary}" for f in failures[-10:]]
        lines = [one_line(line) for line in lines]
        if info.failure:
            lines += ["", f"Origin: [{info.failure.origin}]", quoted(info.failure.error_traceback)]
        return "\n".join(lines)

    show(options, msgspec.structs.asdict(info) | {"failures": failures}, as_text)


def logs(options: Namespace) -> None:
    run = RemoteRun(options.run, client_of(options))
    run.info()  # so that following a wrong id, or a Director that is away, fails at once
    for event in run.events() if options.follow else run.history():
        if event.kind != "step":
            show(options, event, lambda event=event: _log_entry(event))  # type: ignore[misc]


def _log_entry(event: Event) -> str:
    if event.kind == "output":
        return "\n".join(
            f"{when(event.time)}  > {line}" for line in output_lines(event).split("\n")
        )
    text = event.failure.error_traceback if event.failure else ""
    return f"{when(event.time)}  {event_line(event)}" + (
        f"\n{quoted(text)}" if "\n" in text else ""
    )


def stop(options: Namespace) -> None:
    _show_run(options, client_of(options).ask(calls.STOP, RunQuery(options.run)))


def skip(options: Namespace) -> None:
    _show_run(options, client_of(options).ask(calls.SKIP, RunQuery(options.run, site=options.site)))


def resume(options: Namespace) -> None:
    run = RemoteRun(options.run, client := client_of(options))
    run.info()
    client.ask(calls.RESUME, Resumption(options.run, secrets.token_hex(8), redo=options.redo))
    _show_run(options, run.info())


def delete(options: Namespace) -> None:
    client_of(options).ask(calls.DELETE, RunQuery(options.run))
    show(options, {"id": options.run, "deleted": True}, lambda: f"Deleted run {options.run}.")


def export(options: Namespace) -> None:
    from convoyfl.client.fetching import receive_blobs

    client = client_of(options)
    info = RemoteRun(options.run, client).info()
    owner, has_ended = info.owner, info.status in ENDED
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
                await receive_blobs(
                    stream, header.own.private_blobs() if header.own else {}, Path(blobs)
                )
                for name, size in header.files:
                    path = (out / "files" / name).resolve()
                    if not path.is_relative_to((out / "files").resolve()):
                        raise ConvoyError(f"The path {name!r} leads outside the export.")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        while file.tell() < size:
                            file.write(await stream.receive_bytes(SILENCE))
                return header

        results = client.do(download)
        exporting.export_private(results.bundle, results.own, Path(blobs), out)
    show(options, {"out": str(out)}, lambda: exporting.summary(results.own, out, has_ended))


def _headline(info: RunInfo) -> str:
    return f"Run {info.id} ({info.flow}, {info.owner}) is {info.status} at round {info.round}."


def _show_run(options: Namespace, info: RunInfo) -> None:
    show(options, info, lambda: one_line(_headline(info)))
