"""How commands print, and how long-lived nodes log."""

import json
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from convoyfl.text import one_line, printable, quoted, table


def show(options: Namespace, data: object, as_text: Callable[[], str]) -> None:
    print(_json(data) if options.json else printable(as_text()), flush=True)


def _json(data: object) -> str:
    # Through the standard encoder, which escapes every character that could steer a terminal. It
    # also writes NaN and Infinity, which are not JSON, so those are read back as null.
    lenient = json.dumps(msgspec.to_builtins(data))
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None))


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show_audit(options: Namespace, trail: list[tuple[float, str, str, str]]) -> None:
    data = [dict(zip(("time", "who", "action", "detail"), row, strict=True)) for row in trail]
    rows = ((when(moment), *rest) for moment, *rest in trail)
    show(options, data, lambda: table(["TIME", "WHO", "ACTION", "DETAIL"], rows))


def _context(record: logging.LogRecord) -> dict[str, object]:
    fields = ((key, getattr(record, key, None)) for key in ("run", "round", "site"))
    return {key: value for key, value in fields if value is not None}


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        context = "".join(f"{key}={value} " for key, value in _context(record).items())
        line = one_line(f"{when(record.created)} {record.levelname} {context}{record.getMessage()}")
        return (
            f"{line}\n{quoted(printable(self.formatException(record.exc_info)))}"
            if record.exc_info
            else line
        )


class _JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_context(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormat() if as_json else _Format())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("convoyfl").setLevel(level.upper())
    logging._srcfile = None  # as the logging manual advises, where no line shows its caller
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.raiseExceptions = False  # a log on a full disk must not flood it further
