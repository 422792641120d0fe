"""Starts a worker's process. All that a worker inherits from its node is decided here.

The process forks at once into the reaper and the worker (see `linux.reaper`). It is given:

| descriptor | what it is for                                                                   |
| ---------- | -------------------------------------------------------------------------------- |
| channel    | jobs go down this socket, and replies come up                                    |
| lifeline   | the reaper ends all when we close this socket, and writes the exit status to it  |
| pulse      | a shared page with the worker's heartbeat and the name of its step               |
| stack      | a file for the worker's stack, when it crashes or is asked                       |
| output     | a pipe for stdout and stderr                                                     |
"""

import mmap
import os
import socket
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from convoyfl.linux import processes, tuning
from convoyfl.linux.files import memory_file
from convoyfl.node.supervisor import leftovers
from convoyfl.protocol.jobs import PULSE_BYTES


@dataclass(frozen=True)
class Child:
    """The node's ends of all that leads to a worker. None of them blocks."""

    reaper: subprocess.Popen[bytes]
    exited: int  # readable once the reaper has. No socket would do: a forked child may hold it open
    channel: socket.socket
    lifeline: socket.socket
    pulse: mmap.mmap
    stack: int
    output: int
    scratch: Path  # its temporary folder, whose name marks its processes


def launch(python: str, directory: Path, records: Path, resources: ExitStack) -> Child:
    """Start a worker in `directory`, and note it in `records`.

    Closing `resources` closes our ends and removes the temporary folder, also if this raised.
    """
    directory.mkdir(0o700, parents=True, exist_ok=True)
    scratch = leftovers.record(records)
    resources.callback(leftovers.forget, records, scratch)
    with ExitStack() as theirs:  # closed here once the child has its copies
        channel, their_channel = _socket_pair(resources, theirs)
        lifeline, their_lifeline = _socket_pair(resources, theirs)
        output, their_output = os.pipe()
        resources.callback(os.close, output)
        theirs.callback(os.close, their_output)
        os.set_blocking(output, False)
        # These two are in memory, so that a full disk cannot silence them.
        stack = memory_file("stack")
        resources.callback(os.close, stack)
        page = memory_file("pulse")
        theirs.callback(os.close, page)
        os.ftruncate(page, PULSE_BYTES)
        pulse = resources.enter_context(mmap.mmap(page, PULSE_BYTES))
        passed = their_channel, their_lifeline, page, stack
        with tuning.untuned():
            reaper = subprocess.Popen(
                [python, "-P", "-m", "convoyfl.worker", *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=subprocess.STDOUT,
                cwd=directory,
                env=_environment(scratch),
                pass_fds=passed,
                start_new_session=True,
            )
    exited = processes.exit_descriptor(reaper.pid)
    resources.callback(os.close, exited)
    return Child(reaper, exited, channel, lifeline, pulse, stack, output, scratch)


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, int]:
    our_end, their_end = socket.socketpair()
    ours.enter_context(our_end)
    theirs.enter_context(their_end)
    our_end.setblocking(False)
    return our_end, their_end.fileno()


def _environment(scratch: Path) -> dict[str, str]:
    return os.environ | {
        "TMPDIR": str(scratch),
        # joblib would put its copies of a site's rows in /dev/shm, where a kill leaves them behind.
        "JOBLIB_TEMP_FOLDER": str(scratch),
        leftovers.MARK: scratch.name,
        "PYTHONHASHSEED": _hash_seed(),
    }


def _hash_seed() -> str:
    """Fixed, so that sets of text have one order on every node and after every restart."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return chosen if chosen.isdecimal() else "0"
