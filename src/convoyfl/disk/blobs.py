"""A folder of blob files, from the side of the node that stores and moves them unread."""

import asyncio
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl import limits
from convoyfl.disk import spares
from convoyfl.disk.faults import DAMAGED, cause_and_cure, missing_state
from convoyfl.disk.files import sync
from convoyfl.errors import StorageError
from convoyfl.protocol.messages import DIGEST, Blob
from convoyfl.text import listing, size

DISCARDED = "discarded-"  # begins the name of anything that a node may remove at its start

_HEADROOM = 16 * limits.MIB  # left free for the journal
_discards = itertools.count()


@contextmanager
def storage_errors(folder: Path) -> Iterator[None]:
    """Raise the block's faults of the disk as `StorageError`, with their cause and cure."""
    try:
        yield
    except FileNotFoundError as error:
        raise StorageError(missing_state(Path(error.filename or folder))) from None
    except OSError as error:
        if error.errno is None:  # a broken connection and the Director's refusal are OSErrors too
            raise
        raise StorageError(f"{folder} could not be written: {cause_and_cure(error)}") from None


class BlobFolder:
    """Knows which files are here, makes them durable, and removes those that nothing needs.

    A file bears its digest only once it is whole, and is never changed after that. Beside whole
    blobs the folder may hold:

    | name             | what it is                                         |
    | ---------------- | -------------------------------------------------- |
    | `DIGEST.part`    | a transfer that is under way, or that broke off    |
    | `DIGEST.PID.N`   | a file that a worker is writing                    |
    | `DIGEST.damaged` | a needed blob that failed its checksum             |
    | `spare-*`        | an old file, to be written over (see `spares`)     |
    | `discarded-*`    | one that a thread is removing (see `discard`)      |
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pins: list[Collection[str]] = []  # what readers are still sending
        self.filled: dict[str, int] = {}  # bytes received: a spare's size does not tell
        self.unclaimed: set[str] = set()  # see `sweep_at_start`
        self._synced: set[tuple[str, int]] = set()  # by digest and inode, as a file may be replaced

    def create(self) -> None:
        """Make the folder, durably, unless it is there."""
        if not self.path.is_dir():
            with storage_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                sync(*self.path.parents[:3])  # up to the node's own folder

    def has(self, blob: Blob) -> bool:
        """Judged by name and size. The bytes are checked when they are loaded."""
        return _size(self.path / blob.digest) == blob.size

    def partial(self, digest: str) -> Path:
        """Where a transfer writes the blob until it is whole."""
        return self.path / f"{digest}.part"

    def wanted(self, blobs: Iterable[Blob]) -> list[tuple[str, int]]:
        """The blobs that are not here, each with how much of it is. Refuses what cannot fit."""
        missing = [blob for blob in blobs if not self.has(blob)]
        held = [min(self._held(blob.digest), blob.size) for blob in missing]
        if missing:
            self.create()
            self._require_room(sum(blob.size for blob in missing) - sum(held))
        return [(blob.digest, offset) for blob, offset in zip(missing, held, strict=True)]

    def _require_room(self, needed: int) -> None:
        if needed + _HEADROOM <= shutil.disk_usage(self.path).free:
            return
        _remove(list(self.path.glob(f"{spares.PREFIX}*")))
        free = shutil.disk_usage(self.path).free
        if needed + _HEADROOM > free:
            raise StorageError(
                f"The state needs {size(needed)} more, besides {size(_HEADROOM)} left free for "
                f"the journal, and the disk of {self.path} has {size(free)} free. "
                "Make room there."
            )

    def _held(self, digest: str) -> int:
        on_disk = _size(self.partial(digest)) or 0
        return min(on_disk, self.filled.get(digest, on_disk))

    async def sync(self, digests: Collection[str]) -> None:
        """Make these files durable, which they must be before a journal row names them."""
        if not digests:
            return
        with storage_errors(self.path):
            files = {(digest, (self.path / digest).stat().st_ino) for digest in digests}
            if fresh := files - self._synced:
                paths = [self.path / digest for digest, _ in fresh]
                # One thread will do: their writers have set them on their way to the disk.
                await asyncio.to_thread(sync, *paths, self.path)
                self._synced |= fresh

    @contextmanager
    def pinned(self, digests: Collection[str]) -> Iterator[None]:
        """No sweep removes these files while the block lasts."""
        self.pins.append(digests)
        try:
            yield
        finally:
            self.pins.remove(digests)

    def _unneeded(self, keep: Collection[str]) -> set[str]:
        # Listed each time, since a worker may have written files that it then never named.
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return set()
        unneeded = set()
        for name in names:
            digest = name.removesuffix(DAMAGED)
            if not any(digest in needed for needed in (keep, self.unclaimed, *self.pins)):
                unneeded.add(name)
        return unneeded

    def sweep_at_start(self, keep: Collection[str]) -> None:
        """Remove spares and unfinished files, and no whole blob.

        One that the journal does not name may be left from a crash, or be newer than a journal that
        was put back from a copy. So it stays, through any sweep, for as long as it is `unclaimed`:
        until the run has moved on from where this journal has it.
        """
        names = (name.removesuffix(DAMAGED) for name in self._unneeded(keep))
        self.unclaimed = set(filter(DIGEST.match, names))
        self.sweep(keep)

    def sweep(self, keep: Collection[str]) -> None:
        """Remove all else. No worker may be writing here meanwhile."""
        self._drop(self._unneeded(keep))

    def make_spares(self, keep: Collection[str], first: Callable[[], None] = lambda: None) -> None:
        """A sweep for when new files are about to come: whole blobs become spares.

        Transfers that are under way to a blob in `keep` are left too. If anything is to go,
        `first` is called before it does.
        """
        unneeded = self._unneeded(keep)
        if not unneeded:
            return
        names = {name for name in unneeded if name.removesuffix(".part") not in keep}
        whole = set(filter(DIGEST.match, names))
        if not whole:  # the last spares have yet to be used
            names = {name for name in names if not name.startswith(spares.PREFIX)}
        if names:
            first()
            self._drop(names, as_spares=whole if whole and self._has_room_for(whole) else ())

    def _drop(self, names: set[str], as_spares: Collection[str] = ()) -> None:
        if not names:
            return
        self._synced = {(digest, inode) for digest, inode in self._synced if digest not in names}
        self.filled = {
            digest: size for digest, size in self.filled.items() if f"{digest}.part" not in names
        }
        for name in as_spares:
            spares.set_aside(self.path / name)
        discard(*(self.path / name for name in names.difference(as_spares)))

    def _has_room_for(self, names: Iterable[str]) -> bool:
        """Spares may never fit a later file, so they must not be what fills the disk."""
        held = sum(_size(self.path / name) or 0 for name in names)
        return shutil.disk_usage(self.path).free > _HEADROOM + 4 * held


def discard(*paths: Path) -> None:
    """Free the names at once, and the space, which can take long, off the event loop."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        # A command has no loop. It leaves the names, so that if it is cut short, it can be rerun.
        _remove(paths)
        return
    doomed = []
    for path in paths:
        try:
            doomed.append(
                path.rename(path.with_name(f"{DISCARDED}{os.getpid()}-{next(_discards)}"))
            )
        except OSError:
            doomed.append(path)
    if doomed:
        loop.run_in_executor(None, _remove, doomed)


def sweep_runs(folder: Path, sweep: Callable[[str], bool]) -> None:
    """Go through a node's runs at its start. `sweep` returns whether the journal knows the run.

    One that it does not know is left alone, since the journal may be older than the files.
    """
    discard(*folder.glob(f"{DISCARDED}*"))
    unknown = []
    for path in sorted(folder.glob("runs/*")):
        if path.name.startswith(DISCARDED):
            discard(path)
        elif not sweep(path.name):
            unknown.append(path.name)
    if unknown:
        logging.getLogger("convoyfl").warning(
            f"The journal does not know {listing(unknown)} in {folder / 'runs'}, so that is left "
            "alone. Remove it yourself if it is not needed."
        )


def remove_if_empty(*folders: Path) -> None:
    """In this order, so a folder may follow the one that it holds."""
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
