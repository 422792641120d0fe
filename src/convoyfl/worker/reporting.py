"""Turns an exception into bounded text, and at a site into text that holds none of its data."""

import linecache
import re
import shlex
import traceback
from collections.abc import Iterator
from pathlib import Path

from convoyfl.codec.grammar import FLOW_MODULE
from convoyfl.codec.guard import UnknownType
from convoyfl.codec.refusal import Refused
from convoyfl.codec.walk import has_base
from convoyfl.errors import ConvoyError, Kind, StorageError
from convoyfl.protocol.jobs import Failed, Setup
from convoyfl.protocol.messages import Bundle
from convoyfl.text import bounded, printable

_PACKAGE = str(Path(__file__).parent.parent)
_OUR_LOOP = tuple(
    f"{_PACKAGE}/{part}"
    for part in ("worker", "flow", "bundle", "codec", "recovery", "aggregation")
)
_LONGEST_CHAIN = 30
_ONLY_SOURCE_TRAVELS = (
    "The flow's top level opens a file, but only source travels to the nodes. Read it under "
    '`if __name__ == "__main__":`, and its plain data is sent.'
)
_QUOTED = re.compile(r"""(?<=[ \[])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")

# Python's own wordings. Each group must be a word of the flow's source.
_NAMES_ONLY = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        (NameError, r"name '(\w+)' is not defined"),
        (NameError, r"cannot access (?:local|free) variable '(\w+)' where it is not [a-z ]+"),
        (AttributeError, r"(?:'[\w.]+' object|type object '\w+') has no attribute '(\w+)'"),
        (AttributeError, r"module '[\w.]+' has no attribute '(\w+)'"),
        (ImportError, r"No module named '([\w.]+)'(?:; '([\w.]+)' is not a package)?"),
        (
            ImportError,
            r"cannot import name '(\w+)' from '([\w.]+)' \((?:\S+\.py|unknown location)\)",
        ),
    )
]


class BadInput(ConvoyError):
    """The aggregator will not load what a site sent."""

    def __init__(self, site: str, refused: Refused) -> None:
        super().__init__(f"The result of {site} was refused: {refused}")
        self.site = site


def failure_from(error: BaseException, setup: Setup, step: str | None) -> Failed:
    bundle, ours = setup.experiment.bundle, _is_ours(error)
    kind: Kind = "exception"
    if ours and isinstance(error, Refused | UnknownType | BadInput):
        kind = "policy"
    elif ours and isinstance(error, StorageError):
        kind = "storage"
    text = full = bundle.with_cells(_Formatter(None, "").text(error, kind))
    if setup.safe_errors:
        command = f"convoy envoy errors DIR --run {shlex.quote(setup.run)}"
        withheld = f"[the message is kept at {setup.site}; its operator can run `{command}`]"
        formatter = _Formatter(source_words(bundle), withheld)
        text = bundle.with_cells(formatter.text(error, kind))
    if isinstance(error, FileNotFoundError) and _is_at_top_level(error):
        text = f"{_ONLY_SOURCE_TRAVELS}\n{text}"
    elif isinstance(error, FileNotFoundError) and not str(error.filename or "/").startswith("/"):
        text = f"{text.rstrip()} (steps run in a folder of their own, so use an absolute path)"
    retry = kind == "exception" and has_base(type(error), *setup.experiment.rules.retry_on)
    origin = error.site if isinstance(error, BadInput) else None
    return Failed(kind, step, bounded(printable(text)), retry, bounded(printable(full)), origin)


def source_words(bundle: Bundle) -> set[str]:
    """What the run's owner knows already, so that a site gives nothing away by saying it."""
    source = "\n".join(module.source for module in bundle.modules)
    return {*re.findall(r"\w+", source), *bundle.needs}


def without_quoted(text: str, public_words: set[str]) -> str:
    return _QUOTED.sub(lambda found: found[0] if found[0][1:-1] in public_words else "'...'", text)


def _is_at_top_level(error: BaseException) -> bool:
    return any(
        frame.f_code.co_name == "install" for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _is_ours(error: BaseException) -> bool:
    """Whether convoyfl wrote the message, which then holds no data. The type cannot tell."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised_here = bool(frames) and frames[-1].f_code.co_filename.startswith(_OUR_LOOP)
    return isinstance(error, ConvoyError) and raised_here


class _Formatter:
    """With `public_words`, shows a message only if it can hold nothing else."""

    def __init__(self, public_words: set[str] | None, withheld: str) -> None:
        self._words = public_words
        self._withheld = withheld
        self._seen: set[int] = set()

    def text(self, error: BaseException, kind: Kind) -> str:
        return "\n".join(self._chain(error)) if kind == "exception" else self._message(error)

    def _chain(self, error: BaseException) -> Iterator[str]:
        if id(error) in self._seen or len(self._seen) >= _LONGEST_CHAIN:
            return
        self._seen.add(id(error))
        context = None if error.__suppress_context__ else error.__context__
        earlier = context if error.__cause__ is None else error.__cause__
        if earlier is not None and (lines := list(self._chain(earlier))):
            yield from lines
            if error.__cause__ is None:
                yield "\nDuring handling of the above exception, another exception occurred:\n"
            else:
                yield "\nThe above exception was the direct cause of the following exception:\n"
        yield "Traceback (most recent call last):"
        yield from _frames(error)
        kind, message = type(error), self._message(error)
        hidden = kind.__module__ in ("builtins", "__main__", FLOW_MODULE, "convoyfl.errors")
        name = kind.__qualname__ if hidden else f"{kind.__module__}.{kind.__qualname__}"
        yield f"{name}: {message}" if message else name
        if self._words is None:
            yield from (bounded(_string(note)) for note in getattr(error, "__notes__", ()))
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from ("  | " + line for each in self._chain(member) for line in each.split("\n"))

    def _message(self, error: BaseException) -> str:
        if isinstance(error, Refused) and _is_ours(error):
            return error.describe(self._words)
        message = bounded(_string(error))
        if self._words is None or not message:
            return message
        if _is_ours(error):  # a quoted name, as from include=, may have been made from data
            shown = without_quoted(message, self._words)
            return shown if shown == message else f"{shown} {self._withheld}"
        for kind, pattern in _NAMES_ONLY:
            if isinstance(error, kind) and (match := pattern.fullmatch(message)):
                names = {word for group in match.groups("") for word in re.findall(r"\w+", group)}
                if names <= self._words:
                    return message
        return self._withheld


def _frames(error: BaseException) -> Iterator[str]:
    """File, line and source text of each frame from the user's code on. Never a local variable."""
    frames = [
        traceback.FrameSummary(
            code.co_filename, line, code.co_name, line=_source(code.co_filename, line)
        )
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not (code := frame.f_code).co_filename.startswith((*_OUR_LOOP, "<frozen importlib"))
        and not code.co_filename.endswith("importlib/__init__.py")
    ]
    yield from "".join(traceback.StackSummary.from_list(frames).format()).splitlines()


def _source(filename: str, line: int | None) -> str:
    # Code made by eval or a template can have data in its text.
    is_file = filename.endswith((".py", ".ipynb"))
    return linecache.getline(filename, line or 0).strip()[:500] if is_file else ""


def _string(value: object) -> str:
    try:
        return str(value)
    except BaseException:
        return "<the message could not be printed>"
