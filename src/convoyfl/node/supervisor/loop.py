"""The life of one worker, which is the same under the Director and under an Envoy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from convoyfl.disk.blobs import BlobFolder
from convoyfl.node import crashpoints
from convoyfl.node.journal.database import Database
from convoyfl.node.supervisor.process import Worker, WorkerPaths, supervised
from convoyfl.protocol.jobs import Failed, Ready, Reply, Setup, StepDone, TaskDone


@dataclass(frozen=True)
class Listener:
    """How a node hears from its worker."""

    on_start: Callable[[Worker], None]  # from now on it may be sent jobs
    on_output: Callable[[str], None]
    on_notice: Callable[[str], None]
    on_reply: Callable[[Reply], None]  # the files that a reply names are durable by then


async def supervise(
    setup: Setup, paths: WorkerPaths, blobs: BlobFolder, journal: Database, listener: Listener
) -> NoReturn:
    """Start a worker and pass on all that it says, until cancelled.

    A crash or a freeze is a `Failed` reply like any other, and the node's core decides what
    follows. An exception means that the node itself could not do its part. Either way the worker
    and all that it started are gone before this ends.
    """
    role = "envoy" if setup.site else "director"
    blobs.create()
    setup.accepted_build = journal.accepted_build(setup.run, setup.own)
    async with supervised(setup, paths, listener.on_output) as worker:
        listener.on_start(worker)
        while True:
            reply = await worker.reply()
            if not isinstance(reply, Failed):
                for notice in reply.notices:
                    listener.on_notice(notice)
            if isinstance(reply, Ready):
                journal.narrow_acceptance(setup, reply.build)
            elif isinstance(reply, StepDone | TaskDone):
                crashpoints.reach(f"{role}.before_sync")
                # Synced first: the node is about to commit a row that names these files.
                await blobs.sync(reply.files())
            listener.on_reply(reply)
