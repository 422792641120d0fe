"""Where a run's files lie at the Director, and which of them may go."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl.core.state import RunState
from convoyfl.errors import Unreachable
from convoyfl.jobs import site_folder
from convoyfl.messages import ENDED, Blob, files_of, new_hash
from convoyfl.store.blobs import BlobFolder, discard, remove_if_empty, storage_errors
from convoyfl.store.folder import sync

_ABANDONED_AFTER = 3600


class RunFiles:
    """runs/ID/aggregator and runs/ID/site-*: blobs. work-ID: what the aggregator's steps wrote."""

    def __init__(self, folder: Path, work_root: Path) -> None:
        self.root = folder
        self._work_root = work_root
        self._folders: dict[str, dict[str | None, BlobFolder]] = {}

    def blobs(self, run: str, site: str | None = None) -> BlobFolder:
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
        try:
            yield
        except Unreachable:
            raise  # the user's process tries again, and need not send them twice
        except Exception:
            discard(self.uploads(owner, run).path)
            raise

    def drop_abandoned_uploads(self) -> None:
        for folder in self.root.glob("uploads/*"):
            with suppress(OSError):
                touched = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
                if time.time() - touched > _ABANDONED_AFTER:
                    discard(folder)

    async def adopt_uploads(self, owner: str, run: str, blobs: dict[str, Blob]) -> BlobFolder:
        uploads = self.uploads(owner, run)
        if not all(map(uploads.has, blobs.values())):
            raise Unreachable("The Director restarted during the upload.")
        await uploads.sync(blobs)
        return uploads

    def move_in(self, uploads: BlobFolder, run: str, blobs: dict[str, Blob]) -> None:
        folder = self.blobs(run)
        folder.create()
        if blobs:
            with storage_errors(folder.path):
                for digest in blobs:
                    (uploads.path / digest).replace(folder.path / digest)
                sync(folder.path)
            discard(uploads.path)

    def after_step(self, state: RunState) -> None:
        if not state.keep_steps:
            self.blobs(state.id).make_spares(state.aggregator_files())

    def tidy(self, state: RunState) -> None:
        """Keep only what the run needs as it stands. Its worker must not be running."""
        if not state.keep_steps:
            self.blobs(state.id).sweep(state.aggregator_files())
        parts = state.round.parts if state.round else {}
        for site in state.members if not state.keep_steps else ():
            folder, part = self.blobs(state.id, site), parts.get(site)
            folder.sweep(files_of(part.result.state if part and part.result else None))
            if state.status == "completed" and folder.path.exists():
                discard(folder.path)
        remove_if_empty(self.work(state.id))
        if state.status == "completed":  # so that a start has only large states to look at
            remove_if_empty(self.blobs(state.id).path, self.blobs(state.id).path.parent)
        if state.status in ENDED:
            self.forget(state.id)

    def forget(self, run: str) -> None:
        if not any(folder.pins for folder in self._folders.get(run, {}).values()):
            self._folders.pop(run, None)

    def delete(self, run: str) -> None:
        discard(self.root / "runs" / run, self.work(run))
        self._folders.pop(run, None)

    def sweep_at_start(self, find: Callable[[str], RunState | None]) -> None:
        discard(self.root / "uploads", *self.root.glob("discarded-*"))
        for path in list(self.root.glob("runs/*")):
            if state := find(path.name):
                discard(*path.glob("discarded-*"))
                self.tidy(state)
            else:
                discard(path)
