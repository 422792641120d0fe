"""How many large transfers the Director runs at once, in virtual time."""

import asyncio
import selectors

import pytest

from convoyfl.director.lanes import Lanes

CHUNK, CHUNKS, SITES = 1 << 20, 100, 6


class SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


def most_at_once(link_speed, director_speed, cores_in_use=0.0):
    lanes, running, counts = Lanes(lambda: cores_in_use * selector.now), set(), []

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
