"""One worker: its process, its messages, its output and its health."""

import asyncio
import errno
import logging
import mmap
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from convoyfl.core.watchdog import Vitals, Watchdog
from convoyfl.disk.faults import cause_and_cure
from convoyfl.errors import Kind, StorageError
from convoyfl.linux import processes
from convoyfl.linux.files import memory_file, read_start
from convoyfl.node import background
from convoyfl.node.supervisor import leftovers
from convoyfl.node.supervisor.output import OutputMeter
from convoyfl.node.supervisor.vitals import Probe
from convoyfl.protocol import jobs
from convoyfl.protocol.jobs import Failed, Job, Reply, Setup
from convoyfl.protocol.messages import encode
from convoyfl.text import bounded, size

_decode_reply = msgspec.msgpack.Decoder(Reply).decode

_EXIT_GRACE = 0.7  # for an idle worker to flush the files that its steps left open
_REAPER_GRACE = 1.0


@dataclass(frozen=True)
class WorkerPaths:
    records: Path  # where the node notes its workers
    directory: Path  # the steps' working directory
    python: str = sys.executable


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


def _hash_seed() -> str:
    """Fixed, so that sets of text have one order on every node and after every restart."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return chosen if chosen.isdecimal() else "0"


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
    return Failed(
        "crash", None, f"The worker could not be run ({cause}). Its node's log has more.", True
    )


class Worker(asyncio.Protocol):
    def __init__(
        self,
        setup: Setup,
        paths: WorkerPaths,
        on_output: Callable[[str], None],
        resources: ExitStack,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._setup = setup
        self._replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._open_jobs = 0
        self._over = False  # nothing more that the worker says is passed on
        self._has_failed = False
        self._exited = asyncio.Event()
        self._meter = OutputMeter(on_output)
        self._spawn(paths, resources)
        self._watching = background.start(self._watch())
        self.send(setup)

    def send(self, job: Job) -> None:
        body = encode(job)
        self._open_jobs += 1
        write = self._transport.write if self._transport else self._unsent.append
        write(jobs.FRAME.pack(len(body)) + body)

    async def reply(self) -> Reply:
        """The next reply. A crash or a freeze comes as `Failed`, after which nothing follows."""
        return await self._replies.get()

    async def end(self) -> None:
        self._over = True
        self._watching.cancel()
        if self._transport:
            self._transport.abort()
        if not self._open_jobs:
            await self._wait_for_exit(_EXIT_GRACE)
        self._lifeline.shutdown(socket.SHUT_WR)  # as this process's own death would
        if not await self._wait_for_exit(_REAPER_GRACE) or self._reaper.returncode:
            self._reaper.kill()
            try:
                await asyncio.to_thread(leftovers.kill_marked, {self._scratch.name})
            finally:  # last, as the group holds the trackers too
                processes.kill_group(self._reaper.pid)
            await self._exited.wait()
        self._read_output(to_the_end=True)

    @contextmanager
    def _failing_the_step(self) -> Iterator[None]:
        """For all that the loop calls by itself. A worker that is not watched must not go on."""
        try:
            yield
        except Exception as error:
            failed = supervision_failure(error)
            if not self._has_failed:
                self._fail(failed)

    def _fail(self, failed: Failed) -> None:
        self._over = self._has_failed = True
        self._replies.put_nowait(failed)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        with self._failing_the_step():
            transport.writelines(self._unsent)

    def data_received(self, data: bytes) -> None:
        with self._failing_the_step():
            self._take(data)

    def _take(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= jobs.FRAME.size:
            end = jobs.FRAME.size + jobs.FRAME.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            reply = _decode_reply(self._received[jobs.FRAME.size : end])
            del self._received[:end]
            self._open_jobs -= 1
            self._pass_on(reply)

    def _pass_on(self, reply: Reply) -> None:
        if not self._over:
            self._read_output(to_the_end=True)  # so that a step's prints come before its outcome
        if self._over:
            return
        if isinstance(reply, Failed):
            self._fail(reply)
        else:
            self._replies.put_nowait(reply)

    def _spawn(self, paths: WorkerPaths, resources: ExitStack) -> None:
        def closing(descriptor: int, owner: ExitStack = resources) -> int:
            owner.callback(os.close, descriptor)
            return descriptor

        paths.directory.mkdir(0o700, parents=True, exist_ok=True)
        self._scratch = leftovers.record(paths.records)
        resources.callback(leftovers.forget, paths.records, self._scratch)
        with ExitStack() as theirs:
            self._channel, their_channel = socket.socketpair()
            self._lifeline, their_lifeline = socket.socketpair()
            for ours, other in ((self._channel, their_channel), (self._lifeline, their_lifeline)):
                resources.enter_context(ours).setblocking(False)
                theirs.enter_context(other)
            self._output, their_output = os.pipe()
            os.set_blocking(closing(self._output), False)
            # In memory, so that a full disk cannot silence them.
            self._stack = closing(memory_file("stack"))
            page = closing(memory_file("pulse"), theirs)
            os.ftruncate(page, jobs.PULSE_BYTES)
            pulse = resources.enter_context(mmap.mmap(page, jobs.PULSE_BYTES))
            passed = their_channel.fileno(), their_lifeline.fileno(), page, self._stack
            environment = {
                "TMPDIR": str(self._scratch),
                # Not /dev/shm: here its copies of the rows go even if every process is killed.
                "JOBLIB_TEMP_FOLDER": str(self._scratch),
                leftovers.MARK: self._scratch.name,
                "PYTHONHASHSEED": _hash_seed(),
            }
            self._reaper = subprocess.Popen(
                [paths.python, "-P", "-m", "convoyfl.worker", *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=closing(their_output, theirs),
                stderr=subprocess.STDOUT,
                cwd=paths.directory,
                env=os.environ | environment,
                pass_fds=passed,
                start_new_session=True,
            )
        self._probe = Probe(self._reaper.pid, pulse)
        # Seen by process id: a forked child could keep any socket open.
        self._pidfd = closing(processes.exit_descriptor(self._reaper.pid))
        for descriptor, callback in (self._pidfd, self._on_exit), (self._output, self._read_output):
            self._loop.add_reader(descriptor, callback)
            resources.callback(self._loop.remove_reader, descriptor)

    def _read_output(self, to_the_end: bool = False) -> None:
        with self._failing_the_step():
            with suppress(BlockingIOError):
                if data := os.read(self._output, 1 << 16):  # all that a pipe can hold
                    self._meter.feed(data)
                else:
                    self._loop.remove_reader(self._output)
            if to_the_end:
                self._meter.flush()

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._pidfd)
        self._exited.set()
        with self._failing_the_step():
            self._report_exit(self._reaper.wait())

    def _report_exit(self, status: int) -> None:
        with suppress(OSError):  # a last message tells more than the exit does
            while data := self._channel.recv(1 << 20):
                self.data_received(data)
        with suppress(OSError, ValueError):
            status = int(self._lifeline.recv(32))
        self._pass_on(self._failure("crash", self._describe_exit(status), self._probe.step()[1]))

    async def _wait_for_exit(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
        return self._exited.is_set()

    async def _watch(self) -> None:
        with self._failing_the_step():
            await self._loop.create_unix_connection(lambda: self, sock=self._channel)
            await self._check_vitals()

    async def _check_vitals(self) -> None:
        watchdog, sampled = Watchdog(self._setup.experiment.rules), time.monotonic()
        while not self._over:
            await asyncio.sleep(watchdog.period)
            # Time in which this process was itself held up does not count against the worker.
            elapsed, sampled = (
                min(time.monotonic() - sampled, 2 * watchdog.period),
                time.monotonic(),
            )
            (begun, step), busy = self._probe.step(), self._open_jobs > 0
            vitals = Vitals(self._probe.beats(), self._probe.work(busy), begun, bool(step), busy)
            if verdict := watchdog.judge(vitals, elapsed):
                # Over first: our signal may cut a system call short, and the step's result with it.
                self._over = True
                await self._ask_for_stack()
                self._fail(self._failure("unresponsive", verdict, step))

    async def _ask_for_stack(self) -> None:
        with suppress(Exception):  # the verdict stands without a stack
            if (worker := self._probe.worker()) and worker.status() != psutil.STATUS_STOPPED:
                worker.send_signal(processes.stack_signal())
                await self._wait_for_exit(0.2)  # a signal handler cannot say that it is done

    def _describe_exit(self, status: int) -> str:
        if status >= 0:
            return f"The worker exited with status {status}, without reporting an error."
        name = signal.Signals(-status).name if -status in set(signal.Signals) else str(-status)
        text = f"The worker was killed by {name} ({signal.strsignal(-status)})."
        if processes.was_killed_outright(status):
            used = (
                f" It was last seen using {size(self._probe.memory)}." if self._probe.memory else ""
            )
            text += (
                f" Unless someone killed it, it most likely ran out of memory.{used} Try a "
                "smaller batch or a higher memory limit."
            )
        return text

    def _failure(self, kind: Kind, sentence: str, step: str | None) -> Failed:
        # The dump holds files, lines and function names, and never a value.
        dump = read_start(self._stack, 1 << 20).decode(errors="replace")
        threads = [each for each in dump.split("\n\n") if "in _beat_for_ever" not in each]
        stack = "\n\n".join(each for each in threads if not each.startswith("Extension modules"))
        text = self._setup.experiment.bundle.with_cells(f"{sentence}\n{stack}".strip())
        return Failed(kind, step, bounded(text), retry=True)
