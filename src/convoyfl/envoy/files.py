"""Where a run's files lie at a site, and which of them may go."""

from contextlib import suppress
from pathlib import Path

from convoyfl import limits
from convoyfl.core.envoy.holding import Holding
from convoyfl.disk.blobs import BlobFolder, discard, remove_if_empty, sweep_runs
from convoyfl.protocol.jobs import FIRST_FILES

_OUTPUT_BYTES = 16 * limits.MIB


class SiteFiles:
    """runs/ID/blobs: state. runs/ID/output.log: prints. work-ID: what the steps wrote."""

    def __init__(self, folder: Path) -> None:
        self._root = folder
        self._blobs: dict[str, BlobFolder] = {}

    @classmethod
    def create(cls, folder: Path, work_root: Path) -> "SiteFiles":
        if work_root != folder:  # noted, so that the operator's commands find it too
            (folder / "work-root").unlink(missing_ok=True)
            (folder / "work-root").symlink_to(work_root)
        return cls(folder)

    def blobs(self, run: str) -> BlobFolder:
        if run not in self._blobs:
            self._blobs[run] = BlobFolder(self._root / "runs" / run / "blobs")
        return self._blobs[run]

    def work(self, run: str) -> Path:
        link = self._root / "work-root"
        if link.is_symlink():  # a folder that several Envoys may share
            return link.readlink() / f"work-{self._root.name}-{run}"
        return self._root / f"work-{run}"

    def _outputs(self, run: str) -> tuple[Path, Path]:
        return self._root / "runs" / run / "output.log.1", self._root / "runs" / run / "output.log"

    def read_output(self, run: str) -> bytes:
        return b"".join(path.read_bytes() for path in self._outputs(run) if path.exists())

    def log_output(self, run: str, text: str) -> None:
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
            (folder.path.parent / FIRST_FILES).unlink(missing_ok=True)
            remove_if_empty(folder.path, folder.path.parent)
        if not folder.unclaimed:
            del self._blobs[holding.run]

    def delete(self, run: str) -> None:
        discard(self._root / "runs" / run, self.work(run))

    def sweep_at_start(self, holdings: list[Holding]) -> None:
        by_run = {holding.run: holding for holding in holdings}

        def sweep(run: str) -> bool:
            holding = by_run.get(run)
            if holding and holding.is_deleted and holding.settled:  # the command was interrupted
                self.delete(run)
            elif holding:
                self.blobs(run).sweep_at_start(holding.files())
                self.tidy(holding)
            return holding is not None

        sweep_runs(self._root, sweep)
