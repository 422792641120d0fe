"""A node's log: a line of text or of JSON for each record, on stderr."""

import json
import logging
import sys
from datetime import UTC, datetime

from convoyfl.cli.output import when
from convoyfl.text import one_line, printable, quoted


def _context(record: logging.LogRecord) -> dict[str, object]:
    """The run, round and site that a record is about, as far as its `extra` gave them."""
    fields = ((key, getattr(record, key, None)) for key in ("run", "round", "site"))
    return {key: value for key, value in fields if value is not None}


class _TextFormat(logging.Formatter):
    """One line for a record, and a traceback quoted, so that no message can forge a record."""

    def format(self, record: logging.LogRecord) -> str:
        context = "".join(f"{key}={value} " for key, value in _context(record).items())
        line = one_line(f"{when(record.created)} {record.levelname} {context}{record.getMessage()}")
        if not record.exc_info:
            return line
        return f"{line}\n{quoted(printable(self.formatException(record.exc_info)))}"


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
    """Log our own records from `level` up, and libraries' from warnings up."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormat() if as_json else _TextFormat())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("convoyfl").setLevel(level.upper())
    # No line shows a record's caller, thread or process. The logging manual gives these switches
    # for saving the work of finding them.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.raiseExceptions = False  # a log on a full disk must not flood it further
