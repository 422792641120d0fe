"""A folder of blob files, from the side of the node that stores and moves them unread."""

import asyncio
import itertools
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convoyfl import limits
from convoyfl.errors import ConvoyError, StorageError
from convoyfl.messages import Blob
from convoyfl.store.folder import sync
from convoyfl.text import size

_HEADROOM = 16 * limits.MIB  # left free for the journal
_discards = itertools.count()


@contextmanager
def storage_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except ConvoyError:  # a broken connection is an OSError too
        raise
    except FileNotFoundError as error:
        raise StorageError(f"Stored state is damaged: {error.filename} is missing.") from None
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"{folder} could not be written: {cause}. Make room there.") from None


class BlobFolder:
    """A file bears its digest only once it is whole, and is never changed after that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pins: list[Collection[str]] = []  # what readers are still sending
        self._synced: set[tuple[str, int]] = set()

    def create(self) -> None:
        if not self.path.is_dir():
            with storage_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                for parent in self.path.parents[:3]:  # up to the node's own folder
                    sync(parent)

    def has(self, blob: Blob) -> bool:
        return _size(self.path / blob.digest) == blob.size

    def partial(self, digest: str) -> Path:
        return self.path / f"{digest}.part"

    def wanted(self, blobs: Iterable[Blob]) -> list[tuple[str, int]]:
        """The blobs that are not here, each with how much of it is. Refuses what cannot fit."""
        missing = [blob for blob in blobs if not self.has(blob)]
        held = [min(_size(self.partial(blob.digest)) or 0, blob.size) for blob in missing]
        if missing:
            self.create()
            needed, free = (
                sum(b.size for b in missing) - sum(held),
                shutil.disk_usage(self.path).free,
            )
            if needed + _HEADROOM > free:
                raise StorageError(
                    f"The state needs {size(needed)} more, and the disk of {self.path} has "
                    f"{size(free)} free. Make room there."
                )
        return [(blob.digest, offset) for blob, offset in zip(missing, held, strict=True)]

    async def sync(self, digests: Iterable[str]) -> None:
        """Make these files durable, which they must be before a journal row names them."""
        with storage_errors(self.path):
            files = {(digest, (self.path / digest).stat().st_ino) for digest in digests}
            if fresh := files - self._synced:
                paths = [self.path / digest for digest, _ in fresh]
                await asyncio.gather(*(asyncio.to_thread(sync, path) for path in paths))
                await asyncio.to_thread(sync, self.path)
                self._synced |= fresh

    @contextmanager
    def pinned(self, digests: Collection[str]) -> Iterator[None]:
        self.pins.append(digests)
        try:
            yield
        finally:
            self.pins.remove(digests)

    def unneeded(self, keep: Collection[str]) -> list[str]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        return [n for n in names if n not in keep and not any(n in pin for pin in self.pins)]

    def sweep(self, keep: Collection[str]) -> None:
        """Remove all else. No worker may be writing here meanwhile."""
        if names := self.unneeded(keep):
            self._synced = {each for each in self._synced if each[0] not in names}
            discard(*(self.path / name for name in names))


def discard(*paths: Path) -> None:
    """Free the names at once, and the space, which can take long, off the event loop."""
    doomed = []
    for path in paths:
        try:
            doomed.append(path.rename(path.with_name(f"discarded-{os.getpid()}-{next(_discards)}")))
        except OSError:
            doomed.append(path)
    try:
        asyncio.get_running_loop().run_in_executor(None, _remove, doomed)
    except RuntimeError:
        _remove(doomed)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                path.unlink()


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
