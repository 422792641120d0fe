"""Locks, leases, named pipes, and files that are on no disk."""

import os
import signal
from pathlib import Path

from convoyfl.linux import libc

_MFD_CLOEXEC = 1


def try_lock(descriptor: int) -> bool:
    """Lock an open file for this process, or return False if another has it.

    The kernel lets go once the file is closed, however the process ends. A child that inherits
    the descriptor holds the lock too.
    """
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_unused(path: Path) -> bool:
    """Whether no process has the file open or mapped, and it has no other name.

    False also where the file system cannot tell.
    """
    import fcntl

    try:
        with path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_nlink > 1:
                return False
            # If someone opens the file while we hold the lease, we get a signal. The usual one
            # would kill us, while SIGURG is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            # The kernel grants a write lease only on a file that nobody else is using.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True


def memory_file(name: str) -> int:
    """The descriptor of a new, empty file that lives in memory. `name` is only for debuggers."""
    return libc.call("memfd_create", name.encode(), _MFD_CLOEXEC)


def read_start(descriptor: int, size: int) -> bytes:
    """A file's first bytes. The position, which other processes may share, stays where it is."""
    return os.pread(descriptor, size, 0)


def write_start(descriptor: int, data: bytes) -> None:
    """Write over a file's first bytes, in one system call."""
    os.pwrite(descriptor, data, 0)


def give_to_owner_of(folder: Path, descriptor: int) -> None:
    """If we are root, hand the open file to the user whose folder it is in."""
    if os.geteuid() == 0:
        owner = folder.stat()
        os.fchown(descriptor, owner.st_uid, owner.st_gid)


def listen_on_pipe(path: Path) -> int:
    """Make a named pipe that only this user can open, and return a descriptor that never blocks."""
    os.mkfifo(path, 0o600)
    # For writing too, or the pipe would seem to end each time that its last writer left.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def write_to_pipe(path: Path, data: bytes) -> bool:
    """Write to a named pipe without waiting. False if nobody is listening on it."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        os.write(descriptor, data)
    except BlockingIOError:
        pass  # full, so its listener has a reason to wake already
    finally:
        os.close(descriptor)
    return True
