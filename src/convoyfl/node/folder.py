"""A node's folder: used by one process, and able to wake that process."""

import asyncio
import getpass
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl.errors import ConvoyError
from convoyfl.linux.files import listen_on_pipe, try_lock, write_to_pipe

_DOORBELL = "doorbell"  # a named pipe


@contextmanager
def locked(folder: Path, what: str) -> Iterator[None]:
    """Hold the folder for this process. The kernel lets go however the process ends."""
    with (folder / "lock").open("a+") as file:
        if not try_lock(file.fileno()):
            file.seek(0)
            raise ConvoyError(
                f"Another {what} (process {file.read().strip()}) is already running on {folder}. "
                "Stop it first, or use another folder."
            )
        file.truncate(0)
        with suppress(OSError):  # a full disk must not keep a node from starting and reporting it
            os.write(file.fileno(), str(os.getpid()).encode())
        yield


@contextmanager
def doorbell(folder: Path, answer: Callable[[], None]) -> Iterator[None]:
    """Call `answer` whenever a command has changed the folder's journal and `ring`s."""
    path = folder / _DOORBELL
    path.unlink(missing_ok=True)
    descriptor = listen_on_pipe(path)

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


def ring(folder: Path) -> bool:
    """Wake the folder's process. False if none is running."""
    return write_to_pipe(folder / _DOORBELL, b"!")


def is_running(folder: Path) -> bool:
    """Whether a node listens at the folder's doorbell. It is not woken."""
    return write_to_pipe(folder / _DOORBELL, b"")


def operator_name() -> str:
    """For the audit trail: whoever runs a command on a node's folder."""
    try:
        return f"operator {getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"
