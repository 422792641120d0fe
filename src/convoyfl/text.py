"""Text that people read, some of which comes from other nodes."""

import re
import textwrap
from collections.abc import Iterable

from convoyfl import limits

# Control characters but tab and newline, Unicode's line breaks, and its direction overrides.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What people call libraries in code. In a rule on types, such a name would match nothing.


def printable(text: str) -> str:
    """Spell out every character that could steer a terminal or cannot be encoded."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_colours(text: str) -> str:
    """Drop a terminal's colour codes."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def one_line(text: str) -> str:
    """Like `printable`, and also spell out line breaks, so that the text cannot forge a line."""
    return printable(text).replace("\n", "\\n")


def quoted(text: str) -> str:
    """Mark each line of someone else's text, so that none can pass for one of ours."""
    return textwrap.indent(text, "    | ", lambda _: True)


def bounded(text: str, limit: int = limits.ERROR_CHARS) -> str:
    """Cut out the middle of a long text: a traceback says most at its two ends."""
    if len(text) <= limit:
        return text
    half = limit // 2 - 30  # leaves room for the line that marks the cut
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the closest choice, with a leading space, or nothing."""
    import difflib  # here, since it would delay every worker's start

    folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), folded, 1, cutoff)
    return f" Did you mean {folded[matches[0]]!r}?" if matches else ""


def nearest_run(run: str, runs: Iterable[str]) -> str:
    """Runs of one day share half of their id, so only a very near miss is worth suggesting."""
    return nearest(run, runs, cutoff=0.87)


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first names, and a count of the rest: "a, b and 3 more"."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def table(headings: list[str], rows: Iterable[Iterable[object]]) -> str:
    """Columns that line up, with a dash for None. Cells may hold anyone's text."""
    lines = [headings]
    for row in rows:
        lines.append(["-" if cell is None else one_line(str(cell)) for cell in row])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = (map(str.ljust, line, widths) for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def duration(seconds: float) -> str:
    """A rounded length of time: "2.5 s", "90 s", "3 min" or "12 h"."""
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"


def size(count: float) -> str:
    """A number of bytes, to three digits: "512 bytes" or "1.05 MB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:  # any more would round to four digits
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
