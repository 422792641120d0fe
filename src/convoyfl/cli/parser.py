"""Every command and flag. A command's `handler` names the function that carries it out.

A handler is a string, `module:function` under `convoyfl`, so that parsing imports none of them.
"""

import argparse
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn, TypeAlias

from convoyfl.version import __version__

_Commands: TypeAlias = "argparse._SubParsersAction[ArgumentParser]"

# What each positional argument is, unless its command says otherwise.
_MEANINGS = {
    "FILE": "the invitation, as it was written or as it came by mail",
    "NAME": "the site's or user's name",
    "RUN": "the run's id",
    "RUN?": "the run's id (default: the run that this site is in)",
    "SITE": "the site's name, as `convoy envoys` lists it",
    "SOURCE?": "a source's hash or its run's id (default: the one that awaits approval)",
}
_DIRECTORS_FOLDER = "the Director's folder, which `convoy director init` makes"
_SITES_FOLDER = "the site's folder, which `convoy join` makes"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="convoy", description="Federated learning that finishes.")
    parser.add_argument("--version", action="version", version=f"convoyfl {__version__}")
    levels = ["debug", "info", "warning", "error", "critical"]
    parser.add_argument(
        "-l",
        "--log-level",
        type=str.lower,
        choices=levels,
        default="info",
        metavar="LEVEL",
        help=f"how much a node logs: {', '.join(levels)} (default: info)",
    )
    commands = _add_commands(parser)

    summary = "train a model across real processes, through faults"
    _command(commands, "demo", "demo:main", summary, is_for_nodes=True)
    summary = "set up and run the Director"
    _director_commands(commands.add_parser("director", help=summary, description=summary))

    summary = "use an invitation to get an identity"
    folder = "the folder that is to hold the identity; it is made if need be"
    join = _command(commands, "join", "cli.joining:join", summary, "FILE", "DIR", folder=folder)
    _add_config(join, "envoy", "a site's settings, for its proxy")
    join.add_argument(
        "--if-new", action="store_true", help="keep DIR's identity unless FILE is a new invitation"
    )

    summary = "run a site, and see and decide what runs there"
    _envoy_commands(commands.add_parser("envoy", help=summary, description=summary))
    _user_commands(commands)
    return parser


def usage_error(options: Namespace, message: str) -> NoReturn:
    """Exit with status 2 and the command's usage, for a mistake that only its handler can see."""
    parser: ArgumentParser = options.parser
    parser.error(message)


def _director_commands(parser: ArgumentParser) -> None:
    commands = _add_commands(parser)

    def command(name: str, summary: str, *positional: str) -> ArgumentParser:
        return _command(
            commands,
            name,
            f"cli.director:{name}",
            summary,
            "DIR",
            *positional,
            folder=_DIRECTORS_FOLDER,
            is_for_nodes=True,
        )

    init = command("init", "make a Director's folder and authority")
    init.add_argument(
        "--address",
        type=_address,
        required=True,
        metavar="HOST:PORT",
        help="the address that sites will dial",
    )
    init.add_argument("--if-new", action="store_true", help="do nothing if DIR is already set up")

    _start_command(commands, "director", "run the Director", _DIRECTORS_FOLDER)

    invite = command("invite", "write a one-use invitation", "NAME")
    invite.add_argument(
        "--role",
        choices=["envoy", "user", "admin"],
        default="envoy",
        help="a site, a user who submits runs, or one who also manages everyone's (default: envoy)",
    )
    invite.add_argument(
        "--hours", type=float, default=72, help="hours until it expires (default: 72)"
    )
    _add_out_file(invite)

    command("revoke", "shut a site or user out at once", "NAME")
    command("accept", "let a run go on though the aggregator's data has changed", "RUN")
    _add_json(command("audit", "show who did what"))


def _envoy_commands(parser: ArgumentParser) -> None:
    commands = _add_commands(parser)

    def command(name: str, summary: str, *positional: str, module: str = "site") -> ArgumentParser:
        return _command(
            commands,
            name,
            f"cli.{module}:{name}",
            summary,
            "DIR",
            *positional,
            folder=_SITES_FOLDER,
            is_for_nodes=True,
        )

    without_dir = _start_command(commands, "envoy", "run the Envoy", _SITES_FOLDER)
    without_dir.add_argument(
        "-n", "--envoy_name", "--envoy-name", metavar="NAME", help="the site's name"
    )

    check = command("check", "try all that the site needs to work", module="checking")
    _add_config(check, "envoy")
    _add_json(check)
    check.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="how long the private attributes may take to load (default: 600)",
    )

    _add_json(command("status", "show what runs here, and what has left"))

    errors = command("errors", "show the full errors that were kept here")
    _add_json(errors)
    errors.add_argument("--run", help="show only those of the run with this id")

    _add_json(command("pending", "show the source that awaits approval"))
    command("approve", "let a source run, named by its hash or its run", "SOURCE?")
    command("reject", "refuse a source, named by its hash or its run", "SOURCE?")
    command("leave", "withdraw this site from a run", "RUN?")
    command("accept", "let a run go on though this site's data has changed", "RUN")
    _add_out_folder(command("export", "hand over a run's private attributes and files", "RUN"))
    command("delete", "delete all that this site holds of a run", "RUN")
    _add_json(command("audit", "show who did what"))


def _user_commands(commands: _Commands) -> None:
    def command(name: str, summary: str, *positional: str, module: str = "runs") -> ArgumentParser:
        parser = _command(commands, name, f"cli.{module}:{name}", summary, *positional)
        parser.add_argument(
            "--identity",
            type=_path,
            metavar="DIR",
            help="your folder, which `convoy join` makes (default: $CONVOY_IDENTITY)",
        )
        _add_json(parser)
        return parser

    command("envoys", "list the sites")
    command("runs", "list your runs")
    command("status", "show where a run stands, and what it waits for", "RUN")

    logs = command("logs", "show a run's history and output", "RUN")
    logs.add_argument(
        "-f", "--follow", action="store_true", help="go on showing them until the run ends"
    )

    command("stop", "stop a run; it can be resumed", "RUN")
    command("skip", "stop waiting for a site in this round", "RUN", "SITE")

    resume = command("resume", "go on with a failed or stopped run, with its stored code", "RUN")
    resume.add_argument("--redo", action="store_true", help="run the open round again")

    export = command("export", "fetch the aggregator's private attributes and files", "RUN")
    _add_out_folder(export)
    export.add_argument(
        "--trust-source", action="store_true", help="run another user's code here to read them"
    )

    command("delete", "delete an ended run from the Director", "RUN")

    report = command("report", "write a run's report as one HTML file", "RUN", module="viewing")
    _add_out_file(report)

    ui = command("ui", "serve a dashboard on localhost", module="viewing")
    ui.add_argument(
        "--port", type=_port, default=0, help="the port to serve on (default: any free one)"
    )


def _add_commands(parser: ArgumentParser) -> _Commands:
    return parser.add_subparsers(metavar="COMMAND", required=True, help="each has its own --help")


def _command(
    commands: _Commands,
    name: str,
    handler: str,
    summary: str,
    *positional: str,
    folder: str = "",
    is_for_nodes: bool = False,
) -> ArgumentParser:
    """Add a command. `positional` names its arguments; one that ends in ? may be left out.

    `folder` says what its DIR is. A command that `is_for_nodes` works only on Linux.
    """
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler, parser=parser, is_for_nodes=is_for_nodes)
    for word in positional:
        label = word.rstrip("?")
        parser.add_argument(
            label.lower(),
            metavar=label,
            nargs="?" if word.endswith("?") else None,
            type=_path if label in ("DIR", "FILE") else str,
            help=folder if label == "DIR" else _MEANINGS[word],
        )
    return parser


def _start_command(
    commands: _Commands, role: str, summary: str, folder: str
) -> argparse._ArgumentGroup:
    """Add a node's `start`. Returns the group of OpenFL's flags, which stand in for a DIR."""
    start = _command(
        commands,
        "start",
        f"cli.nodes:start_{role}",
        summary,
        "DIR?",
        folder=folder,
        is_for_nodes=True,
    )
    _add_config(start, role)
    start.add_argument("--parent-fd", type=int, help=argparse.SUPPRESS)  # for `Federation`
    group = start.add_argument_group("without DIR: certificates from your own authority, or none")
    group.add_argument(
        "--tls", action="store_true", default=True, help="use mutual TLS (the default)"
    )
    group.add_argument(
        "--disable-tls", dest="tls", action="store_false", help="use no TLS; on localhost only"
    )
    group.add_argument(
        "-rc", "--root-cert-path", type=_path, metavar="FILE", help="the authority's certificate"
    )
    group.add_argument(
        "-pk", "--private-key-path", type=_path, metavar="FILE", help="this node's private key"
    )
    group.add_argument(
        "-oc", "--public-cert-path", type=_path, metavar="FILE", help="this node's certificate"
    )
    return group


def _add_config(
    parser: ArgumentParser, role: str, what: str = "settings and private attributes"
) -> None:
    parser.add_argument(
        "-c",
        "--config",
        f"--{role}-config-path",
        type=_path,
        metavar="FILE",
        help=f"{what} (default: DIR/{role}.yaml, if there is one)",
    )


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_out_file(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=_path, metavar="FILE", required=True, help="where to write it"
    )


def _add_out_folder(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=_path, metavar="FOLDER", help="a new folder (default: ./RUN)")


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _address(text: str) -> str:
    from convoyfl.transport.identity import split_address  # here, so that --help is instant

    try:
        split_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"a port is a number up to 65535, not {text!r}")
    return int(text)
