"""A node's folder: used by one process, and able to wake that process."""

import asyncio
import fcntl
import getpass
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl.errors import ConvoyError


@contextmanager
def locked(folder: Path, what: str) -> Iterator[None]:
    """Hold the folder for this process. The kernel lets go however the process ends."""
    with (folder / "lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise ConvoyError(
                f"Another {what} (process {file.read().strip()}) is already running on {folder}. "
                "Stop it first, or use another folder."
            ) from None
        file.truncate(0)
        with suppress(OSError):  # a full disk must not keep a node from starting and reporting it
            os.write(file.fileno(), str(os.getpid()).encode())
        yield


@contextmanager
def doorbell(folder: Path, answer: Callable[[], None]) -> Iterator[None]:
    """Call `answer` whenever a command has changed the folder's journal and `ring`s."""
    path = folder / "doorbell"
    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def rung() -> None:
        os.read(descriptor, 4096)
        answer()

    asyncio.get_running_loop().add_reader(descriptor, rung)
    try:
        yield
    finally:
        asyncio.get_running_loop().remove_reader(descriptor)
        os.close(descriptor)
        path.unlink(missing_ok=True)


def ring(folder: Path, signal: bytes = b"!") -> bool:
    """Wake the folder's process. False if none is running."""
    try:
        descriptor = os.open(folder / "doorbell", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(BlockingIOError):
        os.write(descriptor, signal)
    os.close(descriptor)
    return True


def is_running(folder: Path) -> bool:
    return ring(folder, b"")


def operator_name() -> str:
    """For the audit trail: whoever runs a command on a node's folder."""
    try:
        return f"operator {getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"
