"""One worker, as its node sees it: its messages, its output, its health and its end.

A worker is sent jobs, and answers each with one reply. Steps can crash or freeze it, so it cannot
be relied on to say that it has failed. `Worker` therefore watches it from outside, and gives its
node two promises:

- However the worker fails, the node gets one `Failed` reply, and no reply after that.
- Once `end` has returned, the worker and all that it started are gone.

A worker is HEARD while its replies count, and FAILED once the node has been given its `Failed`. It
is MUTED if we have decided to end it, and have reported no failure.

| state         | event                        | next   | what is done                            |
| ------------- | ---------------------------- | ------ | --------------------------------------- |
|               | it is made                   | HEARD  | start the process, and send it `Setup`  |
| HEARD         | it replies                   | HEARD  | pass on its output, and then the reply  |
| HEARD         | it replies `Failed`          | FAILED | the same                                |
| HEARD         | it exits                     | FAILED | pass on its last replies, then a crash  |
| HEARD         | the watchdog gives it up     | MUTED  | ask for its stack                       |
| MUTED         | the time for the stack is up | FAILED | pass on that it is unresponsive         |
| HEARD, MUTED  | our watching of it raises    | FAILED | pass on `supervision_failure`           |
| HEARD         | `end`                        | MUTED  | end the processes                       |
| MUTED, FAILED | `end`                        | same   | end the processes                       |
| MUTED, FAILED | it replies or exits          | same   | nothing is passed on                    |

The processes are ended in three steps, each firmer than the last:

1. The channel is closed. An idle worker gets a moment to exit by itself.
2. The lifeline is closed, and the reaper kills all that is below it.
3. If the reaper was killed or takes too long, we find the processes by their mark and kill them.
"""

import asyncio
import errno
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import msgspec
import psutil

from convoyfl import limits
from convoyfl.core.watchdog import Vitals, Watchdog
from convoyfl.disk.faults import cause_and_cure
from convoyfl.errors import Kind, StorageError
from convoyfl.linux import processes
from convoyfl.linux.files import read_start
from convoyfl.node import background
from convoyfl.node.supervisor import leftovers
from convoyfl.node.supervisor.launch import launch
from convoyfl.node.supervisor.output import OutputMeter
from convoyfl.node.supervisor.vitals import Probe
from convoyfl.protocol import jobs
from convoyfl.protocol.jobs import Failed, Job, Reply, Setup
from convoyfl.text import bounded, size

_decode_reply = msgspec.msgpack.Decoder(Reply).decode

_EXIT_GRACE = 0.7  # for an idle worker to flush the files that its steps left open
_REAPER_GRACE = 1.0
_STACK_GRACE = 0.2  # a signal handler cannot say that it is done
_PIPE_BYTES = 64 * limits.KIB  # all that a pipe can hold


@dataclass(frozen=True)
class WorkerPaths:
    """Where a worker runs, and on which Python."""

    records: Path  # where the node notes its workers
    directory: Path  # the steps' working directory
    python: str = sys.executable


class _State(Enum):
    """See the table at the top of this file."""

    HEARD = auto()
    MUTED = auto()
    FAILED = auto()


@asynccontextmanager
async def supervised(
    setup: Setup, paths: WorkerPaths, on_output: Callable[[str], None]
) -> AsyncIterator["Worker"]:
    """Run a worker. On leaving the block, it and all that it started are gone."""
    with ExitStack() as resources:
        worker = Worker(setup, paths, on_output, resources)
        try:
            yield worker
        finally:
            await _outlast(background.start(worker.end()))


async def _outlast(task: asyncio.Future[None]) -> None:
    """Wait for the task's end even if cancelled meanwhile, or processes could be left behind."""
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


def supervision_failure(error: Exception) -> Failed:
    """For when the node itself could not do its part, such as starting the process."""
    if isinstance(error, StorageError):
        return Failed("storage", None, str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        text = f"{error.filename} could not be written: {cause_and_cure(error)}"
        return Failed("storage", None, text)
    logging.getLogger("convoyfl").error("A worker could not be supervised.", exc_info=error)
    cause = error.strerror if isinstance(error, OSError) else type(error).__name__
    text = f"The worker could not be run ({cause}). Its node's log has more."
    return Failed("crash", None, text, retry=True)


class Worker(asyncio.Protocol):
    """A running worker. Get one from `supervised`; the top of this file has its life."""

    def __init__(
        self,
        setup: Setup,
        paths: WorkerPaths,
        on_output: Callable[[str], None],
        resources: ExitStack,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._setup = setup
        self._state = _State.HEARD
        self._open_jobs = 0
        self._replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []  # until the transport is there
        self._exited = asyncio.Event()
        self._meter = OutputMeter(on_output)
        self._child = launch(paths.python, paths.directory, paths.records, resources)
        self._probe = Probe(self._child.reaper.pid, self._child.pulse)
        self._loop.add_reader(self._child.exited, self._on_exit)
        resources.callback(self._loop.remove_reader, self._child.exited)
        self._loop.add_reader(self._child.output, self._read_output)
        resources.callback(self._loop.remove_reader, self._child.output)
        self._watching = background.start(self._watch())
        self.send(setup)

    def send(self, job: Job) -> None:
        """Never waits. If the worker cannot take the job, a `Failed` reply says so."""
        self._open_jobs += 1
        if self._transport:
            self._transport.write(jobs.framed(job))
        else:
            self._unsent.append(jobs.framed(job))

    async def reply(self) -> Reply:
        """The next reply. A crash or a freeze comes as `Failed`, after which nothing follows."""
        return await self._replies.get()

    async def end(self) -> None:
        """End the worker and all that it started, whatever they are doing."""
        child = self._child
        if self._state is _State.HEARD:
            self._state = _State.MUTED
        self._watching.cancel()
        if self._transport:
            self._transport.abort()
        if not self._open_jobs:
            await self._wait_for_exit(_EXIT_GRACE)
        child.lifeline.shutdown(socket.SHUT_WR)  # as this process's own death would
        has_exited = await self._wait_for_exit(_REAPER_GRACE)
        if not has_exited or child.reaper.returncode != 0:
            child.reaper.kill()
            try:
                await asyncio.to_thread(leftovers.kill_marked, {child.scratch.name})
            finally:
                # Last, as the group also holds the processes that clean up shared memory.
                processes.kill_group(child.reaper.pid)
            await self._exited.wait()
        self._read_output(to_the_end=True)

    # Replies and output

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        with self._failing_the_step():
            transport.writelines(self._unsent)

    def data_received(self, data: bytes) -> None:
        with self._failing_the_step():
            self._received += data
            self._pass_on_whole_replies()

    def _pass_on_whole_replies(self) -> None:
        while len(self._received) >= jobs.FRAME.size:
            (length,) = jobs.FRAME.unpack_from(self._received)
            end = jobs.FRAME.size + length
            if len(self._received) < end:
                return
            reply = _decode_reply(self._received[jobs.FRAME.size : end])
            del self._received[:end]
            self._open_jobs -= 1
            self._pass_on(reply)

    def _pass_on(self, reply: Reply) -> None:
        if self._state is _State.HEARD:
            self._read_output(to_the_end=True)  # so that a step's prints come before its outcome
        if self._state is not _State.HEARD:  # asked again, as reading the output may have failed
            return
        if isinstance(reply, Failed):
            self._fail(reply)
        else:
            self._replies.put_nowait(reply)

    def _read_output(self, to_the_end: bool = False) -> None:
        """`to_the_end` passes on an unfinished last line too."""
        with self._failing_the_step():
            with suppress(BlockingIOError):
                if data := os.read(self._child.output, _PIPE_BYTES):
                    self._meter.feed(data)
                else:
                    self._loop.remove_reader(self._child.output)
            if to_the_end:
                self._meter.flush()

    # Failing

    @contextmanager
    def _failing_the_step(self) -> Iterator[None]:
        """For all that the loop calls by itself. A worker that is not watched must not go on."""
        try:
            yield
        except Exception as error:
            self._fail(supervision_failure(error))

    def _fail(self, failed: Failed) -> None:
        if self._state is not _State.FAILED:
            self._state = _State.FAILED
            self._replies.put_nowait(failed)

    def _failure(self, kind: Kind, sentence: str, step: str | None) -> Failed:
        """With the worker's stack, which holds files, lines and functions, and never a value."""
        dump = read_start(self._child.stack, limits.MIB).decode(errors="replace")
        threads = [
            paragraph
            for paragraph in dump.split("\n\n")
            # Left out as noise: the heartbeat's thread, and Python's list of loaded modules.
            if "in _beat_for_ever" not in paragraph
            and not paragraph.startswith("Extension modules")
        ]
        stack = "\n\n".join(threads)
        text = self._setup.experiment.bundle.with_cells(f"{sentence}\n{stack}".strip())
        return Failed(kind, step, bounded(text), retry=True)

    # A worker that exits

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._child.exited)
        self._exited.set()
        with self._failing_the_step():
            self._report_exit(self._child.reaper.wait())

    def _report_exit(self, reapers_status: int) -> None:
        with suppress(OSError):  # a last message tells more than the exit does
            while data := self._child.channel.recv(limits.MIB):
                self.data_received(data)
        try:
            status = int(self._child.lifeline.recv(32))
        except (OSError, ValueError):  # the reaper did not live to tell the worker's status
            status = reapers_status
        _, step = self._probe.step()
        self._pass_on(self._failure("crash", _describe_exit(status, self._probe.memory), step))

    async def _wait_for_exit(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
        return self._exited.is_set()

    # A worker that hangs

    async def _watch(self) -> None:
        with self._failing_the_step():
            await self._loop.create_unix_connection(lambda: self, sock=self._child.channel)
            await self._check_vitals()

    async def _check_vitals(self) -> None:
        watchdog = Watchdog(self._setup.experiment.rules)
        sampled_at = time.monotonic()
        while self._state is _State.HEARD:
            await asyncio.sleep(watchdog.period)
            now = time.monotonic()
            # Time in which this process was itself held up does not count against the worker.
            elapsed = min(now - sampled_at, 2 * watchdog.period)
            sampled_at = now
            begun, step = self._probe.step()
            busy = self._open_jobs > 0
            vitals = Vitals(self._probe.beats(), self._probe.work(busy), begun, bool(step), busy)
            if verdict := watchdog.judge(vitals, elapsed):
                await self._give_up(verdict, step)

    async def _give_up(self, verdict: str, step: str | None) -> None:
        if self._state is not _State.HEARD:  # it failed while we slept
            return
        # Muted first: our signal may cut a system call short, and so spoil the step's result.
        self._state = _State.MUTED
        with suppress(Exception):  # the verdict stands without a stack
            worker = self._probe.worker()
            if worker and worker.status() != psutil.STATUS_STOPPED:
                worker.send_signal(processes.stack_signal())
                await self._wait_for_exit(_STACK_GRACE)
        self._fail(self._failure("unresponsive", verdict, step))


def _describe_exit(status: int, memory: int) -> str:
    """`status` is negative for a signal. `memory` is the worker's last known use, or 0."""
    if status >= 0:
        return f"The worker exited with status {status}, without reporting an error."
    number = -status
    name = signal.Signals(number).name if number in set(signal.Signals) else str(number)
    text = f"The worker was killed by {name} ({signal.strsignal(number)})."
    if processes.was_killed_outright(status):
        used = f" It was last seen using {size(memory)}." if memory else ""
        text += (
            f" Unless someone killed it, it most likely ran out of memory.{used} Try a "
            "smaller batch or a higher memory limit."
        )
    return text
