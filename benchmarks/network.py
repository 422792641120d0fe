"""Throughput to distant sites and back, beside that of bare TCP streams on the same links.

The way down ends when the last site has its bytes, and the way up is the rest of the round.
"""

import io
import json
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr
from pathlib import Path

from benchmarks.flows import Echo
from benchmarks.rounds import sites
from tests.support.network import DIRECTOR, Network, isolated, why_unavailable


def measure(count, megabytes, loss, buffers, rounds):
    """Seconds down and up in each round, bare and ours. The first is on a cold connection."""
    if reason := why_unavailable():
        raise SystemExit(reason)
    code = f"import benchmarks.network as m; m.compare{count, megabytes, loss, buffers, rounds}"
    return json.loads(isolated(code, Path(__file__).parents[1], timeout=3600))


def compare(count, megabytes, loss, buffers, rounds):
    network, size = Network([each.name for each in sites(count)], loss=loss), int(megabytes * 1e6)
    network.set_send_buffers(buffers)
    print(json.dumps({"bare": bare(network, size, rounds), "ours": ours(network, size, rounds)}))


def bare(network, size, rounds):
    """On one lasting connection for each site, as ours are."""
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(2 * len(network.sites)))
        server, links = stack.enter_context(socket.create_server((DIRECTOR, 0))), []
        for name in network.sites:
            with network.inside(name):
                site = stack.enter_context(socket.create_connection(server.getsockname()))
            links.append((stack.enter_context(server.accept()[0]), site, bytearray(size)))

        def cross(sender, receiver, data):
            sending = pool.submit(sender.sendall, data)
            assert receiver.recv_into(data, size, socket.MSG_WAITALL) == size
            sending.result()
            return time.monotonic()

        def echo(link):
            director, site, data = link
            return cross(director, site, data), cross(site, director, data)

        def one_round():
            started = time.monotonic()
            down, up = map(max, zip(*pool.map(echo, links), strict=True))
            return down - started, up - down

        return [one_round() for _ in range(rounds)]


def ours(network, size, rounds):
    """From the end of one step to the start of the next, with all that lies between."""
    with (
        tempfile.TemporaryDirectory() as folder,
        network.federation(folder, sites(len(network.sites))) as federation,
        redirect_stderr(io.StringIO()),
    ):
        flow = Echo(size, rounds)
        flow.runtime = federation.runtime()
        assert not flow.run().failures
    return flow.seconds
