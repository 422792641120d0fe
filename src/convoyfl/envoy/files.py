"""Where a run's files lie at a site, and which of them may go."""

from contextlib import suppress
from pathlib import Path

from convoyfl import limits
from convoyfl.core.envoy.holding import Holding
from convoyfl.disk.blobs import BlobFolder, discard, remove_if_empty, sweep_runs
from convoyfl.protocol.jobs import FIRST_FILES, SENT_FILES

_OUTPUT_BYTES = 16 * limits.MIB  # in each of a run's two output files
_WORK_ROOT_LINK = "work-root"


class SiteFiles:
    """The files in an Envoy's folder that belong to runs.

    runs/ID/blobs         the states of the site and of the flow
    runs/ID/output.log    what the steps printed; the part before is in output.log.1
    work-ID               what the steps wrote
    work-root             a link, if the work folders lie elsewhere
    """

    def __init__(self, folder: Path) -> None:
        self._root = folder
        self._blobs: dict[str, BlobFolder] = {}

    @classmethod
    def create(cls, folder: Path, work_root: Path) -> "SiteFiles":
        """For the Envoy's start. It notes `work_root`, so that commands find that too."""
        if work_root != folder:
            link = folder / _WORK_ROOT_LINK
            link.unlink(missing_ok=True)
            link.symlink_to(work_root)
        return cls(folder)

    def blobs(self, run: str) -> BlobFolder:
        """The same object each time, since it remembers which files are synced or unclaimed."""
        if run not in self._blobs:
            self._blobs[run] = BlobFolder(self._run_folder(run) / "blobs")
        return self._blobs[run]

    def work(self, run: str) -> Path:
        """The working directory of the run's steps."""
        link = self._root / _WORK_ROOT_LINK
        if link.is_symlink():  # several Envoys may share that folder, so the name tells them apart
            return link.readlink() / f"work-{self._root.name}-{run}"
        return self._root / f"work-{run}"

    def _run_folder(self, run: str) -> Path:
        return self._root / "runs" / run

    def _outputs(self, run: str) -> tuple[Path, Path]:
        """The older file and the newer one."""
        folder = self._run_folder(run)
        return folder / "output.log.1", folder / "output.log"

    def read_output(self, run: str) -> bytes:
        return b"".join(path.read_bytes() for path in self._outputs(run) if path.exists())

    def log_output(self, run: str, text: str) -> None:
        """Add a line. If the disk does not take it, it is lost, and the run goes on."""
        older, path = self._outputs(run)
        with suppress(OSError), path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")
            if file.tell() > _OUTPUT_BYTES:
                path.replace(older)

    def tidy(self, holding: Holding) -> None:
        """Keep what resuming needs or, once the run is settled, only the site's own results."""
        if holding.is_damaged or holding.lacks_last_state:
            return  # the files that it does not name may be the ones that matter
        folder = self.blobs(holding.run)
        if holding.settled:
            folder.unclaimed.clear()
        folder.sweep(holding.files())
        remove_if_empty(self.work(holding.run))
        if holding.settled:
            for note in (FIRST_FILES, SENT_FILES):
                (folder.path.parent / note).unlink(missing_ok=True)
            remove_if_empty(folder.path, folder.path.parent)
        if not folder.unclaimed:
            del self._blobs[holding.run]

    def delete(self, run: str) -> None:
        discard(self._run_folder(run), self.work(run))

    def sweep_at_start(self, holdings: list[Holding]) -> None:
        """Finish whatever tidying or deleting a crash has cut short."""
        by_run = {holding.run: holding for holding in holdings}

        def sweep(run: str) -> bool:
            holding = by_run.get(run)
            if holding is None:
                return False
            if holding.is_deleted and holding.settled:
                self.delete(run)
            else:
                self.blobs(run).sweep_at_start(holding.files())
                self.tidy(holding)
            return True

        sweep_runs(self._root, sweep)
