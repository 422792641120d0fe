"""Brings a task's files to the site, and takes its result to the Director."""

import asyncio
from collections.abc import Callable

from convoyfl.envoy.bulk import BulkLink
from convoyfl.envoy.files import SiteFiles
from convoyfl.envoy.link import Link
from convoyfl.node import background, crashpoints
from convoyfl.protocol.messages import Task, TaskId, TaskResult, files_of


class Transfers:
    """Runs one download or one upload at a time, for the current task.

    A transfer outlasts any fault of the link. So an error that reaches `on_fetched` or
    `on_upload_failed` is one that trying again would not cure, such as a full disk.
    """

    def __init__(
        self,
        link: Link,
        bulk: BulkLink,
        files: SiteFiles,
        on_fetched: Callable[[TaskId, Exception | None], None],
        on_upload_failed: Callable[[str, Exception], None],
    ) -> None:
        self._link = link
        self._bulk = bulk
        self._files = files
        self._on_fetched = on_fetched
        self._on_upload_failed = on_upload_failed
        self._under_way: asyncio.Future[None] | None = None

    def download(self, task: Task) -> None:
        """Get the task's files that the site lacks, and then call `on_fetched`."""
        self._under_way = background.start(self._download(task))

    def deliver(self, result: TaskResult) -> None:
        """Send a result, its files first. Asking again during its upload changes nothing."""
        if not files_of(result.state):
            self._link.send(result)
        elif self._under_way is None:
            self._under_way = background.start(self._upload(result))

    def stop(self) -> None:
        """Give up the transfer, and take back any result that is still waiting for the link."""
        if self._under_way:
            self._under_way.cancel()
        self._under_way = None
        self._link.drop_results()

    async def close(self) -> None:
        if under_way := self._under_way:
            self.stop()
            await asyncio.wait([under_way])

    async def _download(self, task: Task) -> None:
        failure = None
        try:
            await self._bulk.download(task, self._files.blobs(task.id.run))
        except Exception as error:
            failure = error
        self._under_way = None
        self._on_fetched(task.id, failure)

    async def _upload(self, result: TaskResult) -> None:
        run = result.task.run
        try:
            await self._bulk.upload(result, self._files.blobs(run))
        except Exception as error:
            self._under_way = None
            self._on_upload_failed(run, error)
        else:
            crashpoints.reach("envoy.after_upload")
            self._under_way = None
            self._link.send(result)
