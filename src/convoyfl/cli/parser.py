"""Every command and flag. A command's `handler` names the function that carries it out."""

import argparse
from pathlib import Path
from typing import Any

from convoyfl.version import __version__


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _address(text: str) -> str:
    from convoyfl.transport.identity import split_address

    try:
        split_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"a port is a number up to 65535, not {text!r}")
    return int(text)


def _command(group: Any, name: str, handler: str, summary: str, *positional: str) -> Any:
    """`positional` names the arguments; one that ends in ? may be left out."""
    parser = group.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler, usage_error=parser.error)
    for word in positional:
        label = word.rstrip("?")
        parser.add_argument(
            label.lower(),
            metavar=label,
            nargs="?" if word.endswith("?") else None,
            type=_path if label in ("DIR", "FILE") else str,
        )
    return parser


def _json(parser: Any) -> Any:
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _out(parser: Any, metavar: str, summary: str, required: bool = True) -> Any:
    parser.add_argument("--out", type=_path, metavar=metavar, required=required, help=summary)
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="convoy", description="Federated learning that finishes.")
    parser.add_argument("--version", action="version", version=f"convoyfl {__version__}")
    levels = ["debug", "info", "warning", "error", "critical"]
    parser.add_argument("-l", "--log-level", type=str.lower, choices=levels, default="info")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _command(commands, "demo", "demo:main", "train a model across real processes, through faults")
    _director_commands(commands.add_parser("director", help="set up and run the Director"))
    _command(
        commands, "join", "cli.nodes:join", "use an invitation to get an identity", "FILE", "DIR"
    ).add_argument(
        "--if-new", action="store_true", help="keep DIR's identity unless FILE is a new invitation"
    )
    _envoy_commands(
        commands.add_parser("envoy", help="run a site, and see and decide what runs there")
    )
    _user_commands(commands)
    return parser


def _config(parser: Any, role: str) -> Any:
    parser.add_argument(
        *("-c", "--config", f"--{role}-config-path"),
        type=_path,
        metavar="FILE",
        help=f"settings and private attributes (default: DIR/{role}.yaml, if there is one)",
    )
    return parser


def _start(commands: Any, role: str, summary: str) -> Any:
    start = _config(_command(commands, "start", f"cli.nodes:start_{role}", summary, "DIR?"), role)
    start.add_argument("--parent-fd", type=int, help=argparse.SUPPRESS)
    own = start.add_argument_group("without DIR: certificates from your own authority, or none")
    own.add_argument("--tls", action="store_true", default=True, help="the default")
    own.add_argument("--disable-tls", dest="tls", action="store_false", help="on localhost only")
    for flags in (
        ("-rc", "--root-cert-path"),
        ("-pk", "--private-key-path"),
        ("-oc", "--public-cert-path"),
    ):
        own.add_argument(*flags, type=_path, metavar="FILE")
    return own


def _director_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    init = _command(
        commands, "init", "cli.nodes:init", "make a Director's folder and authority", "DIR"
    )
    init.add_argument(
        "--address", type=_address, required=True, metavar="HOST:PORT", help="what sites dial"
    )
    init.add_argument("--if-new", action="store_true", help="do nothing if DIR is already set up")
    _start(commands, "director", "run the Director")
    invite = _command(
        commands, "invite", "cli.nodes:invite", "write a one-use invitation", "DIR", "NAME"
    )
    invite.add_argument("--role", choices=["envoy", "user", "admin"], default="envoy")
    invite.add_argument("--hours", type=float, default=72, help="until it expires (default: 72)")
    _out(invite, "FILE", "where to write it")
    _command(
        commands, "revoke", "cli.nodes:revoke", "shut a site or user out at once", "DIR", "NAME"
    )
    summary = "let a run go on though the aggregator's data has changed"
    _command(commands, "accept", "cli.nodes:accept", summary, "DIR", "RUN")
    _json(_command(commands, "audit", "cli.nodes:audit", "show who did what", "DIR"))


def _envoy_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _start(commands, "envoy", "run the Envoy").add_argument(
        "-n", "--envoy_name", "--envoy-name", metavar="NAME"
    )
    check = _command(
        commands, "check", "cli.checking:check", "try all that the site needs to work", "DIR"
    )
    _json(_config(check, "envoy")).add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="for loading the private attributes (default: 600)",
    )

    def command(name: str, summary: str, *positional: str) -> Any:
        return _command(commands, name, f"cli.site:{name}", summary, "DIR", *positional)

    _json(command("status", "show what runs here, and what has left"))
    _json(command("errors", "show the full errors that were kept here")).add_argument("--run")
    _json(command("pending", "show the source that awaits approval"))
    command("approve", "let a source run, named by its hash or its run", "SOURCE?")
    command("reject", "refuse a source, named by its hash or its run", "SOURCE?")
    command("leave", "withdraw this site from a run", "RUN?")
    command("accept", "let a run go on though this site's data has changed", "RUN")
    export = command("export", "hand over a run's private attributes and files", "RUN")
    _out(export, "FOLDER", "a new folder (default: ./RUN)", required=False)
    command("delete", "delete all that this site holds of a run", "RUN")
    _json(command("audit", "show who did what"))


def _user_commands(commands: Any) -> None:
    def command(name: str, summary: str, *positional: str, module: str = "runs") -> Any:
        parser = _command(commands, name, f"cli.{module}:{name}", summary, *positional)
        parser.add_argument(
            "--identity", type=_path, metavar="DIR", help="default: $CONVOY_IDENTITY"
        )
        return _json(parser)

    command("envoys", "list the sites")
    command("runs", "list your runs")
    command("status", "show where a run stands, and what it waits for", "RUN")
    logs = command("logs", "show a run's history and output", "RUN")
    logs.add_argument("-f", "--follow", action="store_true", help="until the run ends")
    command("stop", "stop a run; it can be resumed", "RUN")
    command("skip", "stop waiting for a site in this round", "RUN", "SITE")
    resume = command("resume", "go on with a failed or stopped run, with its stored code", "RUN")
    resume.add_argument("--redo", action="store_true", help="run the open round again")
    export = command("export", "fetch the aggregator's private attributes and files", "RUN")
    _out(export, "FOLDER", "a new folder (default: ./RUN)", required=False)
    export.add_argument(
        "--trust-source", action="store_true", help="run another user's code here to read them"
    )
    command("delete", "delete an ended run from the Director", "RUN")
    report = command("report", "write a run's report as one HTML file", "RUN", module="viewing")
    _out(report, "FILE", "where to write it")
    command("ui", "serve a dashboard on localhost", module="viewing").add_argument(
        "--port", type=_port, default=0, help="default: any free one"
    )
