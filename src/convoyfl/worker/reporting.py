"""Turns an exception into bounded text, and at a site into text that holds none of its data.

With `error_detail: safe`, the types of the exceptions and their frames leave the site. A message
leaves only in two cases:

- convoyfl wrote it (see `authorship`). A quoted name in it is blanked, unless it is a word of the
  flow's source.
- It is one of Python's own wordings for a mistake in a name, and that name is a word of the source.
"""

import importlib
import linecache
import re
import shlex
import traceback
from collections.abc import Iterator
from types import CodeType

from convoyfl.bundle.load import install
from convoyfl.codec.grammar import FLOW_MODULE
from convoyfl.codec.guard import UnknownType
from convoyfl.codec.refusal import Refused
from convoyfl.codec.walk import has_base
from convoyfl.errors import ConvoyError, FlowError, Kind, StorageError
from convoyfl.protocol.jobs import Failed, Setup
from convoyfl.protocol.messages import Bundle
from convoyfl.text import bounded, printable
from convoyfl.worker.authorship import is_our_code, is_our_message

_LONGEST_CHAIN = 30
# Exceptions of these modules are named without the module.
_FAMILIAR_MODULES = ("builtins", "__main__", FLOW_MODULE, ConvoyError.__module__)
_FILE_NOT_SENT = (
    "The flow's top level opens a file that was not sent. Name it in the runtime's `files=`, or "
    'read it under `if __name__ == "__main__":`, and its plain data is sent.'
)
# Patterns are kept as text: compiling them would delay every worker's start, and few workers fail.
_QUOTED = r"""(?<=[ \[])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""

# Python's own wordings. Each group must be a word of the flow's source.
_NAMES_ONLY = [
    (NameError, r"name '(\w+)' is not defined"),
    (NameError, r"cannot access (?:local|free) variable '(\w+)' where it is not [a-z ]+"),
    (AttributeError, r"(?:'[\w.]+' object|type object '\w+') has no attribute '(\w+)'"),
    (AttributeError, r"module '[\w.]+' has no attribute '(\w+)'"),
    (ImportError, r"No module named '([\w.]+)'(?:; '([\w.]+)' is not a package)?"),
    (ImportError, r"cannot import name '(\w+)' from '([\w.]+)' \((?:\S+\.py|unknown location)\)"),
]


class BadInput(FlowError):
    """The aggregator will not load what a site sent."""

    def __init__(self, site: str, refused: Refused) -> None:
        super().__init__(f"The result of {site} was refused: {refused}")
        self.site = site


def failure_from(error: BaseException, setup: Setup, step: str | None) -> Failed:
    """The worker's last reply. Its `text` may leave the node, and its `full_text` may not."""
    bundle = setup.experiment.bundle
    kind = _kind_of(error)
    text = full = bundle.with_cells(_Formatter(None, "").text(error, kind))
    if setup.safe_errors:
        command = f"convoy envoy errors DIR --run {shlex.quote(setup.run)}"
        withheld = f"[the message is kept at {setup.site}; its operator can run `{command}`]"
        formatter = _Formatter(source_words(bundle), withheld)
        text = bundle.with_cells(formatter.text(error, kind))
    if isinstance(error, FileNotFoundError) and _is_at_top_level(error):
        text = f"{_FILE_NOT_SENT}\n{text}"
    elif isinstance(error, FileNotFoundError) and not str(error.filename or "/").startswith("/"):
        cure = "so use an absolute path, or send the file with `files=`"
        text = f"{text.rstrip()} (steps run in a folder of their own, {cure})"
    retry = kind == "exception" and has_base(type(error), *setup.experiment.rules.retry_on)
    origin = error.site if isinstance(error, BadInput) else None
    return Failed(kind, step, bounded(printable(text)), retry, bounded(printable(full)), origin)


def _kind_of(error: BaseException) -> Kind:
    if is_our_message(error):
        if isinstance(error, Refused | UnknownType | BadInput):
            return "policy"
        if isinstance(error, StorageError):
            return "storage"
    return "exception"


def source_words(bundle: Bundle) -> set[str]:
    """What the run's owner knows already, so that a site gives nothing away by saying it."""
    source = "\n".join(module.source for module in bundle.modules)
    return {*re.findall(r"\w+", source), *bundle.needs}


def without_quoted(text: str, public_words: set[str]) -> str:
    """Blank whatever stands in quotes, unless it is one of these words."""

    def shown(quoted: re.Match[str]) -> str:
        return quoted[0] if quoted[0][1:-1] in public_words else "'...'"

    return re.sub(_QUOTED, shown, text)


def _is_at_top_level(error: BaseException) -> bool:
    """Whether it was raised while the flow's source was being imported."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is install.__code__ for frame, _ in frames)


class _Formatter:
    """With `public_words`, shows a message only if it can hold nothing else."""

    def __init__(self, public_words: set[str] | None, withheld: str) -> None:
        self._words = public_words
        self._withheld = withheld
        self._seen: set[int] = set()

    def text(self, error: BaseException, kind: Kind) -> str:
        return "\n".join(self._chain(error)) if kind == "exception" else self._message(error)

    def _chain(self, error: BaseException) -> Iterator[str]:
        """The lines of a traceback as Python lays it out, with causes and a group's members."""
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
        name = type(error).__qualname__
        if type(error).__module__ not in _FAMILIAR_MODULES:
            name = f"{type(error).__module__}.{name}"
        message = self._message(error)
        yield f"{name}: {message}" if message else name
        if self._words is None:
            yield from (bounded(_string(note)) for note in getattr(error, "__notes__", ()))
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                for text in self._chain(member):
                    yield from ("  | " + line for line in text.split("\n"))

    def _message(self, error: BaseException) -> str:
        if isinstance(error, Refused) and is_our_message(error):
            return error.describe(self._words)
        message = bounded(_string(error))
        if self._words is None or not message:
            return message
        if is_our_message(error):  # a quoted name, as from include=, may have been made from data
            shown = without_quoted(message, self._words)
            return shown if shown == message else f"{shown} {self._withheld}"
        for kind, pattern in _NAMES_ONLY:
            if isinstance(error, kind) and (match := re.fullmatch(pattern, message)):
                names = {word for group in match.groups("") for word in re.findall(r"\w+", group)}
                if names <= self._words:
                    return message
        return self._withheld


def _frames(error: BaseException) -> Iterator[str]:
    """File, line and source text of each frame from the user's code on. Never a local variable."""
    stack = traceback.StackSummary()
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if not is_our_code(code) and not _is_import_machinery(code):
            source = _source(code.co_filename, line)
            stack.append(traceback.FrameSummary(code.co_filename, line, code.co_name, line=source))
    yield from "".join(stack.format()).splitlines()


def _is_import_machinery(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith("<frozen importlib") or file == importlib.__file__


def _source(filename: str, line: int | None) -> str:
    # Code made by eval or a template can have data in its text.
    is_file = filename.endswith((".py", ".ipynb"))
    return linecache.getline(filename, line or 0).strip()[:500] if is_file else ""


def _string(value: object) -> str:
    try:
        return str(value)
    except BaseException:
        return "<the message could not be printed>"
