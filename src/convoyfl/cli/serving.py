"""Runs a Director or an Envoy as this process, until it is told to stop or meets a fault."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from convoyfl.errors import ConvoyError
from convoyfl.linux import tuning
from convoyfl.node import background

# Serves until it is cancelled, and calls its argument once it is ready.
Serve = Callable[[Callable[[], None]], Awaitable[None]]

log = logging.getLogger("convoyfl")


def run_node(serve: Serve, parent_fd: int | None) -> None:
    """Serve until SIGTERM or Ctrl+C. A fault, also in the background, exits with status 1.

    `parent_fd` is the write end of a pipe, given by a process that has started this one. A byte
    on it says that the node is ready, and the node stops when that process has gone.
    """
    tuning.allow_many_files()
    tuning.tune_node()
    faults = _Faults()
    try:
        asyncio.run(_until_stopped(serve, parent_fd, faults))
    except Exception as error:
        faults.add(error)
    if faults.seen:
        sys.exit(1)
    log.info("Stopped. Unfinished runs go on at the next start.")


class _Faults:
    """Logs each fault once. A bare traceback would not do: the log's reader may take only JSON."""

    def __init__(self) -> None:
        self.seen: list[BaseException] = []

    def add(self, error: BaseException) -> None:
        if error in self.seen:
            return
        self.seen.append(error)
        if isinstance(error, ConvoyError | OSError):
            log.critical(str(error))
        else:
            text = f"Stopping after an internal error, {error!r}. Start the node again to go on."
            log.critical(text, exc_info=error)


async def _until_stopped(serve: Serve, parent_fd: int | None, faults: _Faults) -> None:
    def on_ready() -> None:
        if parent_fd is not None:
            os.write(parent_fd, b"!")

    loop = asyncio.get_running_loop()
    task = asyncio.ensure_future(serve(on_ready))

    def stop() -> None:
        if parent_fd is not None:
            loop.remove_reader(parent_fd)
        if not task.cancelling():  # a second cancellation would cut the clean-up short
            task.cancel()

    def on_fault(error: BaseException) -> None:
        faults.add(error)
        stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    if parent_fd is not None:
        # A pipe's write end counts as readable once its read end is closed.
        loop.add_reader(parent_fd, stop)
    with background.watched(on_fault), suppress(asyncio.CancelledError):
        await task
