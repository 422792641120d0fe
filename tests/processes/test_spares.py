"""Last round's files are written over, but never while anything can still read them."""

import asyncio
import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest
from flows.large import Hoarding
from support import finish, paths_under, until, until_all_wait

from convoyfl.codec.blob_store import BlobStore
from convoyfl.disk import blobs
from convoyfl.disk.blobs import BlobFolder
from convoyfl.errors import Unreachable
from convoyfl.protocol.messages import Blob, new_hash
from convoyfl.transport.transfer import receive_files

SIZE = 100_000
OLD = b"o" * SIZE
NEW = b"n" * SIZE


@pytest.fixture
def old(tmp_path):
    """A file, and the name under which a test can see whether it was used again."""
    blob = BlobStore(tmp_path).put(OLD)
    # Keeps the number from going to a new file, and is no open file as far as a lease is concerned.
    pin = os.open(tmp_path / blob.digest, os.O_PATH)
    yield blob, os.fstat(pin).st_ino
    os.close(pin)


def put_after_a_sweep(folder):
    BlobFolder(folder).make_spares([])
    path = folder / BlobStore(folder).put(NEW).digest
    assert path.read_bytes() == NEW
    return path.stat().st_ino


def test_a_file_that_nothing_names_is_written_over(tmp_path, old):
    put_after_a_sweep(tmp_path)
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == [old[1]]


def test_a_file_is_left_alone_for_as_long_as_an_array_maps_it(tmp_path, old):
    array = BlobStore(tmp_path).get(old[0])[10:]
    assert put_after_a_sweep(tmp_path) != old[1]
    assert array.tobytes() == OLD[10:]
    del array
    gc.collect()
    later = BlobStore(tmp_path).put(b"l" * SIZE)
    assert (tmp_path / later.digest).stat().st_ino == old[1]


def test_a_backup_made_of_hard_links_keeps_its_bytes(tmp_path, tmp_path_factory, old):
    backup = tmp_path_factory.mktemp("backup") / "file"
    os.link(tmp_path / old[0].digest, backup)
    put_after_a_sweep(tmp_path)
    assert backup.read_bytes() == OLD


def test_a_disk_with_little_room_gets_no_spares(tmp_path, old, monkeypatch):
    monkeypatch.setattr(blobs, "_HEADROOM", 1 << 60)
    BlobFolder(tmp_path).make_spares([])
    assert not list(tmp_path.iterdir())


def test_spares_give_way_before_a_transfer_is_refused(tmp_path, old, monkeypatch):
    folder = BlobFolder(tmp_path)
    folder.make_spares([])

    def usage(path):
        return SimpleNamespace(free=0 if any(path.iterdir()) else 1 << 30)

    monkeypatch.setattr("shutil.disk_usage", usage)
    assert folder.wanted([old[0]]) == [(old[0].digest, 0)]


def test_a_stale_receiver_does_not_put_a_spare_in_place_of_a_file_under_way(tmp_path, old):
    folder = BlobFolder(tmp_path)
    blob = Blob(new_hash(NEW).hexdigest(), SIZE)
    folder.make_spares([])
    folder.partial(blob.digest).write_bytes(NEW[:1000])

    async def cut():
        raise Unreachable("cut")

    with pytest.raises(Unreachable):
        asyncio.run(receive_files(folder, {blob.digest: blob}, [(blob.digest, 0)], cut))
    assert folder.partial(blob.digest).read_bytes() == NEW[:1000]


@pytest.mark.parametrize("node_restarts", [False, True])
def test_a_broken_transfer_into_a_spare_never_keeps_the_old_bytes(tmp_path, old, node_restarts):
    folder = BlobFolder(tmp_path)
    blob = Blob(new_hash(NEW).hexdigest(), SIZE)
    folder.make_spares([])

    def receive(end):
        ((_, start),) = wanted = folder.wanted([blob])
        chunks = [NEW[start:end]]

        async def next_chunk():
            if not chunks:
                raise Unreachable("cut")
            return chunks.pop()

        asyncio.run(receive_files(folder, {blob.digest: blob}, wanted, next_chunk))
        return start

    with pytest.raises(Unreachable, match="cut"):
        receive(1000)
    if node_restarts:
        folder = BlobFolder(tmp_path)
        with pytest.raises(Unreachable, match="start again"):
            receive(SIZE)
    assert receive(SIZE) == (0 if node_restarts else 1000)
    assert (tmp_path / blob.digest).read_bytes() == NEW


def test_arrays_that_steps_keep_from_earlier_rounds_stay_as_they_were(federation):
    flow = Hoarding(rounds=8)
    finish(federation, flow, ["a", "b"])
    np.testing.assert_array_equal(flow.kept, [[n + 1, n + 1] for n in range(8)])
    until_all_wait(federation)
    until(lambda: not paths_under(federation.folder, "spare-*"))


def test_the_directors_refusal_of_a_download_is_not_taken_for_a_full_disk(tmp_path):
    async def refuse():
        raise PermissionError("This is not the present task of a.")

    blob = Blob("0" * 32, SIZE)
    with pytest.raises(PermissionError):
        asyncio.run(
            receive_files(BlobFolder(tmp_path), {blob.digest: blob}, [(blob.digest, 0)], refuse)
        )
