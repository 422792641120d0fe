"""Finds a worker's processes when even its keeper was killed."""

import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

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
    shutil.rmtree(scratch, ignore_errors=True)
    (folder / scratch.name).unlink(missing_ok=True)


def kill_marked(marks: set[str]) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) in marks:
                process.kill()


def sweep(folder: Path) -> None:
    """End what an earlier life of this node left running."""
    if scratches := [link.readlink() for link in folder.glob("convoy-*")]:
        kill_marked({scratch.name for scratch in scratches})
        for scratch in scratches:
            forget(folder, scratch)
