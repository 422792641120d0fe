"""How many large transfers the Director runs at once, in virtual time."""

import asyncio
import selectors
from types import SimpleNamespace

import pytest

from convoyfl.director.lanes import Lanes
from convoyfl.director.transfers import Transfers
from convoyfl.disk.blobs import BlobFolder
from convoyfl.protocol.messages import Blob, new_hash

CHUNK, CHUNKS, SITES = 1 << 20, 100, 6


class SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


def most_at_once(link_speed, director_speed, cores_in_use=0.0):
    lanes = Lanes(lambda: cores_in_use * selector.now)
    running = set()
    counts = []

    async def transfer(site):
        async with lanes.take(CHUNKS * CHUNK, patience=600) as lane:
            running.add(site)
            counts.append(len(running))
            for _ in range(CHUNKS):
                await lane.wait_for_link(asyncio.sleep(CHUNK / link_speed))
                await asyncio.sleep(CHUNK / director_speed)
            running.remove(site)

    async def all_sites():
        await asyncio.gather(*map(transfer, range(SITES)))

    selector = SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(all_sites())
    return max(counts)


@pytest.mark.parametrize("link_speed", [1e3, 30e6, 100e6])
def test_transfers_that_wait_for_their_links_do_not_wait_for_each_other(link_speed):
    assert most_at_once(link_speed, director_speed=1e9) == SITES


@pytest.mark.parametrize("director_speed", [10e6, 1e9])
def test_transfers_that_keep_the_director_busy_run_two_at_a_time(director_speed):
    assert most_at_once(1e9, director_speed) == 2


def test_a_director_that_is_short_of_cpu_does_not_blame_the_links():
    assert most_at_once(100e6, director_speed=1e9, cores_in_use=0.6) == 2


@pytest.mark.parametrize("link_speed", [1e3, 5e6])
def test_slow_links_hold_nobody_up_even_at_a_busy_director(link_speed):
    assert most_at_once(link_speed, director_speed=1e9, cores_in_use=0.6) == SITES


@pytest.mark.parametrize("sites", [1, 16])
def test_uploads_together_run_only_so_far_ahead_of_the_director(tmp_path, sites):
    data = bytes(CHUNK)
    blob = Blob(new_hash(data * 24).hexdigest(), 24 * CHUNK)
    transfers = Transfers()
    ahead = {}
    peaks = []

    async def upload(site):
        taken = 0

        async def receive_bytes(timeout):
            nonlocal taken
            await asyncio.sleep(0)
            assert ahead[site] > 0, "both ends wait for each other"
            taken += CHUNK
            ahead[site] -= CHUNK
            return data

        async def allow(total):
            ahead[site] = min(total, blob.size) - taken
            peaks.append(sum(ahead.values()))

        async def send_bytes(report):
            await allow(int(report[1:] or taken))

        exchange = SimpleNamespace(
            receive_bytes=receive_bytes, send_bytes=send_bytes, send=lambda w: allow(w.allowed)
        )
        folder = BlobFolder(tmp_path / str(site))
        await transfers.receive_from_user(exchange, folder, {blob.digest: blob})
        (folder.path / blob.digest).unlink()

    async def all_sites():
        await asyncio.gather(*map(upload, range(sites)))

    asyncio.run(all_sites())
    # The first to come were allowed more, as they did not have to share yet.
    assert 16 * CHUNK <= max(peaks) <= 120 * CHUNK


def test_a_sites_upload_waits_for_its_turn_behind_two_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr("convoyfl.director.lanes._PERIOD", 600)
    data = bytes(5 * CHUNK)
    blob = Blob(new_hash(data).hexdigest(), len(data))
    (tmp_path / "state").write_bytes(data)
    transfers = Transfers()
    seen = []

    async def ignore(message):
        pass

    async def receive_bytes(timeout):
        return data

    exchange = SimpleNamespace(send=ignore, send_bytes=ignore, receive_bytes=receive_bytes)

    def download(site):
        files = [(tmp_path / "state", 0, len(data))]
        return transfers.send_to_site(exchange, files, CHUNK, 600, lambda: seen.append(site))

    async def all_sites():
        upload = transfers.receive_from_site(
            exchange,
            BlobFolder(tmp_path),
            {blob.digest: blob},
            600,
            on_turn=lambda: seen.append("turn"),
            on_chunk=lambda: seen.append("c"),
        )
        await asyncio.gather(download("a"), download("b"), upload)

    asyncio.run(all_sites())
    before = seen[: seen.index("turn")]
    assert 5 in (before.count("a"), before.count("b")) and "c" not in before
    assert (tmp_path / blob.digest).read_bytes() == data
