"""What to tell an operator when a disk refuses a write, and where a damaged file goes."""

import errno
from contextlib import suppress
from pathlib import Path

MAKE_ROOM = "Make room there."
DAMAGED = ".damaged"

_NO_RIGHTS = "Give it to the user that runs the node."
_CURES = {
    errno.ENOSPC: MAKE_ROOM,
    errno.EDQUOT: MAKE_ROOM,
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another file system.",
    errno.EROFS: "Mount its disk for writing.",
    errno.EACCES: _NO_RIGHTS,
    errno.EPERM: _NO_RIGHTS,
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENFILE: "Raise the system's limit on open files (fs.file-max).",
}


def cause_and_cure(error: OSError) -> str:
    """The end of a message that begins "... could not be written:"."""
    cure = _CURES.get(error.errno or 0, "Check that folder, its disk and the system's log.")
    return f"{error.strerror}. {cure}"


def damaged_state(file: Path | str, problem: str) -> str:
    """The message for a blob that cannot be loaded. `problem` goes on from the file's name."""
    return (
        f"Stored state is damaged: {file} {problem}. It was not loaded. A resume sends it again if "
        "another node has it. If not, restore the node's folder from a copy, or start a new run."
    )


def missing_state(path: Path) -> str:
    """The message for a blob file that is not there, perhaps because it was found damaged."""
    aside = path.with_name(path.name + DAMAGED)
    if aside.exists():
        return damaged_state(path, f"fails its checksum, and is set aside as {aside.name}")
    return damaged_state(path, "is missing")


def set_aside_damaged(path: Path) -> None:
    """Free the name, so that the file is sent again, but keep what may be the only copy."""
    with suppress(OSError):
        path.rename(path.with_name(path.name + DAMAGED))
