"""Watches, signals and ends processes."""

import ctypes
import os
import signal
from contextlib import suppress
from pathlib import Path

from convoyfl.linux import libc

_SYS_PIDFD_OPEN = 434  # the same on x86, Arm, POWER and RISC-V; few C libraries wrap it


def exit_descriptor(pid: int) -> int:
    """A descriptor that becomes readable when the process ends. The caller closes it."""
    return libc.call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def kill_group(leader: int) -> None:
    """Kill all that is left of a process that was started with `start_new_session`."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def die() -> None:
    """End this process at once, as a power cut would."""
    os.kill(os.getpid(), signal.SIGKILL)


def was_killed_outright(status: int) -> bool:
    """Whether an exit status is that of SIGKILL, which is also how the kernel frees memory."""
    return status == -signal.SIGKILL


def stack_signal() -> signal.Signals:
    """The signal that asks a worker for its stack. Steps may want SIGUSR1 and SIGUSR2."""
    return signal.SIGVTALRM


def forbid_core_files() -> None:
    """For this process and all that it starts."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def thread_ids(pid: int) -> set[int]:
    return {int(name) for name in os.listdir(f"/proc/{pid}/task")}


def times_scheduled(thread: int) -> int:
    """How often the scheduler has given a thread a core."""
    return int(Path(f"/proc/{thread}/schedstat").read_text().split()[2])
