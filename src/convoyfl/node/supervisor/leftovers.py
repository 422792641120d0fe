"""Finds a worker's processes when even its reaper was killed.

Each worker has a temporary folder with a random name. That name is its *mark*: a variable in its
environment, which all that it starts inherits. A link in the node's folder notes the mark, so that
the node's next start can still find them.
"""

import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from convoyfl.linux import trackers

MARK = "CONVOY_WORKER"


def record(folder: Path) -> Path:
    """Make a worker's temporary folder, and note it in the node's. Its name marks the processes."""
    folder.mkdir(exist_ok=True)
    # Not inside the node's folder: a socket's path may be only about 100 bytes long.
    scratch = Path(tempfile.gettempdir(), f"convoy-{secrets.token_hex(8)}")
    (folder / scratch.name).symlink_to(scratch)
    scratch.mkdir(0o700)
    return scratch


def forget(folder: Path, scratch: Path) -> None:
    """Undo `record`, once the worker's processes are gone."""
    shutil.rmtree(scratch, ignore_errors=True)
    (folder / scratch.name).unlink(missing_ok=True)


def kill_marked(marks: set[str]) -> None:
    """Kill each process with one of these marks.

    The `trackers` among them get some time to clean up after the others, and this blocks meanwhile.
    """
    deadline = time.monotonic() + trackers.GRACE
    while True:
        has_spared = False
        for process in psutil.process_iter():
            with suppress(Exception):  # whatever psutil makes of a process that it cannot read
                if process.environ().get(MARK) not in marks:
                    continue
                if time.monotonic() < deadline and trackers.is_tracker(process.pid):
                    has_spared = True
                else:
                    process.kill()
        if not has_spared:
            return
        time.sleep(0.05)


def sweep(folder: Path) -> None:
    """End what an earlier life of this node left running."""
    if scratches := [link.readlink() for link in folder.glob("convoy-*")]:
        kill_marked({scratch.name for scratch in scratches})
        for scratch in scratches:
            forget(folder, scratch)
