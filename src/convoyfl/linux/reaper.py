"""The worker's parent, which runs no user code and outlasts all that the worker starts.

The kernel's parent-death signal reaches only a direct child, and a watchdog thread would need the
GIL. So the reaper adopts every orphan below it, and kills them all when the worker exits or the
supervisor's end of the lifeline closes.
"""

import os
import select
import signal
import time
from contextlib import suppress

from convoyfl.linux import libc, trackers

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def fork_worker(lifeline: int, not_kept: tuple[int, ...]) -> None:
    """Split this process in two. The child is the worker, and only it returns from here.

    The parent becomes the reaper, and closes the descriptors that are `not_kept`. When the worker
    has exited and all below it is dead, the reaper writes its exit status to the `lifeline`.
    """
    prctl = libc.library().prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = os.fork()
    if worker == 0:
        os.close(lifeline)
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        return
    for descriptor in not_kept:
        os.close(descriptor)
    status = _wait(worker, lifeline)
    _kill_descendants()
    if status is None:  # the supervisor may be dead, and then nobody else would tidy up
        import shutil

        shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
    else:
        with suppress(OSError):
            os.write(lifeline, str(status).encode())
    os._exit(0)


def _wait(worker: int, lifeline: int) -> int | None:
    """The worker's exit status, or None if the supervisor let go first."""
    woken, waker = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    # Handled, so that a signal to the whole group ends the worker and leaves us to clean up.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    events = select.poll()
    for descriptor in (woken, lifeline):
        events.register(descriptor, select.POLLIN)
    while True:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child == worker:
            return os.waitstatus_to_exitcode(status)
        if child:  # an orphan that we adopted, and there may be more
            continue
        if lifeline in dict(events.poll()):
            return None
        os.read(woken, 4096)


def _kill_descendants() -> None:
    """Each child that dies hands its own children to us, until none is left."""
    deadline = time.monotonic() + trackers.GRACE
    with suppress(ChildProcessError):
        while True:
            reaped, _ = os.waitpid(-1, os.WNOHANG)
            if reaped:
                continue
            is_late = time.monotonic() >= deadline
            doomed = [each for each in _children() if is_late or not trackers.is_tracker(each)]
            for child in doomed:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            if doomed:
                os.wait()
            else:
                time.sleep(0.02)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            # "PID (COMMAND) STATE PARENT ...", where the command may hold anything.
            _, parent, *_ = file.read().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.append(int(name))
    return found
