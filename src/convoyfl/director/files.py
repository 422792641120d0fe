"""Where a run's files lie at the Director, and which of them may go."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl.core.director.state import RunState
from convoyfl.director.journal import DamagedRun, Journal
from convoyfl.disk.blobs import (
    DISCARDED,
    BlobFolder,
    discard,
    remove_if_empty,
    storage_errors,
    sweep_runs,
)
from convoyfl.disk.files import sync
from convoyfl.errors import Unreachable
from convoyfl.protocol.jobs import FIRST_FILES, SENT_FILES, site_folder
from convoyfl.protocol.messages import ENDED, Blob, files_of, new_hash

_ABANDONED_AFTER = 3600  # seconds


class RunFiles:
    """The files of all runs.

    | folder               | what it holds                                          |
    | -------------------- | ------------------------------------------------------ |
    | `runs/ID/aggregator` | the blobs of checkpoints, broadcasts and own state     |
    | `runs/ID/site-*`     | the blobs of one site's results                        |
    | `uploads/*`          | a user's blobs, until their submission or resume is in |
    | `work-ID`            | what the aggregator's steps wrote                      |
    """

    def __init__(self, folder: Path, work_root: Path) -> None:
        self.root = folder
        self._work_root = work_root
        self._folders: dict[str, dict[str | None, BlobFolder]] = {}

    def blobs(self, run: str, site: str | None = None) -> BlobFolder:
        """The folder of a site's results, or with no site the aggregator's."""
        folders = self._folders.setdefault(run, {})
        if site not in folders:
            path = self.root / "runs" / run / "aggregator"
            folders[site] = BlobFolder(path if site is None else site_folder(path, site))
        return folders[site]

    def work(self, run: str) -> Path:
        return self._work_root / f"work-{run}"

    def uploads(self, owner: str, run: str) -> BlobFolder:
        """A user's files until they belong to a run."""
        return BlobFolder(self.root / "uploads" / new_hash(f"{owner}/{run}".encode()).hexdigest())

    @contextmanager
    def dropping_if_refused(self, owner: str, run: str) -> Iterator[None]:
        """If the block refuses the user's request, remove what was uploaded for it."""
        try:
            yield
        except Unreachable:
            raise  # the user's process tries again, and need not send them twice
        except Exception:
            discard(self.uploads(owner, run).path)
            raise

    def drop_abandoned_uploads(self) -> None:
        """Remove those that no request has followed for a long time."""
        for folder in self.root.glob("uploads/*"):
            with suppress(OSError):
                touched = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
                if time.time() - touched > _ABANDONED_AFTER:
                    discard(folder)

    async def adopt_uploads(self, owner: str, run: str, blobs: dict[str, Blob]) -> BlobFolder:
        """Make a user's files durable, ready for `move_in`. `Unreachable` has them sent again."""
        uploads = self.uploads(owner, run)
        if not all(map(uploads.has, blobs.values())):
            raise Unreachable("The Director restarted during the upload.")
        await uploads.sync(blobs)
        return uploads

    def move_in(self, uploads: BlobFolder, run: str, blobs: dict[str, Blob]) -> None:
        """Move a user's files into the run's folder, durably."""
        folder = self.blobs(run)
        folder.create()
        if blobs:
            with storage_errors(folder.path):
                for digest in blobs:
                    (uploads.path / digest).replace(folder.path / digest)
                sync(folder.path)
            discard(uploads.path)

    def after_step(self, state: RunState) -> None:
        """Call once an aggregator step is committed. The files that it replaced become spares."""
        for folder in self._folders.get(state.id, {}).values():
            folder.unclaimed.clear()
        if not state.keep_steps:
            with suppress(OSError):  # the next write there will report what is wrong
                self.blobs(state.id).make_spares(state.aggregator_files())

    def tidy(self, state: RunState) -> None:
        """Keep only what the run needs as it stands. Its worker must not be running."""
        if isinstance(state, DamagedRun):
            return
        aggregator = self.blobs(state.id).path
        for folder, keep in self._needs(state):
            folder.sweep(keep)
            if state.status == "completed" and folder.path != aggregator and folder.path.exists():
                discard(folder.path)
        remove_if_empty(self.work(state.id))
        if state.status == "completed":  # so that a start has only large states to look at
            for note in (FIRST_FILES, SENT_FILES):
                (aggregator.parent / note).unlink(missing_ok=True)
            remove_if_empty(aggregator, aggregator.parent)
        if state.status in ENDED:
            self.forget(state.id)

    def _needs(self, state: RunState) -> Iterator[tuple[BlobFolder, dict[str, Blob]]]:
        """Each folder of the run from which files may go, and the files that must stay."""
        if state.keep_steps or isinstance(state, DamagedRun):
            return
        yield self.blobs(state.id), state.aggregator_files()
        parts = state.round.parts if state.round else {}
        for site in state.members:
            result = parts[site].result if site in parts else None
            yield self.blobs(state.id, site), files_of(result.state if result else None)

    def forget(self, run: str) -> None:
        """Drop what we know of the run's folders, unless that is keeping a file from a sweep."""
        if not any(each.pins or each.unclaimed for each in self._folders.get(run, {}).values()):
            self._folders.pop(run, None)

    def delete(self, run: str) -> None:
        discard(self.root / "runs" / run, self.work(run))
        self._folders.pop(run, None)

    def sweep_at_start(self, journal: Journal) -> None:
        """Remove what a crash left unfinished. A run that the journal does not know is left."""

        def sweep(run: str) -> bool:
            if state := journal.run(run):
                discard(*self.root.glob(f"runs/{run}/{DISCARDED}*"))
                if state.status != "completed":
                    for folder, keep in self._needs(state):
                        folder.sweep_at_start(keep)
                self.tidy(state)
            elif journal.was_deleted(run):
                self.delete(run)
            else:
                return False
            return True

        discard(self.root / "uploads")
        sweep_runs(self.root, sweep)
