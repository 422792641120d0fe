"""How commands print: as text for people, or with --json for programs."""

import json
import time
from argparse import Namespace
from collections.abc import Callable

import msgspec

from convoyfl.text import printable, table


def show(options: Namespace, data: object, as_text: Callable[[], str]) -> None:
    """Print `data` as JSON if the command was given --json, and else what `as_text` returns."""
    print(_json(data) if options.json else printable(as_text()), flush=True)


def _json(data: object) -> str:
    # Through the standard encoder, which escapes every character that could steer a terminal. It
    # also writes NaN and Infinity, which are not JSON, so those are read back as null.
    lenient = json.dumps(msgspec.to_builtins(data))
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None))


def when(seconds: float) -> str:
    """A Unix time, as a date and time of day in this machine's zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show_audit(options: Namespace, trail: list[tuple[float, str, str, str]]) -> None:
    """Print a Director's or a site's audit trail."""
    data = [dict(zip(("time", "who", "action", "detail"), row, strict=True)) for row in trail]
    rows = ((when(moment), *rest) for moment, *rest in trail)
    show(options, data, lambda: table(["TIME", "WHO", "ACTION", "DETAIL"], rows))
